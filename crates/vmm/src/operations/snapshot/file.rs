//! The file's framing. Numbers are little-endian.
//!
//! A header has the magic, the version and the file's length, and then their CRC-32. Each record
//! after it has a kind, a length and that many bytes, and then the CRC-32 of all records so far. So a
//! record can't be changed, dropped or moved unnoticed. A kind and a length take 4 bytes each.
//!
//! | Kind | Holds |
//! |---|---|
//! | 1, first | The manifest: the time, the release, the disks' stamps and the blueprint |
//! | 2 | The state of KVM's interrupt controllers, each vCPU, each device by name, and the clocks |
//! | 3 | Pages: a region's index in 4 bytes, an offset in 8, and the contents |
//!
//! The first two are CBOR maps, whose unknown fields a reader skips. KVM's structures and swtpm's
//! blobs are byte strings in their own formats. An encrypted snapshot is an age file with all this in it.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;

use crc32fast::Hasher;
use stent_backup::Identities;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

pub(super) const MAGIC: [u8; 16] = *b"stent snapshot\n\0";
/// It rises only with a change that an older reader must not ignore.
pub(super) const VERSION: u32 = 1;
/// Far above the state of the largest machine.
const RECORD_LIMIT: u32 = 256 << 20;

/// A reader skips any other kind of record.
pub(super) mod kind {
    pub const MANIFEST: u32 = 1;
    pub const STATE: u32 = 2;
    pub const PAGES: u32 = 3;
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    magic: [u8; 16],
    version: U32,
    length: U64,
    checksum: U32,
}

impl Header {
    fn right_checksum(&self) -> u32 {
        crc32fast::hash(&self.as_bytes()[..size_of::<Self>() - size_of::<U32>()])
    }
}

/// What is wrong with a file. Each message goes after its name.
#[derive(Debug, thiserror::Error)]
pub(super) enum Flaw {
    #[error("is not a snapshot; name a file that `stent save` wrote")]
    Foreign,
    #[error(
        "is a snapshot of version {0}, and this stent reads up to version {VERSION}; use a newer \
         stent"
    )]
    Newer(u32),
    #[error("is truncated, with {found} of its {expected} bytes; copy it again")]
    Truncated { found: u64, expected: u64 },
    #[error("is corrupt, as {0}; use another copy of it")]
    Corrupt(String),
    #[error("can't be read: {0}; check the host's storage")]
    Unreadable(io::Error),
    #[error("is encrypted; pass `--identity FILE`, with the secret key of one of its recipients")]
    Encrypted,
    #[error(
        "is encrypted to other keys; pass `--identity` the secret key of one of its recipients"
    )]
    WrongKey,
}

impl From<io::Error> for Flaw {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::InvalidData => Self::Corrupt(format!("it fails to decrypt ({error})")),
            _ => Self::Unreadable(error),
        }
    }
}

/// What a file of this length starts with.
pub(super) fn header(length: u64) -> Vec<u8> {
    let mut header = Header {
        magic: MAGIC,
        version: VERSION.into(),
        length: length.into(),
        checksum: 0.into(),
    };
    header.checksum = header.right_checksum().into();
    header.as_bytes().into()
}

pub(super) struct Writer<W: Write> {
    file: BufWriter<W>,
    checksum: Hasher,
    position: u64,
}

impl<W: Write> Writer<W> {
    /// Without its `length`, the file is no snapshot until it has been given its [`header`].
    pub fn new(file: W, length: Option<u64>) -> io::Result<Self> {
        let mut file = BufWriter::with_capacity(256 << 10, file);
        file.write_all(&length.map_or(vec![0; size_of::<Header>()], header))?;
        Ok(Self {
            file,
            checksum: Hasher::new(),
            position: size_of::<Header>() as u64,
        })
    }

    pub fn record(&mut self, kind: u32, parts: &[&[u8]]) -> io::Result<()> {
        let length = parts.iter().map(|part| part.len()).sum::<usize>();
        let length = u32::try_from(length).ok().filter(|&it| it <= RECORD_LIMIT);
        let head = [kind, length.ok_or(io::ErrorKind::FileTooLarge)?].map(U32::new);
        for part in [head.as_bytes()].iter().chain(parts) {
            self.checksum.update(part);
            self.file.write_all(part)?;
            self.position += part.len() as u64;
        }
        let checksum = self.checksum.clone().finalize().to_le_bytes();
        self.position += checksum.len() as u64;
        self.file.write_all(&checksum)
    }

    /// It also gives the length.
    pub fn finish(self) -> io::Result<(W, u64)> {
        Ok((self.file.into_inner()?, self.position))
    }
}

/// Reads from a place of its own, so that many can share a file.
struct Cursor<'a>(&'a File, u64);

impl Read for Cursor<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read_at(buffer, self.1)?;
        self.1 += count as u64;
        Ok(count)
    }
}

impl Seek for Cursor<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(offset) => Some(offset),
            SeekFrom::End(distance) => self.0.metadata()?.len().checked_add_signed(distance),
            SeekFrom::Current(distance) => self.1.checked_add_signed(distance),
        };
        self.1 = position.ok_or(io::ErrorKind::InvalidData)?;
        Ok(self.1)
    }
}

