//! Reading a backup's file in any order, while its checksum is made.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::path::Path;
use std::rc::Rc;

use rustix::fs::{Advice, SeekFrom};
use rustix::io::Errno;
use stent_block::is_zero;

use crate::checksum::{BLOCK, Checksum};
use crate::{CLUSTER, Error, ListedFile, manifest};

/// What is wrong with a file, in words that follow its name.
#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error("is missing")]
    Missing,
    #[error("has been cut short, to {0} of its {1} bytes")]
    Short(u64, u64),
    #[error("does not match its checksum")]
    Changed,
    /// All that it had is intact.
    #[error("has grown to {0} bytes, from {1}")]
    Longer(u64, u64),
    #[error("cannot be read: {0}")]
    Unreadable(#[from] io::Error),
    /// The work ended for a reason that is no damage.
    #[error(transparent)]
    Stopped(#[from] Error),
}

impl Fault {
    /// Sets damage apart from whatever says nothing of the file.
    pub(crate) fn sort(self, path: &Path) -> Result<Self, Error> {
        use io::ErrorKind::{InvalidInput, PermissionDenied};
        match self {
            Self::Stopped(error) => Err(error),
            Self::Unreadable(error) if error.kind() == PermissionDenied => {
                Err(Error::unreadable(path, &error))
            }
            Self::Unreadable(why) if why.kind() == InvalidInput && why.raw_os_error().is_none() => {
                Err(Error::config(format_args!(
                    "cannot decrypt {}: {why}; pass the right one with `--identity`",
                    path.display()
                )))
            }
            damage => Ok(damage),
        }
    }

    /// For work that can't go on without the file.
    pub(crate) fn into_error(self, path: &Path) -> Error {
        match self.sort(path) {
            Err(error) => error,
            Ok(Self::Unreadable(error)) if error.raw_os_error().is_some() => {
                Error::unreadable(path, &error)
            }
            Ok(damage) => Error::config(format_args!(
                "{} {damage}; copy that backup again, or use another that passes `stent verify`",
                stent_host::text::printable(&path.to_string_lossy())
            )),
        }
    }
}

/// Whether a backup's file may be a link or a device, and so lie outside the backup.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Links {
    Follow,
    Refuse,
}

/// Its clones share the file and the checksum, and each has its own position.
#[derive(Clone)]
pub(crate) struct CheckedFile {
    shared: Rc<RefCell<State>>,
    position: u64,
}

struct State {
    file: File,
    /// As listed. Nothing beyond is read.
    size: u64,
    length: u64,
    expected: Option<Checksum>,
    checksum: Checksum,
    /// A bit for each block that the checksum has, by groups of 64.
    seen: BTreeMap<u64, u64>,
    block: Vec<u8>,
    index: Option<u64>,
}

impl CheckedFile {
    /// Unless links are followed, `path` must be absolute.
    pub fn open(path: &Path, listed: &ListedFile, links: Links) -> Result<Self, Fault> {
        let is_missing = |error: &io::Error| error.kind() == io::ErrorKind::NotFound;
        let real = match path.canonicalize() {
            Err(error) if is_missing(&error) => return Err(Fault::Missing),
            real => real?,
        };
        // Opening some devices has effects of its own, so look first.
        let kind = real.metadata()?.file_type();
        if links == Links::Refuse && real != path {
            return Err(io::Error::other("it is a link, which could lead anywhere").into());
        } else if !(kind.is_file() || kind.is_block_device() && links == Links::Follow) {
            return Err(io::Error::other("it is not a regular file").into());
        }
        let mut file = manifest::open(&real)?;
        let length = file.seek(io::SeekFrom::End(0))?;
        if length < listed.bytes {
            return Err(Fault::Short(length, listed.bytes));
        }
        let state = State {
            file,
            size: listed.bytes,
            length,
            expected: listed.checksum.as_deref().and_then(Checksum::parse),
            checksum: Checksum::default(),
            seen: BTreeMap::new(),
            block: Vec::new(),
            index: None,
        };
        // The storage is what is in doubt, and not the host's cache of it.
        state.forget();
        Ok(Self {
            shared: Rc::new(state.into()),
            position: 0,
        })
    }

    pub fn size(&self) -> u64 {
        self.shared.borrow().size
    }

    /// The first block from `index` on that may hold data.
    pub fn next_data(&self, index: u64) -> io::Result<Option<u64>> {
        let state = self.shared.borrow();
        // Asking can take a round trip to a server, so not within a run of data.
        let is_in_data = state.index.is_some_and(|it| it + 1 == index) && !is_zero(&state.block);
        let seek = || rustix::fs::seek(&state.file, SeekFrom::Data(index * CLUSTER));
        let found = match (!is_in_data).then(seek) {
            Some(Ok(offset)) => index.max(offset / CLUSTER),
            Some(Err(Errno::NXIO)) => return Ok(None),
            // A block device can't tell.
            None | Some(Err(Errno::INVAL | Errno::OPNOTSUPP)) => index,
            Some(Err(error)) => return Err(error.into()),
        };
        Ok((found < state.size.div_ceil(CLUSTER)).then_some(found))
    }

