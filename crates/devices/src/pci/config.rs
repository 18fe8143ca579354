//! The layout of configuration space.

pub(super) const SIZE: usize = 256;
/// With the extended space of a PCI Express function.
pub(super) const EXPRESS_SIZE: usize = 4096;

/// Offsets in a type 0 header.
pub mod register {
    pub const VENDOR: usize = 0x00;
    pub const DEVICE: usize = 0x02;
    pub const COMMAND: usize = 0x04;
    pub const STATUS: usize = 0x06;
    pub const REVISION: usize = 0x08;
    pub const CLASS: usize = 0x09;
    pub const CACHE_LINE_SIZE: usize = 0x0C;
    pub const HEADER_TYPE: usize = 0x0E;
    pub const SUBSYSTEM_VENDOR: usize = 0x2C;
    pub const SUBSYSTEM: usize = 0x2E;
    pub const EXPANSION_ROM: usize = 0x30;
    pub const CAPABILITIES: usize = 0x34;
    pub const INTERRUPT_LINE: usize = 0x3C;
    pub const INTERRUPT_PIN: usize = 0x3D;

    pub const fn bar(index: usize) -> usize {
        0x10 + 4 * index
    }
}

/// Bits of the command register.
pub mod command {
    pub const IO: u16 = 1 << 0;
    pub const MEMORY: u16 = 1 << 1;
    pub const BUS_MASTER: u16 = 1 << 2;
    pub const SERR: u16 = 1 << 8;
    pub const INTX_DISABLE: u16 = 1 << 10;
}

/// Bits of the status register's low byte.
pub(super) mod status {
    pub const INTERRUPT: u8 = 1 << 3;
    pub const CAPABILITIES: u8 = 1 << 4;
}

/// Offsets in a 64-bit MSI capability without masking.
pub(super) mod msi {
    pub const ID: u8 = 0x05;
    pub const CONTROL: usize = 2;
    pub const ADDRESS: usize = 4;
    pub const DATA: usize = 12;
    pub const ENABLE: u8 = 1 << 0;
    pub const ENABLED_VECTORS: u8 = 7 << 4;
    pub const ADDRESS_64: u8 = 1 << 7;
}
