//! The SATA controller of Intel's ICH9 (AHCI 1.3.1; ICH9 datasheet, section 14).
//!
//! Each port has a list of 32 command slots in guest memory. A driver puts an ATA command
//! and a table of buffers in a slot, and sets the slot's bit in the port's `PxCI`. The drive answers
//! with a FIS, which lands in the port's receive area and raises an interrupt. After an error the
//! port halts until the driver restarts it.
//!
//! A vCPU only touches registers; commands run on the thread `ahci0`. But a reset of a port or of
//! the controller, or an end to bus mastering, holds its vCPU until the host's I/O is over: the host
//! can't take I/O back, and drivers reuse their buffers straight afterwards.

mod ata;
mod command;
mod fis;
mod hba;
mod identify;
mod port;
#[cfg(test)]
mod tests;
mod worker;

use std::io;
use std::sync::Arc;

use stent_sandbox::Thread;

use crate::pci::{Address, Bar, Builder, Function, Identity, PciDevice};
use crate::registers::{read_dwords, write_dwords};
use crate::state::{Outline, Saved, StateError};
use crate::storage::Unit;
use crate::{Device, Platform};
use hba::Hba;
pub use identify::SERIAL_LENGTH;

/// Where the chipset has its SATA controller.
pub const ADDRESS: Address = Address::new(0x1F, 2);
/// The ICH9 has six. Ours has more for more drives, while their registers fit in its page.
const MIN_PORTS: usize = 6;
pub const MAX_PORTS: usize = 30;

const IDENTITY: Identity = Identity {
    vendor: 0x8086,
    device: 0x2922,
    revision: 2,
    class: 0x01_06_01,
};
const MSI_CAPABILITY: usize = 0x80;
const MAP_REGISTER: usize = 0x90;
const MAP_AHCI_MODE: u8 = 1 << 6;
const SATA_CAPABILITY: usize = 0xA8;
const SATA_CAPABILITY_ID: u8 = 0x12;
/// Revision 1.0, with the index and data ports 16 bytes into BAR 4.
const SATA_CAPABILITY_BODY: [u8; 3] = [0x10, 0, 0x48];

const PORT_BAR: usize = 4;
const PORT_BAR_SIZE: u64 = 0x20;
const INDEX_PORT: u64 = 0x10;
const DATA_PORT: u64 = 0x14;
const REGISTER_BAR: usize = 5;
const REGISTER_BAR_SIZE: u64 = 0x1000;

pub struct Ahci {
    hba: Arc<Hba>,
    thread: Option<Thread>,
}

impl Ahci {
    /// Plugs in a controller with unit N on port N.
    pub fn new(platform: &Platform, address: Address, units: Vec<Unit>) -> io::Result<Arc<Self>> {
        if units.len() > MAX_PORTS {
            let message = format!("SATA takes {MAX_PORTS} drives; move some to `bus=scsi`");
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        units.iter().for_each(Unit::use_atapi);
        let registers = Bar::Memory32 {
            size: REGISTER_BAR_SIZE,
            prefetchable: false,
        };
        let function = Builder::new(platform, address, IDENTITY)
            .multifunction()
            .initial(MAP_REGISTER, &[MAP_AHCI_MODE])
            .bar(
                PORT_BAR,
                Bar::Io {
                    size: PORT_BAR_SIZE,
                },
            )
            .bar(REGISTER_BAR, registers)
            .intx()
            .capability(SATA_CAPABILITY, SATA_CAPABILITY_ID, &SATA_CAPABILITY_BODY)
            .msi(MSI_CAPABILITY)
            .build();
        let hba = Arc::new(Hba::new(function, platform.memory.clone(), units)?);
        let thread = Some(worker::spawn(hba.clone(), platform)?);
        let ahci = Arc::new(Self { hba, thread });
        platform.pci.plug(ahci.clone());
        Ok(ahci)
    }
}

impl Device for Ahci {
    fn quiesce(&self) {
        self.hba.quiesce();
    }

    fn resume(&self) {
        self.hba.resume();
    }

    fn reset(&self) {
        self.hba.power_cycle();
    }

    fn outline(&self) -> Option<Outline> {
        Some(
            (0..)
                .zip(&self.hba.units)
                .fold(Outline::new("SATA controller"), |outline, (port, unit)| {
                    outline.with(format_args!("port {port}"), unit.outline())
                }),
        )
    }

    fn save(&self) -> Result<Saved, StateError> {
        self.hba.save()
    }

    fn restore(&self, saved: &Saved) -> Result<(), StateError> {
        self.hba.restore(saved)
    }
}

impl PciDevice for Ahci {
    fn function(&self) -> &Function {
        &self.hba.function
    }

    fn write_config(&self, offset: usize, data: &[u8]) {
        self.hba.write_config(offset, data);
    }

    fn read_bar(&self, bar: usize, offset: u64, data: &mut [u8]) {
        let registers = &self.hba.lock().registers;
        read_dwords(offset, data, |offset| match (bar, offset) {
            (REGISTER_BAR, _) => registers.read(offset),
            (_, INDEX_PORT) => registers.index,
            (_, DATA_PORT) => registers.read(registers.index.into()),
            _ => 0,
        });
    }

    fn write_bar(&self, bar: usize, offset: u64, data: &[u8]) {
        write_dwords(offset, data, |offset, write| match (bar, offset) {
            (REGISTER_BAR, _) => self.hba.write(offset, write),
            (_, INDEX_PORT) => {
                let index = &mut self.hba.lock().registers.index;
                write.apply(index, REGISTER_BAR_SIZE as u32 - 4);
            }
            (_, DATA_PORT) => {
                let index = self.hba.lock().registers.index;
                self.hba.write(index.into(), write);
            }
            _ => {}
        });
    }
}

impl Drop for Ahci {
    fn drop(&mut self) {
        self.hba.lock().is_closing = true;
        self.hba.doorbell.ring();
        if let Some(thread) = self.thread.take() {
            thread.join();
        }
    }
}
