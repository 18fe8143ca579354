//! Records what a format does to its file, fails what it is told to, and makes the files that a
//! crash could leave.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use parking_lot::Mutex;
use rustix::fs::{FallocateFlags, fallocate};

use super::Random;
use crate::SECTOR_SIZE;
use crate::host::is_zero;

#[derive(Debug)]
pub(super) enum Event {
    Write(u64, Vec<u8>),
    Hole(Range<u64>),
    Resize(u64),
    Sync,
}

/// How one change fails.
#[derive(Clone, Copy, Debug)]
pub(super) struct Fault {
    /// How many events come first.
    pub after: usize,
    pub errno: i32,
    /// A failed write may have reached the file all the same.
    pub takes_effect: bool,
}

/// It does nothing until it is started.
#[derive(Debug, Default)]
pub(crate) struct Spy(Mutex<Option<Record>>);

#[derive(Debug)]
struct Record {
    events: Vec<Event>,
    fault: Option<Fault>,
}

impl Record {
    fn fault(&mut self) -> Option<Fault> {
        (self.fault).take_if(|fault| fault.after == self.events.len())
    }
}

impl Spy {
    pub(super) fn start(&self, fault: Option<Fault>) {
        let events = Vec::new();
        *self.0.lock() = Some(Record { events, fault });
    }

    pub(super) fn count(&self) -> usize {
        self.0.lock().as_ref().unwrap().events.len()
    }

    pub(super) fn stop(&self) -> Vec<Event> {
        self.0.lock().take().unwrap().events
    }

    pub fn write(
        &self,
        file: &File,
        range: &Range<u64>,
        action: impl FnOnce() -> io::Result<()>,
    ) -> io::Result<()> {
        let mut guard = self.0.lock();
        let Some(record) = &mut *guard else {
            drop(guard);
            return action();
        };
        let fault = record.fault();
        if fault.is_none_or(|fault| fault.takes_effect) {
            action()?;
            let mut bytes = vec![0; (range.end - range.start) as usize];
            file.read_exact_at(&mut bytes, range.start).unwrap();
            record.events.push(match is_zero(&bytes) {
                true => Event::Hole(range.clone()),
                false => Event::Write(range.start, bytes),
            });
        }
        fault.map_or(Ok(()), |it| Err(io::Error::from_raw_os_error(it.errno)))
    }

    pub fn resize(&self, length: u64) -> io::Result<()> {
        self.note(Event::Resize(length))
    }

    pub fn sync(&self) -> io::Result<()> {
        self.note(Event::Sync)
    }

    fn note(&self, event: Event) -> io::Result<()> {
        if let Some(record) = &mut *self.0.lock() {
            if let Some(fault) = record.fault() {
                return Err(io::Error::from_raw_os_error(fault.errno));
            }
            record.events.push(event);
        }
        Ok(())
    }
}

/// Which of the changes since the last sync a crash keeps.
#[derive(Clone, Copy, Debug)]
pub(super) enum Kept {
    None,
    /// As when only the process dies.
    All,
    /// The worst reordering.
    Last,
    /// Some, and of those within the file, only some sectors.
    Some(u64),
}

/// Brings `file`, as it was before `events`, to how a crash after them leaves it.
pub(super) fn crash(file: &File, events: &[Event], kept: Kept) {
    let synced = events.iter().rposition(|it| matches!(it, Event::Sync));
    let (durable, unsynced) = events.split_at(synced.map_or(0, |index| index + 1));
    let whole = match kept {
        Kept::All => unsynced,
        Kept::Last => &unsynced[unsynced.len().saturating_sub(1)..],
        Kept::None | Kept::Some(_) => &[],
    };
    for event in durable.iter().chain(whole) {
        event.apply(file);
    }
    let Kept::Some(seed) = kept else { return };
    let mut random = Random::new(seed);
    for event in unsynced {
        let length = file.metadata().unwrap().len();
        match (random.below(3), event) {
            (0, _) => {}
            (1, Event::Write(offset, bytes)) if offset + bytes.len() as u64 <= length => {
                let offsets = (*offset..).step_by(SECTOR_SIZE as usize);
                for (offset, sector) in offsets.zip(bytes.chunks(SECTOR_SIZE as usize)) {
                    if random.below(2) == 0 {
                        file.write_all_at(sector, offset).unwrap();
                    }
                }
            }
            _ => event.apply(file),
        }
    }
}

impl Event {
    fn apply(&self, file: &File) {
        match self {
            Self::Write(offset, bytes) => file.write_all_at(bytes, *offset).unwrap(),
            Self::Hole(range) => {
                let mode = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
                fallocate(file, mode, range.start, range.end - range.start).unwrap();
            }
            Self::Resize(length) => file.set_len(*length).unwrap(),
            Self::Sync => {}
        }
    }
}
