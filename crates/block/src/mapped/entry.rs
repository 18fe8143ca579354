//! Where one cluster of the disk is kept.

/// A [`Place`] in eight bytes. The encoding is that of qcow2's L2 entries.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Entry(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    /// In the backing file, or else zeros.
    Absent,
    /// Zeros, although it may have kept its space in the file.
    Zero,
    /// At this offset in the file.
    Data(u64),
    /// Where this tells the image's [`Compression`](super::Compression).
    Compressed(u64),
}

impl Entry {
    pub const OWNED: u64 = 1 << 63;
    pub const COMPRESSED: u64 = 1 << 62;
    pub const OFFSET: u64 = 0x00ff_ffff_ffff_fe00;
    pub const ZERO: u64 = 1;

    pub fn owned(offset: u64) -> Self {
        Self(Self::OWNED | offset)
    }

    pub fn place(self) -> Place {
        if self.0 & Self::COMPRESSED != 0 {
            Place::Compressed(self.0 & (Self::COMPRESSED - 1))
        } else if self.0 & Self::ZERO != 0 {
            Place::Zero
        } else if self.0 == 0 {
            Place::Absent
        } else {
            Place::Data(self.0 & Self::OFFSET)
        }
    }

    /// Whether its space may be overwritten, as no snapshot shares it.
    pub fn is_owned(self) -> bool {
        self.0 & Self::OWNED != 0
    }

    /// Where its space begins, if that is a whole cluster.
    pub fn space(self) -> Option<u64> {
        match self.place() {
            Place::Data(offset) => Some(offset),
            Place::Zero => Some(self.0 & Self::OFFSET).filter(|&offset| offset != 0),
            Place::Absent | Place::Compressed(_) => None,
        }
    }

    /// The entry that would continue this one's run, `distance` bytes of whole clusters later.
    pub fn advanced(self, distance: u64) -> Self {
        Self(self.0 + self.space().map_or(0, |_| distance))
    }
}
