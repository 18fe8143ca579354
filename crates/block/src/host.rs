//! The host's file or device as a format uses it. Every change that a format makes passes through
//! here, which is where the crash tests watch and fail them.

use std::io::{self, Seek};
use std::ops::Range;
use std::sync::Arc;

use parking_lot::{Mutex, RwLock};
use rustix::fs::SeekFrom;
use rustix::io::Errno;
use zerocopy::{FromBytes, IntoBytes};

use crate::memory::{Sink, Source, run_bare};
use crate::mirror::Tap;
use crate::raw::RawFile;
use crate::{Extent, OpenErrorKind, Operation, SECTOR_SIZE};

#[derive(Debug)]
pub(crate) struct Host {
    pub raw: RawFile,
    pub tap: Tap,
    /// What a log says that the file holds, until that has been written in place.
    patches: RwLock<Arc<[Patch]>>,
    /// Held to change the recorded length.
    resizing: Mutex<()>,
    #[cfg(test)]
    pub spy: crate::tests::Spy,
}

#[derive(Debug)]
pub(crate) struct Patch {
    pub range: Range<u64>,
    /// Without any, the range holds zeros.
    pub bytes: Option<Vec<u8>>,
}

impl Host {
    pub fn new(raw: RawFile) -> Self {
        Self {
            raw,
            tap: Tap::default(),
            patches: RwLock::default(),
            resizing: Mutex::default(),
            #[cfg(test)]
            spy: crate::tests::Spy::default(),
        }
    }

    pub fn length(&self) -> u64 {
        self.raw.length()
    }

    /// Asks the kernel for the length. Nothing else uses the descriptor's position.
    pub fn measure(&self) -> io::Result<u64> {
        self.raw.file().seek(io::SeekFrom::End(0))
    }

    /// Fails unless the file has `length` bytes at `offset`.
    pub fn require(&self, offset: u64, length: u64) -> Result<(), OpenErrorKind> {
        let (size, needed) = (self.length(), offset.saturating_add(length));
        if size < needed {
            return Err(OpenErrorKind::Truncated { size, needed });
        }
        Ok(())
    }

