//! The Bochs display interface: 16-bit registers that describe a linear mode.
//!
//! It can't report an error, so a mode that doesn't fit in video memory is trimmed until it does.

use serde::{Deserialize, Serialize};

pub mod register {
    pub const ID: u16 = 0;
    pub const WIDTH: u16 = 1;
    pub const HEIGHT: u16 = 2;
    pub const DEPTH: u16 = 3;
    pub const ENABLE: u16 = 4;
    pub const BANK: u16 = 5;
    pub const VIRTUAL_WIDTH: u16 = 6;
    pub const VIRTUAL_HEIGHT: u16 = 7;
    pub const X_OFFSET: u16 = 8;
    pub const Y_OFFSET: u16 = 9;
    pub const MEMORY_BANKS: u16 = 10;
}

pub mod enable {
    pub const ON: u16 = 1 << 0;
    /// The width, height and depth read as their limits.
    pub const READ_LIMITS: u16 = 1 << 1;
    pub const DAC_8_BITS: u16 = 1 << 5;
    pub const KEEP_MEMORY: u16 = 1 << 7;
}

const OLDEST_ID: u16 = 0xB0C0;
const NEWEST_ID: u16 = 0xB0C5;
const MIN_WIDTH: u16 = 8;
const MAX_WIDTH: u16 = 16_000;
const MAX_HEIGHT: u16 = 12_000;
const MAX_DEPTH: u16 = 32;
const PLANAR_DEPTH: u16 = 4;
const BANK_SIZE: usize = 64 << 10;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Dispi {
    /// The register that [`Dispi::read`] and [`Dispi::write`] reach.
    pub index: u16,
    /// That of the latest mode that showed. It lasts while the display is off, as between two modes.
    pub size: (u16, u16),
    memory_size: usize,
    id: u16,
    width: u16,
    height: u16,
    depth: u16,
    enable: u16,
    bank: u16,
    virtual_width: u16,
    virtual_height: u16,
    x_offset: u16,
    y_offset: u16,
}

/// Where the pixels of a mode lie.
pub struct Mode {
    pub size: (u16, u16),
    pub depth: u16,
    pub start: usize,
    pub stride: usize,
}

impl Dispi {
    pub fn new(memory_size: usize, size: (u16, u16)) -> Self {
        Self {
            size,
            memory_size,
            id: NEWEST_ID,
            ..Self::default()
        }
    }

    pub fn read(&self) -> u16 {
        let limits = self.enable & enable::READ_LIMITS != 0;
        match self.index {
            register::ID => self.id,
            register::WIDTH if limits => MAX_WIDTH,
            register::HEIGHT if limits => MAX_HEIGHT,
            register::DEPTH if limits => MAX_DEPTH,
            register::WIDTH => self.width,
            register::HEIGHT => self.height,
            register::DEPTH => self.depth,
            register::ENABLE => self.enable,
            register::BANK => self.bank,
            register::VIRTUAL_WIDTH => self.virtual_width,
            register::VIRTUAL_HEIGHT => self.virtual_height,
            register::X_OFFSET => self.x_offset,
            register::Y_OFFSET => self.y_offset,
            register::MEMORY_BANKS => self.banks(),
            _ => 0,
        }
    }

    /// Returns how many bytes at the start of video memory the write clears.
    #[must_use]
    pub fn write(&mut self, value: u16) -> usize {
        let was_on = self.is_on();
        match self.index {
            register::ID if (OLDEST_ID..=NEWEST_ID).contains(&value) => self.id = value,
            register::WIDTH => self.width = value,
            register::HEIGHT => self.height = value,
            register::DEPTH => self.depth = value,
            register::ENABLE => self.enable = value,
            register::BANK => self.bank = value % self.banks(),
            register::VIRTUAL_WIDTH => self.virtual_width = value,
            register::X_OFFSET => self.x_offset = value,
            register::Y_OFFSET => self.y_offset = value,
            _ => {}
        }
        if !self.is_on() {
            return 0;
        }
        if !was_on {
            (self.virtual_width, self.x_offset, self.y_offset) = (0, 0, 0);
        }
        self.trim();
        let clears = !was_on && self.enable & enable::KEEP_MEMORY == 0;
        if clears { self.frame_size() } else { 0 }
    }

    pub fn linear_mode(&self) -> Option<Mode> {
        (self.is_on() && self.depth != PLANAR_DEPTH).then(|| self.mode())
    }

    pub fn planar_mode(&self) -> Option<Mode> {
        (self.is_on() && self.depth == PLANAR_DEPTH).then(|| self.mode())
    }

    fn mode(&self) -> Mode {
        // A screen has no more pixels than video memory has bytes, though two planar ones share one.
        let most_rows = self.memory_size / usize::from(self.width);
        Mode {
            size: (self.width, usize::from(self.height).min(most_rows) as u16),
            depth: self.depth,
            start: self.start(),
            stride: self.stride(),
        }
    }

    pub fn dac_has_8_bits(&self) -> bool {
        self.enable & enable::DAC_8_BITS != 0
    }

    /// The address that the bank register makes of an offset in the legacy window.
    pub fn banked(&self, offset: usize) -> Option<usize> {
        (offset < BANK_SIZE).then(|| usize::from(self.bank) * BANK_SIZE + offset)
    }

    /// Whether writes could have led to these values.
    pub fn is_possible(&self, memory_size: usize) -> bool {
        let (width, height) = self.size;
        let has_size =
            (MIN_WIDTH..=MAX_WIDTH).contains(&width) && (1..=MAX_HEIGHT).contains(&height);
        let fits = usize::from(width) * usize::from(height) <= memory_size;
        let mut trimmed = self.clone();
        if self.is_on() {
            trimmed.trim();
        }
        self.memory_size == memory_size && has_size && fits && trimmed == *self
    }

    fn trim(&mut self) {
        if !matches!(self.depth, PLANAR_DEPTH | 8 | 15 | 16 | 24 | 32) {
            self.depth = 8;
        }
        // QEMU rounds widths down to a multiple of 8, which shears OVMF's 1366x768.
        self.width = self.width.clamp(MIN_WIDTH, MAX_WIDTH);
        self.virtual_width = self.virtual_width.clamp(self.width, MAX_WIDTH);
        self.virtual_height = u16::try_from(self.memory_size / self.stride()).unwrap_or(u16::MAX);
        self.height = self.height.clamp(1, MAX_HEIGHT).min(self.virtual_height);

        self.x_offset = self.x_offset.min(MAX_WIDTH);
        self.y_offset = self.y_offset.min(MAX_HEIGHT);
        if !self.fits() {
            self.y_offset = 0;
        }
        if !self.fits() {
            self.x_offset = 0;
        }
        if self.depth != PLANAR_DEPTH {
            self.size = (self.width, self.height);
        }
    }

    pub fn is_on(&self) -> bool {
        self.enable & enable::ON != 0
    }

    fn banks(&self) -> u16 {
        (self.memory_size / BANK_SIZE) as u16
    }

    fn bytes_for(&self, pixels: u16) -> usize {
        let bits = if self.depth == 15 { 16 } else { self.depth };
        usize::from(pixels) * usize::from(bits) / 8
    }

    fn stride(&self) -> usize {
        self.bytes_for(self.virtual_width)
    }

    fn start(&self) -> usize {
        usize::from(self.y_offset) * self.stride() + self.bytes_for(self.x_offset)
    }

    fn frame_size(&self) -> usize {
        usize::from(self.height) * self.stride()
    }

    fn fits(&self) -> bool {
        self.start() + self.frame_size() <= self.memory_size
    }
}
