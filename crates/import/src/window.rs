//! An open file of a source, which may be part of an archive.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

#[derive(Debug)]
pub struct Window {
    pub file: File,
    /// Without one, it is the whole file.
    pub range: Option<Range<u64>>,
    /// For a member of an archive, that is taken for a directory.
    pub path: PathBuf,
}

impl Window {
    /// A pipe would never end, or never start.
    pub(crate) fn open(path: &Path) -> io::Result<Self> {
        let kind = path.metadata()?.file_type();
        if !kind.is_file() && !kind.is_block_device() {
            return Err(io::Error::other("it is not a file"));
        }
        let file = (File::options().read(true).custom_flags(libc::O_NONBLOCK)).open(path)?;
        let (range, path) = (None, path.into());
        Ok(Self { file, range, path })
    }

    /// Its limit is the length.
    pub fn reader(mut self) -> io::Result<io::Take<File>> {
        let range = match self.range {
            Some(range) => range,
            None => 0..self.file.seek(SeekFrom::End(0))?,
        };
        self.file.seek(SeekFrom::Start(range.start))?;
        Ok(self.file.take(range.end - range.start))
    }

    pub fn read_at_most(self, limit: u64) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.reader()?.take(limit).read_to_end(&mut bytes)?;
        Ok(bytes)
    }
}
