//! The header and its extensions, and the features that they can ask for.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use zerocopy::big_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{ENTRY_SIZE, damaged};
use crate::host::Host;
use crate::mapped::{Access, Compression, Layout, MAX_SIZE};
use crate::{BackingFile, Format, OpenErrorKind, SECTOR_SIZE};

pub(super) const MAGIC: [u8; 4] = *b"QFI\xfb";
pub(super) const CLUSTER_BITS: std::ops::RangeInclusive<u32> = 9..=21;
const VERSION_2_LENGTH: usize = 72;
const VERSION_3_LENGTH: u32 = 104;
/// Counts of 16 bits, which is all that version 2 has.
pub(super) const USUAL_REFCOUNT_ORDER: u32 = 4;
const MAX_REFCOUNT_ORDER: u32 = 6;

/// QEMU's own limits.
pub(super) const MAX_BACKING_NAME: u32 = 1023;
pub(super) const MAX_REFCOUNT_TABLE_BYTES: u64 = 8 << 20;
const MAX_L1_ENTRIES: u32 = 4 << 20;
const MAX_SNAPSHOTS: u32 = 65536;
/// How many L2 tables the disk itself may need.
const MAX_L2_TABLES: u64 = 1 << 20;

const DIRTY: u64 = 1 << 0;
const CORRUPT: u64 = 1 << 1;
const EXTERNAL_DATA: u64 = 1 << 2;
const COMPRESSION_TYPE: u64 = 1 << 3;
const EXTENDED_L2: u64 = 1 << 4;
/// Of the features that a writer without them clears.
const BITMAPS: u64 = 1 << 0;

pub(crate) const BACKING_FORMAT_EXTENSION: u32 = 0xe279_2aca;
/// As QEMU calls them.
pub(super) const FORMAT_NAMES: [(Format, &str); 5] = [
    (Format::Raw, "raw"),
    (Format::Qcow2, "qcow2"),
    (Format::Vhdx, "vhdx"),
    (Format::Vhd, "vpc"),
    (Format::Vmdk, "vmdk"),
];

const COPY_IT: &str = "copy it to a plain one with `qemu-img convert -O qcow2 IMAGE NEW.qcow2`";

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Header {
    pub magic: [u8; 4],
    pub version: U32,
    pub backing_name_offset: U64,
    pub backing_name_length: U32,
    pub cluster_bits: U32,
    pub size: U64,
    pub encryption: U32,
    pub l1_entries: U32,
    pub l1_offset: U64,
    pub refcount_table_offset: U64,
    pub refcount_table_clusters: U32,
    pub snapshots: U32,
    pub snapshots_offset: U64,
    // Version 2 ends here.
    pub incompatible: U64,
    pub compatible: U64,
    pub autoclear: U64,
    pub refcount_order: U32,
    pub length: U32,
    pub compression: u8,
    pub padding: [u8; 7],
}

impl Header {
    pub fn read(host: &Host, access: Access) -> Result<Self, OpenErrorKind> {
        let mut header: Self = host.read_value(0)?;
        if header.magic != MAGIC {
            return Err(OpenErrorKind::NotOfFormat(Format::Qcow2));
        }
        let least = if header.version == 3 {
            VERSION_3_LENGTH.into()
        } else {
            VERSION_2_LENGTH as u64
        };
        host.require(0, least)?;
        match header.version.get() {
            2 => {
                header.as_mut_bytes()[VERSION_2_LENGTH..].fill(0);
                header.refcount_order = USUAL_REFCOUNT_ORDER.into();
                header.length = (VERSION_2_LENGTH as u32).into();
            }
            3 if header.length == VERSION_3_LENGTH => header.compression = 0,
            3 if header.length > VERSION_3_LENGTH => {}
            3 => return Err(damaged("its header is too short")),
            version => return Err(unsupported(format!("version {version}"), COPY_IT)),
        }
        host.require(0, header.length.get().into())?;
        header.check_features(access)?;
        header.check_numbers()?;
        Ok(header)
    }

    fn check_features(&self, access: Access) -> Result<(), OpenErrorKind> {
        let has = |feature| self.incompatible.get() & feature != 0;
        let known = DIRTY | CORRUPT | EXTERNAL_DATA | COMPRESSION_TYPE | EXTENDED_L2;
        let (feature, remedy) = if self.encryption != 0 {
            let remedy = "decrypt it with `qemu-img convert`, and keep it on an encrypted volume";
            ("encryption", remedy)
        } else if has(EXTERNAL_DATA) {
            ("an external data file", COPY_IT)
        } else if has(EXTENDED_L2) {
            ("extended L2 entries (subclusters)", COPY_IT)
        } else if has(!known) {
            let bit = (self.incompatible.get() & !known).trailing_zeros();
            return Err(unsupported(format!("unknown feature {bit}"), COPY_IT));
        } else if self.compression > 1 || has(COMPRESSION_TYPE) != (self.compression != 0) {
            ("an unknown compression type", COPY_IT)
        } else if !access.writable {
            return Ok(());
        } else if has(DIRTY | CORRUPT) {
            let flag = if has(CORRUPT) { "corrupt" } else { "dirty" };
            return Err(OpenErrorKind::NeedsRepair(flag));
        } else if self.autoclear.get() & BITMAPS != 0 {
            (
                "persistent dirty bitmaps",
                "remove them with `qemu-img bitmap --remove IMAGE NAME`, or add `readonly=true`",
            )
        } else {
            return Ok(());
        };
        Err(unsupported(feature.into(), remedy))
    }

