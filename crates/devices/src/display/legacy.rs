//! The registers of IBM's VGA (see the FreeVGA reference).
//!
//! Most sit behind an index port and a data port, and only keep what is written. Two things reach
//! a linear mode's picture: the attribute index, which blanks it, and the DAC's palette.

use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;

pub mod port {
    /// Writes alternate between the index and the data.
    pub const ATTRIBUTE: u64 = 0x3C0;
    pub const ATTRIBUTE_READ: u64 = 0x3C1;
    pub const MISC_WRITE: u64 = 0x3C2;
    pub const SEQUENCER_INDEX: u64 = 0x3C4;
    pub const SEQUENCER_DATA: u64 = 0x3C5;
    pub const PIXEL_MASK: u64 = 0x3C6;
    /// Reads as the DAC's state.
    pub const DAC_READ_INDEX: u64 = 0x3C7;
    pub const DAC_WRITE_INDEX: u64 = 0x3C8;
    pub const DAC_DATA: u64 = 0x3C9;
    pub const FEATURE_READ: u64 = 0x3CA;
    pub const MISC_READ: u64 = 0x3CC;
    pub const GRAPHICS_INDEX: u64 = 0x3CE;
    pub const GRAPHICS_DATA: u64 = 0x3CF;
    pub const CRTC_INDEX: u64 = 0x3D4;
    pub const CRTC_DATA: u64 = 0x3D5;
    /// Writes go to the feature control register.
    pub const STATUS: u64 = 0x3DA;
}

pub mod sequencer {
    pub const CLOCKING: u8 = 1;
    pub const WRITTEN_PLANES: u8 = 2;
    pub const FONTS: u8 = 3;
    pub const MEMORY_MODE: u8 = 4;
}

pub mod graphics {
    pub const SET_RESET: u8 = 0;
    pub const ENABLE_SET_RESET: u8 = 1;
    pub const COLOUR_COMPARE: u8 = 2;
    /// A count to rotate by, and a logical function.
    pub const OPERATION: u8 = 3;
    pub const READ_PLANE: u8 = 4;
    pub const MODE: u8 = 5;
    pub const MISC: u8 = 6;
    pub const COMPARED_PLANES: u8 = 7;
    pub const BIT_MASK: u8 = 8;
}

/// A palette of 16 comes before these.
pub mod attribute {
    pub const MODE: u8 = 0x10;
    pub const SHOWN_PLANES: u8 = 0x12;
    pub const PANNING: u8 = 0x13;
    pub const COLOUR_SELECT: u8 = 0x14;
}

pub mod crtc {
    pub const LAST_CLOCK: u8 = 0x01;
    pub const OVERFLOW: u8 = 0x07;
    pub const PRESET: u8 = 0x08;
    pub const LAST_SCAN: u8 = 0x09;
    pub const CURSOR_START: u8 = 0x0A;
    pub const CURSOR_END: u8 = 0x0B;
    pub const START: u8 = 0x0C;
    pub const CURSOR: u8 = 0x0E;
    pub const RETRACE_END: u8 = 0x11;
    pub const LAST_LINE: u8 = 0x12;
    pub const STRIDE: u8 = 0x13;
    pub const UNDERLINE: u8 = 0x14;
    pub const MODE: u8 = 0x17;
    pub const LINE_COMPARE: u8 = 0x18;
}

/// In the miscellaneous register: the ports from 0x3D0 answer, instead of their twins from 0x3B0.
const COLOUR_PORTS: u8 = 1 << 0;
const MISC_BITS: u8 = 0xEF;
const FEATURE_BITS: u8 = 0x10;
/// In the attribute index: the picture is on.
const UNBLANKED: u8 = 1 << 5;
const ATTRIBUTE_INDEX_BITS: u8 = 0x1F;
/// In the status register: the vertical retrace, and no pixel being drawn.
const RETRACE: u8 = 1 << 3 | NOT_DRAWING;
const NOT_DRAWING: u8 = 1 << 0;
/// A frame of two lines, for software that waits for the end of a line too.
const BEAM: [u8; 4] = [RETRACE, 0, NOT_DRAWING, 0];
const DAC_READING: u8 = 3;
/// Any byte is an index.
const INDEXES: usize = 256;

