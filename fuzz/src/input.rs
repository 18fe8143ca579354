//! A fuzzer's bytes, as choices. Zeros, which follow the last byte, always choose the usual thing.

use std::collections::BTreeSet;

#[derive(Default)]
pub struct Input<'a> {
    bytes: &'a [u8],
    /// The deep paths that these choices have led to.
    pub reached: BTreeSet<&'static str>,
}

impl<'a> Input<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        let reached = BTreeSet::new();
        Self { bytes, reached }
    }

    pub fn has_more(&self) -> bool {
        !self.bytes.is_empty()
    }

    pub fn reach_if(&mut self, holds: bool, goal: &'static str) {
        self.reached.extend(holds.then_some(goal));
    }

    pub fn byte(&mut self) -> u8 {
        self.bytes.split_off_first().map_or(0, |byte| *byte)
    }

    /// Up to `most` bytes as they are.
    pub fn bytes(&mut self, most: usize) -> &'a [u8] {
        let length = self.index(most + 1).min(self.bytes.len());
        self.bytes.split_off(..length).unwrap()
    }

    pub fn bits(&mut self, width: usize) -> u64 {
        (0..width).fold(0, |value, at| value | u64::from(self.byte()) << (8 * at))
    }

    pub fn below(&mut self, limit: u64) -> u64 {
        let bits = u64::BITS - (limit - 1).leading_zeros();
        self.bits(bits.div_ceil(8) as usize) % limit
    }

    pub fn index(&mut self, length: usize) -> usize {
        self.below(length as u64) as usize
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.index(choices.len())]
    }

    pub fn one_in(&mut self, chances: u8) -> bool {
        self.byte() % chances == chances - 1
    }

    /// Any number, but most often one at which arithmetic goes wrong.
    pub fn number(&mut self) -> u64 {
        let choice = self.byte();
        let nudge = u64::from(choice >> 3);
        match choice % 8 {
            0 => nudge,
            1 => self.bits(1),
            2 => self.bits(2),
            3 => self.bits(4),
            4 => self.bits(8),
            5 => u64::MAX - nudge,
            6 => 1 << self.below(64),
            _ => (1u64 << (8 << (nudge % 3))).wrapping_sub(1 + self.below(4)) >> (nudge / 3 % 2),
        }
    }

    /// Once in a while, any number instead.
    pub fn usually(&mut self, value: u64) -> u64 {
        if self.one_in(64) {
            self.number()
        } else {
            value
        }
    }

    /// Changes a field at the start of `bytes`, of any width and either byte order.
    pub fn alter(&mut self, bytes: &mut [u8]) {
        let width = self.pick(&[1, 2, 4, 8]).min(bytes.len());
        let (field, is_big_endian) = (&mut bytes[..width], self.one_in(2));
        if is_big_endian {
            field.reverse();
        }
        let old = stent_devices::registers::value_of(field);
        field.copy_from_slice(&self.near(old).to_le_bytes()[..width]);
        if is_big_endian {
            field.reverse();
        }
    }

    /// A number in place of `old`.
    pub fn near(&mut self, old: u64) -> u64 {
        match self.below(4) {
            0 => old ^ 1 << self.below(8),
            1 => old.wrapping_add(self.below(9)).wrapping_sub(4),
            _ => self.number(),
        }
    }

    /// One time in so many, alters some fields of a structure.
    pub fn damage(&mut self, mut chances: u8, bytes: &mut [u8]) {
        while !bytes.is_empty() && self.one_in(chances) {
            let at = self.index(bytes.len());
            self.alter(&mut bytes[at..]);
            chances = 2;
        }
    }
}
