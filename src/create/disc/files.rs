//! What goes on a new disc.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::PathBuf;

use crate::Error;

/// Joliet says 64. Windows reads as many as `mkisofs -joliet-long` writes, and its updates' names
/// need them.
const NAME_LIMIT: usize = 103;
/// In Joliet, `;` starts a version.
const FORBIDDEN: &str = r#"<>:"/\|?*;"#;
const DEVICES: [&str; 4] = ["CON", "PRN", "AUX", "NUL"];
const NUMBERED_DEVICES: [&str; 2] = ["COM", "LPT"];
const PIECE_SIZE: usize = 1 << 20;

/// By path, with `/` between names. A path that ends with one is a directory, and has no bytes.
pub(crate) type Files = BTreeMap<String, Contents>;

#[derive(Clone)]
pub(crate) enum Contents {
    Bytes(Vec<u8>),
    /// With its size.
    File(PathBuf, u32),
}

impl From<Vec<u8>> for Contents {
    fn from(bytes: Vec<u8>) -> Self {
        Self::Bytes(bytes)
    }
}

impl Contents {
    pub(super) fn size(&self) -> u32 {
        match self {
            Self::Bytes(bytes) => bytes.len() as u32,
            Self::File(_, size) => *size,
        }
    }

    /// A file's own failure holds an [`Error`].
    pub(super) fn read(&self, mut take: impl FnMut(&[u8]) -> io::Result<()>) -> io::Result<()> {
        let (path, mut left) = match self {
            Self::Bytes(bytes) => return take(bytes),
            Self::File(path, size) => (path, *size as usize),
        };
        let failed = |why: io::Error| {
            let path = path.display();
            io::Error::other(Error::config(format_args!(
                "cannot copy {path}: {why}; check the file, and try again"
            )))
        };
        let mut file = BufReader::with_capacity(PIECE_SIZE, File::open(path).map_err(failed)?);
        loop {
            let piece = file.fill_buf().map_err(failed)?;
            let length = piece.len();
            match (length, left) {
                (0, 0) => return Ok(()),
                (1.., _) if length <= left => take(piece)?,
                _ => return Err(failed(io::Error::other("its size has changed"))),
            }
            file.consume(length);
            left -= length;
        }
    }
}

/// Says why Windows could not open a file of this name on the disc.
pub(crate) fn check_name(name: &str) -> Result<(), String> {
    let stem = name.split('.').next().unwrap_or_default().to_uppercase();
    let is_device = DEVICES.contains(&&*stem)
        || (stem.strip_suffix(|digit| matches!(digit, '1'..='9')))
            .is_some_and(|kind| NUMBERED_DEVICES.contains(&kind));
    let forbidden = |letter: &char| letter.is_control() || FORBIDDEN.contains(*letter);
    Err(if let Some(letter) = name.chars().find(forbidden) {
        format!("a name there can't hold {letter:?}")
    } else if !(1..=NAME_LIMIT).contains(&name.encode_utf16().count()) {
        format!("a name there has at most {NAME_LIMIT} characters")
    } else if name.ends_with(['.', ' ']) {
        "Windows drops a dot or a space from the end of a name".into()
    } else if is_device {
        format!("Windows takes {stem} for a device")
    } else {
        return Ok(());
    })
}