/// The bits that each indexed register has.
const SEQUENCER_BITS: [u8; 8] = [0x03, 0x3D, 0x0F, 0x3F, 0x0E, 0, 0, 0xFF];
const GRAPHICS_BITS: [u8; 9] = [0x0F, 0x0F, 0x0F, 0x1F, 0x03, 0x7B, 0x0F, 0x0F, 0xFF];
const ATTRIBUTE_PALETTE_BITS: [u8; 16] = [0x3F; 16];
const ATTRIBUTE_CONTROL_BITS: [u8; 5] = [0xEF, 0xFF, 0x3F, 0x0F, 0x0F];

/// A bit of the CRTC's vertical retrace end register locks all up to the overflow register.
const CRTC_LOCK: u8 = 1 << 7;
const OVERFLOW_NEVER_LOCKED: u8 = 1 << 4;

#[derive(Clone, Serialize, Deserialize, SmartDefault)]
struct Indexed {
    index: u8,
    #[serde(with = "serde_bytes")]
    #[default(vec![0; INDEXES])]
    values: Vec<u8>,
}

impl Indexed {
    fn read(&self) -> u8 {
        self.values[usize::from(self.index)]
    }

    /// Changes the bits that the register has in `layout`.
    fn write<'a>(&mut self, value: u8, layout: impl IntoIterator<Item = &'a u8>) {
        let index = usize::from(self.index);
        let bits = layout.into_iter().nth(index).unwrap_or(&0);
        self.values[index] = self.values[index] & !bits | value & bits;
    }
}

/// A palette entry passes through the data port as red, green, then blue.
#[derive(Clone, Serialize, Deserialize, SmartDefault)]
struct Dac {
    #[default(vec![[0; 3]; INDEXES])]
    palette: Vec<[u8; 3]>,
    read_index: u8,
    write_index: u8,
    component: u8,
    pending: [u8; 3],
    state: u8,
}

impl Dac {
    fn read(&mut self) -> u8 {
        let value = self.palette[usize::from(self.read_index)][usize::from(self.component)];
        if self.advance() {
            self.read_index = self.read_index.wrapping_add(1);
        }
        value
    }

    fn write(&mut self, value: u8) {
        self.pending[usize::from(self.component)] = value;
        if self.advance() {
            self.palette[usize::from(self.write_index)] = self.pending;
            self.write_index = self.write_index.wrapping_add(1);
        }
    }

    /// Returns whether an entry is complete.
    fn advance(&mut self) -> bool {
        self.component = (self.component + 1) % 3;
        self.component == 0
    }
}

/// What only a BIOS guest's VGA has.
#[derive(Clone, Serialize, Deserialize, SmartDefault)]
struct Extras {
    #[default(0xFF)]
    pixel_mask: u8,
    /// Counts the reads of the status.
    beam: u8,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Legacy {
    misc: u8,
    feature: u8,
    status: u8,
    unblanked: bool,
    attribute_data_is_next: bool,
    attribute: Indexed,
    sequencer: Indexed,
    graphics: Indexed,
    crtc: Indexed,
    dac: Dac,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    extras: Option<Extras>,
}

impl Legacy {
    pub fn new(has_window: bool) -> Self {
        Self {
            extras: has_window.then(Extras::default),
            ..Self::default()
        }
    }

    pub fn has_window(&self) -> bool {
        self.extras.is_some()
    }

    /// Whether no access can fall outside a table.
    pub fn is_possible(&self) -> bool {
        let sets = [&self.attribute, &self.sequencer, &self.graphics, &self.crtc];
        sets.iter().all(|set| set.values.len() == INDEXES)
            && self.dac.palette.len() == INDEXES
            && usize::from(self.dac.component) < self.dac.pending.len()
    }

    pub fn is_blanked(&self) -> bool {
        !self.unblanked
    }

    /// The colour of each value of a pixel.
    pub fn palette(&self) -> impl Iterator<Item = [u8; 3]> {
        let mask = self.extras.as_ref().map_or(0xFF, |it| it.pixel_mask);
        (0..=u8::MAX).map(move |value| self.dac.palette[usize::from(value & mask)])
    }

    pub fn attribute(&self, index: u8) -> u8 {
        self.attribute.values[usize::from(index)]
    }

    pub fn sequencer(&self, index: u8) -> u8 {
        self.sequencer.values[usize::from(index)]
    }

    pub fn graphics(&self, index: u8) -> u8 {
        self.graphics.values[usize::from(index)]
    }

