//! Small files: reading text as editors really save it, and writing durably.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{self, Path};

use crate::Error;

const SIZE_LIMIT: u64 = 1 << 20;

/// Takes UTF-8 and UTF-16, with or without a byte order mark, and gives lines that end in LF.
pub(crate) fn read_text(role: &str, path: &Path) -> Result<String, Error> {
    let unreadable = |error| Error::unreadable(role, path, &error);
    let refuse = |why| Error::config(format_args!("{} {why}", path.display()));
    // A pipe must be refused, not waited for.
    let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
    let file = File::options()
        .read(true)
        .custom_flags(flags)
        .open(path)
        .map_err(unreadable)?;
    if !file.metadata().map_err(unreadable)?.is_file() {
        return Err(refuse(format!("is not a regular file; name the {role}")));
    }
    let mut bytes = Vec::new();
    file.take(SIZE_LIMIT + 1)
        .read_to_end(&mut bytes)
        .map_err(unreadable)?;
    if bytes.len() as u64 > SIZE_LIMIT {
        return Err(refuse(format!(
            "is larger than 1 MiB; check that it is the {role}"
        )));
    }
    let text = decode_text(bytes.clone()).filter(|text| !text.contains('\0'));
    let text = text.ok_or_else(|| {
        let start = bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid());
        let line = line_at(start, start.find('\0').unwrap_or(start.len()));
        refuse(format!(
            "is not UTF-8 or UTF-16 text from line {line} on; check that it is the {role}, and \
             save it as UTF-8"
        ))
    })?;
    Ok(text
        .trim_start_matches('\u{FEFF}')
        .replace("\r\n", "\n")
        .replace('\r', "\n"))
}

/// The number of the line that a byte is in.
pub(crate) fn line_at(text: &str, offset: usize) -> usize {
    let before = text.bytes().take(offset);
    before.filter(|&byte| byte == b'\n').count() + 1
}

/// UTF-8 or UTF-16 of either byte order. A byte order mark is kept.
pub fn decode_text(bytes: Vec<u8>) -> Option<String> {
    let unit = match bytes[..] {
        [0xFF, 0xFE, ..] | [1..0x80, 0, ..] => u16::from_le_bytes,
        [0xFE, 0xFF, ..] | [0, 1..0x80, ..] => u16::from_be_bytes,
        _ => return String::from_utf8(bytes).ok(),
    };
    let (pairs, []) = bytes.as_chunks() else {
        return None;
    };
    char::decode_utf16(pairs.iter().map(|&pair| unit(pair)))
        .collect::<Result<_, _>>()
        .ok()
}

/// Makes the creation, renaming or removal of `file` durable.
pub(crate) fn sync_directory_of(file: &Path) -> io::Result<()> {
    let mut directory = path::absolute(file)?;
    directory.pop();
    File::open(directory)?.sync_all()
}

/// Gives `directory` a private file that appears whole and durably, in place of any of that name.
pub(crate) fn write_whole(directory: &Path, name: &str, text: &str) -> io::Result<()> {
    let (path, mut draft) = (
        directory.join(name),
        tempfile::NamedTempFile::new_in(directory)?,
    );
    draft.write_all(text.as_bytes())?;
    draft.as_file().sync_all()?;
    draft.persist(&path)?;
    sync_directory_of(&path)
}