pub(super) fn is_encrypted(file: &File) -> bool {
    let mut start = [0; 32];
    file.read_exact_at(&mut start, 0).is_ok() && stent_backup::is_encrypted(&start)
}

/// The file's plain text, and the length of that.
fn plain_text<'a>(
    file: &'a File,
    identities: Option<&Identities>,
) -> Result<(Box<dyn Read + 'a>, u64), Flaw> {
    if !is_encrypted(file) {
        return Ok((Box::new(Cursor(file, 0)), file.metadata()?.len()));
    }
    let text = identities.ok_or(Flaw::Encrypted)?.decrypt(Cursor(file, 0));
    let mut text = text.map_err(|error| match error.kind() {
        io::ErrorKind::InvalidInput => Flaw::WrongKey,
        _ => error.into(),
    })?;
    let length = text.seek(SeekFrom::End(0))?;
    text.rewind()?;
    Ok((Box::new(text), length))
}

pub(super) struct Reader<'a> {
    file: BufReader<Box<dyn Read + 'a>>,
    checksum: Hasher,
    record: Vec<u8>,
    pub position: u64,
    pub length: u64,
}

impl<'a> Reader<'a> {
    pub fn new(file: &'a File, identities: Option<&Identities>) -> Result<Self, Flaw> {
        let ((text, found), mut header) = (plain_text(file, identities)?, Header::new_zeroed());
        let mut file = BufReader::with_capacity(64 << 10, text);
        let position = size_of::<Header>() as u64;
        let present = found.min(position) as usize;
        file.read_exact(&mut header.as_mut_bytes()[..present])?;
        let truncated = |expected| Flaw::Truncated { found, expected };
        if present == 0 || !MAGIC.starts_with(&header.magic[..present.min(MAGIC.len())]) {
            return Err(Flaw::Foreign);
        } else if found < position {
            return Err(truncated(position));
        } else if header.checksum != header.right_checksum() {
            return Err(Flaw::Corrupt("its header fails its checksum".into()));
        } else if header.version > VERSION {
            return Err(Flaw::Newer(header.version.get()));
        } else if found < header.length.get() {
            return Err(truncated(header.length.get()));
        }
        Ok(Self {
            file,
            checksum: Hasher::new(),
            record: Vec::new(),
            position,
            length: header.length.get(),
        })
    }

    /// The next record's kind and bytes, which have passed their checksum.
    pub fn next(&mut self) -> Result<Option<(u32, &[u8])>, Flaw> {
        let start = self.position;
        if start >= self.length {
            return Ok(None);
        }
        let corrupt = |what| Flaw::Corrupt(format!("the record at byte {start} {what}"));
        let (mut head, mut checksum) = ([U32::ZERO; 2], U32::ZERO);
        self.position += (size_of_val(&head) + size_of_val(&checksum)) as u64;
        if self.position <= self.length {
            self.file.read_exact(head.as_mut_bytes())?;
        }
        let [kind, length] = head.map(U32::get);
        self.position += u64::from(length);
        if length > RECORD_LIMIT || self.position > self.length {
            return Err(corrupt("has an impossible length"));
        }
        if self.record.len() < length as usize {
            self.record = vec![0; length as usize];
        }
        let record = &mut self.record[..length as usize];
        self.file.read_exact(record)?;
        self.file.read_exact(checksum.as_mut_bytes())?;
        self.checksum.update(head.as_bytes());
        self.checksum.update(record);
        if checksum != self.checksum.clone().finalize() {
            return Err(corrupt("fails its checksum"));
        }
        Ok(Some((kind, record)))
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    fn read_all(file: &File) -> Result<Vec<(u32, Vec<u8>)>, Flaw> {
        let (mut reader, mut records) = (Reader::new(file, None)?, Vec::new());
        while let Some((kind, bytes)) = reader.next()? {
            records.push((kind, bytes.to_vec()));
        }
        Ok(records)
    }

    proptest! {
        #![proptest_config(stent_testkit::seeded(256))]

        #[test]
        fn records_come_back_and_any_flipped_bit_or_cut_is_noticed(
            records in vec((any::<u32>(), vec(any::<u8>(), 0..40)), 0..5),
            place: prop::sample::Index,
            bit in 0..8u8,
        ) {
            let file = tempfile::tempfile().unwrap();
            let mut writer = Writer::new(&file, None).unwrap();
            for (kind, bytes) in &records {
                writer.record(*kind, &[bytes]).unwrap();
            }
            let (_, length) = writer.finish().unwrap();
            file.write_all_at(&header(length), 0).unwrap();
            prop_assert_eq!(read_all(&file).unwrap(), records);

            let place = place.index(file.metadata().unwrap().len() as usize) as u64;
            let mut byte = [0u8];
            file.read_exact_at(&mut byte, place).unwrap();
            file.write_all_at(&[byte[0] ^ 1u8 << bit], place).unwrap();
            prop_assert!(matches!(read_all(&file), Err(Flaw::Corrupt(_) | Flaw::Foreign)));
            file.set_len(place).unwrap();
            let is_truncated = matches!(read_all(&file), Err(Flaw::Truncated { .. }));
            prop_assert!(is_truncated || place == 0);
        }
    }
}
