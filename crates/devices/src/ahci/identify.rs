//! The 256 words in which a drive describes itself (ATA8-ACS, sections 7.16 and 7.17).

use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;
use stent_block::{Image, SECTOR_SIZE};

use super::fis::seal;
use super::port::SLOTS;
use crate::storage::Unit;

/// A longer serial is cut.
pub const SERIAL_LENGTH: usize = 20;
pub(super) const HEADS: u64 = 16;
pub(super) const SECTORS_PER_TRACK: u64 = 63;
pub(super) const MAX_MULTIPLE: u8 = 16;
pub(super) const MAX_TRIM_BLOCKS: u16 = 8;
const MAX_CYLINDERS: u64 = 16383;
const MAX_SHORT_SECTORS: u64 = (1 << 28) - 1;

/// Where each field starts, in words.
mod word {
    pub const CONFIGURATION: usize = 0;
    pub const CYLINDERS: usize = 1;
    pub const HEADS: usize = 3;
    pub const SECTORS_PER_TRACK: usize = 6;
    pub const SERIAL: usize = 10;
    pub const FIRMWARE: usize = 23;
    pub const MODEL: usize = 27;
    pub const MAX_MULTIPLE: usize = 47;
    pub const CAPABILITIES: usize = 49;
    pub const VALIDITY: usize = 53;
    pub const CURRENT_GEOMETRY: usize = 54;
    pub const CURRENT_CAPACITY: usize = 57;
    pub const MULTIPLE: usize = 59;
    pub const SHORT_SECTORS: usize = 60;
    pub const MULTIWORD_DMA: usize = 63;
    pub const PIO_MODES: usize = 64;
    pub const CYCLE_TIMES: usize = 65;
    pub const QUEUE_DEPTH: usize = 75;
    pub const SATA_CAPABILITIES: usize = 76;
    pub const STANDARDS: usize = 80;
    pub const SUPPORTED: usize = 82;
    pub const ENABLED: usize = 85;
    pub const ULTRA_DMA: usize = 88;
    pub const SECTORS: usize = 100;
    pub const MAX_TRIM_BLOCKS: usize = 105;
    pub const SECTOR_SIZE: usize = 106;
    pub const WWN: usize = 108;
    pub const TRIM: usize = 169;
    pub const ALIGNMENT: usize = 209;
    pub const ROTATION_RATE: usize = 217;
    pub const INTEGRITY: usize = 255;
}

/// Marks a word as meaningful.
const VALID: u16 = 1 << 14;
const FIXED_DISK: u16 = 0x0040;
/// A removable CD-ROM drive that takes packets of 12 bytes at once.
const PACKET_CDROM: u16 = 0x85C0;
const DMA_LBA_AND_IORDY: u16 = 0x0B00;
const GEOMETRY_IS_VALID: u16 = 1 << 0;
const MODES_ARE_VALID: u16 = 3 << 1;
const MAX_MULTIPLE_MARK: u16 = 0x8000;
const MULTIPLE_IS_SET: u16 = 1 << 8;
const PIO_3_AND_4: u16 = 3;
const CYCLE_NANOSECONDS: u16 = 120;
const SATA_GENERATION_1: u16 = 1 << 1;
const SATA_QUEUING: u16 = 1 << 8;
const ATA_4_TO_8: u16 = 0x1F0;
const SEVERAL_SECTORS_PER_PHYSICAL: u16 = 1 << 13;
const NON_ROTATING: u16 = 1;
const HAS_CHECKSUM: u16 = 0xA5;

/// Feature sets, in the first, the second and the third of their words.
const POWER_MANAGEMENT: u16 = 1 << 3;
const PACKET: u16 = 1 << 4;
const WRITE_CACHE: u16 = 1 << 5;
const DEVICE_RESET: u16 = 1 << 9;
const LBA_48: u16 = 1 << 10;
const BOTH_FLUSHES: u16 = 3 << 12;
const LOGS: u16 = 1 << 5;
const FORCE_UNIT_ACCESS: u16 = 1 << 6;
const WORLD_WIDE_NAME: u16 = 1 << 8;

/// Transfer modes, as SET FEATURES names them.
const PIO_DEFAULT: u8 = 0x00;
const PIO_DEFAULT_WITHOUT_IORDY: u8 = 0x01;
const PIO_0: u8 = 0x08;
const PIO_4: u8 = 0x0C;
const MULTIWORD_0: u8 = 0x20;
const MULTIWORD_2: u8 = 0x22;
const ULTRA_0: u8 = 0x40;
const ULTRA_5: u8 = 0x45;

/// What a driver can change. It lasts until the machine is reset.
#[derive(Serialize, Deserialize, SmartDefault)]
pub(super) struct DriveSettings {
    #[default = true]
    pub write_cache: bool,
    /// Sectors in each block of READ MULTIPLE and WRITE MULTIPLE.
    #[default(MAX_MULTIPLE)]
    pub multiple: u8,
    #[default(ULTRA_5)]
    dma_mode: u8,
}

impl DriveSettings {
    /// Returns whether the drive has that transfer mode.
    pub fn select_mode(&mut self, mode: u8) -> bool {
        match mode {
            PIO_DEFAULT | PIO_DEFAULT_WITHOUT_IORDY | PIO_0..=PIO_4 => {}
            MULTIWORD_0..=MULTIWORD_2 | ULTRA_0..=ULTRA_5 => self.dma_mode = mode,
            _ => return false,
        }
        true
    }

    /// A bit for each mode of a family, and in the high byte, one for the mode in use.
    fn dma_word(&self, first: u8, last: u8) -> u16 {
        (first..=last).rev().fold(0, |bits, mode| {
            bits << 1 | u16::from(mode == self.dma_mode) << 8 | 1
        })
    }
}

