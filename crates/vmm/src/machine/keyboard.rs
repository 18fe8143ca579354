//! Typing on a guest's keyboard at the pace at which it reads.

use std::sync::Weak;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use stent_devices::i8042::I8042;
use stent_vnc::keyboard::{KeyError, KeyEvent};

use crate::{Error, ErrorKind};

/// Firmware reads the keyboard into a small buffer, faster than its programs empty that.
const PAUSE: Duration = Duration::from_millis(10);
const PATIENCE: Duration = Duration::from_secs(30);

/// The lock keeps two callers' keys apart.
pub(crate) struct Keyboard(Mutex<Weak<I8042>>);

impl Keyboard {
    pub fn new(keyboard: Weak<I8042>) -> Self {
        Self(Mutex::new(keyboard))
    }

    pub fn play(&self, events: Result<Vec<KeyEvent>, KeyError>) -> Result<(), Error> {
        let events = events.map_err(Error::config)?;
        let keyboard = self.0.lock();
        let mut held = 0;
        for event in events {
            // Only between chords, so that giving up leaves no key down.
            if held == 0 {
                wait_until_read(&keyboard)?;
            }
            held += if event.down { 1 } else { -1 };
            if let Some(keyboard) = keyboard.upgrade() {
                keyboard.key(event.code, event.down);
            }
        }
        // The last key may have ended the VM.
        wait_until_read(&keyboard).or_else(|error| match error.kind() {
            ErrorKind::Ended => Ok(()),
            _ => Err(error),
        })
    }
}

fn wait_until_read(keyboard: &Weak<I8042>) -> Result<(), Error> {
    let start = Instant::now();
    while start.elapsed() < PATIENCE {
        thread::sleep(PAUSE);
        match keyboard.upgrade() {
            Some(keyboard) if keyboard.is_scanning() && keyboard.pending_bytes() == 0 => {
                return Ok(());
            }
            Some(_) => {}
            None => return Err(Error::ended()),
        }
    }
    let message =
        "the guest is not reading its keyboard; take a screenshot to see what it is doing";
    Err(Error::new(ErrorKind::Guest, message))
}
