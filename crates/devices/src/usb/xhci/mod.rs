//! A USB host controller (eXtensible Host Controller Interface 1.0), laid out as 1b36:000d.
//!
//! The driver puts transfer request blocks (TRBs) on rings in its memory, one for commands and one
//! for each endpoint, and rings a doorbell. The controller answers on an interrupter's event ring.
//!
//! There is no schedule and no thread. After anything that may have made work possible, be it a
//! register write or input at a device, the thread that caused it does that work.

mod commands;
mod context;
mod controller;
mod descriptor;
mod interrupter;
mod port;
mod registers;
mod ring;
mod transfers;
mod trb;

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{Attention, UsbDevice};
use crate::pci::{self, Bar, Builder, Function, FunctionState, Identity, MsixLayout, PciDevice};
use crate::registers::{read_dwords, write_dwords};
use crate::state::{Outline, Saved, StateError};
use crate::time::{Clock, Timer};
use crate::{Device, LogLimit, Platform};
use controller::Controller;

const SLOTS: u8 = 64;
const INTERRUPTERS: usize = 16;
/// Each connector is two ports. The USB 3 ports come first, and stay empty.
const CONNECTORS: usize = 4;
const PORTS: usize = 2 * CONNECTORS;

const IDENTITY: Identity = Identity {
    vendor: 0x1B36,
    device: 0x000D,
    revision: 1,
    class: 0x0C_03_30,
};
const REGISTERS: Bar = Bar::Memory64 {
    size: 0x4000,
    prefetchable: false,
};
const SERIAL_BUS_RELEASE: usize = 0x60;
const USB_3_0: u8 = 0x30;
const MSIX_CAPABILITY: usize = 0x90;
const EXPRESS_CAPABILITY: usize = 0xA0;
const MSIX: MsixLayout = MsixLayout {
    vectors: INTERRUPTERS as u16,
    bar: 0,
    table_offset: 0x3000,
    pending_offset: 0x3800,
};

#[derive(Serialize, Deserialize)]
struct SavedXhci {
    function: FunctionState,
    controller: controller::SavedController,
}

pub struct Xhci {
    function: Function,
    controller: Mutex<Controller>,
    clock: Arc<dyn Clock>,
    timer: Box<dyn Timer>,
    log_limit: LogLimit,
}

impl Xhci {
    /// # Panics
    ///
    /// With more than four devices.
    pub fn new(
        platform: &Platform,
        address: pci::Address,
        devices: Vec<Box<dyn UsbDevice>>,
    ) -> Arc<Self> {
        assert!(devices.len() <= CONNECTORS, "too many USB devices");
        let function = Builder::new(platform, address, IDENTITY)
            .bar(0, REGISTERS)
            .intx()
            .initial(SERIAL_BUS_RELEASE, &[USB_3_0])
            .express(EXPRESS_CAPABILITY)
            .msix(MSIX_CAPABILITY, MSIX)
            .build();
        let this = Arc::new_cyclic(|this: &Weak<Self>| {
            let this = this.clone();
            let attention: Attention = Arc::new(move || {
                if let Some(this) = this.upgrade() {
                    this.change(|_| {});
                }
            });
            for device in &devices {
                device.connect(attention.clone());
            }
            Self {
                function,
                controller: Mutex::new(Controller::new(platform.memory.clone(), devices)),
                clock: platform.clock.clone(),
                timer: platform.clock.timer(Box::new(move || attention())),
                log_limit: LogLimit::default(),
            }
        });
        platform.pci.plug(this.clone());
        this
    }

    /// Makes a change, does the work that is possible after it, and interrupts.
    fn change(&self, edit: impl FnOnce(&mut Controller)) {
        let controller = &mut *self.controller.lock();
        controller.now = self.clock.now();
        edit(controller);
        controller.next_look = None;
        if !controller.quiesced
            && self.function.is_bus_master()
            && let Err(fault) = controller.work()
        {
            controller.fail(fault);
            if self.log_limit.allows() {
                tracing::warn!("the USB controller has halted until its driver resets it: {fault}");
            }
        }
        self.timer.set(controller.next_look);
        if !controller.quiesced {
            controller.interrupt(&self.function);
        }
    }
}

impl Device for Xhci {
    fn quiesce(&self) {
        self.change(|controller| controller.quiesced = true);
    }

    fn resume(&self) {
        self.change(|controller| controller.quiesced = false);
    }

    fn reset(&self) {
        self.change(|controller| {
            self.function.reset();
            controller.reset();
        });
    }

    fn outline(&self) -> Option<Outline> {
        Some(Outline::new("USB controller"))
    }

    fn save(&self) -> Result<Saved, StateError> {
        Saved::of(&SavedXhci {
            function: self.function.save(),
            controller: self.controller.lock().save()?,
        })
    }

    fn restore(&self, saved: &Saved) -> Result<(), StateError> {
        let SavedXhci {
            function,
            controller,
        } = saved.read()?;
        self.controller
            .lock()
            .restore(&controller, self.clock.now())?;
        self.function.restore(&function)
    }
}

impl PciDevice for Xhci {
    fn function(&self) -> &Function {
        &self.function
    }

    /// Work may be waiting for bus mastering, and an interrupt for MSI-X.
    fn write_config(&self, offset: usize, data: &[u8]) {
        self.change(|_| self.function.write_config(offset, data));
    }

    fn read_bar(&self, _: usize, offset: u64, data: &mut [u8]) {
        let mut controller = self.controller.lock();
        controller.now = self.clock.now();
        read_dwords(offset, data, |offset| controller.read(offset));
    }

    fn write_bar(&self, _: usize, offset: u64, data: &[u8]) {
        self.change(|controller| {
            write_dwords(offset, data, |offset, write| {
                controller.write(offset, write)
            });
        });
    }
}
