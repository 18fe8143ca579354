//! Reading an image that may be encrypted, and may be anyone's work. It opens no backing file.

use std::io::{self, Read, Seek, SeekFrom};

use stent_block::is_zero;

use super::{COPIED, ENTRIES, Header, ZERO, l1_entries};
use crate::CLUSTER;
use crate::error::invalid;

pub(crate) struct Reader<R> {
    input: R,
    size: u64,
    backing: Option<String>,
    /// The L1 entries that are not empty, with their indices.
    l1: Vec<(u64, u64)>,
    /// One L2 table, and its index.
    table: (Vec<u8>, Option<u64>),
    clusters: u64,
    /// Tables and data are each read once. Without this limit, a small file whose entries all point
    /// at one cluster could fill any disk.
    reads_left: u64,
}

fn entry(bytes: &[u8], offset: usize) -> u64 {
    let bytes = bytes[offset..].first_chunk();
    u64::from_be_bytes(*bytes.expect("a cluster holds whole entries"))
}

impl<R: Read + Seek> Reader<R> {
    /// `size` is that of the disk, which the image must agree with.
    pub fn new(mut input: R, size: u64) -> io::Result<Self> {
        let clusters = input.seek(SeekFrom::End(0))? / CLUSTER;
        let mut this = Self {
            input,
            size,
            backing: None,
            l1: Vec::new(),
            table: Default::default(),
            clusters,
            reads_left: clusters,
        };
        let mut bytes = Vec::new();
        this.load(0, &mut bytes)?;
        let header = this.parse_header(&bytes);
        let header = header.ok_or_else(|| invalid("its qcow2 header is not one of stent's"))?;
        for first in (0..l1_entries(size)).step_by(ENTRIES as usize) {
            this.load(header.l1_at + first / ENTRIES, &mut bytes)?;
            let indices = first..l1_entries(size).min(first + ENTRIES);
            let entries = indices.map(|it| (it, entry(&bytes, (it - first) as usize * 8)));
            this.l1.extend(entries.filter(|it| it.1 != 0));
        }
        this.backing = header.backing;
        Ok(this)
    }

    /// It must be just what the writer makes of its own fields.
    fn parse_header(&self, bytes: &[u8]) -> Option<Header> {
        let (name_at, name_length) = (entry(bytes, 8), entry(bytes, 16) >> 32);
        let name = bytes.get(name_at as usize..)?.get(..name_length as usize)?;
        let header = Header {
            size: self.size,
            backing: Some(str::from_utf8(name).ok()?.into()).filter(|_| !name.is_empty()),
            l1_at: entry(bytes, 40) / CLUSTER,
            refcount_table_at: entry(bytes, 48) / CLUSTER,
            refcount_table_clusters: (entry(bytes, 56) >> 32) as u32,
        };
        let expected = header.bytes();
        (bytes.starts_with(&expected) && is_zero(&bytes[expected.len()..])).then_some(header)
    }

    pub fn backing(&self) -> Option<&str> {
        self.backing.as_deref()
    }

    /// Counts a use of one of the file's clusters.
    fn claim(&mut self, index: u64) -> io::Result<()> {
        if index >= self.clusters || self.reads_left == 0 {
            return Err(invalid("its qcow2 tables name clusters that it lacks"));
        }
        self.reads_left -= 1;
        Ok(())
    }

    fn load(&mut self, index: u64, bytes: &mut Vec<u8>) -> io::Result<()> {
        self.claim(index)?;
        bytes.resize(CLUSTER as usize, 0);
        self.input.seek(SeekFrom::Start(index * CLUSTER))?;
        self.input.read_exact(bytes)
    }

    /// The first cluster from `cluster` on that the image holds. Calls must go forwards.
    pub fn next(&mut self, cluster: u64) -> io::Result<Option<u64>> {
        let first_table = self.l1.partition_point(|it| it.0 < cluster / ENTRIES);
        for position in first_table..self.l1.len() {
            let (index, l1_entry) = self.l1[position];
            if self.table.1 != Some(index) {
                let (mut bytes, _) = std::mem::take(&mut self.table);
                self.load(target(l1_entry)?, &mut bytes)?;
                self.table = (bytes, Some(index));
            }
            let skipped = cluster.saturating_sub(index * ENTRIES) as usize;
            if let Some(found) = first_entry(&self.table.0[skipped * 8..]) {
                let found = index * ENTRIES + (skipped + found) as u64;
                return Ok(Some(found).filter(|&it| it < self.size.div_ceil(CLUSTER)));
            }
        }
        Ok(None)
    }

    /// The cluster that [`Self::next`] has just found, as far as the disk goes. Zeros are empty.
    pub fn read(&mut self, cluster: u64, bytes: &mut Vec<u8>) -> io::Result<()> {
        match entry(&self.table.0, (cluster % ENTRIES) as usize * 8) {
            ZERO => bytes.clear(),
            entry => self.load(target(entry)?, bytes)?,
        }
        bytes.truncate((self.size - cluster * CLUSTER) as usize);
        Ok(())
    }

    /// Like [`Self::read`], but it only looks at where the cluster is said to be.
    pub fn check(&mut self, cluster: u64) -> io::Result<()> {
        match entry(&self.table.0, (cluster % ENTRIES) as usize * 8) {
            ZERO => Ok(()),
            entry => self.claim(target(entry)?),
        }
    }
}

/// The cluster of the file that an entry points at.
fn target(entry: u64) -> io::Result<u64> {
    match entry.checked_sub(COPIED) {
        Some(offset @ 1..) if offset.is_multiple_of(CLUSTER) => Ok(offset / CLUSTER),
        _ => Err(invalid("its qcow2 tables have an entry that is not valid")),
    }
}

/// The index of the first that is not empty. Most tables of an increment are nearly so.
fn first_entry(table: &[u8]) -> Option<usize> {
    const STRIDE: usize = 512;
    let start = table.chunks(STRIDE).position(|it| !is_zero(it))? * STRIDE;
    Some((start + table[start..].iter().position(|&it| it != 0)?) / 8)
}
