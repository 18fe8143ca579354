//! The PVH boot protocol (Xen's `docs/misc/pvh.pandoc` and `start_info.h`).
//!
//! An ELF file's segments go at their physical addresses. A note names a 32-bit entry point, where
//! EBX points at the start info.
//!
//! The file is loaded here because linux-loader's ELF loader takes no 32-bit file, loses the entry
//! point when another note segment follows, and leaves the last boot's data in the BSS.

use elf::abi::{EI_CLASS, EI_DATA, EI_NIDENT, ELFCLASS32, ELFCLASS64, ELFDATA2LSB};
use elf::abi::{EM_386, EM_X86_64, PT_LOAD, PT_NOTE};
use elf::endian::LittleEndian;
use elf::file::{Class, FileHeader};
use elf::parse::ParseAt;
use elf::segment::{ProgramHeader, SegmentTable};
use linux_loader::start_info::{
    XEN_HVM_START_MAGIC_VALUE, hvm_memmap_table_entry, hvm_modlist_entry, hvm_start_info,
};
use vm_memory::ByteValued;

use super::image::{Image, Protocol, Segment};
use super::source::Source;
use super::{Handover, LoadError, low_memory};
use crate::layout::MIB;

const ELF_MAGIC: &[u8] = b"\x7FELF";
const ELF_HEADER_LENGTH: usize = 64;
const E_MACHINE: usize = 18;
const NOTE_HEADER_LENGTH: usize = 12;
const NOTE_OWNER: &[u8] = b"Xen\0";
const XEN_ELFNOTE_PHYS32_ENTRY: u32 = 18;

/// Far more than any kernel has. They bound the work that a file can cause.
const MAX_PROGRAM_HEADERS: usize = 256;
const MAX_NOTE_BYTES: u64 = 64 << 10;
/// The protocol has no limit, but Linux silently drops the rest.
const CMDLINE_LIMIT: usize = 2047;
/// The first version with a memory map.
const START_INFO_VERSION: u32 = 1;

pub(super) fn is_elf(head: &[u8]) -> bool {
    head.starts_with(ELF_MAGIC)
}

pub(super) fn parse(file: &Source) -> Result<Image, LoadError> {
    let mut segments = Vec::new();
    let mut entry = None;
    for (kind, segment) in program_headers(file)? {
        if kind == PT_LOAD && segment.memory_size > 0 {
            segments.push(segment);
        } else if kind == PT_NOTE && entry.is_none() {
            let length = segment.file_size.min(MAX_NOTE_BYTES) as usize;
            entry = find_entry(&file.read(segment.offset, length)?);
        }
    }
    let entry = entry.ok_or(LoadError::NotPvh)?;

    segments.sort_by_key(|segment| segment.address);
    let mut end = 0;
    for segment in &segments {
        if segment.address < MIB {
            return Err(LoadError::BadAddress(segment.address));
        } else if segment.address < end {
            return Err(LoadError::Damaged("its segments overlap"));
        } else if segment.file_size > segment.memory_size {
            return Err(LoadError::Damaged(
                "a segment is larger than its place in memory",
            ));
        } else if segment.file_size > 0 {
            file.require(segment.offset, segment.file_size)?;
        }
        end = segment.address.saturating_add(segment.memory_size);
    }
    let holds_entry = |segment: &Segment| {
        entry
            .checked_sub(segment.address)
            .is_some_and(|offset| offset < segment.file_size)
    };
    if !segments.iter().any(holds_entry) {
        return Err(LoadError::Damaged(
            "its entry point is outside its segments",
        ));
    }
    Ok(Image {
        protocol: Protocol::Pvh,
        segments,
        entry,
        end,
        initrd_limit: u64::MAX,
        cmdline_limit: CMDLINE_LIMIT,
    })
}

/// Each program header's type and extent.
fn program_headers(file: &Source) -> Result<Vec<(u32, Segment)>, LoadError> {
    let header = file.read(0, ELF_HEADER_LENGTH)?;
    if header[EI_DATA] != ELFDATA2LSB {
        return Err(LoadError::WrongArchitecture("a big-endian processor"));
    }
    let machine = u16::from_le_bytes([header[E_MACHINE], header[E_MACHINE + 1]]);
    if ![EM_386, EM_X86_64].contains(&machine) {
        return Err(LoadError::WrongArchitecture("another processor"));
    }
    let class = match header[EI_CLASS] {
        ELFCLASS32 => Class::ELF32,
        ELFCLASS64 => Class::ELF64,
        _ => return Err(LoadError::Damaged("its ELF class is unknown")),
    };
    let header = FileHeader::parse_tail((LittleEndian, class, 0, 0), &header[EI_NIDENT..]);
    let header = header.or(Err(LoadError::Damaged("its ELF header is malformed")))?;
    let (count, length) = (usize::from(header.e_phnum), ProgramHeader::size_for(class));
    if count == 0 {
        return Err(LoadError::NotPvh);
    }
    if count > MAX_PROGRAM_HEADERS || usize::from(header.e_phentsize) != length {
        return Err(LoadError::Damaged("its program headers are malformed"));
    }
    let table = file.read(header.e_phoff, count * length)?;
    let describe = |header: ProgramHeader| {
        let segment = Segment {
            offset: header.p_offset,
            file_size: header.p_filesz,
            address: header.p_paddr,
            memory_size: header.p_memsz,
        };
        (header.p_type, segment)
    };
    let headers = SegmentTable::new(LittleEndian, class, &table);
    Ok(headers.iter().map(describe).collect())
}

fn find_entry(mut notes: &[u8]) -> Option<u64> {
    loop {
        let (header, rest) = notes.split_at_checked(NOTE_HEADER_LENGTH)?;
        let (words, _) = header.as_chunks();
        let [owner_length, value_length, kind] = [0, 1, 2].map(|at| u32::from_le_bytes(words[at]));
        let padded = |length: u32| (length as usize).next_multiple_of(4);
        let (owner, rest) = rest.split_at_checked(padded(owner_length))?;
        let (value, rest) = rest.split_at_checked(padded(value_length))?;
        if owner == NOTE_OWNER && kind == XEN_ELFNOTE_PHYS32_ENTRY && value_length >= 4 {
            return Some(u32::from_le_bytes(*value.first_chunk()?).into());
        }
        notes = rest;
    }
}

/// The start info, followed by the module list and the memory map that it points at.
pub(super) fn start_info(handover: &Handover) -> Vec<u8> {
    let modules = low_memory::BOOT_INFO + size_of::<hvm_start_info>() as u64;
    let has_initrd = !handover.initrd.is_empty();
    let info = hvm_start_info {
        magic: XEN_HVM_START_MAGIC_VALUE,
        version: START_INFO_VERSION,
        nr_modules: has_initrd.into(),
        modlist_paddr: if has_initrd { modules } else { 0 },
        cmdline_paddr: low_memory::CMDLINE,
        rsdp_paddr: handover.rsdp,
        memmap_paddr: modules + size_of::<hvm_modlist_entry>() as u64,
        memmap_entries: handover.memory_map.len() as u32,
        ..hvm_start_info::default()
    };
    let initrd = hvm_modlist_entry {
        paddr: handover.initrd.start,
        size: handover.initrd.end - handover.initrd.start,
        ..hvm_modlist_entry::default()
    };
    let mut bytes = [info.as_slice(), initrd.as_slice()].concat();
    for region in &handover.memory_map {
        let entry = hvm_memmap_table_entry {
            addr: region.start,
            size: region.size,
            type_: region.kind as u32,
            reserved: 0,
        };
        bytes.extend(entry.as_slice());
    }
    bytes
}
