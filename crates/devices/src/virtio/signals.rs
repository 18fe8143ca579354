//! From a worker to the driver: interrupts, and the news that the device has failed.

use std::io;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU16, Ordering};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_config::VIRTIO_CONFIG_S_NEEDS_RESET;

use super::QueueError;
use crate::LogLimit;
use crate::bus::Doorbell;
use crate::pci::Function;

pub(super) const NO_VECTOR: u16 = 0xFFFF;
const QUEUE_INTERRUPT: u8 = 1 << 0;
const CONFIG_INTERRUPT: u8 = 1 << 1;

pub(super) struct Signals {
    pub function: Function,
    name: &'static str,
    /// These mirror the transport's registers.
    config_vector: AtomicU16,
    queue_vectors: Vec<AtomicU16>,
    /// For each queue of a device that another process serves: how that asks for an interrupt.
    calls: OnceLock<Vec<Arc<Doorbell>>>,
    isr: AtomicU8,
    /// Keeps the pin in step with `isr`.
    pin: Mutex<()>,
    failed: AtomicBool,
    log: LogLimit,
}

#[derive(Serialize, Deserialize)]
pub(super) struct SignalsState {
    isr: u8,
    failed: bool,
}

impl Signals {
    pub fn new(name: &'static str, function: Function, queues: usize) -> Self {
        Self {
            function,
            name,
            config_vector: NO_VECTOR.into(),
            queue_vectors: (0..queues).map(|_| NO_VECTOR.into()).collect(),
            calls: OnceLock::new(),
            isr: AtomicU8::new(0),
            pin: Mutex::new(()),
            failed: AtomicBool::new(false),
            log: LogLimit::default(),
        }
    }

    pub fn set_vectors(&self, config: u16, queues: impl Iterator<Item = u16>) {
        self.config_vector.store(config, Ordering::Release);
        for (queue, (mirror, vector)) in self.queue_vectors.iter().zip(queues).enumerate() {
            let old = mirror.swap(vector, Ordering::AcqRel);
            if let Some(calls) = self.calls.get().filter(|_| old != vector) {
                self.function.move_trigger(&calls[queue], old, vector);
            }
        }
    }

    /// Gives each queue a doorbell that sends its MSI-X message whenever that is not masked. Any
    /// other ring stays in the doorbell, for the caller to pass to [`Signals::queue_used`].
    pub fn create_calls(&self) -> io::Result<&[Arc<Doorbell>]> {
        let create = |_| Doorbell::new().map(Arc::new);
        let calls: io::Result<_> = self.queue_vectors.iter().map(create).collect();
        calls.map(|calls| &self.calls.get_or_init(|| calls)[..])
    }

    pub fn queue_used(&self, queue: u16) {
        self.interrupt(QUEUE_INTERRUPT, &self.queue_vectors[usize::from(queue)]);
    }

    pub fn config_changed(&self) {
        self.interrupt(CONFIG_INTERRUPT, &self.config_vector);
    }

    /// Tells the driver that only a reset will make the device work again.
    pub fn fail(&self, error: &QueueError) {
        if self.log.allows() {
            let name = self.name;
            tracing::warn!("{name} has stopped until the guest resets it: {error}");
        }
        self.failed.store(true, Ordering::Release);
        self.interrupt(CONFIG_INTERRUPT, &self.config_vector);
    }

    /// The bit that a failure adds to the device status.
    pub fn failure_status(&self) -> u8 {
        match self.failed.load(Ordering::Acquire) {
            true => VIRTIO_CONFIG_S_NEEDS_RESET as u8,
            false => 0,
        }
    }

    /// Reads the interrupt status, which clears it.
    pub fn take_isr(&self) -> u8 {
        let _pin = self.pin.lock();
        self.function.set_intx(false);
        self.isr.swap(0, Ordering::AcqRel)
    }

    pub fn reset(&self) {
        self.failed.store(false, Ordering::Release);
        self.take_isr();
    }

    pub fn save(&self) -> SignalsState {
        SignalsState {
            isr: self.isr.load(Ordering::Acquire),
            failed: self.failed.load(Ordering::Acquire),
        }
    }

    pub fn restore(&self, state: &SignalsState) {
        self.isr.store(state.isr, Ordering::Release);
        self.failed.store(state.failed, Ordering::Release);
    }

    fn interrupt(&self, cause: u8, vector: &AtomicU16) {
        if self.function.sends_messages() {
            // Windows polls the status while it writes a crash dump, with MSI-X still on.
            if self.isr.load(Ordering::Acquire) & cause == 0 {
                self.isr.fetch_or(cause, Ordering::AcqRel);
            }
            self.function.send_message(vector.load(Ordering::Acquire));
        } else {
            let _pin = self.pin.lock();
            self.isr.fetch_or(cause, Ordering::AcqRel);
            self.function.set_intx(true);
        }
    }
}
