//! The picture of the VGA's own modes: text, CGA, 16 colours in planes, and 256 colours.
//!
//! For each character clock the CRTC fetches one cell, which becomes 8 or 9 dots. A pixel here is a
//! dot of the full clock on one scan line, so 320x200 shows as 640x400. The cursor and blinking text
//! stay lit, so a screen that the guest leaves alone sends a viewer nothing.

use super::dispi::Mode;
use super::legacy::{Legacy, attribute, crtc, graphics, sequencer};
use super::planes::{CELLS, read_cell};
use crate::memory::HostMemory;

/// In the sequencer's clocking mode.
const EIGHT_DOTS: u8 = 1 << 0;
const HALF_CLOCK: u8 = 1 << 3;
const SCREEN_OFF: u8 = 1 << 5;
/// In the graphics controller's miscellaneous register.
const GRAPHICS: u8 = 1 << 0;
/// In the graphics mode.
const INTERLEAVED: u8 = 1 << 5;
const PACKED: u8 = 1 << 6;
/// In the attribute mode: the ninth dot of a box-drawing character repeats the eighth.
const LINE_GRAPHICS: u8 = 1 << 2;
/// An attribute's top bit means blinking, instead of a bright background.
const BLINKING: u8 = 1 << 3;
const SPLIT_IS_NOT_PANNED: u8 = 1 << 5;
const SELECT_HAS_4_BITS: u8 = 1 << 7;
/// In the CRTC's maximum scan line, cursor start, underline and mode registers, in turn.
const DOUBLE_SCAN: u8 = 1 << 7;
const CURSOR_OFF: u8 = 1 << 5;
const DWORD_ADDRESSES: u8 = 1 << 6;
const BYTE_ADDRESSES: u8 = 1 << 6;
const SCAN_LINE: u8 = 0x1F;

const GLYPH_SIZE: usize = 32;
const FONT_PLANE: usize = 2;
/// Anything smaller is a mode that is half set.
const SMALLEST: (u16, u16) = (160, 100);

/// The size of the mode that the registers describe.
pub fn size(legacy: &Legacy) -> Option<(u16, u16)> {
    let clocks = u16::from(legacy.crtc(crtc::LAST_CLOCK)) + 1;
    let width = clocks * u16::from(dots_in_clock(legacy) * dot_width(legacy));
    let last_line = ten_bits(
        legacy,
        crtc::LAST_LINE,
        [(crtc::OVERFLOW, 1), (crtc::OVERFLOW, 6)],
    );
    (width >= SMALLEST.0 && last_line + 1 >= SMALLEST.1).then_some((width, last_line + 1))
}

pub struct Raster {
    legacy: Legacy,
    /// A VBE mode of 16 colours, which stands in for the CRTC.
    planar: Option<Mode>,
    size: (u16, u16),
    /// By the value of a dot.
    colours: Vec<u32>,
}

/// Where a scan line comes from.
struct Line {
    /// The CRTC's address counter at the first clock.
    counter: usize,
    /// Within its row of characters.
    scan: u8,
    /// How many dots fall off the left edge.
    panning: u8,
}

impl Raster {
    /// Nothing, if the screen is black. `dac` has the 256 colours.
    pub fn of(legacy: &Legacy, planar: Option<Mode>, dac: Vec<u32>) -> Option<Self> {
        if legacy.sequencer(sequencer::CLOCKING) & SCREEN_OFF != 0 {
            return None;
        }
        let select = legacy.attribute(attribute::COLOUR_SELECT);
        let colour = |dot: u8| {
            let entry = legacy.attribute(dot & legacy.attribute(attribute::SHOWN_PLANES) & 0xF);
            let index = match legacy.attribute(attribute::MODE) & SELECT_HAS_4_BITS != 0 {
                true => select << 4 | entry & 0xF,
                false => (select & 0xC) << 4 | entry,
            };
            dac[usize::from(index)]
        };
        let is_packed =
            legacy.graphics(graphics::MODE) & PACKED != 0 && !is_text(legacy) && planar.is_none();
        Some(Self {
            size: planar.as_ref().map_or(size(legacy), |it| Some(it.size))?,
            colours: match is_packed {
                true => dac,
                false => (0..16).map(colour).collect(),
            },
            legacy: legacy.clone(),
            planar,
        })
    }

