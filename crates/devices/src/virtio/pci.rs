//! The PCI transport (Virtio 1.2, section 4.1).
//!
//! BAR 1 holds the MSI-X structures. BAR 4 has a page each for the common configuration, the
//! interrupt status, the device's configuration and the queues' doorbells.

use std::io;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::common::{Common, Effect};
use super::signals::{Signals, SignalsState};
use super::{Description, VirtioDevice, Virtqueue, Workers};
use crate::bus::Doorbell;
use crate::pci::{Address, Bar, Builder, Function, FunctionState, Identity, MsixLayout, PciDevice};
use crate::registers::answer;
use crate::state::{Outline, Saved, StateError};
use crate::{Device, Platform};

const VENDOR: u16 = 0x1AF4;
const FIRST_DEVICE_ID: u16 = 0x1040;

pub(crate) const MSIX_BAR: usize = 1;
pub(crate) const REGISTER_BAR: usize = 4;
const PAGE: u64 = 0x1000;
pub(crate) const COMMON: u64 = 0;
pub(crate) const ISR: u64 = PAGE;
pub(crate) const DEVICE_CONFIG: u64 = 2 * PAGE;
pub(crate) const NOTIFY: u64 = 3 * PAGE;
pub(crate) const NOTIFY_STRIDE: u64 = 4;

const VENDOR_CAPABILITY: u8 = 0x09;
/// A capability through which the BARs can be reached from configuration space.
const ACCESS: usize = 0x84;
const ACCESS_BAR: usize = ACCESS + 4;
const ACCESS_OFFSET: usize = ACCESS + 8;
const ACCESS_LENGTH: usize = ACCESS + 12;
const ACCESS_DATA: usize = ACCESS + 16;
pub(crate) const MSIX_CAPABILITY: usize = 0x98;

pub struct VirtioPci {
    signals: Arc<Signals>,
    kicks: Vec<Arc<Doorbell>>,
    transport: Mutex<Transport>,
}

struct Transport {
    description: Description,
    common: Common,
    quiesced: bool,
    // Before `device`, so that its threads end first.
    workers: Workers,
    device: Box<dyn VirtioDevice>,
}

#[derive(Serialize, Deserialize)]
struct State {
    function: FunctionState,
    common: Common,
    signals: SignalsState,
    device: Saved,
}

impl VirtioPci {
    /// Starts the device's threads and puts it on the bus.
    pub fn new(
        platform: &Platform,
        address: Address,
        mut device: impl VirtioDevice,
    ) -> io::Result<Arc<Self>> {
        let description = device.describe();
        let function = build_function(platform, address, &description);
        let queues = description.queue_sizes.len();
        let mut kicks = Vec::new();
        for queue in 0..queues as u64 {
            let kick = Arc::new(Doorbell::new()?);
            let window = function.window(REGISTER_BAR);
            window.add_doorbell(NOTIFY + queue * NOTIFY_STRIDE, kick.clone());
            kicks.push(kick);
        }
        let signals = Arc::new(Signals::new(description.name, function, queues));
        let mut workers = Workers::new(platform, signals.clone(), kicks.clone());
        device.start(&mut workers)?;

        let this = Arc::new(Self {
            signals,
            kicks,
            transport: Mutex::new(Transport {
                common: Common::new(&description).without(device.withheld_features()),
                description,
                quiesced: false,
                workers,
                device: Box::new(device),
            }),
        });
        platform.pci.plug(this.clone());
        Ok(this)
    }

    /// Changes the transport, then starts or stops the workers to match.
    fn change(&self, edit: impl FnOnce(&mut Transport)) {
        let transport = &mut *self.transport.lock();
        edit(transport);
        let common = &transport.common;
        let vectors = common.queues.iter().map(|queue| queue.vector);
        self.signals.set_vectors(common.config_vector, vectors);

        let may_run = common.driver_is_ready()
            && self.function().is_bus_master()
            && !transport.quiesced
            && self.signals.failure_status() == 0;
        if !may_run {
            transport.stop();
        } else if !transport.workers.are_running() {
            transport.run(&self.signals);
        }
    }

