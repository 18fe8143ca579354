//! The one file that every contestant reads and writes.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::PathBuf;

use rustix::fs::{Advice, fadvise};

use crate::cases::Case;
use crate::load::{AREA, WORD, stored_word};

const CHUNK: u64 = 1 << 20;

pub struct Image {
    pub path: PathBuf,
    file: File,
}

impl Image {
    pub fn create(path: PathBuf) -> Self {
        let mut file = File::create_new(&path).unwrap();
        let mut chunk = vec![[0; WORD as usize]; (CHUNK / WORD) as usize];
        for start in (0..2 * AREA).step_by(CHUNK as usize) {
            for (word, offset) in chunk.iter_mut().zip((start..).step_by(WORD as usize)) {
                *word = stored_word(offset).to_le_bytes();
            }
            file.write_all(chunk.as_flattened()).unwrap();
        }
        Self { path, file }
    }

    pub fn open(&self, direct: bool) -> File {
        let flags = if direct { libc::O_DIRECT } else { 0 };
        let mut options = File::options();
        options.read(true).write(true).custom_flags(flags);
        options.open(&self.path).unwrap()
    }

    /// Leaves the whole file in the page cache or, for direct I/O, none of it.
    pub fn prepare(&self, direct: bool) {
        if direct {
            self.file.sync_data().unwrap();
            self.evict();
        } else {
            io::copy(&mut self.open(false), &mut io::sink()).unwrap();
        }
    }

    fn evict(&self) {
        fadvise(&self.file, 0, None, Advice::DontNeed).unwrap();
    }

    /// Compares every word of the last write or, if `thorough`, of them all.
    pub fn check_writes(&self, case: &Case, seed: u64, count: u64, thorough: bool) {
        let load = &case.load;
        let checked = if thorough { AREA / load.size } else { 1 };
        let mut words = vec![[0; WORD as usize]; (load.size / WORD) as usize];
        for number in count.saturating_sub(checked)..count {
            let offset = load.offset(seed, number);
            let bytes = words.as_flattened_mut();
            self.file.read_exact_at(bytes, offset).unwrap();
            for (&word, at) in words.iter().zip((0..).step_by(WORD as usize)) {
                let expected = load.written_word(seed, offset, at);
                assert_eq!(u64::from_le_bytes(word), expected, "at {offset}+{at}");
            }
        }
        if case.direct {
            self.evict();
        }
    }
}
