//! An ELF core of a machine, laid out as by QEMU's `dump-guest-memory`.
//!
//! The first segment has an `NT_PRSTATUS` note for each vCPU, which debuggers read, and then a
//! `QEMU` note for each, which `elf2dmp` and `crash` read. Each other segment is a range of RAM,
//! whose virtual address is its physical one.

use kvm_bindings::{kvm_dtable, kvm_regs, kvm_segment};
use libc::{
    ELFCLASS64, ELFDATA2LSB, EM_X86_64, ET_CORE, EV_CURRENT, NT_PRSTATUS, PT_LOAD, PT_NOTE,
};
use stent_devices::memory::PAGE_SIZE;
use zerocopy::{Immutable, IntoBytes};

use crate::vcpu::Registers;

const NOTE_ALIGNMENT: usize = 4;
const QEMU_STATE_VERSION: u32 = 1;
/// In Linux's `struct elf_prstatus`.
const THREAD_ID: usize = 32;
const REGISTERS: usize = 112;
const STATUS_LENGTH: usize = 336;

#[derive(Default, IntoBytes, Immutable)]
#[repr(C)]
struct ElfHeader {
    magic: [u8; 4],
    identity: [u8; 3],
    padding: [u8; 9],
    kind: u16,
    machine: u16,
    version: u32,
    entry: u64,
    segments_offset: u64,
    sections_offset: u64,
    flags: u32,
    size: u16,
    segment_size: u16,
    segments: u16,
    sections: [u16; 3],
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct Segment {
    kind: u32,
    flags: u32,
    offset: u64,
    virtual_address: u64,
    physical_address: u64,
    file_size: u64,
    memory_size: u64,
    alignment: u64,
}

impl Segment {
    fn new(kind: u32, offset: u64, address: u64, size: u64) -> Self {
        Self {
            kind,
            flags: 0,
            offset,
            virtual_address: address,
            physical_address: address,
            file_size: size,
            memory_size: size,
            alignment: 0,
        }
    }
}

/// `QEMUCPUState`.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct QemuState {
    version: u32,
    size: u32,
    /// RAX to RFLAGS, in the order that KVM has them too.
    general: kvm_regs,
    segments: [QemuSegment; 8],
    tables: [QemuSegment; 2],
    control: [u64; 5],
    kernel_gs_base: u64,
}

#[derive(Default, IntoBytes, Immutable)]
#[repr(C)]
struct QemuSegment {
    selector: u32,
    limit: u32,
    /// As in the upper half of a descriptor.
    flags: u32,
    padding: u32,
    base: u64,
}

/// All of the file but the memory.
pub(super) struct Core {
    pub head: Vec<u8>,
    /// Where each range starts. They are aligned, so that pages of zeros can be holes.
    pub offsets: Vec<u64>,
    pub length: u64,
}

impl Core {
    /// Takes the address and the size of each range of RAM.
    pub fn new(vcpus: &[Registers], ram: &[(u64, u64)]) -> Self {
        let statuses = (1..).zip(vcpus).map(|(id, vcpu)| status_note(id, vcpu));
        let notes = Vec::from_iter(statuses.chain(vcpus.iter().map(qemu_note))).concat();
        let header = ElfHeader {
            magic: *b"\x7fELF",
            identity: [ELFCLASS64, ELFDATA2LSB, EV_CURRENT as u8],
            kind: ET_CORE,
            machine: EM_X86_64,
            version: EV_CURRENT,
            segments_offset: size_of::<ElfHeader>() as u64,
            size: size_of::<ElfHeader>() as u16,
            segment_size: size_of::<Segment>() as u16,
            segments: 1 + ram.len() as u16,
            ..ElfHeader::default()
        };
        let notes_offset = size_of::<ElfHeader>() + (1 + ram.len()) * size_of::<Segment>();
        let of_notes = Segment::new(PT_NOTE, notes_offset as u64, 0, notes.len() as u64);
        let mut length = (notes_offset + notes.len()).next_multiple_of(PAGE_SIZE) as u64;
        let mut loads = Vec::new();
        for &(address, size) in ram {
            loads.push(Segment::new(PT_LOAD, length, address, size));
            length += size;
        }
        let segments = [of_notes.as_bytes(), loads.as_bytes()].concat();
        Self {
            head: [header.as_bytes(), &segments, &notes].concat(),
            offsets: loads.iter().map(|load| load.offset).collect(),
            length,
        }
    }
}

fn note(name: &[u8], kind: u32, contents: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    let header = [name.len() as u32, contents.len() as u32, kind];
    for part in [header.as_bytes(), name, contents] {
        bytes.extend(part);
        bytes.resize(bytes.len().next_multiple_of(NOTE_ALIGNMENT), 0);
    }
    bytes
}

fn status_note(id: u32, vcpu: &Registers) -> Vec<u8> {
    let (r, s) = (&vcpu.general, &vcpu.system);
    let [cs, ss, ds, es, fs, gs] =
        [s.cs, s.ss, s.ds, s.es, s.fs, s.gs].map(|it| it.selector.into());
    let no_system_call = 0;
    #[rustfmt::skip]
    let user_regs = [
        r.r15, r.r14, r.r13, r.r12, r.rbp, r.rbx, r.r11, r.r10, r.r9, r.r8,
        r.rax, r.rcx, r.rdx, r.rsi, r.rdi, no_system_call, r.rip, cs, r.rflags, r.rsp, ss,
        s.fs.base, s.gs.base, ds, es, fs, gs,
    ];
    let mut status = [0; STATUS_LENGTH];
    _ = id.write_to_prefix(&mut status[THREAD_ID..]);
    _ = user_regs.write_to_prefix(&mut status[REGISTERS..]);
    note(b"CORE\0", NT_PRSTATUS.cast_unsigned(), &status)
}

fn qemu_note(vcpu: &Registers) -> Vec<u8> {
    let s = &vcpu.system;
    let table = |table: kvm_dtable| QemuSegment {
        limit: table.limit.into(),
        base: table.base,
        ..QemuSegment::default()
    };
    let state = QemuState {
        version: QEMU_STATE_VERSION,
        size: size_of::<QemuState>() as u32,
        general: vcpu.general,
        segments: [s.cs, s.ds, s.es, s.fs, s.gs, s.ss, s.ldt, s.tr].map(qemu_segment),
        tables: [s.gdt, s.idt].map(table),
        control: [s.cr0, 0, s.cr2, s.cr3, s.cr4],
        kernel_gs_base: vcpu.kernel_gs_base,
    };
    note(b"QEMU\0", 0, state.as_bytes())
}

fn qemu_segment(it: kvm_segment) -> QemuSegment {
    let present = u8::from(it.present != 0 && it.unusable == 0);
    let access = it.type_ | it.s << 4 | it.dpl << 5 | present << 7;
    let sizes = it.avl << 4 | it.l << 5 | it.db << 6 | it.g << 7;
    QemuSegment {
        selector: it.selector.into(),
        limit: it.limit,
        flags: u32::from_le_bytes([0, access, sizes, 0]),
        padding: 0,
        base: it.base,
    }
}
