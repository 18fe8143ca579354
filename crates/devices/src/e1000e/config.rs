//! Configuration space (section 10.1).

use super::registers::VECTORS;
use super::{IDENTITY, PORT_BAR, REGISTER_BAR};
use crate::Platform;
use crate::net::MacAddress;
use crate::pci::{Address, Bar, Builder, Function, MsixLayout, register};

const FLASH_BAR: usize = 1;
const MSIX_LAYOUT: MsixLayout = MsixLayout {
    vectors: VECTORS as u16,
    bar: 3,
    table_offset: 0,
    pending_offset: 0x2000,
};

const MSIX: usize = 0xA0;
const MSIX_ENABLE: u64 = 1 << 31;
const POWER: usize = 0xC8;
const POWER_ID: u8 = 1;
/// Version 1.1, with a need for its driver's initialisation.
const POWER_ABILITIES: u16 = 0x22;
/// The state, the wake-up's enable and the choice of data.
const POWER_CONTROL: u16 = 0x1F03;
const MSI: usize = 0xD0;
const EXPRESS: usize = 0xE0;
const INTEGRATED_ENDPOINT_VERSION_1: u8 = 0x91;

/// Advanced error reporting, then the serial number: each dword's offset, value and writable bits.
const EXTENDED: [(usize, u32, u32); 7] = [
    (0x100, 0x1402_0001, 0),
    (0x104, 0, 0),
    (0x108, 0, 0x03FF_F030),
    (0x10C, 0x0046_2030, 0x03FF_F030),
    (0x114, 0xE000, 0xF1C1),
    (0x118, 0xA0, 0x140),
    (0x140, 0x0001_0003, 0),
];
const SERIAL_NUMBER: usize = 0x144;

pub fn function(platform: &Platform, address: Address, mac: MacAddress) -> Function {
    let memory = |kilobytes: u64| Bar::Memory32 {
        size: kilobytes << 10,
        prefetchable: false,
    };
    let [a, b, c, d, e, f] = mac.0;
    let mut builder = Builder::new(platform, address, IDENTITY)
        .initial(register::SUBSYSTEM_VENDOR, &IDENTITY.vendor.to_le_bytes())
        .initial(register::SUBSYSTEM, &[0; 2])
        .bar(REGISTER_BAR, memory(128))
        .bar(FLASH_BAR, memory(128))
        .bar(PORT_BAR, Bar::Io { size: 32 })
        .bar(MSIX_LAYOUT.bar, memory(16))
        .intx()
        .msix(MSIX, MSIX_LAYOUT)
        .express(EXPRESS)
        .initial(EXPRESS + 2, &[INTEGRATED_ENDPOINT_VERSION_1])
        .msi(MSI)
        .capability(POWER, POWER_ID, &POWER_ABILITIES.to_le_bytes())
        .writable(POWER + 4, &POWER_CONTROL.to_le_bytes())
        .initial(SERIAL_NUMBER, &[f, e, d, 0xFF, 0xFF, c, b, a]);
    for (offset, value, writable) in EXTENDED {
        builder = (builder.initial(offset, &value.to_le_bytes()))
            .writable(offset, &writable.to_le_bytes());
    }
    builder.build()
}

pub fn has_msix(function: &Function) -> bool {
    function.config_value(MSIX, 4) & MSIX_ENABLE != 0
}
