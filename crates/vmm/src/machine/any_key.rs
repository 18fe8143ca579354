//! Answering an installer's "press any key to boot from CD", on a VM's first boot.
//!
//! Firmware copies its screen to the serial port, and says there when it starts a boot loader. The
//! loader's prompt follows, in any language, and gains a dot each second. So after that line,
//! Enter is pressed whenever some output has come and paused, a few times at most. Pressing blindly
//! would either miss the prompt on a slow host or click on in Setup on a fast one.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use stent_devices::i8042::I8042;
use stent_devices::time::{Clock, Timer};
use stent_devices::uart::Console;
use stent_devices::{Device, Platform};

use crate::lifecycle::Inbox;

const OVMF_STARTS_A_LOADER: &[u8] = b"BdsDxe: starting Boot";
const SEABIOS_STARTS_A_LOADER: &[u8] = b"Booting from";
const PAUSE: Duration = Duration::from_millis(300);
const PRESSES: u8 = 4;
const ENTER: u16 = 0x1C;

enum Stage {
    /// So many bytes of the firmware's line have come.
    Watching(usize),
    /// So many presses are left.
    Answering(u8),
    Done,
}

/// Sits between the UART and its console.
pub(super) struct AnyKey {
    console: Arc<dyn Console>,
    line: &'static [u8],
    keyboard: Arc<I8042>,
    /// Removed with the first press, so that a start which got nowhere doesn't count as a boot.
    marker: PathBuf,
    inbox: Arc<dyn Inbox>,
    stage: Mutex<Stage>,
    clock: Arc<dyn Clock>,
    timer: Box<dyn Timer>,
}

impl AnyKey {
    pub fn new(
        platform: &Platform,
        console: Arc<dyn Console>,
        is_bios: bool,
        keyboard: Arc<I8042>,
        marker: PathBuf,
        inbox: Arc<dyn Inbox>,
    ) -> Arc<Self> {
        Arc::new_cyclic(|this: &Weak<Self>| {
            let this = this.clone();
            let paused = move || this.upgrade().iter().for_each(|this| this.press());
            Self {
                console,
                line: match is_bios {
                    true => SEABIOS_STARTS_A_LOADER,
                    false => OVMF_STARTS_A_LOADER,
                },
                keyboard,
                marker,
                inbox,
                stage: Mutex::new(Stage::Watching(0)),
                clock: platform.clock.clone(),
                timer: platform.clock.timer(Box::new(paused)),
            }
        })
    }

    fn press(&self) {
        let mut stage = self.stage.lock();
        let Stage::Answering(left) = *stage else {
            return;
        };
        *stage = if left > 1 {
            Stage::Answering(left - 1)
        } else {
            Stage::Done
        };
        drop(stage);
        if left == PRESSES {
            let marker = self.marker.clone();
            self.inbox.delegate(Box::new(move || remove(&marker)));
        }
        self.keyboard.key(ENTER, true);
        self.keyboard.key(ENTER, false);
    }
}

fn remove(marker: &Path) {
    if let Err(error) = fs::remove_file(marker) {
        let marker = marker.display();
        tracing::warn!(
            "cannot remove {marker}: {error}; remove it, or the next start may reinstall"
        );
    }
}

impl Console for AnyKey {
    fn transmit(&self, byte: u8) {
        self.console.transmit(byte);
        let mut stage = self.stage.lock();
        if let Stage::Watching(seen) = *stage {
            *stage = match byte == self.line[seen] {
                true if seen + 1 == self.line.len() => Stage::Answering(PRESSES),
                true => Stage::Watching(seen + 1),
                false => Stage::Watching(usize::from(byte == self.line[0])),
            };
        }
        if let Stage::Answering(_) = *stage {
            self.timer.set(Some(self.clock.now() + PAUSE));
        }
    }

    fn input_drained(&self) {
        self.console.input_drained();
    }
}

impl Device for AnyKey {
    /// Firmware may reset the machine before it has booted anything.
    fn reset(&self) {
        let mut stage = self.stage.lock();
        if let Stage::Answering(_) = *stage {
            *stage = Stage::Done;
        }
    }
}
