//! The EEPROM, which a driver reaches a word at a time through `EERD` and `EEWR` (section 6.1).

use serde::{Deserialize, Serialize};

use super::IDENTITY;
use crate::net::MacAddress;

const WORDS: usize = 64;
/// What all the words add up to.
const SUM: u16 = 0xBABA;
const DEVICE: u16 = IDENTITY.device;

const START: u32 = 1 << 0;
const DONE: u32 = 1 << 1;
const ADDRESS: u32 = 0xFFFC;
const DATA_SHIFT: u32 = 16;

/// The defaults of a card without management firmware, by the first word of each run.
const CONTENTS: [(usize, &[u16]); 9] = [
    // Compatibility, and the image's version.
    (0x03, &[0x0420, 0xF746, 0x2010, 0xFFFF, 0xFFFF]),
    // Initialisation control, and the subsystem's and the device's ids.
    (0x0A, &[0x026B, DEVICE, IDENTITY.vendor, DEVICE, 0, 0x8058]),
    (0x11, &[0x2001, 0x7E7C, 0xFFFF, 0x1000, 0x00C8, 0, 0x2704]),
    // PCI Express.
    (0x18, &[0x6CC9, 0x3150, 0x070E, 0x460B]),
    // The PHY, the LEDs and the revision.
    (0x1C, &[0x2D84, 0x0100, 0xF000, 0x0706]),
    // Flash and power.
    (0x20, &[0x6000, 0x0080, 0x0F04, 0x7FFF, 0x4F01]),
    // Management, and no vital product data.
    (0x25, &[0xC600, 0, 0x20FF, 0x28, 3, 0, 0, 0, 3, 0, 0xFFFF]),
    // The boot agent.
    (0x30, &[0x0100, 0xC000, 0x121C, 0xC007]),
    (0x3C, &[0, 0x0120]),
];
/// No alternate address, and no other boot agent.
const UNUSED: [usize; 9] = [0x34, 0x35, 0x36, 0x37, 0x38, 0x39, 0x3A, 0x3B, 0x3E];

/// What a driver writes lasts until the VM stops.
#[derive(Clone, Serialize, Deserialize)]
pub struct Nvm(#[serde(with = "serde_bytes")] [u8; 2 * WORDS]);

impl Nvm {
    pub fn new(mac: MacAddress) -> Self {
        let mut words = [0; WORDS];
        for (word, pair) in words.iter_mut().zip(mac.0.as_chunks().0) {
            *word = u16::from_le_bytes(*pair);
        }
        for (start, run) in CONTENTS {
            words[start..][..run.len()].copy_from_slice(run);
        }
        UNUSED.iter().for_each(|&index| words[index] = u16::MAX);
        words[WORDS - 1] = words.into_iter().fold(SUM, u16::wrapping_sub);
        Self(std::array::from_fn(|at| {
            words[at / 2].to_le_bytes()[at % 2]
        }))
    }

    pub fn mac(&self) -> MacAddress {
        MacAddress(std::array::from_fn(|at| self.0[at]))
    }

    /// Takes a write to `EEWR` or else `EERD`, and gives what that register then holds.
    pub fn access(&mut self, request: u32, is_write: bool) -> u32 {
        let address = request & ADDRESS;
        let word = self.0.as_chunks_mut().0.get_mut(address as usize / 4);
        let Some(word) = word.filter(|_| request & START != 0) else {
            return address;
        };
        if is_write {
            *word = ((request >> DATA_SHIFT) as u16).to_le_bytes();
        }
        u32::from(u16::from_le_bytes(*word)) << DATA_SHIFT | address | DONE
    }
}