    pub fn read_rows(&self, memory: &HostMemory, top: u16, width: u16, pixels: &mut [u32]) {
        let mut dots = Vec::new();
        for (y, row) in (usize::from(top)..).zip(pixels.chunks_exact_mut(width.into())) {
            row.fill(0);
            if y >= self.size.1.into() {
                continue;
            }
            dots.clear();
            let (panning, dot_width) = match &self.planar {
                Some(mode) => (trace_planar(mode, memory, y, &mut dots), 1),
                None => (self.trace(memory, y, &mut dots), dot_width(&self.legacy)),
            };
            let row = row[..width.min(self.size.0).into()].chunks_mut(dot_width.into());
            for (pixels, &dot) in row.zip(&dots[panning..]) {
                pixels.fill(self.colours[usize::from(dot)]);
            }
        }
    }

    /// Adds a line's dots, and those of one more clock. Returns how many to skip.
    fn trace(&self, memory: &HostMemory, y: usize, dots: &mut Vec<u8>) -> usize {
        let (legacy, line) = (&self.legacy, self.line(y));
        let shift = legacy.graphics(graphics::MODE);
        let clocks = usize::from(legacy.crtc(crtc::LAST_CLOCK)) + 2;
        for counter in (line.counter..).take(clocks) {
            let cell = read_cell(memory, self.address(counter, line.scan)).to_le_bytes();
            if is_text(legacy) {
                let character = self.character(memory, cell, counter, line.scan);
                dots.extend(&character[..dots_in_clock(legacy).into()]);
            } else if shift & PACKED != 0 {
                dots.extend(cell.map(|colour| [colour; 2]).as_flattened());
            } else if shift & INTERLEAVED != 0 {
                dots.extend(interleaved_dots(cell));
            } else {
                dots.extend(planar_dots(cell));
            }
        }
        line.panning.into()
    }

    fn line(&self, y: usize) -> Line {
        let legacy = &self.legacy;
        let (rows, preset) = (legacy.crtc(crtc::LAST_SCAN), legacy.crtc(crtc::PRESET));
        let high_bits = [(crtc::OVERFLOW, 4), (crtc::LAST_SCAN, 6)];
        let split = usize::from(ten_bits(legacy, crtc::LINE_COMPARE, high_bits)) + 1;
        let start = self.word(crtc::START) + usize::from(preset >> 5 & 3);
        let (start, y, first_scan, is_panned) = match y.checked_sub(split) {
            None => (start, y, preset & SCAN_LINE, true),
            Some(y) => (0, y, 0, !self.has_attribute_mode(SPLIT_IS_NOT_PANNED)),
        };
        let scan = (y >> u8::from(rows & DOUBLE_SCAN != 0)) + usize::from(first_scan);
        let row_height = usize::from(rows & SCAN_LINE) + 1;
        Line {
            counter: start + scan / row_height * 2 * usize::from(legacy.crtc(crtc::STRIDE)),
            scan: (scan % row_height) as u8,
            panning: match legacy.attribute(attribute::PANNING) {
                8.. => 0,
                _ if !is_panned => 0,
                dots => dots + dots_in_clock(legacy) - 8,
            },
        }
    }

    fn address(&self, counter: usize, scan: u8) -> usize {
        let mode = self.legacy.crtc(crtc::MODE);
        let address = match mode & BYTE_ADDRESSES != 0 {
            _ if self.legacy.crtc(crtc::UNDERLINE) & DWORD_ADDRESSES != 0 => counter << 2,
            true => counter,
            false => counter << 1,
        };
        // The CGA and the Hercules card keep their scan lines in banks of 8 KiB.
        let banks = usize::from(!mode & 3) << 13;
        (address & !banks | usize::from(scan) << 13 & banks) % CELLS
    }

