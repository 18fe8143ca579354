//! The metadata region: a table of items that give the disk's size, its blocks and its sectors.

use std::ops::{Range, RangeInclusive};

use uuid::{Uuid, uuid};
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::header::new_guid;
use super::{COPY_IT, ENTRY_SIZE, Guid, KIB, MIB, damaged, differencing, unsupported};
use crate::OpenErrorKind;
use crate::host::Host;
use crate::mapped::Parent;

pub(super) const MAX_DISK_SIZE: u64 = 64 << 40;
pub(super) const BLOCK_SIZES: RangeInclusive<u64> = MIB..=256 * MIB;
pub(super) const SECTOR_SIZES: [u32; 2] = [512, 4096];
/// One sector bitmap covers this many, and has an entry in the BAT after theirs.
const SECTORS_PER_CHUNK: u64 = 1 << 23;

const SIGNATURE: [u8; 8] = *b"metadata";
const TABLE_SIZE: u64 = 64 * KIB;
const MAX_ITEMS: u16 = 2047;

const PARAMETERS: Guid = uuid!("CAA16737-FA36-4D43-B3B6-33F0AA44E76B").to_bytes_le();
const DISK_SIZE: Guid = uuid!("2FA54224-CD1B-4876-B211-5DBED83BF4B8").to_bytes_le();
const DISK_ID: Guid = uuid!("BECA12AB-B2E6-4523-93EF-C309E000C746").to_bytes_le();
const LOGICAL_SECTOR: Guid = uuid!("8141BF1D-A96F-4709-BA47-F233A8FAAB5F").to_bytes_le();
const PHYSICAL_SECTOR: Guid = uuid!("CDA348C7-445D-4471-9CC9-E9885251C556").to_bytes_le();
const PARENT_LOCATOR: Guid = uuid!("A8D35F2D-B30B-454D-ABF7-D3D84834AB0C").to_bytes_le();
/// Those that every image has.
const KNOWN: [Guid; 5] = [
    PARAMETERS,
    DISK_SIZE,
    DISK_ID,
    LOGICAL_SECTOR,
    PHYSICAL_SECTOR,
];

/// An item's flags.
const IS_USER: u32 = 1 << 0;
const IS_OF_DISK: u32 = 1 << 1;
const IS_REQUIRED: u32 = 1 << 2;
/// The parameters' flags.
const LEAVE_BLOCKS_ALLOCATED: u32 = 1 << 0;
const HAS_PARENT: u32 = 1 << 1;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct TableHeader {
    signature: [u8; 8],
    reserved: U16,
    count: U16,
    padding: [u8; 20],
}

#[derive(Clone, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Item {
    kind: Guid,
    offset: U32,
    length: U32,
    flags: U32,
    reserved: U32,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Metadata {
    pub size: u64,
    pub block_size: u64,
    pub is_fixed: bool,
    pub has_parent: bool,
    pub logical_sector: u32,
    pub physical_sector: u32,
}

/// What else the region tells.
pub(super) struct Extras {
    /// Where in the file the disk's size is.
    pub size_at: u64,
    pub disk_id: Option<Guid>,
    pub parent: Option<Parent>,
}

impl Metadata {
    pub fn read(host: &Host, region: Range<u64>) -> Result<(Self, Extras), OpenErrorKind> {
        let header: TableHeader = host.read_value(region.start)?;
        if header.signature != SIGNATURE || header.count > MAX_ITEMS {
            return Err(damaged("its metadata table is invalid"));
        }
        let items_at = region.start + size_of::<TableHeader>() as u64;
        let items: Vec<Item> = host.read_list(items_at, header.count.get().into())?;
        let find = |kind| (items.iter()).find(|it| it.kind == kind && it.flags & IS_USER == 0);
        let locate = |kind: Guid, length: u32| {
            let offsets = TABLE_SIZE..=region.end - region.start - u64::from(length);
            find(kind)
                .filter(|it| it.length == length && offsets.contains(&it.offset.get().into()))
                .map(|item| region.start + u64::from(item.offset.get()))
                .ok_or_else(|| damaged("an item of its metadata is missing or misplaced"))
        };

        let [block_size, flags]: [U32; 2] = host.read_value(locate(PARAMETERS, 8)?)?;
        let is_unknown = |it: &&Item| {
            it.flags & IS_REQUIRED != 0 && !KNOWN.contains(&it.kind) && it.kind != PARENT_LOCATOR
        };
        if let Some(item) = items.iter().find(is_unknown) {
            let feature = format!("the unknown metadata {}", Uuid::from_bytes_le(item.kind));
            return Err(unsupported(feature, COPY_IT));
        }
        let size_at = locate(DISK_SIZE, 8)?;
        let metadata = Self {
            size: host.read_value::<U64>(size_at)?.get(),
            block_size: block_size.get().into(),
            is_fixed: flags & LEAVE_BLOCKS_ALLOCATED != 0,
            has_parent: flags & HAS_PARENT != 0,
            logical_sector: host.read_value::<U32>(locate(LOGICAL_SECTOR, 4)?)?.get(),
            physical_sector: host.read_value::<U32>(locate(PHYSICAL_SECTOR, 4)?)?.get(),
        };
        metadata.check()?;
        let mut extras = Extras {
            size_at,
            disk_id: locate(DISK_ID, 16)
                .ok()
                .map(|at| host.read_value(at))
                .transpose()?,
            parent: None,
        };
        if metadata.has_parent {
            let length = find(PARENT_LOCATOR).map_or(0, |it| it.length.get().min(MIB as u32));
            let locator = host.read_list(locate(PARENT_LOCATOR, length)?, length.into())?;
            extras.parent = Some(differencing::parent(&locator)?);
        }
        Ok((metadata, extras))
    }