struct Words([u16; 256]);

impl Words {
    fn put(&mut self, at: usize, words: &[u16]) {
        self.0[at..at + words.len()].copy_from_slice(words);
    }

    fn put_number(&mut self, at: usize, words: usize, number: u64) {
        for index in 0..words {
            self.0[at + index] = (number >> (16 * index)) as u16;
        }
    }

    fn put_text(&mut self, at: usize, text: &[u8]) {
        for (word, pair) in self.0[at..].iter_mut().zip(text.as_chunks().0) {
            *word = u16::from_be_bytes(*pair);
        }
    }
}

fn padded<const N: usize>(text: &str) -> [u8; N] {
    let mut bytes = text.bytes();
    [(); N].map(|()| match bytes.next() {
        Some(byte @ b' '..=b'~') => byte,
        Some(_) => b'_',
        None => b' ',
    })
}

pub(super) fn describe(unit: &Unit, settings: &DriveSettings) -> Vec<u8> {
    let mut words = Words([0; 256]);
    words.put_text(word::SERIAL, &padded::<SERIAL_LENGTH>(unit.serial()));
    words.put_text(word::FIRMWARE, &padded::<8>("1.0"));
    words.put(word::CAPABILITIES, &[DMA_LBA_AND_IORDY, VALID]);
    words.0[word::VALIDITY] = MODES_ARE_VALID;
    words.0[word::MULTIWORD_DMA] = settings.dma_word(MULTIWORD_0, MULTIWORD_2);
    words.0[word::ULTRA_DMA] = settings.dma_word(ULTRA_0, ULTRA_5);
    words.0[word::PIO_MODES] = PIO_3_AND_4;
    words.put(word::CYCLE_TIMES, &[CYCLE_NANOSECONDS; 4]);
    words.0[word::SATA_CAPABILITIES] = SATA_GENERATION_1;
    words.0[word::STANDARDS] = ATA_4_TO_8;
    words.0[word::INTEGRITY] = HAS_CHECKSUM;
    match unit.image().zip(unit.sectors()) {
        Some((image, sectors)) => describe_disk(&mut words, &image, sectors.physical, settings),
        None => describe_cdrom(&mut words),
    }
    if let Some(wwn) = unit.wwn().filter(|wwn| wwn.len() == 8) {
        words.put_text(word::WWN, wwn);
        words.0[word::SUPPORTED + 2] |= WORLD_WIDE_NAME;
        words.0[word::ENABLED + 2] |= WORLD_WIDE_NAME;
    }
    let mut data = words.0.map(u16::to_le_bytes).concat();
    seal(&mut data);
    data
}

fn describe_cdrom(words: &mut Words) {
    words.0[word::CONFIGURATION] = PACKET_CDROM;
    words.put_text(word::MODEL, &padded::<40>("STENT DVD-ROM"));
    let features = POWER_MANAGEMENT | PACKET | DEVICE_RESET;
    words.put(word::SUPPORTED, &[features, VALID, VALID]);
    words.put(word::ENABLED, &[features, 0, VALID]);
}

fn describe_disk(words: &mut Words, image: &Image, physical: u32, settings: &DriveSettings) {
    words.0[word::CONFIGURATION] = FIXED_DISK;
    words.put_text(word::MODEL, &padded::<40>("STENT Virtual Disk"));

    let sectors = image.size() / SECTOR_SIZE;
    words.put_number(word::SECTORS, 4, sectors);
    words.put_number(word::SHORT_SECTORS, 2, sectors.min(MAX_SHORT_SECTORS));
    let cylinders = (sectors / (HEADS * SECTORS_PER_TRACK)).clamp(1, MAX_CYLINDERS);
    let geometry = [cylinders, HEADS, SECTORS_PER_TRACK].map(|count| count as u16);
    words.0[word::CYLINDERS] = geometry[0];
    words.0[word::HEADS] = geometry[1];
    words.0[word::SECTORS_PER_TRACK] = geometry[2];
    words.put(word::CURRENT_GEOMETRY, &geometry);
    words.put_number(
        word::CURRENT_CAPACITY,
        2,
        cylinders * HEADS * SECTORS_PER_TRACK,
    );
    words.0[word::VALIDITY] |= GEOMETRY_IS_VALID;

    words.0[word::MAX_MULTIPLE] = MAX_MULTIPLE_MARK | u16::from(MAX_MULTIPLE);
    words.0[word::MULTIPLE] = MULTIPLE_IS_SET | u16::from(settings.multiple);
    words.0[word::QUEUE_DEPTH] = SLOTS as u16 - 1;
    words.0[word::SATA_CAPABILITIES] |= SATA_QUEUING;

    let cache = if settings.write_cache { WRITE_CACHE } else { 0 };
    let (second, third) = (LBA_48 | BOTH_FLUSHES, VALID | LOGS | FORCE_UNIT_ACCESS);
    words.put(
        word::SUPPORTED,
        &[POWER_MANAGEMENT | WRITE_CACHE, VALID | second, third],
    );
    words.put(word::ENABLED, &[POWER_MANAGEMENT | cache, second, third]);

    words.0[word::SECTOR_SIZE] = match (u64::from(physical) / SECTOR_SIZE).ilog2() as u16 {
        0 => VALID,
        exponent => VALID | SEVERAL_SECTORS_PER_PHYSICAL | exponent,
    };
    words.0[word::ALIGNMENT] = VALID;
    words.0[word::ROTATION_RATE] = NON_ROTATING;
    if !image.is_read_only() {
        words.0[word::TRIM] = 1;
        words.0[word::MAX_TRIM_BLOCKS] = MAX_TRIM_BLOCKS;
    }
}
