//! qcow2, versions 2 and 3, as QEMU's `docs/interop/qcow2.txt` describes them.
//!
//! An L1 table points at L2 tables, and those at clusters. Each cluster of the file has a reference
//! count, which is above one where an internal snapshot shares it. A commit raises counts before
//! any table points at their clusters, and lowers them only once none does, with a sync between.
//! So a crash can leak space, which is harmless, but the image needs no repair.

mod check;
mod create;
mod header;
mod refcounts;
pub(crate) mod stamp;

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io;
use std::ops::Range;

use zerocopy::IntoBytes;
use zerocopy::big_endian::U64;

use crate::host::Host;
use crate::mapped::{
    Access, Allocation, Changes, Driver, Entry, Opened, Pages, Place, Space, check_size,
    copy_table, count_empty, packed_range,
};
use crate::{Format, OpenErrorKind};
pub(crate) use create::create;
pub(crate) use header::BACKING_FORMAT_EXTENSION;
use header::Header;
use refcounts::Refcounts;

const ENTRY_SIZE: u64 = 8;
/// Tables are read and written this much at a time, or by the cluster if that is less.
const PAGE_SIZE: u64 = 4096;
const SMALL_CLUSTERS: &str = "use larger clusters, with `stent disk convert --cluster-size`";

#[derive(Debug)]
struct Qcow2 {
    header: Header,
    space: Space,
    refcounts: Refcounts,
    /// The clusters that held tables when it was opened, in order. No data may lie there.
    table_clusters: Vec<u64>,
    /// By L1 index, the L2 tables that the commit under way adds, and the entries that they replace.
    new_tables: BTreeMap<u64, (u64, Entry)>,
    /// Space for a longer L1 table, which an error may have left counted but unused.
    next_l1: Option<Range<u64>>,
    /// An L1 table that the header on disk may still point at.
    old_l1: Option<Range<u64>>,
}

pub(crate) fn open(host: &Host, access: Access) -> Result<Opened, OpenErrorKind> {
    let header = Header::read(host, access)?;
    let layout = header.layout(host)?;
    let end = host.length().next_multiple_of(header.cluster_size());
    let mut image = Qcow2 {
        header,
        space: Space { end },
        refcounts: Refcounts::default(),
        table_clusters: Vec::new(),
        new_tables: BTreeMap::new(),
        next_l1: None,
        old_l1: None,
    };
    if access.locked {
        image.check(host, access.hurried)?;
    }
    if !access.writable {
        // A long chain of backing files would otherwise add up.
        (image.refcounts, image.table_clusters) = Default::default();
    }
    Ok((layout, Box::new(image)))
}

fn damaged(reason: impl Display) -> OpenErrorKind {
    OpenErrorKind::Damaged {
        format: Format::Qcow2,
        reason: reason.to_string(),
    }
}

impl Header {
    fn pages(&self) -> Pages {
        Pages::new(PAGE_SIZE.min(self.cluster_size()))
    }

    fn l1_entry_at(&self, index: u64) -> u64 {
        self.l1_offset.get().saturating_add(index * ENTRY_SIZE)
    }

    /// The clusters of the file that these bytes touch.
    fn clusters(&self, bytes: Range<u64>) -> Range<u64> {
        bytes.start / self.cluster_size()..bytes.end.div_ceil(self.cluster_size())
    }
}

impl Qcow2 {
    fn l1_entry(&self, host: &Host, index: u64) -> io::Result<Entry> {
        let entry: U64 = host.read_value(self.header.l1_entry_at(index))?;
        Ok(match entry.get() & Entry::OFFSET {
            0 => Entry::default(),
            offset => Entry(offset | entry.get() & Entry::OWNED),
        })
    }

    /// The L2 table to enter changes in, and whether the L1 table points at it yet.
    fn writable_table(&mut self, host: &Host, index: u64) -> io::Result<(u64, bool)> {
        let (entry, size) = (self.l1_entry(host, index)?, self.header.cluster_size());
        if let Some(table) = entry.space().filter(|_| entry.is_owned()) {
            return Ok((table, true));
        }
        let table = match self.new_tables.get(&index) {
            Some(&(table, _)) => table,
            None => self.space.take_zeroed(host, size)?,
        };
        self.new_tables.insert(index, (table, entry));
        // A snapshot shares it. Counts are by L1 table, so those of its clusters stay as they are.
        if let Some(shared) = entry.space() {
            copy_table(host, shared, table, size)?;
        }
        Ok((table, false))
    }

    /// After a growth that failed, the header on disk may not name the L1 table that is in use.
    fn finish_moving_l1(&mut self, host: &Host) -> io::Result<()> {
        if self.old_l1.is_some() {
            self.header.update(host, |_| ())?;
            self.release_old_l1();
        }
        Ok(())
    }

    fn release_old_l1(&mut self) {
        if let Some(bytes) = self.old_l1.take() {
            self.refcounts.release(self.header.clusters(bytes), true);
        }
    }
}

impl Driver for Qcow2 {
    fn load(&self, host: &Host, first: u64, entries: &mut [Entry]) -> Result<(), OpenErrorKind> {
        let per_table = self.header.entries_per_table();
        let table = self.l1_entry(host, first / per_table)?;
        let Some(offset) = table.space() else {
            return Ok(());
        };
        self.check_table(host, offset)?;
        let offset = offset + first % per_table * ENTRY_SIZE;
        let found: Vec<U64> = host.read_list(offset, entries.len() as u64)?;
        for ((cluster, entry), found) in (first..).zip(entries).zip(found) {
            *entry = self.decode(host, cluster, found.get())?;
            if !table.is_owned() {
                entry.0 &= !Entry::OWNED;
            }
        }
        Ok(())
    }

