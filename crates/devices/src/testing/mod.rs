//! A machine without KVM, for the tests and the fuzz targets of every device.

mod clock;
mod pci;
#[cfg(test)]
mod qemu;
#[cfg(test)]
mod virtio;

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use parking_lot::Mutex;
#[cfg(test)]
pub use stent_testkit::wait_until;
use vm_memory::{Bytes, GuestAddress};

pub use clock::ManualClock;
pub use pci::PciDriver;
#[cfg(test)]
pub use qemu::Qemu;
#[cfg(test)]
pub use virtio::{Buffer, Descriptor, VirtioDriver};

use crate::bus::{Accelerator, Backing, Dispatcher, Doorbell};
use crate::irq::{GSI_COUNT, InterruptController, Message, MessageSender};
use crate::pci::{ConfigPorts, Ecam};
use crate::registers::value_of;
use crate::{Host, Platform, Power, PowerRequest, memory};

pub const RAM_SIZE: u64 = 64 << 20;
/// The rig's own way into configuration space, apart from any that a chipset maps.
const ECAM_BASE: u64 = 0xA000_0000;

#[derive(Default)]
struct Record {
    levels: [bool; GSI_COUNT as usize],
    edges: [usize; GSI_COUNT as usize],
    messages: Vec<Message>,
    power: Vec<PowerRequest>,
    failed_disks: Vec<(String, String)>,
    doorbells: Vec<u64>,
    backings: BTreeMap<u64, Backing>,
}

#[derive(Default)]
struct Recorder(Mutex<Record>);

pub struct Rig {
    pub platform: Platform,
    pub clock: Arc<ManualClock>,
    recorder: Arc<Recorder>,
    next_free: Mutex<u64>,
}

impl Rig {
    #[cfg(test)]
    pub(crate) fn new() -> Self {
        Self::with_memory(memory::allocate(std::slice::from_ref(&(0..RAM_SIZE))).unwrap())
    }

    pub fn with_memory(memory: memory::Memory) -> Self {
        let (recorder, clock) = (Arc::<Recorder>::default(), Arc::<ManualClock>::default());
        let platform = Platform::new(Host {
            memory,
            accelerator: recorder.clone(),
            interrupts: recorder.clone(),
            clock: clock.clone(),
            power: recorder.clone(),
        });
        let ecam = Arc::new(Ecam(platform.pci.clone()));
        platform.mmio.map(ECAM_BASE, 1 << 20, ecam);
        let ports = Arc::new(ConfigPorts::new(platform.pci.clone()));
        platform
            .ports
            .map(ConfigPorts::BASE, ConfigPorts::SIZE, ports);
        Self {
            platform,
            clock,
            recorder,
            next_free: Mutex::new(0x1000),
        }
    }

    pub fn read_port(&self, port: u64, width: usize) -> u64 {
        let data = &mut [0; 8][..width];
        Dispatcher::new(&self.platform.ports).read(port, false, data);
        value_of(data)
    }

    pub fn write_port(&self, port: u64, width: usize, value: u64) {
        Dispatcher::new(&self.platform.ports).write(port, false, &value.to_le_bytes()[..width]);
    }

    /// Goes to the device even where the window has backing memory.
    pub fn read_mmio(&self, address: u64, width: usize) -> u64 {
        let data = &mut [0; 8][..width];
        Dispatcher::new(&self.platform.mmio).read(address, false, data);
        value_of(data)
    }

    pub fn write_mmio(&self, address: u64, width: usize, value: u64) {
        Dispatcher::new(&self.platform.mmio).write(address, false, &value.to_le_bytes()[..width]);
    }

    /// Fresh, zeroed guest RAM, aligned to a page.
    pub fn allocate(&self, size: usize) -> u64 {
        let mut next = self.next_free.lock();
        let address = *next;
        *next += size.max(1).next_multiple_of(memory::PAGE_SIZE) as u64;
        assert!(*next <= RAM_SIZE, "the test has used up guest RAM");
        address
    }

    pub fn read_ram(&self, address: u64, size: usize) -> Vec<u8> {
        let mut data = vec![0; size];
        let memory = &self.platform.memory;
        memory.read_slice(&mut data, GuestAddress(address)).unwrap();
        data
    }

    pub fn write_ram(&self, address: u64, data: &[u8]) {
        let memory = &self.platform.memory;
        memory.write_slice(data, GuestAddress(address)).unwrap();
    }

    pub fn level(&self, gsi: u8) -> bool {
        self.recorder.0.lock().levels[usize::from(gsi)]
    }

    /// How often the line has risen since the last call.
    pub fn take_edges(&self, gsi: u8) -> usize {
        std::mem::take(&mut self.recorder.0.lock().edges[usize::from(gsi)])
    }

    /// The data of each message since the last call.
    pub fn take_messages(&self) -> Vec<u32> {
        let mut record = self.recorder.0.lock();
        record.messages.drain(..).map(|sent| sent.data).collect()
    }

    pub fn take_power_requests(&self) -> Vec<PowerRequest> {
        std::mem::take(&mut self.recorder.0.lock().power)
    }

    /// The serial and the cause of each request for a pause.
    pub fn take_failed_disks(&self) -> Vec<(String, String)> {
        std::mem::take(&mut self.recorder.0.lock().failed_disks)
    }

    /// The addresses that would not exit to the VMM.
    pub fn doorbells(&self) -> Vec<u64> {
        self.recorder.0.lock().doorbells.clone()
    }

    /// The memory that the guest would reach directly at `address`.
    pub fn backing_at(&self, address: u64) -> Option<Backing> {
        self.recorder.0.lock().backings.get(&address).cloned()
    }
}

impl InterruptController for Recorder {
    fn set_level(&self, gsi: u8, level: bool) {
        let mut record = self.0.lock();
        record.levels[usize::from(gsi)] = level;
        record.edges[usize::from(gsi)] += usize::from(level);
    }

    fn message_sender(self: Arc<Self>) -> Box<dyn MessageSender> {
        Box::new(self)
    }
}

impl MessageSender for Arc<Recorder> {
    fn send(&mut self, message: Message) {
        self.0.lock().messages.push(message);
    }
}

impl Power for Recorder {
    fn request(&self, request: PowerRequest) {
        self.0.lock().power.push(request);
    }

    fn pause_for_disk(&self, serial: &str, cause: &str) {
        self.0
            .lock()
            .failed_disks
            .push((serial.into(), cause.into()));
    }
}

impl Accelerator for Recorder {
    fn add_doorbell(&self, address: u64, _: &Doorbell) -> io::Result<()> {
        let doorbells = &mut self.0.lock().doorbells;
        assert!(!doorbells.contains(&address));
        doorbells.push(address);
        Ok(())
    }

    fn remove_doorbell(&self, address: u64, _: &Doorbell) {
        self.0.lock().doorbells.retain(|&other| other != address);
    }

    fn add_memory(&self, address: u64, backing: &Backing) -> io::Result<()> {
        let replaced = self.0.lock().backings.insert(address, backing.clone());
        assert!(replaced.is_none());
        Ok(())
    }

    fn remove_memory(&self, address: u64) {
        assert!(self.0.lock().backings.remove(&address).is_some());
    }

    fn set_smm_only(&self, address: u64, smm_only: bool) -> io::Result<()> {
        self.0.lock().backings.get_mut(&address).unwrap().smm_only = smm_only;
        Ok(())
    }
}
