//! Devices on a rig with little RAM, so that stray addresses often meet something.

use std::ops::{Deref, Range};
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};
use std::{fs, thread};

use stent_devices::memory::{self, HostMemory, PAGE_SIZE};
use stent_devices::pci::Address;
use stent_devices::registers::value_of;
use stent_devices::testing::{PciDriver, Rig};
use stent_devices::time::Clock;
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryRegion};

use super::{Devices, Guest};
use crate::Input;

const LOW: Range<u64> = 0..0x4_0000;
const HIGH: Range<u64> = 1 << 32..(1 << 32) + 0x4000;
/// Drivers keep their rings below this, and their buffers above.
pub const BUFFERS: Range<u64> = 0x1_0000..LOW.end;
/// It follows each region of RAM, where no sanitiser watches.
const CANARY: [u8; PAGE_SIZE] = [0xA5; _];
const PATIENCE: Duration = Duration::from_secs(40);

pub struct Machine<H> {
    pub devices: Devices,
    rig: Rig,
    pub host: H,
}

impl<H> Deref for Machine<H> {
    type Target = Rig;

    fn deref(&self) -> &Rig {
        &self.rig
    }
}

impl<H> Machine<H> {
    pub(super) fn new<G: Guest<Host = H>>(shape: u8) -> Self {
        let memory = memory::allocate_with(&[LOW, HIGH], |size| HostMemory::shared(size, None));
        let memory = memory.unwrap();
        for region in memory.iter() {
            let mapping = region.get_mmap();
            let file = mapping.bitmap().host_memory().file().unwrap();
            file.write_all_at(&CANARY, region.len()).unwrap();
            if shape >= 128 {
                mapping.bitmap().start();
            }
        }
        let rig = Rig::with_memory(memory);
        let (devices, host) = G::plug(&rig, shape);
        Self { devices, rig, host }
    }

    /// Takes another machine's memory and time.
    pub fn follow(&self, old: &Self) {
        for range in [LOW, HIGH] {
            let length = (range.end - range.start) as usize;
            self.store(range.start, &old.read_ram(range.start, length));
        }
        self.clock.jump(old.clock.now());
    }

    pub fn pause(&self) {
        self.devices.iter().rev().for_each(|it| it.quiesce());
    }

    pub fn resume(&self) {
        self.devices.iter().for_each(|it| it.resume());
    }

    pub fn reset(&self) {
        self.devices.iter().rev().for_each(|it| it.reset());
    }

    /// What falls outside RAM is lost.
    pub fn store(&self, address: u64, bytes: &[u8]) {
        _ = (self.platform.memory).write_slice(bytes, GuestAddress(address));
    }

    pub fn store_words(&self, address: u64, words: [u64; 2]) {
        self.store(address, words.map(u64::to_le_bytes).as_flattened());
    }

    pub fn load(&self, address: u64, width: usize) -> u64 {
        let bytes = &mut [0; 8][..width];
        _ = (self.platform.memory).read_slice(bytes, GuestAddress(address));
        value_of(bytes)
    }

    /// Alters a field near the start of one of the driver's own structures.
    pub fn scribble(&self, input: &mut Input<'_>) {
        let address = input.below(BUFFERS.start >> 8) << 8 | input.below(64);
        let mut bytes = self.read_ram(address, 8);
        input.alter(&mut bytes);
        self.store(address, &bytes);
    }

    /// Reads or writes near `base`, at any alignment and of any width.
    pub fn poke(&self, input: &mut Input<'_>, base: u64, length: u64) {
        let mut width = input.pick(&[4, 4, 4, 4, 1, 1, 2, 8]);
        let mut offset = input.below(length);
        match input.one_in(8) {
            true => width = 1 + input.index(8),
            false => offset -= offset % width as u64,
        }
        let address = base.wrapping_add(offset);
        let old = self.read_mmio(address, width);
        if !input.one_in(4) {
            self.write_mmio(address, width, input.near(old));
        }
    }

    pub fn poke_port(&self, input: &mut Input<'_>, base: u64, length: u64) {
        let (port, width) = (base + input.below(length), input.pick(&[1, 1, 1, 1, 2, 4]));
        match input.below(4) {
            0 => _ = self.read_port(port, width),
            1 => self.write_port(port, width, input.number()),
            _ => self.write_port(port, width, input.bits(width)),
        }
    }