    fn character(&self, memory: &HostMemory, cell: [u8; 4], counter: usize, scan: u8) -> [u8; 9] {
        let (legacy, [code, style, ..]) = (&self.legacy, cell);
        let fonts = usize::from(legacy.sequencer(sequencer::FONTS));
        let font = match style & 8 != 0 {
            true => fonts >> 1 & 6 | fonts >> 5 & 1,
            false => fonts << 1 & 6 | fonts >> 4 & 1,
        };
        let at = (font * 256 + usize::from(code)) * GLYPH_SIZE + usize::from(scan);
        let glyph = u16::from(read_cell(memory, at).to_le_bytes()[FONT_PLANE]);
        let joins = self.has_attribute_mode(LINE_GRAPHICS) && (0xC0..0xE0).contains(&code);

        let (first, last) = (
            legacy.crtc(crtc::CURSOR_START),
            legacy.crtc(crtc::CURSOR_END),
        );
        let is_cursor = counter % CELLS == self.word(crtc::CURSOR)
            && first & CURSOR_OFF == 0
            && (first & SCAN_LINE..=last & SCAN_LINE).contains(&scan);
        let is_underline = style & 0x77 == 1 && scan == legacy.crtc(crtc::UNDERLINE) & SCAN_LINE;
        let lit = match is_cursor || is_underline {
            true => u16::MAX,
            false => glyph << 1 | glyph & u16::from(joins),
        };
        let background = match self.has_attribute_mode(BLINKING) {
            true => style >> 4 & 7,
            false => style >> 4,
        };
        std::array::from_fn(|dot| match lit >> (8 - dot) & 1 {
            0 => background,
            _ => style & 0xF,
        })
    }

    fn has_attribute_mode(&self, bit: u8) -> bool {
        self.legacy.attribute(attribute::MODE) & bit != 0
    }

    /// Two of the CRTC's registers, of which the high one is first.
    fn word(&self, index: u8) -> usize {
        u16::from_be_bytes([self.legacy.crtc(index), self.legacy.crtc(index + 1)]).into()
    }
}

/// Adds a line's dots, from the start of its first cell. Returns how many to skip.
fn trace_planar(mode: &Mode, memory: &HostMemory, y: usize, dots: &mut Vec<u8>) -> usize {
    // The mode counts two dots to a byte.
    let first = 2 * (mode.start + y * mode.stride);
    let cells = first / 8..=(first + usize::from(mode.size.0)) / 8;
    dots.extend(cells.flat_map(|cell| planar_dots(read_cell(memory, cell).to_le_bytes())));
    first % 8
}

/// Each plane gives one bit of each dot.
fn planar_dots(cell: [u8; 4]) -> [u8; 8] {
    let bit = |plane: usize, dot: usize| (cell[plane] >> (7 - dot) & 1) << plane;
    std::array::from_fn(|dot| bit(0, dot) | bit(1, dot) | bit(2, dot) | bit(3, dot))
}

/// As on the CGA, a byte has two bits of each of four dots. The even planes come first.
fn interleaved_dots(cell: [u8; 4]) -> [u8; 8] {
    let pair = |plane: usize, dot: usize| cell[plane + dot / 4] >> (6 - dot % 4 * 2) & 3;
    std::array::from_fn(|dot| pair(0, dot) | pair(2, dot) << 2)
}

/// A register of the CRTC, whose ninth and tenth bits are each some bit of another.
fn ten_bits(legacy: &Legacy, low: u8, high: [(u8, u8); 2]) -> u16 {
    let [ninth, tenth] = high.map(|(index, bit)| legacy.crtc(index) >> bit & 1);
    u16::from_be_bytes([tenth << 1 | ninth, legacy.crtc(low)])
}

fn is_text(legacy: &Legacy) -> bool {
    legacy.graphics(graphics::MISC) & GRAPHICS == 0
}

fn dots_in_clock(legacy: &Legacy) -> u8 {
    8 + u8::from(is_text(legacy) && legacy.sequencer(sequencer::CLOCKING) & EIGHT_DOTS == 0)
}

fn dot_width(legacy: &Legacy) -> u8 {
    1 + u8::from(legacy.sequencer(sequencer::CLOCKING) & HALF_CLOCK != 0)
}
