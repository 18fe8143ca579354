//! From video memory to a screen's pixels.

use zerocopy::IntoBytes;

use super::State;
use super::dispi::Mode;
use super::raster::Raster;
use crate::memory::HostMemory;
use crate::registers::value_of;

/// All that the registers say about the picture.
pub enum Scanout {
    Linear(Linear),
    Raster(Box<Raster>),
}

pub struct Linear {
    mode: Mode,
    big_endian: bool,
    /// Empty unless the depth is 8.
    palette: Vec<u32>,
}

impl Scanout {
    /// Nothing, if the screen is black.
    pub fn of(state: &State) -> Option<Self> {
        let State { legacy, dispi, .. } = state;
        let dac_bits = if dispi.dac_has_8_bits() { 8 } else { 6 };
        let colour = |entry: [u8; 3]| rgb(entry.map(|level| widen(level.into(), dac_bits)));
        let palette = || legacy.palette().map(colour).collect();
        match dispi.linear_mode() {
            _ if legacy.is_blanked() => None,
            Some(mode) => Some(Self::Linear(Linear {
                palette: if mode.depth == 8 {
                    palette()
                } else {
                    Vec::new()
                },
                mode,
                big_endian: state.big_endian,
            })),
            None if legacy.has_window() => {
                let raster = Raster::of(legacy, dispi.planar_mode(), palette())?;
                Some(Self::Raster(Box::new(raster)))
            }
            None => None,
        }
    }

    pub fn read_rows(&self, memory: &HostMemory, top: u16, width: u16, pixels: &mut [u32]) {
        match self {
            Self::Linear(linear) => linear.read_rows(memory, top, width, pixels),
            Self::Raster(raster) => raster.read_rows(memory, top, width, pixels),
        }
    }
}

impl Linear {
    fn read_rows(&self, memory: &HostMemory, top: u16, width: u16, pixels: &mut [u32]) {
        let (mode, memory) = (&self.mode, memory.bytes());
        let pixel_size = usize::from(mode.depth.div_ceil(8));
        let visible = usize::from(width.min(mode.size.0));
        let mut bytes = Vec::new();
        for (y, row) in (usize::from(top)..).zip(pixels.chunks_exact_mut(width.into())) {
            let source = memory.subslice(mode.start + y * mode.stride, visible * pixel_size);
            let Some(source) = source.ok().filter(|_| y < mode.size.1.into()) else {
                row.fill(0);
                continue;
            };
            let (row, margin) = row.split_at_mut(visible);
            margin.fill(0);
            if mode.depth == 32 && !self.big_endian {
                source.copy_to(row.as_mut_bytes());
                continue;
            }
            bytes.resize(source.len(), 0);
            source.copy_to(&mut bytes[..]);
            for (pixel, bytes) in row.iter_mut().zip(bytes.chunks_exact_mut(pixel_size)) {
                if self.big_endian {
                    bytes.reverse();
                }
                *pixel = self.colour(value_of(bytes) as u32);
            }
        }
    }

    fn colour(&self, value: u32) -> u32 {
        match self.mode.depth {
            8 => self.palette[value as usize],
            15 => rgb([widen(value >> 10, 5), widen(value >> 5, 5), widen(value, 5)]),
            16 => rgb([widen(value >> 11, 5), widen(value >> 5, 6), widen(value, 5)]),
            _ => value,
        }
    }
}

/// Stretches the low `bits` of a level to eight, so that the brightest stays the brightest.
fn widen(level: u32, bits: u32) -> u32 {
    let level = level << (8 - bits) & 0xFF;
    level | level >> bits
}

fn rgb([red, green, blue]: [u32; 3]) -> u32 {
    red << 16 | green << 8 | blue
}
