//! An OVA, which is a tar archive. Only its headers are read here, and nothing is unpacked.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Component, Path, PathBuf};

use tar::EntryType;

use crate::{Refusal, Window, extension};

/// Enough for 32,768 members. It also bounds a long name, which is read whole.
const MAX_HEADER_BYTES: u64 = 16 << 20;

pub struct Archive {
    path: PathBuf,
    /// Links and sparse files have no range.
    members: BTreeMap<PathBuf, Option<Range<u64>>>,
}

impl Archive {
    pub fn index(Window { mut file, path, .. }: Window) -> Result<Self, Refusal> {
        let members = list(&mut file, &path).map_err(|error| {
            Refusal::new(format_args!(
                "is not a whole, uncompressed tar archive, as an OVA is ({}); download it again, \
                 or unpack it and name its .ovf",
                stent_host::text::shorten(&error.to_string(), 200)
            ))
        })?;
        Ok(Self { path, members })
    }

    fn members_in(&self, kind: &str) -> impl Iterator<Item = &PathBuf> {
        // macOS's tar adds a hidden twin of each file.
        let is_shown = |it: &&PathBuf| {
            !it.file_name()
                .unwrap_or_default()
                .as_encoded_bytes()
                .starts_with(b"._")
        };
        self.members
            .keys()
            .filter(is_shown)
            .filter(move |it| extension(it) == kind)
    }

    /// Whatever its name, as an OVF is often renamed without it.
    pub fn manifest(&self) -> Option<PathBuf> {
        self.members_in("mf").next().cloned()
    }

    pub fn descriptor(&self) -> Result<PathBuf, Refusal> {
        let mut all = self.members_in("ovf");
        match (all.next(), all.next()) {
            (Some(only), None) => Ok(only.clone()),
            (None, _) => Err(Refusal::new(
                "holds no .ovf, so it is no OVA; export the VM again",
            )),
            _ => Err(Refusal::new(
                "holds more than one .ovf; unpack it, and name one of them",
            )),
        }
    }

    /// `name` starts at the member `by`.
    pub fn find(&self, by: &Path, name: &str) -> io::Result<Window> {
        self.open(&within(by.parent().unwrap_or(by), name.as_ref()))
    }

    pub fn open(&self, path: &Path) -> io::Result<Window> {
        match self.members.get(path) {
            Some(Some(range)) => Ok(Window {
                range: Some(range.clone()),
                path: path.into(),
                ..Window::open(&self.path)?
            }),
            Some(None) => Err(io::Error::other(
                "it is a link or a sparse file in the archive; pack the OVA again with `tar \
                 --format=ustar -h`",
            )),
            None => Err(io::Error::new(
                io::ErrorKind::NotFound,
                "it is not in the archive, and an OVA can name no other file; export the VM again",
            )),
        }
    }
}

/// What is in `name` besides plain names is dropped, as only the archive's own members are found.
fn within(directory: &Path, name: &Path) -> PathBuf {
    let steps = name
        .components()
        .filter(|it| matches!(it, Component::Normal(_)));
    directory.components().chain(steps).collect()
}

fn list(file: &mut File, path: &Path) -> io::Result<BTreeMap<PathBuf, Option<Range<u64>>>> {
    let length = file.seek(SeekFrom::End(0))?;
    file.rewind()?;
    let mut archive = tar::Archive::new(Headers(file.take(MAX_HEADER_BYTES)));
    let mut members = BTreeMap::new();
    for entry in archive.entries_with_seek()? {
        let entry = entry?;
        let start = entry.raw_file_position();
        let range = match entry.header().entry_type() {
            EntryType::Regular | EntryType::Continuous => {
                Some(start..start.saturating_add(entry.size()))
            }
            EntryType::Directory | EntryType::XGlobalHeader => continue,
            _ => None,
        };
        if range.as_ref().is_some_and(|it| it.end > length) {
            return Err(io::Error::other("it is cut short"));
        }
        if members
            .insert(within(path, &entry.path()?), range)
            .is_some()
        {
            return Err(io::Error::other("two of its files have one name"));
        }
    }
    Ok(members)
}

/// Counts what is read, and not what is passed over.
struct Headers<'a>(io::Take<&'a mut File>);

impl Read for Headers<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.0.limit() {
            0 => Err(io::Error::other(
                "it has too many files, or too long a name",
            )),
            _ => self.0.read(buffer),
        }
    }
}

impl Seek for Headers<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.0.get_mut().seek(to)
    }
}
