//! The file in which the VMs that share a disk keep its reservations.
//!
//! | Offset | Holds |
//! |---|---|
//! | 0 | The signature, and the version as 32 bits |
//! | 64 | The number of the current record, as 64 bits |
//! | 4 KiB | A [`Seat`] for each VM |
//! | 8 KiB and 40 KiB | The even and the odd record: its number, length and CRC-32, then JSON |
//!
//! Numbers are little-endian. A writer holds the file's lock, makes the spare record durable, and
//! only then stores its number, so a kill or a power cut leaves the old record or the new. Readers
//! take no lock: they map the first 8 KiB, and read a record only when the number has changed.

use std::fs::{File, TryLockError};
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::thread;
use std::time::Instant;

use serde::{Deserialize, Serialize};
use stent_scsi::Reservations;

use super::mapping::Mapping;
use super::{POLL_INTERVAL, SharingError};
use crate::registers::value_of;

const SIGNATURE: &[u8; 20] = b"stent reservations\n\0";
const VERSION: u32 = 1;
const CURRENT: usize = 64;

pub(super) const SEATS: usize = 64;
const FIRST_SEAT: usize = 4 << 10;
/// A cache line, so that VMs don't slow each other's writes.
const SEAT_LENGTH: usize = 64;

const FIRST_RECORD: usize = FIRST_SEAT + SEATS * SEAT_LENGTH;
const RECORD_LENGTH: usize = 32 << 10;
const RECORD_HEADER_LENGTH: usize = 16;
const FILE_LENGTH: usize = FIRST_RECORD + 2 * RECORD_LENGTH;

const PAGE: usize = 4 << 10;
/// Neither zeros nor JSON, so the file never has it.
const CANARY: u64 = u64::MAX;
/// No record has this number.
const SPOILED: u64 = 1 << 60;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Record {
    /// What every VM shows as the disk's serial.
    pub serial: String,
    /// Which boot of which host wrote this. Another one has lost power since.
    pub boot: String,
    pub reservations: Reservations,
}

/// What one running VM shows the others.
pub(super) struct Seat<'a> {
    pub initiator: &'a AtomicU64,
    /// Which of `writes` the next write joins.
    pub phase: &'a AtomicU32,
    /// How many writes are in flight.
    pub writes: [&'a AtomicU32; 2],
}

#[derive(Debug)]
pub(super) struct Ledger {
    file: File,
    mapping: Mapping,
    /// A private copy of the last page. A truncation discards even that, so it shows one that has
    /// since been written over.
    canary: Mapping,
}

/// Keeps out the writers of every other open file description.
pub(super) struct Lock<'a>(&'a File);

impl<'a> Lock<'a> {
    fn take(file: &'a File, deadline: Instant) -> Result<Self, SharingError> {
        loop {
            match file.try_lock() {
                Ok(()) => return Ok(Self(file)),
                Err(TryLockError::Error(error)) => return Err(error.into()),
                Err(_) if Instant::now() >= deadline => return Err(SharingError::Stuck),
                Err(_) => thread::sleep(POLL_INTERVAL),
            }
        }
    }
}

impl Drop for Lock<'_> {
    fn drop(&mut self) {
        _ = self.0.unlock();
    }
}

impl Ledger {
    /// A file that is new, or that was never finished, gets `first` as its record. One that
    /// `is_in_use` by other VMs is neither.
    pub fn open(
        file: File,
        first: &Record,
        is_in_use: impl FnOnce() -> io::Result<bool>,
        deadline: Instant,
    ) -> Result<Self, SharingError> {
        let lock = Lock::take(&file, deadline)?;
        let length = file.metadata()?.len();
        let mut start = vec![0; length.min(FIRST_RECORD as u64) as usize];
        file.read_exact_at(&mut start, 0)?;
        let header = [&SIGNATURE[..], &VERSION.to_le_bytes()].concat();
        if length <= FILE_LENGTH as u64 && start.iter().all(|&byte| byte == 0) {
            if is_in_use()? {
                return Err(SharingError::Overwritten);
            }
            // Written out, so that no later change needs space.
            file.write_all_at(&vec![0; FILE_LENGTH], 0)?;
            write_record(&file, 0, first)?;
            file.write_all_at(&header, 0)?;
            file.sync_data()?;
        } else if !start.starts_with(SIGNATURE) {
            return Err(SharingError::Foreign);
        } else if start.len() >= header.len() && !start.starts_with(&header) {
            let version = value_of(&start[SIGNATURE.len()..header.len()]);
            return Err(SharingError::Version(version));
        } else if length != FILE_LENGTH as u64 {
            return Err(SharingError::Damaged);
        }
        drop(lock);
        let mapping = Mapping::new(&file, 0, FIRST_RECORD, libc::MAP_SHARED)?;
        let canary = Mapping::new(&file, FILE_LENGTH - PAGE, PAGE, libc::MAP_PRIVATE)?;
        canary.word::<AtomicU64>(0).store(CANARY, SeqCst);
        Ok(Self {
            file,
            mapping,
            canary,
        })
    }

