//! Conventional PCI on bus 0 (PCI Local Bus Specification 3.0).
//!
//! A device builds a [`Function`], which keeps its configuration space, moves its BARs and sends
//! its interrupts, and implements [`PciDevice`] for what lies behind the BARs.

mod assign;
mod builder;
mod config;
mod expansion_rom;
mod function;
mod intx;
mod msix;
mod root;
#[cfg(test)]
mod tests;

pub use builder::{Bar, Builder, Identity, MsixLayout};
pub use config::{command, register};
pub use expansion_rom::ExpansionRom;
pub use function::{Function, FunctionState};
pub(crate) use intx::Pirqs;
pub use root::{ConfigPorts, Ecam, Root};

use crate::Device;

/// Where a function sits on bus 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, derive_more::Display)]
#[display("00:{slot:02x}.{function}")]
pub struct Address {
    pub slot: u8,
    pub function: u8,
}

impl Address {
    pub const fn new(slot: u8, function: u8) -> Self {
        Self { slot, function }
    }
}

/// A function's behaviour. Its [`Device::reset`] must call [`Function::reset`].
pub trait PciDevice: Device {
    fn function(&self) -> &Function;

    /// A configuration access lies within one aligned dword of the first 256 bytes.
    fn read_config(&self, offset: usize, data: &mut [u8]) {
        self.function().read_config(offset, data);
    }

    fn write_config(&self, offset: usize, data: &[u8]) {
        self.function().write_config(offset, data);
    }

    /// An access to a BAR, outside the MSI-X structures, as for a [`crate::bus::BusDevice`].
    fn read_bar(&self, _bar: usize, _offset: u64, _data: &mut [u8]) {}

    fn write_bar(&self, _bar: usize, _offset: u64, _data: &[u8]) {}
}
