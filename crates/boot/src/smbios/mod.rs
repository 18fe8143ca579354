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
const TABLES: &str = "etc/smbios/smbios-tables";
const ANCHOR: &str = "etc/smbios/smbios-anchor";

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
    ByBios,
}

/// Adds the structures and their anchor.
pub(crate) fn link(machine: &Machine, booted: Booted, linker: &mut Linker) {
    const CHECKSUM: usize = 5;
    const TABLE_ADDRESS: usize = 16;
    const LENGTH: u8 = 24;
    const VERSION: [u8; 3] = [3, 0, 0];
    const ANCHOR_REVISION: u8 = 1;

    let structures = structures(machine, booted).into_bytes();
    let blob = linker.blob(TABLES, Zone::High, 16);
    let table = linker.append(blob, &structures);

    let anchor = [
        &b"_SM3_\0"[..],
        &[LENGTH],
        &VERSION,
        &[ANCHOR_REVISION, 0],
        &(structures.len() as u32).to_le_bytes(),
        &[0; 8],
    ];
    let blob = linker.blob(ANCHOR, Zone::Bios, 16);
    let anchor = linker.append(blob, &anchor.concat());
    linker.pointer(anchor.plus(TABLE_ADDRESS), 8, table);
    linker.checksum(anchor, LENGTH.into(), CHECKSUM);
}

/// The files for SeaBIOS, which fills in the anchor's address and checksums. That has the form of
/// version 2, as Windows looks for no other under a BIOS (section 5.2.1).
pub(crate) fn for_bios(machine: &Machine) -> [(&'static str, Vec<u8>); 2] {
    const LENGTH: u8 = 31;
    const VERSION: [u8; 2] = [2, 8];
    const VERSION_IN_BCD: u8 = 0x28;

    let all = structures(machine, Booted::ByBios);
    let (longest, count) = (all.longest as u16, all.next_handle());
    let tables = all.into_bytes();
    let anchor = [
        &b"_SM_\0"[..],
        &[LENGTH],
        &VERSION,
        &longest.to_le_bytes(),
        &[0; 6],
        b"_DMI_\0",
        &(tables.len() as u16).to_le_bytes(),
        &[0; 4],
        &count.to_le_bytes(),
        &[VERSION_IN_BCD],
    ];
    [(ANCHOR, anchor.concat()), (TABLES, tables)]
}

fn structures(machine: &Machine, booted: Booted) -> Structures {
    let mut all = Structures::default();
    system::describe(&mut all, &machine.identity, booted);
    processor::describe(&mut all, machine);
    memory::describe(&mut all, &machine.layout);
    system::describe_boot(&mut all);
    all.start(END_OF_TABLE).finish();
    all
}
