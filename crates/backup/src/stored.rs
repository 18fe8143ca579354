//! Writing a backup's files: private, sparse, checksummed and durable.

use std::fs::{File, Metadata, Permissions};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::Path;
use std::time::Instant;

use rustix::fs::Advice;
use stent_block::data_runs;

use crate::checksum::{BLOCK, Checksum};
use crate::encryption::Chunks;
use crate::{CLUSTER, ListedFile, Recipients};

/// Dirty pages are written out at this interval, so that the progress is true, and a slow
/// destination is not taken for one that hangs.
const SYNC_INTERVAL: usize = 32 << 20;
/// The least, on storage that a guest is using. Its requests wait for each sync to end.
const SHORT_SYNC_INTERVAL: usize = 1 << 20;
/// Appended bytes are written this many at a time.
const BATCH: usize = 1 << 20;

pub(crate) fn sync_directory(directory: &Path) -> io::Result<()> {
    File::open(directory)?.sync_all()
}

/// A new file, which is written in whole blocks, each of them once.
pub(crate) struct NewFile {
    file: File,
    checksum: Checksum,
    unsynced: usize,
    /// When the next short interval may end, if it has those.
    early_sync: Option<Instant>,
}

impl NewFile {
    pub fn create(path: &Path, length: u64) -> io::Result<Self> {
        let mut options = File::options();
        options.read(true).write(true).create_new(true).mode(0o600);
        let file = options.open(path)?;
        if length > 0 {
            file.set_len(length)?;
        }
        Ok(Self {
            file,
            checksum: Checksum::default(),
            unsynced: 0,
            early_sync: None,
        })
    }

    /// Has it sync little and often, or not.
    pub fn beside_a_guest(mut self, is_so: bool) -> Self {
        self.early_sync = is_so.then(Instant::now);
        self
    }

    /// Gives it the owner and the mode of another file, as far as this user may.
    pub fn imitate(&self, model: &Metadata) {
        _ = fchown(&self.file, Some(model.uid()), Some(model.gid()));
        _ = (self.file).set_permissions(Permissions::from_mode(model.mode() & 0o666 | 0o600));
    }

    pub fn write(&mut self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.checksum.add(offset, bytes);
        for run in data_runs(bytes) {
            (self.file).write_all_at(&bytes[run.clone()], offset + run.start as u64)?;
            self.unsynced += run.len();
        }
        let interval = match self.early_sync {
            Some(time) if time <= Instant::now() => SHORT_SYNC_INTERVAL,
            _ => SYNC_INTERVAL,
        };
        match self.unsynced >= interval {
            true => self.sync(),
            false => Ok(()),
        }
    }

    fn sync(&mut self) -> io::Result<()> {
        let start = Instant::now();
        self.file.sync_data()?;
        // Where even a small sync is slow, it gathers more for each, or it would never end.
        self.early_sync = (self.early_sync).map(|_| Instant::now() + start.elapsed() / 4);
        self.unsynced = 0;
        // Nobody is about to read it, and others need the host's memory.
        _ = rustix::fs::fadvise(&self.file, 0, None, Advice::DontNeed);
        Ok(())
    }

    /// Makes it durable, and gives its entry in a manifest.
    pub fn finish(mut self, name: &str, length: u64) -> io::Result<ListedFile> {
        if self.file.metadata()?.len() < length {
            self.file.set_len(length)?;
        }
        self.sync()?;
        Ok(ListedFile::new(name, length, self.checksum))
    }
}

/// A new file of clusters, plain or encrypted. The first is written last, and the others in order.
pub(crate) struct ClusterFile {
    file: NewFile,
    chunks: Option<Chunks>,
    /// The bytes from `written` on.
    pending: Vec<u8>,
    written: u64,
    /// The blocks that the first cluster lies in, which wait for it.
    head: Vec<u8>,
    count: u64,
    cluster: Vec<u8>,
}

impl ClusterFile {
    const HEAD: usize = 2 * BLOCK;

    /// `file` is empty.
    pub fn new(file: NewFile, recipients: Option<&Recipients>) -> io::Result<Self> {
        let (chunks, header) = recipients.map(Chunks::new).transpose()?.unzip();
        let mut this = Self {
            file,
            chunks,
            pending: header.unwrap_or_default(),
            written: 0,
            head: Vec::new(),
            count: 1,
            cluster: Vec::new(),
        };
        this.pending.resize(this.offset(1) as usize, 0);
        Ok(this)
    }

    fn offset(&self, index: u64) -> u64 {
        (self.chunks.as_ref()).map_or(index * CLUSTER, |it| it.offset(index))
    }

    /// The index that the next cluster gets.
    pub fn count(&self) -> u64 {
        self.count
    }

    fn prepare(&mut self, index: u64, is_last: bool, bytes: &[u8]) {
        self.cluster.clear();
        self.cluster.extend_from_slice(bytes);
        self.cluster.extend_from_slice(&[0; BLOCK][bytes.len()..]);
        if let Some(chunks) = &self.chunks {
            chunks.seal(index, is_last, &mut self.cluster);
        }
    }

    /// Pads `bytes` to a cluster, and returns its index.
    pub fn append(&mut self, bytes: &[u8]) -> io::Result<u64> {
        self.add(bytes, false);
        if self.pending.len() >= BATCH {
            self.write_pending(self.pending.len() / BLOCK * BLOCK)?;
        }
        Ok(self.count - 1)
    }

    fn add(&mut self, bytes: &[u8], is_last: bool) {
        self.prepare(self.count, is_last, bytes);
        self.pending.extend_from_slice(&self.cluster);
        self.count += 1;
    }

    fn write_pending(&mut self, length: usize) -> io::Result<()> {
        let kept = if self.written == 0 { Self::HEAD } else { 0 };
        self.head.extend_from_slice(&self.pending[..kept]);
        (self.file).write(self.written + kept as u64, &self.pending[kept..length])?;
        self.pending.drain(..length);
        self.written += length as u64;
        Ok(())
    }

    /// A cluster that was appended.
    pub fn read(&self, index: u64) -> io::Result<Vec<u8>> {
        let size = (self.chunks.as_ref()).map_or(BLOCK, |_| Chunks::SEALED_SIZE);
        let (start, mut bytes) = (self.offset(index), vec![0; size]);
        let mut done = 0;
        // The file ends early if its last bytes are zeros.
        while let count @ 1.. = (self.file.file).read_at(&mut bytes[done..], start + done as u64)? {
            done += count;
        }
        for (offset, held) in [(0, &self.head), (self.written, &self.pending)] {
            let from = start.max(offset);
            let to = (start + size as u64).min(offset + held.len() as u64);
            if from < to {
                bytes[(from - start) as usize..(to - start) as usize]
                    .copy_from_slice(&held[(from - offset) as usize..(to - offset) as usize]);
            }
        }
        if let Some(chunks) = &self.chunks {
            chunks.open(index, &mut bytes)?;
        }
        Ok(bytes)
    }

    pub fn finish(mut self, name: &str, first: &[u8], last: &[u8]) -> io::Result<ListedFile> {
        self.add(last, true);
        self.write_pending(self.pending.len())?;
        self.prepare(0, false, first);
        let start = self.offset(0) as usize;
        self.head[start..][..self.cluster.len()].copy_from_slice(&self.cluster);
        self.file.write(0, &self.head)?;
        self.file.finish(name, self.written)
    }
}
