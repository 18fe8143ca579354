//! The serial console on standard input and output.

use std::io::{self, IsTerminal, PipeWriter, Read, Write};
use std::os::fd::AsFd;
use std::sync::mpsc::{self, SyncSender};
use std::thread;

use rustix::termios::{self, OptionalActions, OutputModes, Termios};
use signal_hook::consts::{SIGQUIT, SIGTERM};
use signal_hook::low_level::raise;
use stent::Serial;

/// Ctrl-].
const ESCAPE: u8 = 0x1D;
pub const HELP: &str = "press Ctrl-] and then p for the power button, or q to cut the power";
/// How many reads a guest that takes no input may fall behind, before typing is dropped.
const TYPE_AHEAD: usize = 4096;

/// Standard input while it is the terminal that the user types at.
pub struct Keyboard(PipeWriter);

/// Connects the serial port. A terminal is read only through the [`Keyboard`].
pub fn connect() -> io::Result<(Serial, Option<Keyboard>)> {
    let stdin = io::stdin();
    let output = io::stdout().as_fd().try_clone_to_owned()?;
    if !stdin.is_terminal() {
        let input = stdin.as_fd().try_clone_to_owned()?;
        return Ok((Serial::streams(Some(input), output), None));
    }
    if is_in_background() {
        return Ok((Serial::streams(None, output), None));
    }
    let (reader, writer) = io::pipe()?;
    Ok((
        Serial::streams(Some(reader.into()), output),
        Some(Keyboard(writer)),
    ))
}

/// A background job that touched its terminal would be stopped, and any guest with it.
pub fn is_in_background() -> bool {
    termios::tcgetpgrp(io::stdin()).is_ok_and(|group| group != rustix::process::getpgrp())
}

impl Keyboard {
    /// Sends every key to the guest, Ctrl-C included, until the result is dropped.
    pub fn take_over(self) -> io::Result<TerminalMode> {
        let raw_mode = TerminalMode::enter(|modes| {
            // Our own messages end in a bare line feed.
            let processing = modes.output_modes & OutputModes::OPOST;
            modes.make_raw();
            modes.output_modes |= processing;
        })?;

        // Two threads, so that the escape key works while the guest is not reading.
        let (typed, pending) = mpsc::sync_channel::<Vec<u8>>(TYPE_AHEAD);
        let mut guest = self.0;
        let thread = |name: &str| thread::Builder::new().name(name.into());
        thread("terminal").spawn(move || read_keys(&typed))?;
        thread("type-ahead")
            .spawn(move || pending.iter().try_for_each(|keys| guest.write_all(&keys)))?;
        Ok(raw_mode)
    }
}

/// Dropping it restores the terminal.
pub struct TerminalMode(Termios);

impl TerminalMode {
    pub fn enter(change: impl FnOnce(&mut Termios)) -> io::Result<Self> {
        let saved = termios::tcgetattr(io::stdin())?;
        let mut changed = saved.clone();
        change(&mut changed);
        termios::tcsetattr(io::stdin(), OptionalActions::Now, &changed)?;
        Ok(Self(saved))
    }
}

impl Drop for TerminalMode {
    fn drop(&mut self) {
        _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, &self.0);
    }
}

fn read_keys(typed: &SyncSender<Vec<u8>>) {
    let (mut buffer, mut escaped) = ([0; 256], false);
    while let Ok(count @ 1..) = io::stdin().read(&mut buffer) {
        let mut keys = Vec::new();
        for &key in &buffer[..count] {
            match (std::mem::take(&mut escaped), key) {
                (false, ESCAPE) => escaped = true,
                (false, _) | (true, ESCAPE) => keys.push(key),
                (true, b'p') => _ = raise(SIGTERM),
                (true, b'q') => _ = raise(SIGQUIT),
                (true, _) => tracing::info!("{HELP}; Ctrl-] twice sends it to the guest"),
            }
        }
        _ = typed.try_send(keys);
    }
}
