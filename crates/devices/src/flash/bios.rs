//! A BIOS: a ROM that ends at 4 GiB, and its shadow in the RAM that ends at 1 MiB.
//!
//! A real chipset shows the ROM below 1 MiB until the BIOS has copied itself there. Here that is
//! always RAM, which gets the copy before each boot. SeaBIOS keeps its variables in it, and takes a
//! copy that it has used for the sign of a warm start.

use std::io;
use std::sync::Arc;

use vm_memory::{Bytes, GuestAddress};

use super::END;
use crate::memory::{Memory, Rom};
use crate::state::{DeviceMemory, Outline};
use crate::{Device, Platform};

const SHADOW_END: u64 = 1 << 20;

pub struct Bios {
    rom: Arc<Rom>,
    ram: Memory,
}

impl Bios {
    /// `image` is a whole number of pages, and at most 256 KiB.
    pub fn new(platform: &Platform, image: &[u8]) -> io::Result<Arc<Self>> {
        let window = platform.mmio.protected_window(image.len() as u64);
        let rom = Rom::behind(&window, image)?;
        window.place(Some(END - image.len() as u64));
        let ram = platform.memory.clone();
        Ok(Arc::new(Self { rom, ram }))
    }

    /// For each boot, once no device may still write to RAM.
    pub fn shadow(&self) -> io::Result<()> {
        let image = self.rom.contents();
        let start = GuestAddress(SHADOW_END - image.len() as u64);
        (self.ram.write_slice(&image, start)).map_err(io::Error::other)
    }
}

impl Device for Bios {
    fn reset(&self) {}

    fn outline(&self) -> Option<Outline> {
        Some(Outline::new("BIOS"))
    }

    fn memories(&self) -> Vec<DeviceMemory> {
        self.rom.memories("BIOS")
    }
}
