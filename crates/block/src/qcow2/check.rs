//! Whether the tables point at places that they could.

use std::ops::Range;

use zerocopy::big_endian::U64;

use super::{ENTRY_SIZE, Qcow2, Refcounts, damaged};
use crate::host::{Host, is_zero};
use crate::mapped::{CHECKED_TABLE_BYTES, Entry, Place, packed_range};
use crate::{OpenErrorKind, SECTOR_SIZE};

impl Qcow2 {
    /// Reads the refcount table, and checks it, the L1 table and the last L2 tables.
    pub(super) fn check(&mut self, host: &Host, hurried: bool) -> Result<(), OpenErrorKind> {
        let header = self.header;
        let size = header.cluster_size();
        let (l1, refcount_table) = (header.l1_offset.get(), header.refcount_table_offset.get());
        host.require(l1, header.l1_bytes())?;
        host.require(refcount_table, header.refcount_table_bytes())?;
        let mut clusters = vec![0];
        if header.snapshots != 0 {
            host.require(header.snapshots_offset.get(), 1)?;
            clusters.push(header.snapshots_offset.get() / size);
        }
        clusters.extend(header.clusters(l1..l1 + header.l1_bytes()));
        clusters.extend(
            header.clusters(refcount_table..refcount_table + header.refcount_table_bytes()),
        );

        self.refcounts = Refcounts::read(host, &header)?;
        let l2_tables: Vec<U64> = host.read_list(l1, header.l2_tables(header.size.get()))?;
        let l2_tables = l2_tables.iter().map(|entry| entry.get() & Entry::OFFSET);
        for table in l2_tables.clone().chain(self.refcounts.blocks()) {
            if table != 0 {
                self.check_table(host, table)?;
                clusters.push(table / size);
            }
        }
        clusters.sort_unstable();
        if let Some(pair) = clusters.windows(2).find(|pair| pair[0] == pair[1]) {
            let offset = pair[0] * size;
            return Err(damaged(format_args!("two tables lie at byte {offset}")));
        }

        let used = self.refcounts.used_clusters(host, &header)?;
        let end = used.saturating_mul(size);
        if host.raw.is_device() && !header.is_unclean() {
            self.space.end = self.space.end.min(end);
        }
        if !header.is_unclean() && clusters.last().is_some_and(|&last| last >= used) {
            return Err(damaged("its reference counts leave out one of its tables"));
        }
        self.table_clusters = clusters;

        // Counts beyond the file's end are either leaks from a crash, or data that was cut off.
        let ends_with_l1 = end == (l1 + header.l1_bytes()).next_multiple_of(size);
        let may_be_cut = header.is_unclean() || end > host.length() && !ends_with_l1;
        let budget = match may_be_cut {
            _ if hurried => 0,
            true => usize::MAX,
            false => (CHECKED_TABLE_BYTES / size) as usize,
        };
        let present = l2_tables.enumerate().rev().filter(|&(_, table)| table != 0);
        for (index, table) in present.take(budget) {
            // Or a tiny sparse file could have us read gigabytes.
            let extent = host.extent(table, size)?;
            if !extent.allocated && extent.length == size {
                continue;
            }
            let bytes: Vec<u8> = host.read_list(table, size)?;
            if is_zero(&bytes) {
                continue;
            }
            let first = index as u64 * header.entries_per_table();
            for (cluster, entry) in (first..).zip(bytes.as_chunks::<{ ENTRY_SIZE as usize }>().0) {
                self.decode(host, cluster, u64::from_be_bytes(*entry))?;
            }
        }
        Ok(())
    }

    pub(super) fn check_table(&self, host: &Host, offset: u64) -> Result<(), OpenErrorKind> {
        let size = self.header.cluster_size();
        if !offset.is_multiple_of(size) {
            return Err(damaged(format_args!(
                "a table is misplaced, at byte {offset}"
            )));
        }
        host.require(offset, size)
    }

    /// Checks the L2 entry of a cluster of the disk, and drops the bits that mean nothing.
    pub(super) fn decode(
        &self,
        host: &Host,
        cluster: u64,
        raw: u64,
    ) -> Result<Entry, OpenErrorKind> {
        if raw == 0 {
            return Ok(Entry::default());
        }
        let size = self.header.cluster_size();
        if let Place::Compressed(descriptor) = Entry(raw).place() {
            let bytes = packed_range(descriptor, size);
            // The file may end within its last sector.
            host.require(bytes.start.max(bytes.end - SECTOR_SIZE), 1)?;
            self.check_data(bytes)?;
            return Ok(Entry(raw & !Entry::OWNED));
        }
        let (offset, zero) = (raw & Entry::OFFSET, raw & Entry::ZERO);
        if !offset.is_multiple_of(size) || zero != 0 && self.header.version == 2 {
            return Err(damaged(format_args!("an L2 entry is invalid, {raw:#x}")));
        }
        if offset == 0 {
            return Ok(Entry(zero));
        }
        // The file may end where the disk does.
        let within_disk = self.header.size.get().saturating_sub(cluster * size);
        host.require(offset, within_disk.clamp(1, size))?;
        self.check_data(offset..offset + size)?;
        Ok(Entry(offset | zero | raw & Entry::OWNED))
    }

    fn check_data(&self, bytes: Range<u64>) -> Result<(), OpenErrorKind> {
        let offset = bytes.start;
        let is_table = |cluster| self.table_clusters.binary_search(&cluster).is_ok();
        if bytes.end > self.space.end {
            Err(damaged(format_args!(
                "the data at byte {offset} is not counted"
            )))
        } else if self.header.clusters(bytes).any(is_table) {
            Err(damaged(format_args!(
                "data overlaps the table at byte {offset}"
            )))
        } else {
            Ok(())
        }
    }
}