    /// The offset and length that the access capability points at, if it is valid.
    fn access_target(&self) -> Option<(u64, usize)> {
        let value = |offset, width| self.function().config_value(offset, width);
        let (offset, length) = (value(ACCESS_OFFSET, 4), value(ACCESS_LENGTH, 4));
        (value(ACCESS_BAR, 1) == REGISTER_BAR as u64 && matches!(length, 1 | 2 | 4))
            .then_some((offset, length as usize))
    }
}

impl Transport {
    fn run(&mut self, signals: &Arc<Signals>) {
        let event_index = self.common.uses_event_index();
        let queues = (0..).zip(&self.common.queues).map(|(index, registers)| {
            let (memory, signals) = (self.workers.memory.clone(), signals.clone());
            registers
                .enabled
                .then(|| Virtqueue::new(index, registers, event_index, memory, signals))
                .transpose()
        });
        match queues.collect() {
            Ok(queues) => self.workers.run(queues, self.common.features),
            Err(error) => signals.fail(&error),
        }
    }

    fn stop(&mut self) {
        for queue in self.workers.stop() {
            let registers = &mut self.common.queues[usize::from(queue.index())];
            queue.stop(registers);
        }
    }

    fn reset(&mut self, signals: &Signals) {
        self.stop();
        self.common = Common::new(&self.description).without(self.device.withheld_features());
        self.device.reset();
        signals.reset();
    }
}

impl PciDevice for VirtioPci {
    fn function(&self) -> &Function {
        &self.signals.function
    }

    fn read_config(&self, offset: usize, data: &mut [u8]) {
        if offset & !3 == ACCESS_DATA
            && let Some((target, length)) = self.access_target()
        {
            let value = &mut [0; 4][..length];
            self.read_bar(REGISTER_BAR, target, value);
            self.function().set_config(ACCESS_DATA, value);
        }
        self.function().read_config(offset, data);
    }

    fn write_config(&self, offset: usize, data: &[u8]) {
        // Turning bus mastering off must not return while requests are in flight.
        self.change(|_| self.function().write_config(offset, data));
        if offset & !3 == ACCESS_DATA
            && let Some((target, length)) = self.access_target()
        {
            let value = &mut [0; 4][..length];
            self.function().read_config(ACCESS_DATA, value);
            self.write_bar(REGISTER_BAR, target, value);
        }
    }

    fn read_bar(&self, bar: usize, offset: u64, data: &mut [u8]) {
        let (page, offset) = (offset & !(PAGE - 1), offset % PAGE);
        match (bar, page) {
            (REGISTER_BAR, COMMON) => {
                let failure = self.signals.failure_status();
                self.transport.lock().common.read(offset, data, failure);
            }
            (REGISTER_BAR, ISR) if offset == 0 => answer(data, self.signals.take_isr().into()),
            (REGISTER_BAR, DEVICE_CONFIG) => self.transport.lock().device.read_config(offset, data),
            _ => data.fill(0),
        }
    }

    fn write_bar(&self, bar: usize, offset: u64, data: &[u8]) {
        let (page, offset) = (offset & !(PAGE - 1), offset % PAGE);
        match (bar, page) {
            (REGISTER_BAR, COMMON) => {
                self.change(|transport| match transport.common.write(offset, data) {
                    Effect::None => {}
                    // Running workers start again, with the new queue.
                    Effect::QueueEnabled => transport.stop(),
                    Effect::Reset => transport.reset(&self.signals),
                });
            }
            (REGISTER_BAR, DEVICE_CONFIG) => {
                self.transport.lock().device.write_config(offset, data)
            }
            (REGISTER_BAR, NOTIFY) => {
                if let Some(kick) = self.kicks.get((offset / NOTIFY_STRIDE) as usize) {
                    kick.ring();
                }
            }
            _ => {}
        }
    }
}

