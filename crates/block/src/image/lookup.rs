//! Finding the files that an image names. A stranger's image could name any file of the host.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use super::file;
use crate::host::Host;
use crate::{OpenErrorKind, OpenOptions};

/// An open file, or a part of one, such as a member of a tar archive.
#[derive(Debug)]
pub struct Window {
    /// It gets a reader's lock, and its position is moved.
    pub file: File,
    /// Without one, all of the file.
    pub range: Option<Range<u64>>,
    /// What to call it. It is never opened.
    pub path: PathBuf,
}

/// Opens the files that an image names, or refuses to.
pub trait Lookup {
    /// Finds `name`, as the file at `by` writes it. A parent that is not found so is asked for with
    /// `/` for `\`, and then without its directory. An error other than
    /// [`NotFound`](io::ErrorKind::NotFound) is a refusal, which should give its cause and remedy.
    fn find(&mut self, by: &Path, name: &Path) -> io::Result<Window>;
}

impl<F: FnMut(&Path, &Path) -> io::Result<Window>> Lookup for F {
    fn find(&mut self, by: &Path, name: &Path) -> io::Result<Window> {
        self(by, name)
    }
}

/// A file that is about to be used.
pub(crate) struct Location {
    pub path: PathBuf,
    /// Without one, the path is opened.
    pub file: Option<File>,
    pub range: Option<Range<u64>>,
}

/// The device, the inode and the window's start.
pub(super) type Identity = (u64, u64, u64);

impl From<Window> for Location {
    fn from(Window { file, range, path }: Window) -> Self {
        let file = Some(file);
        Self { path, file, range }
    }
}

impl Location {
    pub fn new(path: impl Into<PathBuf>, file: Option<File>) -> Self {
        let (path, range) = (path.into(), None);
        Self { path, file, range }
    }

    /// Without a `lookup`, an image that is not trusted gets only the plain files beside it.
    pub(super) fn find(
        lookup: Option<&mut (dyn Lookup + '_)>,
        by: &Path,
        name: &Path,
        is_trusted: bool,
    ) -> Result<Self, OpenErrorKind> {
        if let Some(lookup) = lookup {
            return match lookup.find(by, name) {
                Ok(window) => Ok(window.into()),
                Err(error) if error.kind() == io::ErrorKind::NotFound => {
                    Err(OpenErrorKind::Missing)
                }
                Err(refusal) => Err(OpenErrorKind::Refused(refusal)),
            };
        }
        let mut steps = name.components().filter(|step| *step != Component::CurDir);
        let is_beside = matches!(
            (steps.next(), steps.next()),
            (Some(Component::Normal(_)), None)
        );
        let path = by.with_file_name("").join(name);
        // What lies beside a guest's device is the host's other devices.
        let is_special = || path.symlink_metadata().is_ok_and(|it| !it.is_file());
        if !is_trusted && (!is_beside || is_special()) {
            return Err(OpenErrorKind::BackingNotAllowed(name.into()));
        }
        Ok(Self::new(path, None))
    }

    pub(super) fn identity(&self) -> Option<Identity> {
        let metadata = (self.file.as_ref()).map_or_else(|| self.path.metadata(), File::metadata);
        let start = self.range.as_ref().map_or(0, |range| range.start);
        metadata.ok().map(|it| (it.dev(), it.ino(), start))
    }

    pub fn open(self, options: &OpenOptions) -> Result<(Host, PathBuf), OpenErrorKind> {
        let mut raw = match self.file {
            Some(file) => file::adopt(file, options)?,
            None => file::open(&self.path, options)?,
        };
        if let Some(range) = self.range {
            let (size, needed) = (raw.length(), range.end);
            if size < needed {
                return Err(OpenErrorKind::Truncated { size, needed });
            } else if range.is_empty() {
                return Err(OpenErrorKind::Empty);
            }
            raw.narrow_to(range);
        }
        Ok((Host::new(raw), self.path))
    }
}

/// The ways to ask for a file that has these names, which may be Windows's. Only one whose identity
/// will be checked may have `moved` to the naming file's directory.
pub(super) fn spellings(names: &[PathBuf], moved: bool) -> Vec<PathBuf> {
    let with_slashes = |name: &PathBuf| {
        let bytes = name.as_os_str().as_bytes().iter();
        let bytes = bytes.map(|&byte| if byte == b'\\' { b'/' } else { byte });
        PathBuf::from(OsString::from_vec(bytes.collect()))
    };
    let paths = Vec::from_iter(names.iter().map(with_slashes));
    let alone = (paths.iter().filter(|_| moved)).filter_map(|path| path.file_name().map(Path::new));
    let mut all = Vec::new();
    for name in names.iter().chain(&paths).map(AsRef::as_ref).chain(alone) {
        if !all.iter().any(|known| known == name) {
            all.push(name.to_owned());
        }
    }
    all
}
