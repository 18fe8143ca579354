//! The reset control register at port 0xCF9, which lies inside PCI's address register. The width
//! of an access tells them apart (Intel ICH9 datasheet, section 13.7.5).

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};

use serde::{Deserialize, Serialize};

use crate::bus::{Access, BusDevice};
use crate::pci::ConfigPorts;
use crate::{Device, Platform, Power, PowerRequest};

const RESET_CONTROL: u64 = 1;
const RESET_NOW: u8 = 1 << 2;
const RESET_KIND: u8 = 0x0A;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct State {
    address: u32,
    reset_kind: u8,
}

pub(super) struct ConfigAndResetPorts {
    config: ConfigPorts,
    reset_kind: AtomicU8,
    power: Arc<dyn Power>,
}

impl ConfigAndResetPorts {
    pub fn new(platform: &Platform) -> Arc<Self> {
        let this = Arc::new(Self {
            config: ConfigPorts::new(platform.pci.clone()),
            reset_kind: AtomicU8::new(0),
            power: platform.power.clone(),
        });
        platform
            .ports
            .map(ConfigPorts::BASE, ConfigPorts::SIZE, this.clone());
        this
    }

    pub fn state(&self) -> State {
        State {
            address: self.config.address(),
            reset_kind: self.reset_kind.load(Ordering::Relaxed),
        }
    }

    pub fn set_state(&self, state: &State) {
        self.config.set_address(state.address);
        (self.reset_kind).store(state.reset_kind & RESET_KIND, Ordering::Relaxed);
    }
}

impl BusDevice for ConfigAndResetPorts {
    fn read(&self, access: Access, data: &mut [u8]) {
        match (access.offset, data) {
            (RESET_CONTROL, [byte]) => *byte = self.reset_kind.load(Ordering::Relaxed),
            (_, data) => self.config.read(access, data),
        }
    }

    fn write(&self, access: Access, data: &[u8]) {
        match (access.offset, data) {
            (RESET_CONTROL, [byte]) if byte & RESET_NOW != 0 => {
                self.power.request(PowerRequest::Reset);
            }
            (RESET_CONTROL, [byte]) => self.reset_kind.store(byte & RESET_KIND, Ordering::Relaxed),
            _ => self.config.write(access, data),
        }
    }
}

impl Device for ConfigAndResetPorts {
    fn reset(&self) {
        self.config.reset();
        self.reset_kind.store(0, Ordering::Relaxed);
    }
}
