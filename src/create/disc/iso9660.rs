//! ISO 9660 (ECMA-119), with Joliet's names and El Torito's boot catalogue.

use std::ops::Range;

use stent_block::Image;

use super::{BLOCK_SIZE, BootSupport, Node, block, extent, from_utf16_be};
use crate::Error;
use crate::new_vm::bytes::{number, slice};
use crate::new_vm::fat::Fat;

pub(super) const FIRST_DESCRIPTOR: usize = 16;
const MAX_DESCRIPTORS: usize = 64;
pub(super) const SIGNATURE: &[u8] = b"CD001";
const BOOT_RECORD: u8 = 0;
pub(super) const PRIMARY: u8 = 1;
pub(super) const SUPPLEMENTARY: u8 = 2;
pub(super) const TERMINATOR: u8 = 255;

// In a volume descriptor.
const LABEL: Range<usize> = 40..72;
pub(super) const ESCAPES: usize = 88;
pub(super) const JOLIET: &[u8] = b"%/";
pub(super) const ROOT_RECORD: usize = 156;
const BOOT_CATALOGUE: usize = 71;

// In a directory record.
const EXTENT: usize = 2;
const DATA_LENGTH: usize = 10;
const FLAGS: usize = 25;
pub(super) const IS_DIRECTORY: u8 = 0x02;
const CONTINUES: u8 = 0x80;
const NAME_LENGTH: usize = 32;
pub(super) const NAME: usize = 33;

// In the boot catalogue.
const ENTRY_SIZE: usize = 32;
const VALIDATION_ENTRY: u8 = 1;
const SECTION_HEADER: u8 = 0x90;
const LAST_SECTION_HEADER: u8 = 0x91;
const PLATFORM_X86: u8 = 0;
const PLATFORM_EFI: u8 = 0xEF;
const BOOTABLE: u8 = 0x88;
const BOOT_IMAGE: usize = 8;

/// The root's name tells how the other names are encoded.
const JOLIET_ROOT: &str = "Joliet";

fn descriptors(image: &Image) -> Result<Vec<Vec<u8>>, Error> {
    let mut all = Vec::new();
    for number in (FIRST_DESCRIPTOR as u64..).take(MAX_DESCRIPTORS) {
        let descriptor = block(image, number)?;
        if descriptor[0] == TERMINATOR || !descriptor[1..].starts_with(SIGNATURE) {
            break;
        }
        all.push(descriptor);
    }
    Ok(all)
}

pub(super) fn root(image: &Image) -> Result<Node, Error> {
    let all = descriptors(image)?;
    let joliet = all
        .iter()
        .find(|volume| volume[0] == SUPPLEMENTARY && volume[ESCAPES..].starts_with(JOLIET));
    let chosen = joliet.or(all.iter().find(|volume| volume[0] == PRIMARY));
    let name = if joliet.is_some() { JOLIET_ROOT } else { "" };
    Ok(chosen.map_or_else(Node::default, |volume| {
        node(name.into(), &volume[ROOT_RECORD..])
    }))
}

pub(super) fn children(root: &Node, records: &[u8]) -> Vec<Node> {
    let mut nodes: Vec<Node> = Vec::new();
    let mut continued = false;
    // No record crosses the end of a block.
    for mut rest in records.chunks(BLOCK_SIZE) {
        while let Some((record, after)) = rest.split_at_checked(number(rest, 0, 1) as usize)
            && record.len() > NAME
        {
            rest = after;
            let name = match slice(record, NAME, record[NAME_LENGTH].into()) {
                // The directory itself, and its parent.
                [0 | 1] => continue,
                name if root.name == JOLIET_ROOT => from_utf16_be(name),
                name => String::from_utf8_lossy(name).into(),
            };
            let name = name.trim_end_matches(";1").trim_end_matches('.');
            let node = node(name.into(), record);
            match nodes.last_mut().filter(|_| continued) {
                Some(first) => first.extents.extend(node.extents),
                None => nodes.push(node),
            }
            continued = record[FLAGS] & CONTINUES != 0;
        }
    }
    nodes
}

fn node(name: String, record: &[u8]) -> Node {
    let run = extent(number(record, EXTENT, 4), number(record, DATA_LENGTH, 4));
    Node {
        name,
        is_directory: record[FLAGS] & IS_DIRECTORY != 0,
        extents: Vec::from([run]),
    }
}

pub(super) fn label(image: &Image) -> Result<String, Error> {
    let all = descriptors(image)?;
    let primary = all.iter().find(|volume| volume[0] == PRIMARY);
    let label = primary.map_or(&[][..], |volume| &volume[LABEL]);
    Ok(String::from_utf8_lossy(label)
        .trim_end_matches([' ', '\0'])
        .into())
}

pub(super) fn boot_support(image: &Image) -> Result<BootSupport, Error> {
    let all = descriptors(image)?;
    let mut support = BootSupport::default();
    let Some(record) = all.iter().find(|volume| volume[0] == BOOT_RECORD) else {
        return Ok(support);
    };
    let catalogue = block(image, number(record, BOOT_CATALOGUE, 4))?;
    let mut platform = PLATFORM_X86;
    for (index, entry) in catalogue.chunks(ENTRY_SIZE).enumerate() {
        match entry[0] {
            VALIDATION_ENTRY | SECTION_HEADER | LAST_SECTION_HEADER => platform = entry[1],
            BOOTABLE => {
                // OVMF tries any image that is a FAT file system, whatever its platform.
                let fat = Fat::open(image, number(entry, BOOT_IMAGE, 4) * BLOCK_SIZE as u64)?;
                let has_loader = fat.map(|it| it.has_x64_loader()).transpose()?;
                let is_for_uefi = platform == PLATFORM_EFI;
                support.uefi |= has_loader.unwrap_or(is_for_uefi);
                support.other_uefi |= is_for_uefi && has_loader == Some(false);
                // SeaBIOS reads only the first entry.
                support.bios |= index == 1 && platform == PLATFORM_X86;
            }
            _ => {}
        }
    }
    Ok(support)
}
