//! A snapshot holds only what changed since it was taken. Its parent has the rest.

use std::path::PathBuf;

use super::Entry;
use crate::OpenErrorKind;

/// What a snapshot says of the disk that it was taken of.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Parent {
    /// As written, the likeliest first.
    pub names: Vec<PathBuf>,
    /// It must have one of these as its [`Ids::link`].
    pub links: Vec<u128>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Ids {
    /// The disk's own, in the order in which it is written as text.
    pub disk: Option<[u8; 16]>,
    /// What a snapshot of it records.
    pub link: Option<u128>,
}

impl Ids {
    /// Fails if a child expects another.
    pub fn check(&self, expected: Option<&Parent>) -> Result<(), OpenErrorKind> {
        match expected {
            Some(parent) if !self.link.is_some_and(|it| parent.links.contains(&it)) => {
                Err(OpenErrorKind::WrongParent)
            }
            _ => Ok(()),
        }
    }
}

/// Enters those of the sectors from `start` of the file on that a bitmap has.
pub(crate) fn enter_sectors(
    entries: &mut [Entry],
    start: u64,
    sector_size: u64,
    is_present: impl Fn(usize) -> bool,
) {
    for (index, entry) in entries.iter_mut().enumerate() {
        if is_present(index) {
            *entry = Entry((start + index as u64 * sector_size) & Entry::OFFSET);
        }
    }
}