    pub fn pci(&self, address: Address) -> PciDriver<'_> {
        PciDriver::new(self, address)
    }

    pub fn poke_config(&self, input: &mut Input<'_>, address: Address) {
        let (pci, width) = (self.pci(address), input.pick(&[4, 2, 1]));
        let offset = input.index(256) & !(width - 1);
        let offset = input.usually(offset as u64) as usize % PAGE_SIZE;
        let old = pci.read_config(offset, width);
        pci.write_config(offset, width, input.near(old));
        // Most changes hide the device, which would waste the rest of the input.
        if input.one_in(2) {
            pci.write_config(offset, width, old);
        }
    }

    /// Waits until no other thread has anything to do, and panics if one never sleeps.
    pub fn settle(&self) {
        let (start, mut pause) = (Instant::now(), Duration::from_micros(20));
        while let Some(status) = busy_thread() {
            assert!(start.elapsed() < PATIENCE, "a thread spins: {status}");
            thread::sleep(pause);
            pause = Duration::from_millis(2).min(2 * pause);
        }
    }

    #[track_caller]
    pub fn wait_until(&self, mut condition: impl FnMut() -> bool) {
        let start = Instant::now();
        while !condition() {
            assert!(start.elapsed() < PATIENCE, "the device does not answer");
            thread::sleep(Duration::from_micros(50));
        }
    }
}

impl<H> Drop for Machine<H> {
    fn drop(&mut self) {
        self.pause();
        for region in self.platform.memory.iter() {
            let (mapping, mut page) = (region.get_mmap(), [0; PAGE_SIZE]);
            let file = mapping.bitmap().host_memory().file().unwrap();
            file.read_exact_at(&mut page, region.len()).unwrap();
            assert!(page == CANARY, "a device wrote past the end of RAM");
        }
    }
}

fn busy_thread() -> Option<String> {
    let own = rustix::thread::gettid().as_raw_nonzero().to_string();
    let threads = fs::read_dir("/proc/self/task").unwrap().flatten();
    threads
        .filter(|thread| thread.file_name() != *own)
        .filter_map(|thread| fs::read_to_string(thread.path().join("stat")).ok())
        .find(|status| status.contains(") R ") || status.contains(") D "))
}

/// Once in a while, another address instead: at an end of RAM, among the rings, or anywhere.
pub fn aim(input: &mut Input<'_>, usual: u64) -> u64 {
    if !input.one_in(64) {
        return usual;
    }
    let back = input.below(64) << input.below(8);
    match input.below(6) {
        0 => LOW.end - back,
        1 => HIGH.end - back,
        2 => HIGH.start,
        3 => input.below(BUFFERS.start),
        4 => back.wrapping_neg(),
        _ => input.number(),
    }
}

/// Hands out room for buffers, and starts again when it runs out.
#[derive(Default)]
pub struct Arena(u64);

impl Arena {
    pub fn take(&mut self, length: usize) -> u64 {
        // With a gap, so that neighbours are not joined.
        let length = (length as u64 + 1).next_multiple_of(16);
        if BUFFERS.start + self.0 + length > BUFFERS.end {
            self.0 = 0;
        }
        self.0 += length;
        BUFFERS.start + self.0 - length
    }

    /// The addresses and lengths of a buffer that is mostly in one piece, and holds `contents`.
    pub fn scatter<H>(
        &mut self,
        machine: &Machine<H>,
        input: &mut Input<'_>,
        contents: &[u8],
    ) -> Vec<(u64, u64)> {
        let piece = match input.byte() {
            ..208 => usize::MAX,
            208..232 => 512 << input.below(2),
            232..255 => contents.len() / 8 + 1 + input.index(64),
            255 => contents.len() / 5000 + 1,
        };
        let aimed = input.index(4);
        let place = |(index, bytes): (usize, &[u8])| {
            let (mut address, mut length) = (self.take(bytes.len()), bytes.len() as u64);
            if index == aimed || piece == usize::MAX {
                (address, length) = (aim(input, address), input.usually(length));
                if input.one_in(64) {
                    // It ends with RAM, or just past it.
                    address = LOW.end + input.pick(&[0, 1, 256]) - bytes.len() as u64;
                }
            }
            machine.store(address, bytes);
            (address, length)
        };
        contents.chunks(piece).enumerate().map(place).collect()
    }
}