    fn skip_absent(&self, host: &Host, clusters: Range<u64>) -> io::Result<u64> {
        let per_table = self.header.entries_per_table();
        let (first, end) = (clusters.start / per_table, clusters.end.div_ceil(per_table));
        let bytes = self.header.l1_entry_at(first)..self.header.l1_entry_at(end);
        Ok((first + count_empty(host, bytes, ENTRY_SIZE, 0)?) * per_table)
    }

    fn prepare(&mut self, host: &Host) -> io::Result<()> {
        if !host.raw.is_device() {
            host.extend(self.space.end)?;
        }
        // Each of these features is valid only while every writer keeps it up.
        let on_disk: Header = host.read_value(0)?;
        if self.header.version == 3 && on_disk.autoclear != 0 {
            self.header.update(host, |it| it.autoclear = U64::ZERO)?;
        }
        Ok(())
    }

    fn allocate(&mut self, host: &Host, length: u64) -> io::Result<Allocation> {
        self.space.take(host, length)
    }

    fn commit(&mut self, host: &Host, changes: &Changes) -> io::Result<()> {
        self.finish_moving_l1(host)?;
        let (size, per_table) = (self.header.cluster_size(), self.header.entries_per_table());
        let (mut unseen, mut live) = (self.header.pages(), self.header.pages());
        let mut tables = BTreeMap::new();
        let mut used = Vec::new();
        for (&cluster, change) in changes {
            let index = cluster / per_table;
            let (table, is_live) = match tables.get(&index) {
                Some(&known) => known,
                None => self.writable_table(host, index)?,
            };
            tables.insert(index, (table, is_live));
            let pages = if is_live { &mut live } else { &mut unseen };
            let offset = table + cluster % per_table * ENTRY_SIZE;
            pages.set(host, offset, U64::new(change.new.0).as_bytes())?;
            if change.new.space() != change.old.space() {
                used.extend(change.new.space().map(|space| space / size));
            }
        }
        for (&index, &(table, _)) in &self.new_tables {
            used.push(table / size);
            let entry = U64::new(Entry::owned(table).0);
            live.set(host, self.header.l1_entry_at(index), entry.as_bytes())?;
        }

        unseen.write(host)?;
        (self.refcounts).acquire(host, &mut self.header, &mut self.space, used)?;
        live.write(host)?;
        host.sync()?;

        let replaced_tables = std::mem::take(&mut self.new_tables).into_values();
        let replaced = (changes.values())
            .filter(|change| !change.old.is_owned() && change.old != change.new)
            .map(|change| change.old)
            .chain(replaced_tables.map(|(_, old)| old));
        for old in replaced {
            if let Place::Compressed(descriptor) = old.place() {
                let clusters = self.header.clusters(packed_range(descriptor, size));
                self.refcounts.release(clusters, true);
            } else if let Some(space) = old.space() {
                // No hole, even if no snapshot has it after all: a read may be under way.
                let clusters = self.header.clusters(space..space + size);
                self.refcounts.release(clusters, false);
            }
        }
        // The data is safe, and the next commit tries this again.
        _ = self.refcounts.lower(host, &self.header);
        Ok(())
    }

    fn make_room(&mut self, host: &Host, size: u64) -> io::Result<u64> {
        check_size(size, self.header.max_size(), SMALL_CLUSTERS)?;
        if self.header.version == 2 && self.header.snapshots != 0 {
            return Err(crate::error::invalid(
                "its version 2 snapshots don't record their size; run `qemu-img amend -o \
                 compat=1.1 IMAGE`, or delete them",
            ));
        }
        self.finish_moving_l1(host)?;
        let (entries, cluster_size) = (self.header.l2_tables(size), self.header.cluster_size());
        let old_entries = u64::from(self.header.l1_entries.get());
        let held = old_entries * self.header.entries_per_table() * cluster_size;
        if entries <= old_entries {
            return Ok(held);
        }
        let (old, old_bytes) = (self.header.l1_offset.get(), self.header.l1_bytes());
        let bytes = (entries * ENTRY_SIZE).next_multiple_of(cluster_size);
        let mut new = old;
        if bytes == old_bytes.next_multiple_of(cluster_size) {
            host.write(old + old_bytes, &vec![0; (bytes - old_bytes) as usize][..])?;
            host.sync()?;
        } else {
            new = match &self.next_l1 {
                Some(next) if next.end - next.start == bytes => next.start,
                _ => self.space.take_zeroed(host, bytes)?,
            };
            self.next_l1 = Some(new..new + bytes);
            copy_table(host, old, new, old_bytes)?;
            let used = self.header.clusters(new..new + bytes).collect();
            (self.refcounts).acquire(host, &mut self.header, &mut self.space, used)?;
            (self.next_l1, self.old_l1) = (None, Some(old..old + old_bytes));
        }
        self.header.update(host, |header| {
            header.l1_offset = new.into();
            header.l1_entries = (entries as u32).into();
        })?;
        self.release_old_l1();
        Ok(held)
    }

    fn set_size(&mut self, host: &Host, size: u64) -> io::Result<()> {
        self.header.update(host, |header| header.size = size.into())
    }

    fn close(&mut self, host: &Host) -> io::Result<()> {
        self.refcounts.lower(host, &self.header)
    }
}
