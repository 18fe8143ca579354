//! Marks by which the users of a shared image see each other: shared locks on its bytes.
//!
//! They belong to the image's open file description. So the kernel removes those of a killed
//! process, but not before the last write that it had in flight has ended.

use std::io;
use std::ops::Range;

use crate::{Image, lock};

/// Above the bytes of the image's own locks.
const FIRST_BYTE: i64 = 1 << 10;

impl Image {
    /// Marks are numbers below this.
    pub const MARKS: i64 = 3 << 61;

    pub fn set_mark(&self, mark: i64) -> io::Result<()> {
        self.set_marks(mark..mark + 1)
    }

    /// The kernel keeps a range as one lock. It must not be empty.
    pub fn set_marks(&self, marks: Range<i64>) -> io::Result<()> {
        self.mark_call(libc::F_OFD_SETLK, libc::F_RDLCK, marks)
            .map(drop)
    }

    pub fn clear_marks(&self) {
        _ = self.mark_call(libc::F_OFD_SETLK, libc::F_UNLCK, 0..Self::MARKS);
    }

    /// Whether another user of the image, in any process, has set one of these marks.
    pub fn others_have_mark(&self, marks: Range<i64>) -> io::Result<bool> {
        // To the kernel, an empty range has no end.
        Ok(!marks.is_empty()
            && self.mark_call(libc::F_OFD_GETLK, libc::F_WRLCK, marks)? != libc::F_UNLCK)
    }

    fn mark_call(&self, command: i32, lock_type: i32, marks: Range<i64>) -> io::Result<i32> {
        let bytes = FIRST_BYTE + marks.start..FIRST_BYTE + marks.end;
        lock::range_call(self.raw().file(), command, lock_type, bytes)
    }
}
