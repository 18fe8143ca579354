//! Copying a file with its holes, or sharing its blocks where the file system can.

use std::fs::File;
use std::io::{self, Read, Seek};

use rustix::fs::{SeekFrom, ioctl_ficlone, seek};
use rustix::io::Errno;

/// How much is copied between reports.
const PIECE: u64 = 64 << 20;

/// `advance` is told of each further part of the file's length, and may end the work. It moves both
/// files' positions.
pub(super) fn copy(
    mut source: &File,
    mut target: &File,
    mut advance: impl FnMut(u64) -> io::Result<()>,
) -> io::Result<()> {
    let length = source.metadata()?.len();
    if ioctl_ficlone(target, source).is_ok() {
        return advance(length);
    }
    target.set_len(length)?;
    let (mut done, mut data_end) = (0, 0);
    while done < length {
        let mut start = done;
        // Finding where data ends can take the host as long as the data is.
        if start >= data_end {
            start = match seek(source, SeekFrom::Data(done)) {
                Err(Errno::NXIO) => break,
                found => found?,
            };
            data_end = seek(source, SeekFrom::Hole(start))?;
        }
        let count = (data_end - start).min(PIECE);
        source.seek(io::SeekFrom::Start(start))?;
        target.seek(io::SeekFrom::Start(start))?;
        if io::copy(&mut source.take(count), &mut target)? != count {
            return Err(io::Error::other("the original has become shorter"));
        }
        advance(start + count - done)?;
        done = start + count;
    }
    advance(length.saturating_sub(done))
}
