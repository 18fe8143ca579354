//! The LPC bridge at 00:1f.0, which places the power management registers and routes PCI
//! interrupts to the PICs (Intel ICH9 datasheet, section 13.1).

use std::sync::Arc;

use super::power::{self, PowerManagement};
use crate::bus::Window;
use crate::pci::{
    Address, Builder, Function, FunctionState, Identity, PciDevice, Pirqs, command, register,
};
use crate::state::StateError;
use crate::{Device, Platform};

const ADDRESS: Address = Address::new(0x1F, 0);
const IDENTITY: Identity = Identity {
    vendor: 0x8086,
    device: 0x2918,
    revision: 2,
    class: 0x06_01_00,
};

const PM_BASE: usize = 0x40;
const PM_ADDRESS: u16 = 0xFF80;
const ACPI_CONTROL: usize = 0x44;
const ACPI_ENABLE: u8 = 1 << 7;
/// Four registers each, for PIRQA to D and for PIRQE to H.
const ROUTES: [usize; 2] = [0x60, 0x68];
const ROUTE_OFF: u8 = 1 << 7;
const ROUTE_IRQ: u8 = 0x0F;
/// The ISA interrupts that a PIRQ may take.
const ROUTABLE: u16 = 0b1101_1110_1111_1000;
/// GEN_PMCON_1. Its lock bit stays set until a reset.
const PM_CONFIGURATION: usize = 0xA0;
const SMI_LOCK: u8 = 1 << 4;

pub(super) struct Lpc {
    function: Function,
    power: Arc<PowerManagement>,
    power_management: Window,
    pirqs: Pirqs,
}

impl Lpc {
    pub fn new(platform: &Platform, power: Arc<PowerManagement>) -> Arc<Self> {
        let decodes = command::IO | command::MEMORY | command::BUS_MASTER;
        let mut builder = Builder::new(platform, ADDRESS, IDENTITY)
            .multifunction()
            .initial(register::COMMAND, &decodes.to_le_bytes())
            .initial(PM_BASE, &[1])
            .writable(PM_BASE, &PM_ADDRESS.to_le_bytes())
            .writable(ACPI_CONTROL, &[ACPI_ENABLE])
            .writable(PM_CONFIGURATION, &[SMI_LOCK]);
        for routes in ROUTES {
            builder = builder
                .initial(routes, &[ROUTE_OFF; 4])
                .writable(routes, &[ROUTE_OFF | ROUTE_IRQ; 4]);
        }
        let power_management = platform.ports.fixed_window(power::SIZE);
        power_management.attach(power.clone());
        let this = Arc::new(Self {
            function: builder.build(),
            power,
            power_management,
            pirqs: platform.pirqs.clone(),
        });
        platform.pci.plug(this.clone());
        this
    }

    pub fn map_power_management(&self, base: u16) {
        self.write_config(PM_BASE, &base.to_le_bytes());
        self.write_config(ACPI_CONTROL, &[ACPI_ENABLE]);
    }

    pub fn pm_base(&self) -> u16 {
        self.function.config_value(PM_BASE, 2) as u16 & PM_ADDRESS
    }

    pub fn set_state(&self, state: &FunctionState) -> Result<(), StateError> {
        self.function.restore(state)?;
        self.apply();
        Ok(())
    }

    fn apply(&self) {
        let byte = |offset| self.function.config_value(offset, 1) as u8;
        let base = self.pm_base().into();
        self.power_management
            .place((byte(ACPI_CONTROL) & ACPI_ENABLE != 0).then_some(base));
        for pirq in 0..8 {
            let route = byte(ROUTES[pirq / 4] + pirq % 4);
            let routed = route & ROUTE_OFF == 0 && ROUTABLE >> route & 1 != 0;
            self.pirqs.route(pirq, routed.then_some(route));
        }
    }
}

impl PciDevice for Lpc {
    fn function(&self) -> &Function {
        &self.function
    }

    fn write_config(&self, offset: usize, data: &[u8]) {
        self.function.write_config(offset, data);
        if offset == PM_CONFIGURATION && data[0] & SMI_LOCK != 0 {
            self.power.lock_smis();
        }
        if self.power.smis_are_locked() {
            self.function.set_config(PM_CONFIGURATION, &[SMI_LOCK]);
        }
        self.apply();
    }
}

impl Device for Lpc {
    fn reset(&self) {
        self.function.reset();
        self.apply();
    }
}
