//! Which firmware can boot a disk, going by its partition table (UEFI 2.10, chapter 5).
//!
//! Firmware reads a GPT only if the MBR has a protective partition, and then ignores the MBR's
//! other partitions. A hybrid disk has both.

use stent_block::{Image, SECTOR_SIZE};
use stent_host::GptPartition;

use super::bytes::{self, number};
use super::fat::Fat;
use crate::Error;
use crate::create::Os;

const LARGE_SECTOR: u64 = 4096;

const MBR_ENTRIES: usize = 446;
const MBR_ENTRY_SIZE: usize = 16;
const MBR_TYPE: usize = 4;
const MBR_START: usize = 8;
const BOOT_CODE_SIZE: usize = 440;
const MBR_SIGNATURE: [u8; 2] = [0x55, 0xAA];
const UNUSED: u8 = 0;
const PROTECTIVE: u8 = 0xEE;
const EFI_SYSTEM: u8 = 0xEF;
const NTFS: u8 = 0x07;
/// A file system, LVM and RAID.
const LINUX: [u8; 3] = [0x83, 0x8E, 0xFD];
const FAT: [u8; 6] = [0x01, 0x04, 0x06, 0x0B, 0x0C, 0x0E];

const GPT_SIGNATURE: &[u8] = b"EFI PART";
const GPT_LAST_USABLE: usize = 48;
const GPT_ENTRIES: usize = 72;
const GPT_ENTRY_COUNT: usize = 80;
const GPT_ENTRY_SIZE: usize = 84;
const GPT_PARTITION_GUID: usize = 16;
const GPT_FIRST_SECTOR: usize = 32;
const GPT_LAST_SECTOR: usize = 40;
const MIN_ENTRY_SIZE: u64 = 128;
const TABLE_LIMIT: u64 = 1 << 20;
const GPT_EFI_SYSTEM: [u8; 16] = uuid::uuid!("C12A7328-F81F-11D2-BA4B-00A0C93EC93B").to_bytes_le();
const GPT_BIOS_BOOT: [u8; 16] = uuid::uuid!("21686148-6449-6E6F-744E-656564454649").to_bytes_le();
const GPT_MICROSOFT_RESERVED: [u8; 16] =
    uuid::uuid!("E3C9E316-0B5C-4DB8-817D-F92DF00215AE").to_bytes_le();
/// A file system, an x86-64 root, and LVM.
const GPT_LINUX: [uuid::Uuid; 3] = [
    uuid::uuid!("0FC63DAF-8483-4772-8E79-3D69D8477DE4"),
    uuid::uuid!("4F68BCE3-E8CD-4DB1-96E7-FBCAF984B709"),
    uuid::uuid!("E6D6D379-F507-44C2-A23C-238F2A3DF928"),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Layout {
    Uefi,
    Hybrid,
    Mbr,
    /// It has a partition for GRUB's core image, and none for UEFI.
    GptForBios,
    GptWithoutEsp,
    Truncated,
    DamagedGpt,
    None,
}

impl Layout {
    pub fn needs_bios(self) -> bool {
        matches!(self, Self::Mbr | Self::GptForBios)
    }
}

/// The size of the sectors that the disk's GPT counts in, or else the one that the image records.
pub(crate) fn sector_size(image: &Image) -> Result<u64, Error> {
    let recorded = image.logical_block_size().map_or(SECTOR_SIZE, u64::from);
    for size in [recorded, SECTOR_SIZE, LARGE_SECTOR] {
        if gpt_header(image, size)?.is_some() {
            return Ok(size);
        }
    }
    Ok(recorded)
}

pub(crate) fn layout(image: &Image, sector_size: u64) -> Result<Layout, Error> {
    let mbr = bytes::read(image, 0, SECTOR_SIZE as usize)?;
    let entries = mbr[MBR_ENTRIES..].chunks_exact(MBR_ENTRY_SIZE);
    // A file system's first sector has the same signature, and text or code where these flags are.
    let is_mbr = mbr.ends_with(&MBR_SIGNATURE) && entries.clone().all(|entry| entry[0] & 0x7F == 0);
    let types: Vec<_> = (entries.clone())
        .map(|entry| entry[MBR_TYPE])
        .filter(|&kind| kind != UNUSED)
        .collect();
    Ok(if !is_mbr || types.is_empty() {
        Layout::None
    } else if types.contains(&PROTECTIVE) {
        gpt_layout(image, sector_size, types.len() > 1)?
    } else if types.contains(&EFI_SYSTEM) || has_loader(image, entries, sector_size)? {
        Layout::Uefi
    } else {
        Layout::Mbr
    })
}

/// UEFI boots from any FAT partition, whatever its type says.
fn has_loader<'a>(
    image: &Image,
    entries: impl Iterator<Item = &'a [u8]>,
    sector_size: u64,
) -> Result<bool, Error> {
    for entry in entries.filter(|entry| FAT.contains(&entry[MBR_TYPE])) {
        if let Some(fat) = Fat::open(image, number(entry, MBR_START, 4) * sector_size)?
            && fat.has_x64_loader()?
        {
            return Ok(true);
        }
    }
    Ok(false)
}

