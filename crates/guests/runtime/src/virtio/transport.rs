//! Virtio over PCI (Virtio 1.2, section 4.1): vendor capabilities say where in the BARs each
//! group of registers is.

use super::{FEATURE_VERSION_1, Queue};
use crate::io::{Word, read, write};
use crate::pci::{Bar, Function};
use crate::time;

const VENDOR_CAPABILITY: u8 = 0x09;
const COMMON_CONFIG: u8 = 1;
const NOTIFY_CONFIG: u8 = 2;
const ISR_CONFIG: u8 = 3;
const DEVICE_CONFIG: u8 = 4;

const DEVICE_FEATURE_SELECT: u64 = 0x00;
const DEVICE_FEATURE: u64 = 0x04;
const DRIVER_FEATURE_SELECT: u64 = 0x08;
const DRIVER_FEATURE: u64 = 0x0c;
const CONFIG_VECTOR: u64 = 0x10;
const QUEUE_COUNT: u64 = 0x12;
const DEVICE_STATUS: u64 = 0x14;
const QUEUE_SELECT: u64 = 0x16;
const QUEUE_SIZE: u64 = 0x18;
const QUEUE_VECTOR: u64 = 0x1a;
const QUEUE_ENABLE: u64 = 0x1c;
const QUEUE_NOTIFY_OFFSET: u64 = 0x1e;
const QUEUE_ADDRESSES: u64 = 0x20;

const ACKNOWLEDGE: u8 = 1;
const DRIVER: u8 = 2;
const DRIVER_OK: u8 = 4;
const FEATURES_OK: u8 = 8;
const NEEDS_RESET: u8 = 64;

#[derive(Clone, Copy)]
pub struct Transport {
    pub function: Function,
    /// The BAR that holds the common registers.
    pub bar: Bar,
    common: u64,
    notify: u64,
    notify_stride: u64,
    isr: u64,
    device: u64,
}

impl Transport {
    /// Finds the registers where the BARs now are, and changes nothing.
    pub fn locate(function: Function) -> Self {
        let find = |kind: u8| {
            let at = function
                .capabilities(VENDOR_CAPABILITY)
                .find(|at| function.read::<u8>(at + 3) == kind)
                .unwrap_or_else(|| panic!("no virtio capability {kind}"));
            let bar = function.bar(function.read(at + 4));
            let offset = u64::from(function.read::<u32>(at + 8));
            let length = u64::from(function.read::<u32>(at + 12));
            (bar.map(offset + length) + offset, at, bar)
        };
        let (common, _, bar) = find(COMMON_CONFIG);
        let (notify, notify_capability, _) = find(NOTIFY_CONFIG);
        Self {
            function,
            bar,
            common,
            notify,
            notify_stride: function.read::<u32>(notify_capability + 16).into(),
            isr: find(ISR_CONFIG).0,
            device: find(DEVICE_CONFIG).0,
        }
    }

    pub fn status(&self) -> u8 {
        read(self.common + DEVICE_STATUS)
    }

    pub fn needs_reset(&self) -> bool {
        self.status() & NEEDS_RESET != 0
    }

    fn add_status(&self, bit: u8) {
        write(self.common + DEVICE_STATUS, self.status() | bit);
    }

    /// Memory decoding must be on.
    pub fn offered_features(&self) -> u64 {
        let half = |index: u32| {
            write(self.common + DEVICE_FEATURE_SELECT, index);
            u64::from(read::<u32>(self.common + DEVICE_FEATURE))
        };
        half(0) | half(1) << 32
    }

    pub fn queue_count_register(&self) -> u64 {
        self.common + QUEUE_COUNT
    }

    pub fn queue_count(&self) -> u16 {
        read(self.queue_count_register())
    }

    /// Names the MSI-X table entry that announces a change of configuration.
    pub fn set_config_vector(&self, entry: u16) {
        write(self.common + CONFIG_VECTOR, entry);
        let kept = read::<u16>(self.common + CONFIG_VECTOR);
        assert_eq!(kept, entry, "vector refused");
    }

    /// Resets the device and agrees on `features`, which it must offer.
    pub fn negotiate(&self, features: u64) {
        self.function.enable();
        write(self.common + DEVICE_STATUS, 0u8);
        time::wait_until("the device to reset", || self.status() == 0);
        self.add_status(ACKNOWLEDGE);
        self.add_status(DRIVER);
        for half in 0..2u32 {
            let wanted = ((features | FEATURE_VERSION_1) >> (32 * half)) as u32;
            write(self.common + DEVICE_FEATURE_SELECT, half);
            let offered = read::<u32>(self.common + DEVICE_FEATURE);
            assert_eq!(wanted & !offered, 0, "features missing in word {half}");
            write(self.common + DRIVER_FEATURE_SELECT, half);
            write(self.common + DRIVER_FEATURE, wanted);
        }
        self.add_status(FEATURES_OK);
        assert_ne!(self.status() & FEATURES_OK, 0, "features refused");
    }

    /// Before the queue is set up, this is the most that the device offers.
    pub fn queue_size(&self, index: u16) -> u16 {
        write(self.common + QUEUE_SELECT, index);
        read(self.common + QUEUE_SIZE)
    }

    /// Hands a queue to the device, to signal through an MSI-X table entry if one is given.
    pub fn enable_queue(&self, queue: &mut Queue, msix_entry: Option<u16>) {
        write(self.common + QUEUE_SELECT, queue.index);
        write(self.common + QUEUE_SIZE, queue.size);
        let rings = [queue.descriptors, queue.available, queue.used];
        for (register, address) in (self.common + QUEUE_ADDRESSES..).step_by(8).zip(rings) {
            write(register, address as u32);
            write(register + 4, (address >> 32) as u32);
        }
        if let Some(entry) = msix_entry {
            write(self.common + QUEUE_VECTOR, entry);
            assert_eq!(
                read::<u16>(self.common + QUEUE_VECTOR),
                entry,
                "vector refused"
            );
        }
        queue.notify_offset = read(self.common + QUEUE_NOTIFY_OFFSET);
        write(self.common + QUEUE_ENABLE, 1u16);
    }

    pub fn start(&self) {
        self.add_status(DRIVER_OK);
    }

    pub fn doorbell(&self, queue: &Queue) -> u64 {
        self.notify + u64::from(queue.notify_offset) * self.notify_stride
    }

    pub fn notify(&self, queue: &Queue) {
        write(self.doorbell(queue), queue.index);
    }

    /// Reads and so clears the causes of INTx.
    pub fn take_interrupt_status(&self) -> u8 {
        read(self.isr)
    }

    pub fn device_config<T: Word>(&self, offset: u64) -> T {
        read(self.device + offset)
    }
}