    /// Whether the file has never been cut short since it was opened.
    pub fn is_intact(&self) -> bool {
        let is_alive = self.canary.word::<AtomicU64>(0).load(SeqCst) == CANARY;
        is_alive && !self.canary.has_faulted() && !self.mapping.has_faulted()
    }

    pub fn is_unlinked(&self) -> bool {
        rustix::fs::fstat(&self.file).is_ok_and(|file| file.st_nlink == 0)
    }

    /// Keeps every VM, now or later, from trusting a copy that was put in the file's place.
    pub fn spoil(&self) {
        let mut start = [0; CURRENT + 8];
        let spoiled = SPOILED.to_le_bytes();
        let is_ours =
            self.file.read_exact_at(&mut start, 0).is_ok() && start.starts_with(SIGNATURE);
        if is_ours && !start.ends_with(&spoiled) {
            let written = self.file.write_all_at(&spoiled, CURRENT as u64);
            _ = written.and_then(|()| self.file.sync_data());
        }
    }

    pub fn lock(&self, deadline: Instant) -> Result<Lock<'_>, SharingError> {
        Lock::take(&self.file, deadline)
    }

    /// The number of the current record.
    pub fn current(&self) -> u64 {
        self.mapping.word::<AtomicU64>(CURRENT).load(SeqCst)
    }

    /// The current record, and its number.
    pub fn read(&self) -> Result<(u64, Record), SharingError> {
        let mut bytes = vec![0; RECORD_LENGTH];
        loop {
            let number = self.current();
            match self.file.read_exact_at(&mut bytes, place(number)) {
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                    return Err(SharingError::Damaged);
                }
                read => read?,
            }
            // Otherwise a writer may have begun to reuse the place.
            if self.current() == number {
                return Ok((number, parse(&bytes, number).ok_or(SharingError::Damaged)?));
            }
        }
    }

    /// Puts `record` in force. After an error, it may be in force and not durable.
    pub fn write(&self, _: &Lock<'_>, record: &Record) -> io::Result<()> {
        let number = self.current().wrapping_add(1);
        write_record(&self.file, number, record)?;
        self.mapping
            .word::<AtomicU64>(CURRENT)
            .store(number, SeqCst);
        self.file.sync_data()
    }

    pub fn seat(&self, index: usize) -> Seat<'_> {
        let start = FIRST_SEAT + index * SEAT_LENGTH;
        Seat {
            initiator: self.mapping.word(start),
            phase: self.mapping.word(start + 8),
            writes: [self.mapping.word(start + 12), self.mapping.word(start + 16)],
        }
    }
}

fn place(number: u64) -> u64 {
    FIRST_RECORD as u64 + number % 2 * RECORD_LENGTH as u64
}

fn write_record(file: &File, number: u64, record: &Record) -> io::Result<()> {
    let json = serde_json::to_vec(record)?;
    if json.len() > RECORD_LENGTH - RECORD_HEADER_LENGTH {
        return Err(io::ErrorKind::FileTooLarge.into());
    }
    let (length, sum) = (json.len() as u32, crc32fast::hash(&json));
    let header = [
        &number.to_le_bytes()[..],
        &length.to_le_bytes(),
        &sum.to_le_bytes(),
    ];
    file.write_all_at(&[header.concat(), json].concat(), place(number))?;
    file.sync_data()
}

fn parse(bytes: &[u8], number: u64) -> Option<Record> {
    let (header, rest) = bytes.split_at(RECORD_HEADER_LENGTH);
    let json = rest.get(..value_of(&header[8..12]) as usize)?;
    let is_whole = value_of(&header[..8]) == number
        && value_of(&header[12..]) == u64::from(crc32fast::hash(json));
    serde_json::from_slice(json).ok().filter(|_| is_whole)
}
