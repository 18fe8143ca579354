//! The sectors that a guest has seen. Databases lay their logs out by them.

use crate::SECTOR_SIZE;

/// The sizes of a disk's sectors, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sectors {
    /// The unit of addresses.
    pub logical: u32,
    /// The smallest write that needs no read.
    pub physical: u32,
}

impl Sectors {
    const SMALL: u32 = SECTOR_SIZE as u32;
    const LARGE: u32 = 4096;

    /// `512n`.
    pub const NATIVE_512: Self = Self::new(Self::SMALL, Self::SMALL);
    /// `512e`.
    pub const EMULATED_512: Self = Self::new(Self::SMALL, Self::LARGE);
    /// `4kn`.
    pub const NATIVE_4K: Self = Self::new(Self::LARGE, Self::LARGE);

    const fn new(logical: u32, physical: u32) -> Self {
        Self { logical, physical }
    }

    /// What a disk's `sector-size` key calls them.
    pub fn key(self) -> &'static str {
        match self {
            Self::NATIVE_512 => "512n",
            Self::EMULATED_512 => "512e",
            _ => "4kn",
        }
    }
}
