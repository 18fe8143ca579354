//! `stent keys`.

use std::io::{self, BufRead, IsTerminal, Read};

use rustix::termios::LocalModes;
use stent::control::api::{Keys, MAX_KEYS};

use crate::control::Target;
use crate::failure::{Failure, failure};
use crate::terminal::TerminalMode;

/// Press keys in a running VM, or type text, on a US keyboard
#[derive(clap::Args)]
#[command(override_usage = "stent keys <DIR> <CHORD>...\n       stent keys <DIR> --text <TEXT>")]
pub struct Arguments {
    #[command(flatten)]
    target: Target,
    /// Keys to press together, such as ctrl-alt-delete, win-r, f2 or enter
    #[arg(value_name = "CHORD", required_unless_present = "text")]
    chords: Vec<String>,
    /// Type this. With -, type standard input, which keeps a password out of the process list
    #[arg(long, conflicts_with = "chords", allow_hyphen_values = true)]
    text: Option<String>,
}

pub fn run(arguments: Arguments) -> Result<(), Failure> {
    let client = arguments.target.client()?;
    let keys = match arguments.text {
        None => Keys::Chords(arguments.chords),
        Some(text) if text != "-" => Keys::Text(text),
        Some(_) => {
            // No one should type a password only to hear that the VM is off.
            client.status()?;
            Keys::Text(read_text().map_err(|error| {
                let remedy = format!("give it up to {MAX_KEYS} characters of ASCII text");
                failure!(Usage, "cannot read standard input: {error}; {remedy}")
            })?)
        }
    };
    Ok(client.keys(&keys)?)
}

/// All of a file or a pipe, or one hidden line of a terminal.
fn read_text() -> io::Result<String> {
    let (stdin, mut text) = (io::stdin(), String::new());
    let mut input = stdin.lock().take(MAX_KEYS as u64 + 1);
    if stdin.is_terminal() {
        let _hidden = TerminalMode::enter(|modes| modes.local_modes.remove(LocalModes::ECHO))?;
        tracing::info!("type the text, which is not shown, and press Enter");
        input.read_line(&mut text)?;
    } else {
        input.read_to_string(&mut text)?;
    }
    if text.len() > MAX_KEYS {
        return Err(io::Error::other("it is too long"));
    }
    Ok(text.trim_start_matches('\u{FEFF}').into())
}
