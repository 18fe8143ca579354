//! An image's file, as its sectors that are not zeros, and damage to it that keeps its checksums.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;

use stent_devices::registers::value_of;

use crate::Input;

const SECTOR: u64 = 512;
/// Bounds what a damaged entry can make [`Sparse::seal`] sum.
const LONGEST_LOG_ENTRY: usize = 64 << 10;

#[derive(Clone)]
pub struct Sparse {
    sectors: BTreeMap<u64, [u8; SECTOR as usize]>,
    length: u64,
}

impl Sparse {
    pub fn load(path: &Path) -> Self {
        let bytes = fs::read(path).unwrap();
        let (sectors, length) = (BTreeMap::new(), bytes.len() as u64);
        let mut this = Self { sectors, length };
        for (offset, sector) in (0..)
            .step_by(SECTOR as usize)
            .zip(bytes.chunks(SECTOR as usize))
        {
            if sector != &[0; SECTOR as usize][..sector.len()] {
                this.write(offset, sector);
            }
        }
        this
    }

    pub fn store(&self, path: &Path) -> File {
        let file = File::create(path).unwrap();
        for (offset, sector) in &self.sectors {
            file.write_all_at(sector, *offset).unwrap();
        }
        file.set_len(self.length).unwrap();
        file
    }

    fn read(&self, offset: u64, length: usize) -> Vec<u8> {
        let (start, skipped) = (offset - offset % SECTOR, (offset % SECTOR) as usize);
        let mut bytes = vec![0; (skipped + length).next_multiple_of(SECTOR as usize)];
        for (at, sector) in self.sectors.range(start..start + bytes.len() as u64) {
            bytes[(at - start) as usize..][..sector.len()].copy_from_slice(sector);
        }
        bytes[skipped..][..length].into()
    }

    pub fn write(&mut self, offset: u64, bytes: &[u8]) {
        for (at, &byte) in (offset..).zip(bytes) {
            let sector = self.sectors.entry(at - at % SECTOR).or_insert([0; _]);
            sector[(at % SECTOR) as usize] = byte;
        }
    }

    /// The places of the words that are neither empty nor the disk's data, for each sector with any.
    pub fn fields(&self) -> Vec<Vec<u64>> {
        let in_sector = |(offset, sector): (&u64, &[u8; _])| {
            let words = (*offset..).step_by(8).zip(sector.chunks(8));
            let busy = words.filter(|(_, word)| word[1..] != word[..7]);
            Some(Vec::from_iter(busy.map(|(offset, _)| offset))).filter(|it| !it.is_empty())
        };
        self.sectors.iter().filter_map(in_sector).collect()
    }

    pub fn damage(&mut self, input: &mut Input<'_>, fields: &[Vec<u64>]) {
        let field = |input: &mut Input<'_>| {
            // The first sector has the header, and so the most fields.
            let sector = if input.one_in(4) {
                0
            } else {
                input.index(fields.len())
            };
            input.pick(&fields[sector]) + 8 * input.pick(&[0, 0, 0, 0, 1, 1, 2, 3])
        };
        let offset = field(input);
        match input.below(16) {
            ..11 => {
                let offset = offset + input.pick(&[0, 4, 0, 4, 1, 2, 3, 5, 6, 7]);
                let mut bytes = self.read(offset, 8);
                input.alter(&mut bytes);
                self.write(offset, &bytes);
            }
            11 | 12 => {
                let bytes = self.read(field(input), input.pick(&[8, 4, 32]));
                self.write(offset + input.pick(&[0, 0, 4]), &bytes);
            }
            13 => self.write(offset, input.bytes(16)),
            14 => self.length = input.pick(&[offset, self.length.saturating_sub(SECTOR)]),
            _ => self.length = self.length.max(SECTOR << input.below(34)),
        }
    }

    /// Mends the checksum of each structure of VHD and VHDX.
    pub fn seal(&mut self) {
        for offset in Vec::from_iter(self.sectors.keys().copied()) {
            let sector = &self.sectors[&offset];
            let (length, at) = match sector.first_chunk().unwrap() {
                b"cone" => (512, 64),
                b"cxsp" => (1024, 36),
                b"head" => (4 << 10, 4),
                b"regi" => (64 << 10, 4),
                b"loge" => (LONGEST_LOG_ENTRY.min(value_of(&sector[8..12]) as usize), 4),
                _ => continue,
            };
            self.write(offset + at, &[0; 4]);
            let bytes = self.read(offset, length);
            let sum = match at {
                4 => crc32c::crc32c(&bytes).to_le_bytes(),
                _ => (!bytes.iter().map(|&byte| u32::from(byte)).sum::<u32>()).to_be_bytes(),
            };
            self.write(offset + at, &sum);
        }
    }
}