    fn check_numbers(&self) -> Result<(), OpenErrorKind> {
        if !CLUSTER_BITS.contains(&self.cluster_bits.get()) {
            return Err(damaged("its cluster size is impossible"));
        }
        let (cluster_size, size) = (self.cluster_size(), self.size.get());
        let is_placed = |offset: U64| offset != 0 && offset.get().is_multiple_of(cluster_size);
        Err(damaged(if size == 0 || size > self.max_size() {
            format!("it claims a disk of {size} bytes")
        } else if u64::from(self.length.get()) > cluster_size {
            "its header is too long".into()
        } else if self.refcount_order > MAX_REFCOUNT_ORDER {
            "its reference counts have an impossible width".into()
        } else if self.l1_entries > MAX_L1_ENTRIES
            || u64::from(self.l1_entries.get()) < self.l2_tables(size)
        {
            format!("its L1 table claims {} entries", self.l1_entries)
        } else if !(1..=MAX_REFCOUNT_TABLE_BYTES).contains(&self.refcount_table_bytes()) {
            let bytes = self.refcount_table_bytes();
            format!("its refcount table claims {bytes} bytes")
        } else if self.snapshots > MAX_SNAPSHOTS {
            format!("it claims {} snapshots", self.snapshots)
        } else if !is_placed(self.l1_offset)
            || !is_placed(self.refcount_table_offset)
            || self.snapshots != 0 && !is_placed(self.snapshots_offset)
        {
            "one of its tables is misplaced".into()
        } else {
            return Ok(());
        }))
    }

    /// Replaces the header on disk, durably. All that changes is in its first sector.
    pub fn update(&mut self, host: &Host, change: impl FnOnce(&mut Self)) -> std::io::Result<()> {
        let mut new = *self;
        change(&mut new);
        let length = size_of::<Self>().min(self.length.get() as usize);
        let mut sector: [u8; SECTOR_SIZE as usize] = host.read_value(0)?;
        sector[..length].copy_from_slice(&new.as_bytes()[..length]);
        // A failed write may have happened, so later ones must say the same.
        *self = new;
        host.write(0, &sector[..])?;
        host.sync()
    }

    pub fn cluster_size(&self) -> u64 {
        1 << self.cluster_bits.get()
    }

    pub fn entries_per_table(&self) -> u64 {
        self.cluster_size() / ENTRY_SIZE
    }

    /// How many L2 tables a disk of this size has.
    pub fn l2_tables(&self, size: u64) -> u64 {
        size.div_ceil(self.cluster_size() * self.entries_per_table())
    }

    pub fn max_size(&self) -> u64 {
        MAX_SIZE.min(MAX_L2_TABLES * self.entries_per_table() * self.cluster_size())
    }

    pub fn l1_bytes(&self) -> u64 {
        u64::from(self.l1_entries.get()) * ENTRY_SIZE
    }

    pub fn refcount_table_bytes(&self) -> u64 {
        u64::from(self.refcount_table_clusters.get()) * self.cluster_size()
    }

    /// Whether the reference counts may be wrong.
    pub fn is_unclean(&self) -> bool {
        self.incompatible.get() & (DIRTY | CORRUPT) != 0
    }

    pub fn layout(&self, host: &Host) -> Result<Layout, OpenErrorKind> {
        let is_version_2 = self.version == 2;
        Ok(Layout {
            size: self.size.get().next_multiple_of(SECTOR_SIZE),
            cluster_size: self.cluster_size(),
            slice_length: self.entries_per_table().min(super::PAGE_SIZE / ENTRY_SIZE),
            has_zero_entries: !is_version_2,
            compression: Some(match self.compression {
                0 => Compression::Deflate,
                _ => Compression::Zstd,
            }),
            backing: self.backing_file(host)?,
            variant: if is_version_2 {
                "version 2"
            } else {
                "version 3"
            },
            snapshots: self.snapshots.get(),
            is_unclean: self.is_unclean(),
            ..Layout::default()
        })
    }

    fn backing_file(&self, host: &Host) -> Result<Option<BackingFile>, OpenErrorKind> {
        let (offset, length) = (self.backing_name_offset.get(), self.backing_name_length);
        if offset == 0 || length == 0 {
            return Ok(None);
        }
        let end = offset.saturating_add(length.get().into());
        if length > MAX_BACKING_NAME
            || offset < self.length.get().into()
            || end > self.cluster_size()
        {
            return Err(damaged("its backing file's name is misplaced or too long"));
        }
        host.require(0, end)?;
        let mut bytes: Vec<u8> = host.read_list(0, end)?;
        let name = OsString::from_vec(bytes.split_off(offset as usize));

        let mut format = None;
        let mut rest = &bytes[self.length.get() as usize..];
        while let Ok(([kind, length], after)) = <[U32; 2]>::read_from_prefix(rest)
            && kind != 0
        {
            let length = length.get() as usize;
            let data = (after.get(..length)).ok_or_else(|| damaged("an extension is too long"))?;
            if kind == BACKING_FORMAT_EXTENSION {
                let named = FORMAT_NAMES.iter().find(|it| it.1.as_bytes() == data);
                format = named.map(|it| it.0);
            }
            rest = after.get(length.next_multiple_of(8)..).unwrap_or_default();
        }
        Ok(Some(BackingFile {
            name: name.into(),
            format,
        }))
    }
}

fn unsupported(feature: String, remedy: &'static str) -> OpenErrorKind {
    OpenErrorKind::Unsupported {
        format: Format::Qcow2,
        feature,
        remedy,
    }
}