    pub fn crtc(&self, index: u8) -> u8 {
        self.crtc.values[usize::from(index)]
    }

    pub fn read(&mut self, port: u64) -> u8 {
        let Some(port) = self.decode(port) else {
            return 0xFF;
        };
        match port {
            port::ATTRIBUTE if self.attribute_data_is_next => 0,
            port::ATTRIBUTE if self.unblanked => self.attribute.index | UNBLANKED,
            port::ATTRIBUTE => self.attribute.index,
            port::ATTRIBUTE_READ => self.attribute.read(),
            port::SEQUENCER_INDEX => self.sequencer.index,
            port::SEQUENCER_DATA => self.sequencer.read(),
            port::PIXEL_MASK => self.extras.as_ref().map_or(0, |it| it.pixel_mask),
            port::DAC_READ_INDEX => self.dac.state,
            port::DAC_WRITE_INDEX => self.dac.write_index,
            port::DAC_DATA => self.dac.read(),
            port::FEATURE_READ => self.feature,
            port::MISC_READ => self.misc,
            port::GRAPHICS_INDEX => self.graphics.index,
            port::GRAPHICS_DATA => self.graphics.read(),
            port::CRTC_INDEX => self.crtc.index,
            port::CRTC_DATA => self.crtc.read(),
            port::STATUS => {
                self.attribute_data_is_next = false;
                // A driver that waits for either edge of the retrace sees it at once.
                self.status ^= RETRACE;
                if let Some(Extras { beam, .. }) = &mut self.extras {
                    self.status = BEAM[usize::from(*beam) % BEAM.len()];
                    *beam = beam.wrapping_add(1);
                }
                self.status
            }
            _ => 0,
        }
    }

    pub fn write(&mut self, port: u64, value: u8) {
        let Some(port) = self.decode(port) else {
            return;
        };
        let dac = &mut self.dac;
        match port {
            port::ATTRIBUTE => self.write_attribute(value),
            port::MISC_WRITE => self.misc = value & MISC_BITS,
            port::SEQUENCER_INDEX => self.sequencer.index = value % 8,
            port::SEQUENCER_DATA => self.sequencer.write(value, &SEQUENCER_BITS),
            port::PIXEL_MASK => self.extras.iter_mut().for_each(|it| it.pixel_mask = value),
            port::DAC_READ_INDEX => {
                (dac.read_index, dac.component, dac.state) = (value, 0, DAC_READING);
            }
            port::DAC_WRITE_INDEX => (dac.write_index, dac.component, dac.state) = (value, 0, 0),
            port::DAC_DATA => dac.write(value),
            port::GRAPHICS_INDEX => self.graphics.index = value % 16,
            port::GRAPHICS_DATA => self.graphics.write(value, &GRAPHICS_BITS),
            port::CRTC_INDEX => self.crtc.index = value,
            port::CRTC_DATA => self.write_crtc(value),
            port::STATUS => self.feature = value & FEATURE_BITS,
            _ => {}
        }
    }

    /// The colour port that an access means, unless it goes to the twin that is off.
    fn decode(&self, port: u64) -> Option<u64> {
        let colour = self.misc & COLOUR_PORTS != 0;
        match port {
            0x3B0..0x3C0 => (!colour).then_some(port + 0x20),
            0x3D0..0x3E0 => colour.then_some(port),
            _ => Some(port),
        }
    }

    fn write_attribute(&mut self, value: u8) {
        if self.attribute_data_is_next {
            let layout = ATTRIBUTE_PALETTE_BITS.iter().chain(&ATTRIBUTE_CONTROL_BITS);
            self.attribute.write(value, layout);
        } else {
            self.attribute.index = value & ATTRIBUTE_INDEX_BITS;
            self.unblanked = value & UNBLANKED != 0;
        }
        self.attribute_data_is_next ^= true;
    }

    fn write_crtc(&mut self, value: u8) {
        let locked = self.crtc(crtc::RETRACE_END) & CRTC_LOCK != 0;
        let bits = match self.crtc.index {
            ..crtc::OVERFLOW if locked => 0,
            crtc::OVERFLOW if locked => OVERFLOW_NEVER_LOCKED,
            _ => 0xFF,
        };
        self.crtc.write(value, std::iter::repeat(&bits));
    }
}
