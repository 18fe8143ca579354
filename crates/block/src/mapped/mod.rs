//! What qcow2, VHDX, VHD and VMDK share: a disk cut into clusters, and a table of where each is.
//!
//! A write to a cluster that has its own space goes straight there. Any other gets new space,
//! fills it, and only then enters it in the table in memory. A flush makes the data durable, and
//! then has the format's [`Driver`] commit those entries, so no table on disk ever points at
//! space that might not have been written.
//!
//! Space that a table has pointed at is never given to anything else. A discard returns it to the
//! host as a hole, and the cluster keeps its place. So a late write or a late hole can't harm
//! another cluster, a request in flight needs no lock, and a file never outgrows its disk.
//!
//! Opening checks all of a VHDX's or VHD's table, but of second-level tables only the last 8 MiB,
//! unless a qcow2 file may have been cut short. The rest are checked when first used, and damage there
//! fails those requests.

mod busy;
mod cache;
mod compression;
mod driver;
mod entry;
mod parent;
mod read;
mod space;
mod write;

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use parking_lot::{Mutex, RwLock};

use crate::host::Host;
use crate::{Image, OpenErrorKind};
use busy::{Busy, Claim};
use cache::{Cache, Retention, Run};
pub(crate) use compression::{Compression, inflate, packed_range};
pub use driver::BackingFile;
pub(crate) use driver::{
    Access, CHECKED_TABLE_BYTES, Change, Changes, Driver, Flat, Layout, MAX_SIZE, Opened,
    check_size, count_empty,
};
pub(crate) use entry::{Entry, Place};
pub(crate) use parent::{Ids, Parent, enter_sectors};
pub(crate) use space::{Allocation, Pages, Space, copy_table};
pub(crate) use write::Zeroing;

/// The most that an image spends on entries. With 64 KiB clusters, that covers 500 GiB.
pub(crate) const CACHE_BYTES: u64 = 64 << 20;

#[derive(Debug)]
pub(crate) struct Mapped {
    host: Arc<Host>,
    /// As it was opened, so its size may be out of date.
    pub layout: Layout,
    pub backing: Option<Image>,
    /// Where on the backing file's disk this begins, if it is one part of a VMDK.
    pub backing_start: u64,
    size: AtomicU64,
    /// Never held during I/O. Only the holder of `tables` changes it.
    cache: RwLock<Cache>,
    tables: Mutex<Tables>,
    /// Whoever changes a cluster's entry holds its claim, and takes that before `tables`.
    busy: Busy,
    is_prepared: AtomicBool,
    has_changes: AtomicBool,
    /// The compressed cluster that was read last, by its descriptor.
    unpacked: Mutex<Option<(u64, Arc<Vec<u8>>)>>,
}

#[derive(Debug)]
struct Tables {
    driver: Box<dyn Driver>,
    changes: Changes,
    /// Space from writes that failed, which no entry has named.
    spare: Vec<Range<u64>>,
}

impl Tables {
    fn new(driver: Box<dyn Driver>) -> Self {
        Self {
            driver,
            changes: Changes::new(),
            spare: Vec::new(),
        }
    }
}

impl Mapped {
    pub fn new(host: Arc<Host>, opened: Opened, backing: Option<Image>, cache_bytes: u64) -> Self {
        let (layout, driver) = opened;
        Self {
            host,
            backing,
            backing_start: 0,
            size: layout.size.into(),
            cache: Cache::new(&layout, cache_bytes).into(),
            tables: Tables::new(driver).into(),
            busy: Busy::default(),
            is_prepared: false.into(),
            has_changes: false.into(),
            unpacked: Mutex::default(),
            layout,
        }
    }

    /// Starts afresh from the same file, which someone else may have written to and grown.
    pub fn reload(&self, (layout, driver): Opened) -> Result<(), OpenErrorKind> {
        let lasting = Layout {
            size: self.layout.size,
            snapshots: self.layout.snapshots,
            is_unclean: self.layout.is_unclean,
            ids: self.layout.ids,
            ..layout
        };
        if lasting != self.layout {
            return Err(OpenErrorKind::Replaced);
        }
        let mut tables = self.tables.lock();
        *tables = Tables::new(driver);
        self.cache.write().clear();
        *self.unpacked.lock() = None;
        self.size.store(layout.size, Ordering::Release);
        self.is_prepared.store(false, Ordering::Release);
        Ok(())
    }