    /// The last block may be short, and any beyond it is empty.
    pub fn read_block(&self, index: u64, block: &mut Vec<u8>) -> io::Result<()> {
        let mut state = self.shared.borrow_mut();
        state.load(index)?;
        block.clone_from(&state.block);
        Ok(())
    }

    /// For a block that the listed checksum doesn't cover.
    pub fn leave_out(&self, index: u64) {
        self.shared.borrow_mut().mark(index);
    }

    /// Reads what hasn't been read, and compares. `reach` is given offsets on the way.
    pub fn finish(&self, reach: impl Fn(u64) -> Result<(), Error>) -> Result<(), Fault> {
        let (expected, mut from) = (self.shared.borrow().expected, 0);
        while expected.is_some()
            && let Some(index) = self.next_data(self.first_unseen(from))?
        {
            reach(index * CLUSTER)?;
            self.shared.borrow_mut().load(index)?;
            from = index + 1;
        }
        let state = self.shared.borrow();
        state.forget();
        match expected {
            Some(expected) if expected != state.checksum => Err(Fault::Changed),
            _ if state.length > state.size => Err(Fault::Longer(state.length, state.size)),
            _ => Ok(()),
        }
    }

    fn first_unseen(&self, mut index: u64) -> u64 {
        let seen = &self.shared.borrow().seen;
        while (seen.get(&(index / 64))).is_some_and(|bits| bits >> (index % 64) & 1 != 0) {
            index += 1;
        }
        index
    }
}

impl State {
    fn forget(&self) {
        _ = rustix::fs::fadvise(&self.file, 0, None, Advice::DontNeed);
    }

    /// Whether it is new.
    fn mark(&mut self, index: u64) -> bool {
        let (bits, bit) = (self.seen.entry(index / 64).or_default(), 1 << (index % 64));
        std::mem::replace(bits, *bits | bit) & bit == 0
    }

    fn load(&mut self, index: u64) -> io::Result<()> {
        if self.index.take() != Some(index) {
            let offset = index.saturating_mul(CLUSTER).min(self.size);
            (self.block).resize(CLUSTER.min(self.size - offset) as usize, 0);
            self.file.read_exact_at(&mut self.block, offset)?;
            if !is_zero(&self.block) && self.mark(index) {
                self.checksum.add(offset, &self.block);
            }
        }
        self.index = Some(index);
        Ok(())
    }
}

impl Read for CheckedFile {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut state = self.shared.borrow_mut();
        state.load(self.position / CLUSTER)?;
        let rest = state.block.get(self.position as usize % BLOCK..);
        let count = rest.unwrap_or_default().read(buffer)?;
        self.position += count as u64;
        Ok(count)
    }
}

impl Seek for CheckedFile {
    fn seek(&mut self, to: io::SeekFrom) -> io::Result<u64> {
        let position = match to {
            io::SeekFrom::Start(offset) => Some(offset),
            io::SeekFrom::End(distance) => self.size().checked_add_signed(distance),
            io::SeekFrom::Current(distance) => self.position.checked_add_signed(distance),
        };
        self.position = position.ok_or(io::ErrorKind::UnexpectedEof)?;
        Ok(self.position)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const SIZE: u64 = (3 << 20) + 512;

    fn fault(contents: &[u8], is_sparse: bool, listed: &ListedFile, first: u64) -> Option<Fault> {
        let file = tempfile::NamedTempFile::new().unwrap();
        file.as_file().set_len(contents.len() as u64).unwrap();
        for (offset, page) in (0..).step_by(4096).zip(contents.chunks(4096)) {
            if !is_sparse || !is_zero(page) {
                file.as_file().write_all_at(page, offset).unwrap();
            }
        }
        let checked = CheckedFile::open(file.path(), listed, Links::Follow).and_then(|file| {
            for index in [first, first + 1, first] {
                file.read_block(index, &mut Vec::new())?;
            }
            file.finish(|_| Ok(()))
        });
        checked.err()
    }

    proptest! {
        #![proptest_config(stent_testkit::seeded(24))]

        #[test]
        fn every_change_is_found_and_no_layout_of_holes_is_one(
            data in prop::collection::btree_set(0..SIZE as usize, 1..6),
            other in 0..SIZE as usize,
            is_sparse: bool,
        ) {
            let (mut contents, mut checksum) = (vec![0; SIZE as usize], Checksum::default());
            data.iter().for_each(|&at| contents[at] = 7);
            checksum.add(0, &contents);
            let listed = ListedFile::new("a", SIZE, checksum);
            let first = *data.last().unwrap() as u64 / CLUSTER;
            let fault = |contents: &[u8]| fault(contents, is_sparse, &listed, first);
            prop_assert!(fault(&contents).is_none());

            let [mut zeroed, mut filled, mut moved] = [(); 3].map(|()| contents.clone());
            zeroed[*data.first().unwrap()] = 0;
            filled[other] ^= 1;
            moved[..SIZE as usize - 512].rotate_left(BLOCK);
            for changed in [zeroed, filled, moved].iter().filter(|it| **it != contents) {
                prop_assert!(matches!(fault(changed), Some(Fault::Changed)));
            }
            prop_assert!(matches!(fault(&contents[..other]), Some(Fault::Short(..))));
        }
    }
}