impl Device for VirtioPci {
    fn quiesce(&self) {
        self.change(|transport| transport.quiesced = true);
    }

    fn resume(&self) {
        self.change(|transport| transport.quiesced = false);
    }

    fn reset(&self) {
        self.change(|transport| {
            transport.reset(&self.signals);
            self.function().reset();
        });
    }

    fn outline(&self) -> Option<Outline> {
        let Transport {
            description,
            device,
            ..
        } = &*self.transport.lock();
        let (name, address) = (description.name, self.function().address());
        let outline = Outline {
            features: description.features,
            ..Outline::new(format_args!("{name} at {address}"))
        };
        Some(device.outline(outline.with("queues", description.queue_sizes.len())))
    }

    fn save(&self) -> Result<Saved, StateError> {
        let transport = self.transport.lock();
        Saved::of(&State {
            function: self.function().save(),
            common: transport.common.clone(),
            signals: self.signals.save(),
            device: transport.device.save()?,
        })
    }

    fn restore(&self, saved: &Saved) -> Result<(), StateError> {
        let state: State = saved.read()?;
        state.common.check(&self.transport.lock().description)?;
        self.transport.lock().device.restore(&state.device)?;
        self.function().restore(&state.function)?;
        self.change(|transport| transport.common = state.common);
        self.signals.restore(&state.signals);
        Ok(())
    }
}

fn build_function(platform: &Platform, address: Address, description: &Description) -> Function {
    let identity = Identity {
        vendor: VENDOR,
        device: FIRST_DEVICE_ID + description.id as u16,
        revision: 1,
        class: description.class,
    };
    let vectors = description.msix_vectors;
    let pending_offset = (u32::from(vectors) * 16).max(PAGE as u32 / 2);
    let msix_end = pending_offset + u32::from(vectors).next_multiple_of(64) / 8;
    let msix_bar = Bar::Memory32 {
        size: msix_end.next_power_of_two().into(),
        prefetchable: false,
    };
    let register_bar = Bar::Memory64 {
        size: 4 * PAGE,
        prefetchable: true,
    };
    let msix = MsixLayout {
        vectors,
        bar: MSIX_BAR,
        table_offset: 0,
        pending_offset,
    };

    let page = |kind: u8, offset: u64, extra: &[u8]| {
        let head = [16 + extra.len() as u8, kind, REGISTER_BAR as u8, 0, 0, 0];
        let (offset, length) = (offset as u32, PAGE as u32);
        [
            &head[..],
            &offset.to_le_bytes(),
            &length.to_le_bytes(),
            extra,
        ]
        .concat()
    };
    let stride = (NOTIFY_STRIDE as u32).to_le_bytes();
    Builder::new(platform, address, identity)
        .intx()
        .bar(MSIX_BAR, msix_bar)
        .bar(REGISTER_BAR, register_bar)
        .capability(
            0x40,
            VENDOR_CAPABILITY,
            &page(structure::COMMON, COMMON, &[]),
        )
        .capability(0x50, VENDOR_CAPABILITY, &page(structure::ISR, ISR, &[]))
        .capability(
            0x60,
            VENDOR_CAPABILITY,
            &page(structure::DEVICE, DEVICE_CONFIG, &[]),
        )
        .capability(
            0x70,
            VENDOR_CAPABILITY,
            &page(structure::NOTIFY, NOTIFY, &stride),
        )
        .capability(ACCESS, VENDOR_CAPABILITY, &[20, structure::ACCESS])
        .writable(ACCESS_BAR, &[0xFF])
        .writable(ACCESS_OFFSET, &[0xFF; 12])
        .msix(MSIX_CAPABILITY, msix)
        .build()
}

/// What a vendor capability points at.
mod structure {
    pub const COMMON: u8 = 1;
    pub const NOTIFY: u8 = 2;
    pub const ISR: u8 = 3;
    pub const DEVICE: u8 = 4;
    pub const ACCESS: u8 = 5;
}
