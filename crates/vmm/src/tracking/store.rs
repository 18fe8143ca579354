//! A disk's tracking files, in `tracking/disk-SERIAL` of the VM's directory.
//!
//! Each has a heading, a body and the CRC-32 of both. `state` is there only while no guest can write
//! to the disk. A file of changes never changes, so two VMs that share the directory can both use it.

use std::collections::HashMap;
use std::fmt::Write as _;
use std::fs::{self, File, Metadata};
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, fchown};
use std::path::Path;

use stent_block::DirtyMap;
use uuid::Uuid;

use crate::files::path_of;

pub(super) const DIRECTORY: &str = "tracking";
const STATE: &str = "state";
const CHANGES: &str = ".changes";
const DRAFT: &str = ".draft-";

const MAGIC: [u8; 12] = *b"stent track\n";
const VERSION: u32 = 1;
/// The magic, the version, and the file's id, which is 0 for the state.
const HEADING: usize = 32;
/// The fullest map of the largest disk takes 42 MiB.
pub(super) const CHANGES_LIMIT: u64 = 48 << 20;
const STATE_LIMIT: u64 = 1 << 20;

pub(super) enum TrackingStore {
    Directory(File),
    /// For a VM that has no directory.
    Memory(HashMap<u128, Vec<u8>>),
}

impl TrackingStore {
    /// Gives `None` for a disk that has never been tracked in the VM's `directory`.
    pub fn find(directory: &Path, serial: &str) -> io::Result<Option<Self>> {
        let all = open_directory(&directory.join(DIRECTORY));
        match all.and_then(|all| open_directory(&path_of(&all).join(name_of(serial)))) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            other => other.map(|it| Some(Self::Directory(it))),
        }
    }

    pub fn make(directory: Option<&Path>, serial: &str) -> io::Result<Self> {
        let Some(directory) = directory else {
            return Ok(Self::Memory(HashMap::new()));
        };
        let all = make_directory(&File::open(directory)?, DIRECTORY)?;
        make_directory(&all, &name_of(serial)).map(Self::Directory)
    }

    /// Gives its body, and the file's own metadata.
    pub fn read_state(&self) -> io::Result<(Vec<u8>, Metadata)> {
        let Self::Directory(directory) = self else {
            return Err(io::ErrorKind::NotFound.into());
        };
        let (file, metadata) = open_file(&path_of(directory).join(STATE))?;
        Ok((unpack_state(file, metadata.len())?, metadata))
    }

    /// `body` learns what file it is for.
    pub fn write_state(&self, body: impl FnOnce(&Metadata) -> Vec<u8>) -> io::Result<()> {
        let Self::Directory(directory) = self else {
            return Ok(());
        };
        publish(directory, STATE, |file| {
            let body = body(&file.metadata()?);
            pack(file, 0, |to| to.write_all(&body))
        })
    }

    pub fn remove_state(&self) -> io::Result<()> {
        let Self::Directory(directory) = self else {
            return Ok(());
        };
        match fs::remove_file(path_of(directory).join(STATE)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            other => other.and_then(|()| directory.sync_all()),
        }
    }

    pub fn add_changes(&self, id: u128, map: &mut DirtyMap) -> io::Result<()> {
        let (from, length) = self.open_changes(id)?;
        unpack_changes(from, length, id, map)
    }

    /// Gives the new file's id.
    pub fn write_changes(&mut self, map: &DirtyMap) -> io::Result<u128> {
        let id = Uuid::new_v4().as_u128();
        self.put(id, |to| pack(to, id, |mut to| map.write_to(&mut to)))?;
        Ok(id)
    }

    /// A file of changes as it is stored.
    pub fn export(&self, id: u128) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        let (from, _) = self.open_changes(id)?;
        from.take(CHANGES_LIMIT).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    /// The other half of [`Self::export`]. The bytes are checked when they are needed.
    pub fn import(&mut self, id: u128, bytes: &[u8]) -> io::Result<()> {
        match self.export(id).is_ok_and(|own| own == bytes) {
            true => Ok(()),
            false => self.put(id, |to| to.write_all(bytes)),
        }
    }

    /// Removes every file of changes but those that are `kept`.
    pub fn sweep(&mut self, kept: impl Iterator<Item = u128>) {
        let kept = Vec::from_iter(kept);
        match self {
            Self::Memory(files) => files.retain(|id, _| kept.contains(id)),
            Self::Directory(directory) => {
                let kept = Vec::from_iter(kept.into_iter().map(changes_name));
                let entries = fs::read_dir(path_of(directory)).into_iter();
                for entry in entries.flatten().flatten() {
                    let name = entry.file_name().to_string_lossy().into_owned();
                    if name.starts_with(DRAFT) || name.ends_with(CHANGES) && !kept.contains(&name) {
                        _ = fs::remove_file(entry.path());
                    }
                }
            }
        }
    }

    fn open_changes(&self, id: u128) -> io::Result<(Box<dyn Read + '_>, u64)> {
        match self {
            Self::Directory(directory) => {
                let (file, metadata) = open_file(&path_of(directory).join(changes_name(id)))?;
                Ok((Box::new(file), metadata.len()))
            }
            Self::Memory(files) => {
                let bytes = files.get(&id).ok_or(io::ErrorKind::NotFound)?;
                Ok((Box::new(&bytes[..]), bytes.len() as u64))
            }
        }
    }

    fn put(
        &mut self,
        id: u128,
        fill: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> io::Result<()> {
        match self {
            Self::Directory(directory) => publish(directory, &changes_name(id), |it| fill(it)),
            Self::Memory(files) => fill(files.entry(id).insert_entry(Vec::new()).into_mut()),
        }
    }
}

