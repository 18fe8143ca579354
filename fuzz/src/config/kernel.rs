//! The loader of bzImage and PVH kernels.

use std::fs::{self, File};
use std::path::Path;

use stent_boot::acpi::Machine;
use stent_boot::layout::Layout;
use stent_boot::linux::Kernel;
use vm_memory::{GuestAddress, GuestMemoryMmap};

use crate::Input;

const MIB: u64 = 1 << 20;
const RAM: u64 = 64 * MIB;
/// `cli; 1: hlt; jmp 1b`, padded.
const CODE: &[u8; 16] = b"\xFA\xF4\xEB\xFD            ";

/// Each has an offset, a width and a value.
type Fields = Vec<(usize, usize, u64)>;

fn bzimage() -> Fields {
    vec![
        (0x1F1, 1, 1),
        (0x1F4, 4, 1),
        (0x1FE, 2, 0xAA55),
        (0x200, 2, 0x6AEB),
        (0x202, 4, u32::from_le_bytes(*b"HdrS").into()),
        (0x206, 2, 0x020F),
        (0x211, 1, 1),
        (0x22C, 4, 0x7FFF_FFFF),
        (0x230, 4, 2 * MIB),
        (0x234, 1, 1),
        (0x238, 4, 255),
        (0x258, 8, 16 * MIB),
        (0x260, 4, MIB),
    ]
}

/// An ELF file with words of so many bytes, one segment and Xen's note.
fn pvh(word: usize) -> Fields {
    let (class, machine, length) = if word == 4 { (1, 3, 32) } else { (2, 62, 56) };
    let (load, note, body) = (0x40, 0x40 + length, 0xC0);
    vec![
        (0, 4, u32::from_le_bytes(*b"\x7FELF").into()),
        (4, 1, class),
        (5, 1, 1),
        (18, 2, machine),
        (24 + word, word, load as u64),
        (30 + 3 * word, 2, length as u64),
        (32 + 3 * word, 2, 2),
        (load, 4, 1),
        (load + word, word, 0x400),
        (load + 3 * word, word, 2 * MIB),
        (load + 4 * word, word, CODE.len() as u64),
        (load + 5 * word, word, 0x1000),
        (note, 4, 4),
        (note + word, word, body as u64),
        (note + 4 * word, word, 20),
        (note + length - word, word, 4),
        (body, 4, 4),
        (body + 4, 4, 4),
        (body + 8, 4, 18),
        (body + 12, 4, u32::from_le_bytes(*b"Xen\0").into()),
        (body + 16, 4, 2 * MIB),
    ]
}

fn assemble(fields: &Fields) -> Vec<u8> {
    let mut bytes = [&[0; 0x400][..], CODE].concat();
    for &(offset, width, value) in fields {
        bytes[offset..][..width].copy_from_slice(&value.to_le_bytes()[..width]);
    }
    bytes
}

/// A kernel that only halts.
pub fn idle() -> Vec<u8> {
    assemble(&pvh(8))
}

pub fn load(input: &mut Input<'_>, directory: &Path) {
    let mut fields = [bzimage(), pvh(4), pvh(8)][input.index(3)].clone();
    for _ in 0..input.below(4) {
        let index = input.index(fields.len());
        fields[index].2 = input.near(fields[index].2);
    }
    let mut bytes = assemble(&fields);
    input.damage(4, &mut bytes[..0x270]);
    bytes.truncate(input.usually(u64::MAX) as usize);
    let open = |name, bytes: &[u8]| {
        fs::write(directory.join(name), bytes).unwrap();
        File::open(directory.join(name)).unwrap()
    };
    let initrd = input.one_in(2).then(|| open("initrd", input.bytes(8)));
    let cmdline = "x".repeat(input.pick(&[0, 9, 255, 256]));
    if let Ok(kernel) = Kernel::new(open("kernel", &bytes), initrd, &cmdline) {
        let memory = GuestMemoryMmap::<()>::from_ranges(&[(GuestAddress(0), RAM as usize)]);
        let machine = Machine::new(Layout::new(RAM, 46).unwrap(), vec![0]);
        input.reach_if(kernel.load(&memory.unwrap(), &machine).is_ok(), "a kernel");
    }
}
