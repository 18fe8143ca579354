//! Work that has stopped moving, as it does when a file's storage hangs.
//!
//! Nothing here runs by itself: each piece of work notes when it last moved, and whoever asks
//! compares that with the time.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use stent_block::OVERDUE;
use stent_devices::Activity;

use crate::jobs::Jobs;

/// Work that has not moved for ten seconds or more.
#[derive(Clone, Debug, PartialEq, Eq, derive_more::Display)]
#[non_exhaustive]
#[display("{work} has not moved for {} s", time.as_secs())]
pub struct Stuck {
    /// What waits, in a few words for people.
    pub work: String,
    /// The serial of the disk whose storage does not answer, if that is it.
    pub disk: Option<String>,
    /// Since it last moved.
    pub time: Duration,
}

#[derive(Default)]
pub(crate) struct StallDetector {
    /// When the supervisor took up what it is doing.
    supervisor: Mutex<Option<Instant>>,
    pub jobs: Arc<Jobs>,
}

fn overdue(work: String, since: Instant) -> Option<Stuck> {
    let (time, disk) = (since.elapsed(), None);
    (time >= OVERDUE).then_some(Stuck { work, disk, time })
}

impl StallDetector {
    pub fn set_supervisor_busy(&self, is_busy: bool) {
        *self.supervisor.lock() = is_busy.then(Instant::now);
    }

    /// The likeliest cause comes first.
    pub fn stuck(&self, activity: &Activity) -> Vec<Stuck> {
        let disks = activity.stalled_disks().into_iter().map(|disk| Stuck {
            work: format!("I/O on the disk {}", disk.path),
            disk: Some(disk.serial),
            time: disk.time,
        });
        let mut all = Vec::from_iter(disks);
        match self.jobs.running().and_then(|job| job.last_move()) {
            // A save or a handover keeps the supervisor for as long as it needs.
            Some((work, since)) => all.extend(overdue(work, since)),
            None => {
                let work = || "a change to the VM, which waits for the host,".into();
                all.extend(self.supervisor.lock().and_then(|it| overdue(work(), it)));
            }
        }
        all
    }

    pub fn supervisor_is_overdue(&self) -> bool {
        (self.supervisor.lock()).is_some_and(|since| since.elapsed() >= OVERDUE)
    }
}
