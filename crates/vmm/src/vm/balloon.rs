//! Asking a guest to give memory back.

use std::sync::{Arc, Weak};
use std::time::Duration;

use stent_devices::virtio::balloon::{BalloonHandle, PAGE};

use crate::{Error, Size, Vm};

/// How long a guest gets to bring its figures up to date.
const PATIENCE: Duration = Duration::from_millis(500);
/// No guest lives in less, and a size without a unit is an easy slip.
const LEAST: Size = Size::from_bytes(16 << 20);

/// How a guest's memory stands, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Balloon {
    /// Whether the guest has a driver for the balloon. Without one, nothing changes.
    pub has_driver: bool,
    /// What the guest is asked to keep.
    pub target: u64,
    /// What it keeps now, by its own word.
    pub actual: u64,
    /// What of that it could use without swapping, if it says.
    pub available: Option<u64>,
    /// What of that holds nothing, if it says.
    pub free: Option<u64>,
    /// All that it has reported as free since the VM started. It may have used some again.
    pub reported: u64,
}

impl Vm {
    /// Reads the balloon, having asked a running guest for fresh figures.
    pub fn balloon(&self) -> Result<Balloon, Error> {
        let patience = self.paused().map_or(PATIENCE, |_| Duration::ZERO);
        let reading = self.balloon_handle()?.read(patience);
        let less = |pages: u32| {
            self.memory()
                .bytes()
                .saturating_sub(u64::from(pages) * PAGE)
        };
        Ok(Balloon {
            has_driver: reading.has_driver,
            target: less(reading.wanted_pages),
            actual: less(reading.given_pages),
            available: reading.available,
            free: reading.free,
            reported: reading.reported,
        })
    }

    /// Asks the guest to keep only `target` of its memory, and returns at once. The target lasts
    /// through reboots, snapshots and migrations. A Linux guest takes memory back rather than run out.
    pub fn set_balloon(&self, target: Size) -> Result<(), Error> {
        let (handle, memory) = (self.balloon_handle()?, self.memory());
        if !(LEAST.bytes()..=memory.bytes()).contains(&target.bytes()) {
            return Err(Error::config(format_args!(
                "the balloon can't leave the guest {target}; give a size from {LEAST} to its \
                 `memory`, {memory}"
            )));
        }
        let pages = (memory.bytes() - target.bytes()) / PAGE;
        handle.want(pages.try_into().unwrap_or(u32::MAX));
        Ok(())
    }

    fn balloon_handle(&self) -> Result<Arc<BalloonHandle>, Error> {
        let handle = self.overview().handles.get::<Weak<_>>().ok_or_else(|| {
            Error::config("the VM has no balloon; set `balloon = true`, and start it again")
        })?;
        handle.upgrade().ok_or_else(Error::ended)
    }
}
