//! Noticing that a file has been cut short, even if it has been extended again since.
//!
//! truncate(2) opens nothing, so no watch sees it. But it drops what lies past the new end from
//! every mapping, private copies of pages included, which neither a write nor a punched hole does.
//! So a mark in a private copy of the last page lasts for just as long as that page.

#![expect(unsafe_code, reason = "the mark is in a mapping of the file")]

use std::ffi::c_void;
use std::io::{self, Read, Write};
use std::num::NonZero;
use std::os::fd::AsRawFd;
use std::ptr;

use rustix::fs;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use stent_block::Image;
use uuid::Uuid;

const PAGE: u64 = 4096;

type Mark = [u8; 16];

/// Only system calls touch the page, as they fail where a load or a store would raise SIGBUS.
pub(super) struct Canary {
    page: *mut c_void,
    mark: Mark,
    length: u64,
}

// SAFETY: it owns its mapping.
unsafe impl Send for Canary {}

impl Canary {
    /// Gives `None` for what isn't a written file, or can't be mapped.
    pub fn of(image: &Image) -> Option<Self> {
        (!image.is_read_only() && !image.is_device()).then(|| Self::new(image).ok())?
    }

    fn new(image: &Image) -> io::Result<Self> {
        let (file, length) = (image.descriptor(), length_of(image)?);
        let offset = length.saturating_sub(1) / PAGE * PAGE;
        let (access, size) = (ProtFlags::READ | ProtFlags::WRITE, PAGE as usize);
        // SAFETY: the kernel chooses the address, and nothing reaches the file from the mapping.
        let page = unsafe {
            mm::mmap(
                ptr::null_mut(),
                size,
                access,
                MapFlags::PRIVATE,
                file,
                offset,
            )
        }?;
        let mark = Uuid::new_v4().into_bytes();
        let this = Self { page, mark, length };
        // SAFETY: the advice changes no contents. It spares the disk a read of the pages around.
        unsafe { mm::madvise(page, size, Advice::Random) }?;
        let (reader, mut writer) = io::pipe()?;
        writer.write_all(&mark)?;
        // SAFETY: the page is this mapping's, and nothing borrows it.
        check_copy(unsafe { libc::read(reader.as_raw_fd(), page, size_of::<Mark>()) })?;
        // Direct I/O is quickest while the file has no page in the cache.
        _ = fs::fadvise(file, offset, NonZero::new(PAGE), fs::Advice::DontNeed);
        Ok(this)
    }

    pub fn check(&self, image: &Image) -> Result<(), String> {
        let is_long_enough = length_of(image).is_ok_and(|length| length >= self.length);
        match is_long_enough && self.read().is_ok_and(|mark| mark == self.mark) {
            true => Ok(()),
            false => Err(format!(
                "another program has cut {} short",
                image.path().display()
            )),
        }
    }

    fn read(&self) -> io::Result<Mark> {
        let ((mut reader, writer), mut mark) = (io::pipe()?, Mark::default());
        // SAFETY: the page is this mapping's.
        check_copy(unsafe { libc::write(writer.as_raw_fd(), self.page, size_of::<Mark>()) })?;
        reader.read_exact(&mut mark).map(|()| mark)
    }
}

impl Drop for Canary {
    fn drop(&mut self) {
        // SAFETY: nothing borrows the mapping.
        _ = unsafe { mm::munmap(self.page, PAGE as usize) };
    }
}

fn length_of(image: &Image) -> io::Result<u64> {
    Ok(fs::fstat(image.descriptor())?.st_size.cast_unsigned())
}

fn check_copy(count: isize) -> io::Result<()> {
    let is_whole = count == size_of::<Mark>().cast_signed();
    is_whole.then_some(()).ok_or_else(io::Error::last_os_error)
}
