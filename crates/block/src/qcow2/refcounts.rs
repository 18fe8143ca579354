//! The count of references to each cluster of the file: a table of blocks of counts.
//!
//! Counts are only ever set, never added to on disk, so a failed step can be repeated.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::Range;

use rustix::io::Errno;
use zerocopy::IntoBytes;
use zerocopy::big_endian::U64;

use super::header::MAX_REFCOUNT_TABLE_BYTES;
use super::{ENTRY_SIZE, Header};
use crate::host::{Host, is_zero};
use crate::mapped::{Pages, Space};

/// The rest of a table entry is reserved.
const BLOCK_OFFSET: u64 = !0x1ff;
/// How many empty blocks may follow the last one in use before all are taken to be in use.
const MAX_EMPTY_BLOCKS: usize = 16;

#[derive(Debug, Default)]
pub(super) struct Refcounts {
    /// Each block's offset, or 0. It is longer than the table on disk while that is being replaced.
    table: Vec<U64>,
    /// The indices of blocks that the table on disk may lack.
    unlinked: BTreeSet<u64>,
    /// The clusters of new blocks and tables, until their own counts are durable.
    uncounted: Vec<u64>,
    /// Where the longer table is to go, and the bytes of the one that it replaces.
    moving: Option<(u64, Range<u64>)>,
    /// Clusters that have lost a reference, and whether they may become holes.
    released: Vec<(u64, bool)>,
    /// The same, once their new counts are known.
    lowered: BTreeMap<u64, (u64, bool)>,
}

impl Header {
    fn count_bits(&self) -> u64 {
        1 << self.refcount_order.get()
    }

    pub(super) fn counts_per_block(&self) -> u64 {
        self.cluster_size() * 8 / self.count_bits()
    }
}

/// One count, in a page of its block. Counts under a byte fill it from the lowest bit.
struct Count<'a> {
    bytes: &'a mut [u8],
    shift: u64,
    mask: u64,
}

impl Count<'_> {
    fn word(&self) -> u64 {
        (self.bytes.iter()).fold(0, |word, &byte| word << 8 | u64::from(byte))
    }

    fn get(&self) -> u64 {
        self.word() >> self.shift & self.mask
    }

    fn set(&mut self, count: u64) {
        let word = self.word() & !(self.mask << self.shift) | count << self.shift;
        let skipped = size_of::<u64>() - self.bytes.len();
        self.bytes.copy_from_slice(&word.to_be_bytes()[skipped..]);
    }
}

impl Refcounts {
    pub fn read(host: &Host, header: &Header) -> io::Result<Self> {
        let entries = header.refcount_table_bytes() / ENTRY_SIZE;
        let mut table: Vec<U64> = host.read_list(header.refcount_table_offset.get(), entries)?;
        table.iter_mut().for_each(|entry| *entry &= BLOCK_OFFSET);
        Ok(Self {
            table,
            ..Self::default()
        })
    }

    pub fn blocks(&self) -> impl Iterator<Item = u64> {
        self.table.iter().map(|entry| entry.get())
    }

    fn block(&self, index: u64) -> Option<u64> {
        let offset = self.table.get(index as usize)?.get();
        (offset != 0).then_some(offset)
    }

    /// A number of clusters after which every count is zero.
    pub fn used_clusters(&self, host: &Host, header: &Header) -> io::Result<u64> {
        let present = (0..self.table.len() as u64).rev();
        let present = present.filter_map(|index| Some((index, self.block(index)?)));
        for (empty, (index, block)) in present.enumerate() {
            let first = index * header.counts_per_block();
            if empty == MAX_EMPTY_BLOCKS {
                return Ok(first + header.counts_per_block());
            }
            let bytes: Vec<u8> = host.read_list(block, header.cluster_size())?;
            if !is_zero(&bytes)
                && let Some(last) = bytes.iter().rposition(|&byte| byte != 0)
            {
                let bit = last as u64 * 8 + u64::from(bytes[last].ilog2());
                return Ok(first + bit / header.count_bits() + 1);
            }
        }
        Ok(0)
    }

