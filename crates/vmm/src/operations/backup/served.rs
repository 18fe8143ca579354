//! What an export's clients read.

use std::io;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use stent_block::InstantView;
use stent_nbd::{Export, Run};

use super::base::Basis;
use crate::BackedUpDisk;

/// The NAME in `qemu:dirty-bitmap:NAME`.
const BITMAP: &str = "changes";

pub(super) struct ServedDisk<'a> {
    pub serial: &'a str,
    /// What the export's `vm.toml` calls it.
    pub file: String,
    pub size: u64,
    pub view: &'a InstantView,
    pub index: usize,
    pub basis: Basis,
    /// In bytes.
    pub read: AtomicU64,
    /// Those for any of the disks.
    pub requests: &'a AtomicU64,
}

pub(super) struct ServedFile {
    pub name: String,
    pub bytes: Vec<u8>,
}

impl ServedDisk<'_> {
    pub fn outcome(&self) -> BackedUpDisk {
        (self.basis).outcome(self.serial, self.size, self.read.load(Relaxed))
    }
}

impl Export for ServedDisk<'_> {
    fn name(&self) -> &str {
        self.serial
    }

    fn description(&self) -> &str {
        &self.file
    }

    fn size(&self) -> u64 {
        self.size
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.requests.fetch_add(1, Relaxed);
        self.view.read_at(self.index, offset, buffer)?;
        self.read.fetch_add(buffer.len() as u64, Relaxed);
        Ok(())
    }

    fn allocation_at(&self, offset: u64) -> io::Result<Run> {
        self.requests.fetch_add(1, Relaxed);
        let extent = self.view.extent_at(self.index, offset)?;
        Ok(Run {
            length: extent.length,
            is_set: extent.allocated,
        })
    }

    fn bitmap(&self) -> Option<&str> {
        self.basis.changes().map(|_| BITMAP)
    }

    fn changes_at(&self, offset: u64) -> Run {
        self.requests.fetch_add(1, Relaxed);
        let (end, is_set) = match self.basis.changes().and_then(|it| it.next(offset)) {
            Some(run) if run.start == offset => (run.end, true),
            Some(run) => (run.start, false),
            None => (self.size, false),
        };
        let length = end - offset;
        Run { length, is_set }
    }
}

impl Export for ServedFile {
    fn name(&self) -> &str {
        &self.name
    }

    fn description(&self) -> &str {
        "a file of the VM's directory"
    }

    fn size(&self) -> u64 {
        self.bytes.len() as u64
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        buffer.copy_from_slice(&self.bytes[offset as usize..][..buffer.len()]);
        Ok(())
    }

    fn allocation_at(&self, offset: u64) -> io::Result<Run> {
        let (length, is_set) = (self.size() - offset, true);
        Ok(Run { length, is_set })
    }

    fn bitmap(&self) -> Option<&str> {
        None
    }

    fn changes_at(&self, offset: u64) -> Run {
        let (length, is_set) = (self.size() - offset, true);
        Run { length, is_set }
    }
}
