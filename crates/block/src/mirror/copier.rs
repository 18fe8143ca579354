//! Copying one range of a disk, piece by piece, so that holes stay holes.

use std::io;
use std::ops::Range;

use super::target::keeping_kind;
use super::{Mirror, MirrorTarget};
use crate::Image;
use crate::host::data_runs;
use crate::image::Buffer;

/// A shorter hole is read, and shorter zeros among data are written, as that takes fewer requests.
const SHORTEST_GAP: u64 = 64 << 10;
/// A device that can't free space writes zeros, and each step should end soon.
const LARGEST_ZEROING: u64 = 64 << 20;

pub(super) struct Copier {
    buffer: Buffer,
    pub rest: Range<u64>,
    /// The target has zeros there.
    skips_zeros: bool,
    /// Asking where data ends can take the host as long as the data is, so it waits for a sign.
    suspects_hole: bool,
    data_end: u64,
}

/// The start of what is left of the range.
pub(super) struct Stretch {
    pub range: Range<u64>,
    pub is_hole: bool,
}

impl Copier {
    pub fn new() -> Self {
        Self {
            buffer: Buffer::new(Mirror::LARGEST_WRITE),
            rest: 0..0,
            skips_zeros: false,
            suspects_hole: false,
            data_end: 0,
        }
    }

    pub fn begin(&mut self, range: Range<u64>, skips_zeros: bool) {
        (self.rest, self.skips_zeros) = (range, skips_zeros);
        (self.suspects_hole, self.data_end) = (false, 0);
    }

    /// Whether [`Self::next`] will look at how the disk is stored.
    pub fn will_look(&self) -> bool {
        self.suspects_hole && self.rest.start >= self.data_end
    }

    pub fn next(&mut self, source: &Image) -> io::Result<Stretch> {
        let start = self.rest.start;
        let (mut length, mut is_hole) = (Mirror::LARGEST_WRITE as u64, false);
        if self.will_look() {
            let extent = source.extent_at(start).map_err(keeping_kind)?;
            if extent.allocated {
                self.data_end = start + extent.length;
                length = extent.length.clamp(SHORTEST_GAP, length);
            } else if extent.length >= SHORTEST_GAP {
                (length, is_hole) = (extent.length, true);
                if !self.skips_zeros {
                    length = length.min(LARGEST_ZEROING);
                }
            }
        }
        self.rest.start = self.rest.end.min(start + length);
        let range = start..self.rest.start;
        Ok(Stretch { range, is_hole })
    }

    pub fn read(&mut self, source: &Image, stretch: &Stretch) -> io::Result<()> {
        if stretch.is_hole {
            return Ok(());
        }
        let bytes = &mut self.buffer[..stretch.length() as usize];
        (source.read_at(stretch.range.start, bytes)).map_err(keeping_kind)
    }

    /// Gives the target what was read. Returns how many bytes that wrote, unless it did nothing.
    pub fn write(
        &mut self,
        stretch: &Stretch,
        target: &mut dyn MirrorTarget,
    ) -> io::Result<Option<u64>> {
        let Range { start, end } = stretch.range;
        let bytes = match stretch.is_hole {
            true => &[],
            false => &self.buffer[..stretch.length() as usize],
        };
        let mut runs = data_runs(bytes);
        let was_cut_short = stretch.length() < Mirror::LARGEST_WRITE as u64;
        self.suspects_hole = was_cut_short || runs.last().is_none_or(|run| run.end < bytes.len());
        if !self.skips_zeros {
            runs.dedup_by(|next, run| {
                let joins = ((next.start - run.end) as u64) < SHORTEST_GAP;
                if joins {
                    run.end = next.end;
                }
                joins
            });
        }
        let (mut done, mut written) = (start, None);
        for run in runs {
            let offset = start + run.start as u64;
            if !self.skips_zeros && done < offset {
                target.zero(done..offset)?;
            }
            done = offset + run.len() as u64;
            *written.get_or_insert(0) += run.len() as u64;
            target.write(offset, &bytes[run])?;
        }
        if !self.skips_zeros && done < end {
            target.zero(done..end)?;
            written.get_or_insert(0);
        }
        Ok(written)
    }
}

impl Stretch {
    pub fn length(&self) -> u64 {
        self.range.end - self.range.start
    }
}