    /// What lies past the end of the file reads as zeros.
    pub fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        let patches = self.patches.read().clone();
        if offset < self.length() {
            self.raw.read_bytes(offset, buffer)?;
        } else {
            buffer.fill(0);
        }
        for Patch { range, bytes } in patches.iter() {
            let start = range.start.max(offset);
            let end = range.end.min(offset.saturating_add(buffer.len() as u64));
            if start < end {
                let target = &mut buffer[(start - offset) as usize..(end - offset) as usize];
                match bytes {
                    Some(bytes) => target
                        .copy_from_slice(&bytes[(start - range.start) as usize..][..target.len()]),
                    None => target.fill(0),
                }
            }
        }
        Ok(())
    }

    pub fn read_value<T: FromBytes + IntoBytes>(&self, offset: u64) -> io::Result<T> {
        let mut value = T::new_zeroed();
        self.read(offset, value.as_mut_bytes())?;
        Ok(value)
    }

    /// The caller bounds `count`.
    pub fn read_list<T: Clone + FromBytes + IntoBytes>(
        &self,
        offset: u64,
        count: u64,
    ) -> io::Result<Vec<T>> {
        let mut list = vec![T::new_zeroed(); count as usize];
        self.read(offset, list.as_mut_slice().as_mut_bytes())?;
        Ok(list)
    }

    pub fn read_into(&self, offset: u64, sink: Sink<'_>) -> io::Result<()> {
        if self.is_patched(offset..offset + sink.length()) {
            let bytes = self.read_list(offset, sink.length())?;
            sink.copy_from(&bytes);
            return Ok(());
        }
        sink.read_from(&self.raw, offset)
    }

    /// The data or the hole at `offset`, for up to `length` bytes.
    pub fn extent(&self, offset: u64, length: u64) -> io::Result<Extent> {
        let (file, end) = (self.raw.file(), offset + length);
        let start = self.raw.start();
        let seek = |to| rustix::fs::seek(file, to).map(|found| found - start);
        let (allocated, next) = match seek(SeekFrom::Data(start.saturating_add(offset))) {
            _ if self.is_patched(offset..end) => (true, end),
            Ok(data) if data >= offset + SECTOR_SIZE => (false, data - data % SECTOR_SIZE),
            Ok(data) => (true, seek(SeekFrom::Hole(start + data))?),
            Err(Errno::NXIO) => (false, end),
            // A block device can't tell.
            Err(Errno::INVAL | Errno::OPNOTSUPP) => (true, end),
            Err(error) => return Err(error.into()),
        };
        // A hole may have been punched between the two looks.
        let next = next.max(offset + 1).next_multiple_of(SECTOR_SIZE);
        Ok(Extent {
            length: next.min(end) - offset,
            allocated,
        })
    }

    /// This may lengthen the file.
    pub fn write<'a>(&self, offset: u64, data: impl Into<Source<'a>>) -> io::Result<()> {
        let data = data.into();
        self.change(offset..offset + data.length(), || {
            data.write_to(&self.raw, offset)
        })
    }

    /// Makes a range of the file read as zeros; with `unmap`, by freeing it if the host can.
    pub fn zero(&self, range: Range<u64>, unmap: bool) -> io::Result<()> {
        let range = range.start..range.end.min(self.length());
        let operation = Operation::WriteZeroes {
            range: range.clone(),
            unmap,
            fua: false,
        };
        self.change(range, || run_bare(&self.raw, &operation))
    }

    /// Frees a range of the file if the host can.
    pub fn discard(&self, range: Range<u64>) -> io::Result<()> {
        let range = range.start..range.end.min(self.length());
        let ranges = vec![range.clone()];
        self.change(range, || {
            run_bare(&self.raw, &Operation::Discard { ranges })
        })
    }

    fn change(&self, range: Range<u64>, action: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        if range.is_empty() {
            return Ok(());
        }
        #[cfg(test)]
        let action = || self.spy.write(self.raw.file(), &range, action);
        action()?;
        if range.end > self.length() {
            let _resizing = self.resizing.lock();
            self.raw.set_length(self.length().max(range.end));
        }
        Ok(())
    }

    /// Makes sure of `length` bytes. A device that is too small is full, until it is extended.
    pub fn extend(&self, length: u64) -> io::Result<()> {
        if length <= self.length() {
            Ok(())
        } else if self.raw.is_device() {
            self.raw.set_length(self.measure()?);
            (length <= self.length())
                .then_some(())
                .ok_or(Errno::NOSPC.into())
        } else {
            self.set_length(length)
        }
    }

    pub fn set_length(&self, length: u64) -> io::Result<()> {
        let _resizing = self.resizing.lock();
        #[cfg(test)]
        self.spy.resize(length)?;
        self.raw.file().set_len(length)?;
        self.raw.set_length(length);
        Ok(())
    }

    pub fn sync(&self) -> io::Result<()> {
        #[cfg(test)]
        self.spy.sync()?;
        run_bare(&self.raw, &Operation::Flush)
    }

    /// Later patches win over earlier ones.
    pub fn set_patches(&self, patches: Vec<Patch>) {
        *self.patches.write() = patches.into();
    }

    pub fn is_patched(&self, range: Range<u64>) -> bool {
        let patches = self.patches.read();
        (patches.iter()).any(|patch| patch.range.start < range.end && range.start < patch.range.end)
    }

    /// Writes the patches in place, durably.
    pub fn apply_patches(&self) -> io::Result<()> {
        let patches = self.patches.read().clone();
        for Patch { range, bytes } in patches.iter() {
            match bytes {
                Some(bytes) => self.write(range.start, &bytes[..])?,
                None => self.zero(range.clone(), true)?,
            }
        }
        self.sync()?;
        self.set_patches(Vec::new());
        Ok(())
    }
}

pub fn is_zero(bytes: &[u8]) -> bool {
    const ZEROS: &[u8] = &[0; 4096];
    (bytes.chunks(ZEROS.len())).all(|chunk| chunk == &ZEROS[..chunk.len()])
}

/// The parts of `bytes` that are not zeros.
pub fn data_runs(bytes: &[u8]) -> Vec<Range<usize>> {
    /// The shortest run of zeros that is left out: a host's page.
    const GRAIN: usize = 4096;
    let mut runs: Vec<Range<usize>> = Vec::new();
    for (start, grain) in (0..).step_by(GRAIN).zip(bytes.chunks(GRAIN)) {
        match runs.last_mut() {
            _ if is_zero(grain) => {}
            Some(run) if run.end == start => run.end += grain.len(),
            _ => runs.push(start..start + grain.len()),
        }
    }
    runs
}
