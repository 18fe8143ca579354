//! Writing an image from clusters that come in any order.

use std::io;
use std::ops::Range;

use stent_block::is_zero;

use super::{COPIED, ENTRIES, Header, ZERO, l1_entries};
use crate::stored::ClusterFile;
use crate::{CLUSTER, ListedFile};

/// With this many runs in memory, which is 6 MiB, they go into L2 tables in the file.
const MAX_RUNS: usize = if cfg!(test) { 7 } else { 1 << 19 };
/// Of 16 bits each.
const COUNTS_PER_BLOCK: u64 = CLUSTER / 2;

/// Clusters that follow each other in one L2 table, and in the file. A disk has under 2^32 of them.
#[derive(Clone, Copy)]
struct Run {
    first: u32,
    count: u32,
    /// The cluster of the file, or 0 for zeros.
    place: u32,
}

pub(crate) struct Writer {
    file: ClusterFile,
    size: u64,
    backing: Option<String>,
    runs: Vec<Run>,
    l1: Vec<u64>,
    /// The clusters of L2 tables that were written again.
    freed: Vec<u64>,
}

impl Writer {
    pub fn new(file: ClusterFile, size: u64, backing: Option<String>) -> Self {
        Self {
            file,
            size,
            backing,
            runs: Vec::new(),
            l1: vec![0; l1_entries(size) as usize],
            freed: Vec::new(),
        }
    }

    pub fn write(&mut self, offset: u64, data: &[u8]) -> io::Result<()> {
        for (cluster, data) in (offset / CLUSTER..).zip(data.chunks(CLUSTER as usize)) {
            if is_zero(data) {
                self.zero(cluster..cluster + 1)?;
            } else {
                let place = self.file.append(data)?;
                self.note(cluster..cluster + 1, place)?;
            }
        }
        Ok(())
    }

    pub fn zero(&mut self, mut clusters: Range<u64>) -> io::Result<()> {
        while self.backing.is_some() && !clusters.is_empty() {
            let end = (clusters.end).min((clusters.start + 1).next_multiple_of(ENTRIES));
            self.note(clusters.start..end, 0)?;
            clusters.start = end;
        }
        Ok(())
    }

    fn note(&mut self, clusters: Range<u64>, place: u64) -> io::Result<()> {
        let run = Run {
            first: clusters.start as u32,
            count: (clusters.end - clusters.start) as u32,
            place: place as u32,
        };
        match self.runs.last_mut() {
            Some(last)
                if last.first + last.count == run.first
                    && !clusters.start.is_multiple_of(ENTRIES)
                    && run.place
                        == if last.place == 0 {
                            0
                        } else {
                            last.place + last.count
                        } =>
            {
                last.count += run.count;
            }
            _ => self.runs.push(run),
        }
        match self.runs.len() >= MAX_RUNS {
            true => self.write_tables(),
            false => Ok(()),
        }
    }

    /// A table that is in the file already is read back, and its old place left unused.
    fn write_tables(&mut self) -> io::Result<()> {
        let table_of = |run: &Run| (u64::from(run.first) / ENTRIES) as usize;
        self.runs.sort_unstable_by_key(|run| run.first);
        for runs in self.runs.chunk_by(|a, b| table_of(a) == table_of(b)) {
            let l1_entry = &mut self.l1[table_of(&runs[0])];
            let mut table = match (*l1_entry & !COPIED) / CLUSTER {
                0 => vec![0; CLUSTER as usize],
                old => {
                    self.freed.push(old);
                    self.file.read(old)?
                }
            };
            for run in runs {
                let slots =
                    &mut table.as_chunks_mut().0[(u64::from(run.first) % ENTRIES) as usize..];
                for (slot, place) in slots[..run.count as usize].iter_mut().zip(run.place..) {
                    *slot = u64::to_be_bytes(match run.place {
                        0 => ZERO,
                        _ => COPIED | (u64::from(place) * CLUSTER),
                    });
                }
            }
            *l1_entry = COPIED | (self.file.append(&table)? * CLUSTER);
        }
        self.runs.clear();
        Ok(())
    }

    pub fn finish(mut self, name: &str) -> io::Result<ListedFile> {
        self.write_tables()?;
        let l1_at = self.file.count();
        for cluster in self.l1.chunks(ENTRIES as usize) {
            self.file.append(&bytes(cluster))?;
        }

        // The counts cover themselves and their table.
        let blocks_at = self.file.count();
        let total = |blocks: u64| blocks_at + blocks + blocks.div_ceil(ENTRIES);
        let mut blocks = blocks_at.div_ceil(COUNTS_PER_BLOCK);
        while blocks * COUNTS_PER_BLOCK < total(blocks) {
            blocks += 1;
        }
        self.freed.sort_unstable();
        let mut freed = self.freed.iter().peekable();
        for first in (0..blocks).map(|block| block * COUNTS_PER_BLOCK) {
            let length = (total(blocks).saturating_sub(first)).min(COUNTS_PER_BLOCK);
            let mut counts = [0, 1].repeat(length as usize);
            while let Some(cluster) = freed.next_if(|&&it| it < first + length) {
                counts[(cluster - first) as usize * 2 + 1] = 0;
            }
            self.file.append(&counts)?;
        }
        let table_at = self.file.count();
        let table = Vec::from_iter((blocks_at..table_at).map(|block| block * CLUSTER));
        let mut table = table.chunks(ENTRIES as usize).map(bytes);
        let header = Header {
            size: self.size,
            backing: self.backing,
            l1_at,
            refcount_table_at: table_at,
            refcount_table_clusters: table.len() as u32,
        };
        let last = table.next_back().unwrap_or_default();
        for cluster in table {
            self.file.append(&cluster)?;
        }
        self.file.finish(name, &header.bytes(), &last)
    }
}

fn bytes(entries: &[u64]) -> Vec<u8> {
    Vec::from_iter(entries.iter().map(|it| it.to_be_bytes())).into_flattened()
}