    /// None if the cluster has no block.
    fn count<'a>(
        &self,
        host: &Host,
        header: &Header,
        pages: &'a mut Pages,
        cluster: u64,
    ) -> io::Result<Option<Count<'a>>> {
        let Some(block) = self.block(cluster / header.counts_per_block()) else {
            return Ok(None);
        };
        let width = header.count_bits();
        let bit = cluster % header.counts_per_block() * width;
        Ok(Some(Count {
            bytes: &mut pages.at(host, block + bit / 8)?[..width.div_ceil(8) as usize],
            shift: bit % 8,
            mask: u64::MAX >> (64 - width),
        }))
    }

    /// Gives each of these new clusters a count of one. That, and all that was written before, is
    /// then durable.
    pub fn acquire(
        &mut self,
        host: &Host,
        header: &mut Header,
        space: &mut Space,
        clusters: Vec<u64>,
    ) -> io::Result<()> {
        for &cluster in &clusters {
            self.provide_block(host, header, space, cluster)?;
        }
        // New blocks need counts themselves, which may need more blocks.
        let mut next = 0;
        while let Some(&cluster) = self.uncounted.get(next) {
            self.provide_block(host, header, space, cluster)?;
            next += 1;
        }
        let mut pages = header.pages();
        for &cluster in clusters.iter().chain(&self.uncounted) {
            if let Some(mut count) = self.count(host, header, &mut pages, cluster)? {
                count.set(1);
            }
        }
        pages.write(host)?;
        host.sync()?;
        self.link_blocks(host, header)?;
        self.uncounted.clear();
        Ok(())
    }

    fn provide_block(
        &mut self,
        host: &Host,
        header: &Header,
        space: &mut Space,
        cluster: u64,
    ) -> io::Result<()> {
        let (index, size) = (cluster / header.counts_per_block(), header.cluster_size());
        if index >= self.table.len() as u64 {
            // With room for all of the file, so that this commit doesn't need another.
            let blocks = (space.end / size).div_ceil(header.counts_per_block());
            let bytes = (2 * blocks * ENTRY_SIZE).next_multiple_of(size);
            let bytes = bytes.min(MAX_REFCOUNT_TABLE_BYTES);
            if index >= bytes / ENTRY_SIZE {
                return Err(Errno::FBIG.into());
            }
            let offset = space.take(host, bytes)?.offset;
            let old = header.refcount_table_offset.get();
            self.moving = Some((offset, old..old + header.refcount_table_bytes()));
            self.table.resize((bytes / ENTRY_SIZE) as usize, U64::ZERO);
            (self.uncounted).extend(header.clusters(offset..offset + bytes));
        }
        if self.block(index).is_none() {
            let block = space.take_zeroed(host, size)?;
            self.table[index as usize] = block.into();
            self.unlinked.insert(index);
            self.uncounted.push(block / size);
        }
        Ok(())
    }

    fn link_blocks(&mut self, host: &Host, header: &mut Header) -> io::Result<()> {
        let size = header.cluster_size();
        if let Some((offset, old)) = self.moving.clone() {
            let table = self.table.as_bytes();
            host.write(offset, table)?;
            host.sync()?;
            header.update(host, |header| {
                header.refcount_table_offset = offset.into();
                header.refcount_table_clusters = ((table.len() as u64 / size) as u32).into();
            })?;
            self.moving = None;
            self.unlinked.clear();
            self.release(header.clusters(old), true);
        }
        // A block goes in after the one with its own count. That is itself, or one for later clusters.
        while let Some(&last) = self.unlinked.last() {
            let holder =
                |index| self.table[index as usize].get() / size / header.counts_per_block();
            let (ready, waiting): (BTreeSet<_>, _) = (self.unlinked.iter()).partition(|&&index| {
                index == last || holder(index) == index || !self.unlinked.contains(&holder(index))
            });
            let mut pages = header.pages();
            for index in ready {
                let offset = header.refcount_table_offset.get() + index * ENTRY_SIZE;
                pages.set(host, offset, self.table[index as usize].as_bytes())?;
            }
            pages.write(host)?;
            host.sync()?;
            self.unlinked = waiting;
        }
        Ok(())
    }

    /// Takes note that each of these clusters has durably lost a reference.
    pub fn release(&mut self, clusters: Range<u64>, may_punch: bool) {
        (self.released).extend(clusters.map(|cluster| (cluster, may_punch)));
    }

    /// Writes the counts of released clusters. Should that not last, they have only leaked.
    pub fn lower(&mut self, host: &Host, header: &Header) -> io::Result<()> {
        let mut pages = header.pages();
        while let Some(&(cluster, may_punch)) = self.released.last() {
            if let Some(on_disk) = self.count(host, header, &mut pages, cluster)? {
                let known = self.lowered.get(&cluster).map(|known| known.0);
                if let Some(count) = known.unwrap_or(on_disk.get()).checked_sub(1) {
                    self.lowered.insert(cluster, (count, may_punch));
                }
            }
            self.released.pop();
        }
        for (&cluster, &(lowered, _)) in &self.lowered {
            if let Some(mut count) = self.count(host, header, &mut pages, cluster)? {
                count.set(lowered);
            }
        }
        pages.write(host)?;
        let size = header.cluster_size();
        for (cluster, lowered) in std::mem::take(&mut self.lowered) {
            if lowered == (0, true) {
                host.discard(cluster * size..(cluster + 1) * size)?;
            }
        }
        Ok(())
    }
}
