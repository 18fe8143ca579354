//! The machine's inventory (DMTF DSP0134, SMBIOS 3.0).
//!
//! An anchor points at a run of structures. Each has a type, a handle by which others refer to it,
//! fixed fields, and then the strings that those fields number from one.

mod memory;
mod processor;
mod structure;
mod system;

use smart_default::SmartDefault;
use structure::Structures;

use crate::acpi::Machine;
use crate::linker::{Linker, Zone};

const MANUFACTURER: &str = "stent";
const END_OF_TABLE: u8 = 127;

/// What a guest knows its machine by. Windows' activation depends on it, so it must last.
#[derive(Clone, Debug, PartialEq, Eq, SmartDefault)]
pub struct Identity {
    /// The bytes in the order in which a UUID is written. All zeros means that there is none.
    pub uuid: [u8; 16],
    /// The system's serial number. NULs, and characters after the 255th, are left out.
    pub serial: String,
    /// The machine's processors are divided evenly among this many sockets.
    #[default = 1]
    pub sockets: u32,
    #[default = 1]
    pub threads_per_core: u32,
    /// EAX and EDX of CPUID leaf 1.
    pub processor_id: [u32; 2],
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Booted {
    Directly,
    ByUefi,
}

/// Adds the structures and their anchor.
pub(crate) fn link(machine: &Machine, booted: Booted, linker: &mut Linker) {
    const CHECKSUM: usize = 5;
    const TABLE_ADDRESS: usize = 16;
    const LENGTH: u8 = 24;
    const VERSION: [u8; 3] = [3, 0, 0];
    const ANCHOR_REVISION: u8 = 1;

    let structures = structures(machine, booted);
    let blob = linker.blob("etc/smbios/smbios-tables", Zone::High, 16);
    let table = linker.append(blob, &structures);

    let anchor = [
        &b"_SM3_\0"[..],
        &[LENGTH],
        &VERSION,
        &[ANCHOR_REVISION, 0],
        &(structures.len() as u32).to_le_bytes(),
        &[0; 8],
    ];
    let blob = linker.blob("etc/smbios/smbios-anchor", Zone::Bios, 16);
    let anchor = linker.append(blob, &anchor.concat());
    linker.pointer(anchor.plus(TABLE_ADDRESS), 8, table);
    linker.checksum(anchor, LENGTH.into(), CHECKSUM);
}

fn structures(machine: &Machine, booted: Booted) -> Vec<u8> {
    let mut all = Structures::default();
    system::describe(&mut all, &machine.identity, booted);
    processor::describe(&mut all, machine);
    memory::describe(&mut all, &machine.layout);
    system::describe_boot(&mut all);
    all.start(END_OF_TABLE).finish();
    all.into_bytes()
}
