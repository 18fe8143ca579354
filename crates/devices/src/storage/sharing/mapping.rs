//! A mapping of a file that someone may truncate.
//!
//! Touching a page that the file no longer has raises SIGBUS. The handler here puts zeros in place of
//! the mapping, notes that, and lets the thread go on.

#![expect(unsafe_code, reason = "it maps memory")]

use std::ffi::c_int;
use std::fs::File;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::{io, iter, ptr};

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};
use vm_memory::{AtomicInteger, FileOffset, MmapRegion, VolatileMemory};

use crate::sigbus::{self, Interest};

/// The handler walks this list, so an entry is reused and never freed.
static ENTRIES: OnceLock<&'static MappingEntry> = OnceLock::new();

#[derive(Debug, Default)]
struct MappingEntry {
    is_taken: AtomicBool,
    /// 0 while there is no mapping.
    start: AtomicUsize,
    length: AtomicUsize,
    has_faulted: AtomicBool,
    next: OnceLock<&'static MappingEntry>,
}

#[derive(Debug)]
pub(super) struct Mapping {
    region: MmapRegion,
    entry: &'static MappingEntry,
}

impl Mapping {
    /// `sharing` is `MAP_SHARED` or `MAP_PRIVATE`.
    pub fn new(file: &File, offset: usize, length: usize, sharing: c_int) -> io::Result<Self> {
        sigbus::claim(Interest::TruncatedFile, replace_with_zeros);
        let file = FileOffset::new(file.try_clone()?, offset as u64);
        let protection = libc::PROT_READ | libc::PROT_WRITE;
        let region = MmapRegion::build(Some(file), length, protection, sharing);
        let region = region.map_err(io::Error::other)?;
        let entry = take_entry();
        entry.has_faulted.store(false, SeqCst);
        entry.length.store(length, SeqCst);
        entry
            .start
            .store(region.as_ptr().expose_provenance(), SeqCst);
        Ok(Self { region, entry })
    }

    pub fn word<T: AtomicInteger>(&self, offset: usize) -> &T {
        let word = self.region.get_atomic_ref(offset);
        word.expect("every word is aligned, and within the mapping")
    }

    /// Whether it has stopped being the file's. That makes whatever was read before worthless.
    pub fn has_faulted(&self) -> bool {
        self.entry.has_faulted.load(SeqCst)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        self.entry.start.store(0, SeqCst);
        self.entry.is_taken.store(false, SeqCst);
    }
}

fn take_entry() -> &'static MappingEntry {
    let mut link = &ENTRIES;
    loop {
        let entry = *link.get_or_init(|| Box::leak(Box::default()));
        if !entry.is_taken.swap(true, SeqCst) {
            return entry;
        }
        link = &entry.next;
    }
}

fn replace_with_zeros(code: c_int, address: usize) -> bool {
    let entries = iter::successors(ENTRIES.get(), |entry| entry.next.get());
    for entry in entries.filter(|_| code == libc::BUS_ADRERR) {
        let (start, length) = (entry.start.load(SeqCst), entry.length.load(SeqCst));
        let is_inside = start != 0 && address.wrapping_sub(start) < length;
        // The entry may have been reused between the two loads.
        if is_inside && entry.start.load(SeqCst) == start {
            entry.has_faulted.store(true, SeqCst);
            let start = ptr::with_exposed_provenance_mut(start);
            let (protection, flags) = (
                ProtFlags::READ | ProtFlags::WRITE,
                MapFlags::PRIVATE | MapFlags::FIXED,
            );
            // SAFETY: The thread that faulted has borrowed the mapping, which holds only atomics.
            if unsafe { mmap_anonymous(start, length, protection, flags) }.is_ok() {
                return true;
            }
        }
    }
    false
}