    fn check(&self) -> Result<(), OpenErrorKind> {
        let sectors = [self.logical_sector, self.physical_sector];
        Err(damaged(
            if !self.block_size.is_power_of_two() || !BLOCK_SIZES.contains(&self.block_size) {
                format!("it claims blocks of {} bytes", self.block_size)
            } else if let Some(size) = sectors.iter().find(|size| !SECTOR_SIZES.contains(size)) {
                format!("it claims sectors of {size} bytes")
            } else if !(1..=MAX_DISK_SIZE).contains(&self.size)
                || !self.size.is_multiple_of(self.logical_sector.into())
            {
                format!("it claims a disk of {} bytes", self.size)
            } else {
                return Ok(());
            },
        ))
    }

    /// The start of a new disk's region.
    pub fn encode(&self) -> Vec<u8> {
        let flags = if self.is_fixed {
            LEAVE_BLOCKS_ALLOCATED
        } else {
            0
        };
        let values: [&[u8]; KNOWN.len()] = [
            &[self.block_size as u32, flags]
                .map(u32::to_le_bytes)
                .concat(),
            &self.size.to_le_bytes(),
            &new_guid(),
            &self.logical_sector.to_le_bytes(),
            &self.physical_sector.to_le_bytes(),
        ];
        let header = TableHeader {
            signature: SIGNATURE,
            count: (KNOWN.len() as u16).into(),
            ..TableHeader::new_zeroed()
        };
        let (mut bytes, mut offset) = (header.as_bytes().to_vec(), TABLE_SIZE as u32);
        for (kind, value) in KNOWN.into_iter().zip(values) {
            let item = Item {
                kind,
                offset: offset.into(),
                length: (value.len() as u32).into(),
                flags: (IS_REQUIRED | if kind == PARAMETERS { 0 } else { IS_OF_DISK }).into(),
                reserved: U32::ZERO,
            };
            bytes.extend(item.as_bytes());
            offset += value.len() as u32;
        }
        bytes.resize(TABLE_SIZE as usize, 0);
        bytes.extend(values.concat());
        bytes
    }

    pub fn blocks(&self) -> u64 {
        self.size.div_ceil(self.block_size)
    }

    pub fn blocks_per_chunk(&self) -> u64 {
        SECTORS_PER_CHUNK * u64::from(self.logical_sector) / self.block_size
    }

    /// Where in the BAT a block's entry is, in bytes.
    pub fn entry_at(&self, block: u64) -> u64 {
        (block + block / self.blocks_per_chunk()) * ENTRY_SIZE
    }

    /// Where in the BAT the entry of a block's sector bitmap is.
    pub fn bitmap_entry_at(&self, block: u64) -> u64 {
        let last = (block + 1).next_multiple_of(self.blocks_per_chunk()) - 1;
        self.entry_at(last) + ENTRY_SIZE
    }

    /// How much of the BAT the disk takes.
    pub fn used_bat_bytes(&self) -> u64 {
        match self.has_parent {
            true => self.bitmap_entry_at(self.blocks() - 1) + ENTRY_SIZE,
            false => self.bat_bytes(self.blocks()),
        }
    }

    /// How much of the BAT this many blocks take.
    pub fn bat_bytes(&self, blocks: u64) -> u64 {
        self.entry_at(blocks - 1) + ENTRY_SIZE
    }
}