pub(crate) fn has_boot_code(image: &Image) -> Result<bool, Error> {
    Ok(bytes::read(image, 0, BOOT_CODE_SIZE)?
        .iter()
        .any(|&byte| byte != 0))
}

fn gpt_layout(image: &Image, sector_size: u64, is_hybrid: bool) -> Result<Layout, Error> {
    let Some(header) = gpt_header(image, sector_size)? else {
        return Ok(Layout::DamagedGpt);
    };
    if number(&header, GPT_LAST_USABLE, 8) >= image.size() / sector_size {
        return Ok(Layout::Truncated);
    }
    let entries = gpt_entries(image, sector_size, &header)?;
    let has = |kind: &[u8]| entries.iter().any(|entry| entry.starts_with(kind));
    Ok(match (has(&GPT_EFI_SYSTEM), is_hybrid) {
        (true, false) => Layout::Uefi,
        (true, true) => Layout::Hybrid,
        (false, _) if has(&GPT_BIOS_BOOT) => Layout::GptForBios,
        (false, _) => Layout::GptWithoutEsp,
    })
}

fn gpt_entries(image: &Image, sector_size: u64, header: &[u8]) -> Result<Vec<Vec<u8>>, Error> {
    let entry_size = number(header, GPT_ENTRY_SIZE, 4).max(MIN_ENTRY_SIZE);
    let length = (number(header, GPT_ENTRY_COUNT, 4) * entry_size).min(TABLE_LIMIT);
    let start = number(header, GPT_ENTRIES, 8).saturating_mul(sector_size);
    let table = bytes::read(image, start, length as usize)?;
    Ok(table.chunks(entry_size as usize).map(Vec::from).collect())
}

/// A GPT's EFI system partition.
pub(crate) fn system_partition(
    image: &Image,
    sector_size: u64,
) -> Result<Option<GptPartition>, Error> {
    let Some(header) = gpt_header(image, sector_size)? else {
        return Ok(None);
    };
    let mut entries = (1..).zip(gpt_entries(image, sector_size, &header)?);
    let found = entries.find(|(_, entry)| entry.starts_with(&GPT_EFI_SYSTEM));
    Ok(found.map(|(position, entry)| {
        let [first, last] = [GPT_FIRST_SECTOR, GPT_LAST_SECTOR].map(|at| number(&entry, at, 8));
        GptPartition {
            number: position,
            first_sector: first,
            sectors: last.saturating_sub(first).saturating_add(1),
            guid: bytes::slice(&entry, GPT_PARTITION_GUID, GPT_EFI_SYSTEM.len()).into(),
        }
    }))
}

/// Whose partitions the disk has, if they are all one system's.
pub(crate) fn owner(image: &Image, sector_size: u64) -> Result<Option<Os>, Error> {
    let (mut is_windows, mut is_linux) = (false, false);
    if let Some(header) = gpt_header(image, sector_size)? {
        for entry in gpt_entries(image, sector_size, &header)? {
            is_windows |= entry.starts_with(&GPT_MICROSOFT_RESERVED);
            is_linux |= GPT_LINUX
                .iter()
                .any(|it| entry.starts_with(&it.to_bytes_le()));
        }
    } else if layout(image, sector_size)? != Layout::None {
        let entries = bytes::read(image, MBR_ENTRIES as u64, 4 * MBR_ENTRY_SIZE)?;
        for entry in entries.chunks(MBR_ENTRY_SIZE) {
            is_windows |= entry[MBR_TYPE] == NTFS;
            is_linux |= LINUX.contains(&entry[MBR_TYPE]);
        }
    }
    Ok((is_windows != is_linux).then_some(if is_windows { Os::Windows } else { Os::Linux }))
}

/// The header in the second sector, or else its copy in the last.
fn gpt_header(image: &Image, sector_size: u64) -> Result<Option<Vec<u8>>, Error> {
    for offset in [sector_size, image.size().saturating_sub(sector_size)] {
        let header = bytes::read(image, offset, SECTOR_SIZE as usize)?;
        if header.starts_with(GPT_SIGNATURE) {
            return Ok(Some(header));
        }
    }
    Ok(None)
}