/// A serial may have any character.
fn name_of(serial: &str) -> String {
    serial.bytes().fold("disk-".into(), |mut name, byte| {
        _ = match byte.is_ascii_alphanumeric() || b"-_".contains(&byte) {
            true => write!(name, "{}", char::from(byte)),
            false => write!(name, "%{byte:02X}"),
        };
        name
    })
}

fn changes_name(id: u128) -> String {
    format!("{id:032x}{CHANGES}")
}

/// It follows no link, as root may be at work in another user's directory.
fn open(path: &Path, flags: i32) -> io::Result<File> {
    let flags = flags | libc::O_NOFOLLOW | libc::O_NONBLOCK | libc::O_NOCTTY;
    File::options().read(true).custom_flags(flags).open(path)
}

fn open_directory(path: &Path) -> io::Result<File> {
    open(path, libc::O_DIRECTORY)
}

fn open_file(path: &Path) -> io::Result<(File, Metadata)> {
    let file = open(path, 0)?;
    match file.metadata()? {
        metadata if metadata.is_file() => Ok((file, metadata)),
        _ => Err(damaged("it is not a regular file")),
    }
}

/// Root may back up a VM that its owner starts next.
fn give_to_owner(file: &File, directory: &File) -> io::Result<()> {
    let owner = directory.metadata()?;
    _ = fchown(file, Some(owner.uid()), Some(owner.gid()));
    Ok(())
}

fn make_directory(parent: &File, name: &str) -> io::Result<File> {
    let path = path_of(parent).join(name);
    match fs::DirBuilder::new().mode(0o700).create(&path) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => open_directory(&path),
        other => {
            let made = other.and_then(|()| open_directory(&path))?;
            give_to_owner(&made, parent)?;
            parent.sync_all().map(|()| made)
        }
    }
}

/// The file is private, and appears whole and durably.
fn publish(
    directory: &File,
    name: &str,
    fill: impl FnOnce(&mut File) -> io::Result<()>,
) -> io::Result<()> {
    let path = path_of(directory);
    let mut draft = tempfile::Builder::new().prefix(DRAFT).tempfile_in(&path)?;
    give_to_owner(draft.as_file(), directory)?;
    fill(draft.as_file_mut())?;
    draft.as_file().sync_all()?;
    draft.persist(path.join(name))?;
    directory.sync_all()
}

pub(super) fn damaged(how: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, how)
}

fn heading(id: u128) -> Vec<u8> {
    [&MAGIC[..], &VERSION.to_le_bytes(), &id.to_be_bytes()].concat()
}

fn pack(
    to: &mut dyn Write,
    id: u128,
    body: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> io::Result<()> {
    let mut buffered = BufWriter::new(Summed(to, crc32fast::Hasher::new()));
    buffered.write_all(&heading(id))?;
    body(&mut buffered)?;
    let Summed(to, sum) = buffered.into_inner().map_err(|it| it.into_error())?;
    to.write_all(&sum.finalize().to_le_bytes())
}

fn unpack(
    mut from: impl Read,
    (length, limit): (u64, u64),
    id: u128,
    body: impl FnOnce(&mut dyn Read) -> io::Result<()>,
) -> io::Result<()> {
    let (mut found, mut checksum) = ([0; HEADING], [0; size_of::<u32>()]);
    if length > limit {
        return Err(damaged("it is too large"));
    }
    let summed = (&mut from).take(length.saturating_sub(checksum.len() as u64));
    let mut buffered = BufReader::new(Summed(summed, crc32fast::Hasher::new()));
    buffered.read_exact(&mut found)?;
    if found[..] != heading(id) {
        return Err(damaged("it is another file, or a newer stent's"));
    }
    body(&mut buffered)?;
    let is_all = buffered.read(&mut [0])? == 0;
    let sum = buffered.into_inner().1.finalize();
    from.read_exact(&mut checksum)?;
    match is_all && checksum == sum.to_le_bytes() {
        true => Ok(()),
        false => Err(damaged("its checksum is wrong")),
    }
}

pub(super) fn unpack_state(from: impl Read, length: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let body = |from: &mut dyn Read| from.read_to_end(&mut bytes).map(drop);
    unpack(from, (length, STATE_LIMIT), 0, body).map(|()| bytes)
}

fn unpack_changes(from: impl Read, length: u64, id: u128, map: &mut DirtyMap) -> io::Result<()> {
    let body = |mut from: &mut dyn Read| map.add_from(&mut from);
    unpack(from, (length, CHANGES_LIMIT), id, body)
}

/// Keeps a checksum of what passes through.
struct Summed<T>(T, crc32fast::Hasher);

impl<T: Read> Read for Summed<T> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        (self.0.read(buffer)).inspect(|&count| self.1.update(&buffer[..count]))
    }
}

impl<T: Write> Write for Summed<T> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        (self.0.write(bytes)).inspect(|&count| self.1.update(&bytes[..count]))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}