    pub fn size(&self) -> u64 {
        self.size.load(Ordering::Acquire)
    }

    /// The run with which `range` begins.
    fn run(&self, range: &Range<u64>) -> io::Result<Run> {
        self.run_for(Retention::Long, range)
    }

    fn run_for(&self, stay: Retention, range: &Range<u64>) -> io::Result<Run> {
        loop {
            if let Some(run) = self.cache.read().run(range) {
                return Ok(run);
            }
            self.load_slice(range.start / self.layout.cluster_size, stay)?;
        }
    }

    fn load_slice(&self, cluster: u64, stay: Retention) -> io::Result<()> {
        let tables = self.tables.lock();
        let first = self.cache.read().slice_of(cluster);
        if self.cache.read().contains(first) {
            return Ok(());
        }
        let length = self.layout.slice_length;
        let mut entries = vec![Entry::default(); length as usize];
        (tables.driver.load(&self.host, first, &mut entries)).map_err(OpenErrorKind::into_io)?;
        for (cluster, change) in tables.changes.range(first..first + length) {
            entries[(cluster - first) as usize] = change.new;
        }
        self.cache.write().insert(first, entries.into(), stay);
        Ok(())
    }

    /// An offset before which the image itself holds nothing of `range`. It loads no slice.
    fn skip_absent(&self, range: Range<u64>) -> io::Result<u64> {
        if range.is_empty() {
            return Ok(range.start);
        }
        let size = self.layout.cluster_size;
        let clusters = range.start / size..range.end.div_ceil(size);
        let tables = self.tables.lock();
        let changed = tables.changes.range(clusters.clone()).next();
        let end = changed.map_or(clusters.end, |(&cluster, _)| cluster);
        if end == clusters.start {
            return Ok(range.start);
        }
        let cluster = tables.driver.skip_absent(&self.host, clusters.start..end)?;
        Ok((cluster.min(end) * size).clamp(range.start, range.end))
    }

    /// Claims a run's clusters, and looks again, as they may have changed during the wait.
    fn claim(&self, run: &Run) -> io::Result<(Claim<'_>, Run)> {
        let claim = self.busy.claim(self.clusters(run));
        Ok((claim, self.run(&run.range)?))
    }

    fn clusters(&self, run: &Run) -> Range<u64> {
        let size = self.layout.cluster_size;
        run.range.start / size..run.range.end.div_ceil(size)
    }

    /// Gives a claimed run the entries that follow from `entry`.
    fn enter(&self, run: &Run, entry: Entry) {
        let mut tables = self.tables.lock();
        self.has_changes.store(true, Ordering::Release);
        let mut cache = self.cache.write();
        for (index, cluster) in (0..).zip(self.clusters(run)) {
            let distance = index * self.layout.cluster_size;
            let (old, new) = (run.entry.advanced(distance), entry.advanced(distance));
            let change = tables.changes.entry(cluster);
            change.or_insert(Change { old, new }).new = new;
            cache.update(cluster, new);
        }
    }

    pub fn flush(&self) -> io::Result<()> {
        if self.has_changes.load(Ordering::Acquire) {
            let mut tables = self.tables.lock();
            if !tables.changes.is_empty() {
                return self.commit(&mut tables);
            }
        }
        self.host.sync()
    }

    fn commit(&self, tables: &mut Tables) -> io::Result<()> {
        tables.driver.commit(&self.host, &tables.changes)?;
        tables.changes.clear();
        self.has_changes.store(false, Ordering::Release);
        Ok(())
    }

    /// Leaves the file as the next to open it should find it.
    pub fn close(&self) -> io::Result<()> {
        if !self.is_prepared.load(Ordering::Acquire) {
            return Ok(());
        }
        let mut tables = self.tables.lock();
        if !tables.changes.is_empty() {
            self.commit(&mut tables)?;
        }
        tables.driver.close(&self.host)
    }
}
