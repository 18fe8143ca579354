//! Changing the disk's contents and its size.

use std::io;
use std::ops::Range;
use std::sync::atomic::Ordering;

use super::{Allocation, Entry, Mapped, Place, Run};
use crate::host::is_zero;
use crate::memory::Source;
use crate::{Image, SECTOR_SIZE};

/// More changes than this are committed without a flush, which bounds the memory that they take.
const MAX_CHANGES: usize = 4096;
/// The most clusters whose entries change in one step.
const MAX_STEP: u64 = 1024;
const FILL_BUFFER_SIZE: u64 = 1 << 20;

/// What becomes of a zeroed range's space.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Zeroing {
    Keep,
    Unmap,
    /// As `Unmap`, but data may stay if the host can't free it.
    Discard,
}

impl Mapped {
    fn prepare(&self) -> io::Result<()> {
        if !self.is_prepared.load(Ordering::Acquire) {
            let mut tables = self.tables.lock();
            if !self.is_prepared.load(Ordering::Acquire) {
                tables.driver.prepare(&self.host)?;
                self.is_prepared.store(true, Ordering::Release);
            }
        }
        Ok(())
    }

    /// The first run of `range` that one step can change.
    fn step(&self, range: &Range<u64>) -> io::Result<Run> {
        let size = self.layout.cluster_size;
        let limit = (range.start / size + MAX_STEP) * size;
        self.run(&(range.start..range.end.min(limit)))
    }

    pub fn write(&self, offset: u64, mut data: Source<'_>) -> io::Result<()> {
        self.prepare()?;
        let mut rest = offset..offset + data.length();
        while !rest.is_empty() {
            let run = self.step(&rest)?;
            if let Some(target) = run.writable_at() {
                self.host.write(target, data.take(run.length()))?;
                rest.start = run.range.end;
            } else if let (_claim, run) = self.claim(&run)?
                && run.writable_at().is_none()
            {
                rest.start = self.rewrite(run, Some(&mut data))?;
            }
        }
        Ok(())
    }

    pub fn fill(&self, range: &Range<u64>, pattern: &[u8]) -> io::Result<()> {
        let length = range.end - range.start;
        let copies = (FILL_BUFFER_SIZE / pattern.len() as u64).next_multiple_of(SECTOR_SIZE);
        let copies = copies.min(length.div_ceil(pattern.len() as u64)).max(1);
        let buffer = pattern.repeat(copies as usize);
        for offset in range.clone().step_by(buffer.len()) {
            let count = (range.end - offset).min(buffer.len() as u64);
            self.write(offset, buffer[..count as usize].into())?;
        }
        Ok(())
    }

    pub fn zero(&self, mut rest: Range<u64>, zeroing: Zeroing) -> io::Result<()> {
        self.prepare()?;
        while !rest.is_empty() {
            let (_claim, mut run) = self.claim(&self.step(&rest)?)?;
            if run.entry.place() == Place::Absent && self.is_blank(&run) {
                // A guest that makes a file system discards the whole disk.
                rest.start = self.skip_absent(run.range.end..rest.end)?;
                continue;
            }
            // A step covers either part of one cluster, or whole ones.
            let size = self.layout.cluster_size;
            let is_whole = run.within == 0 && run.length() >= size;
            run.range.end = match is_whole {
                true => run.range.end - run.range.end % size,
                false => run.range.end.min(run.range.start - run.within + size),
            };
            rest.start = self.zero_run(run, is_whole, zeroing)?;
        }
        Ok(())
    }

    /// Returns how far it got.
    fn zero_run(&self, run: Run, is_whole: bool, zeroing: Zeroing) -> io::Result<u64> {
        let can_mark = is_whole && self.layout.has_zero_entries;
        let owned = run.entry.space().filter(|_| run.entry.is_owned());
        if let Some(space) = owned {
            let range = space + run.within..space + run.within + run.length();
            let is_marked = run.entry.place() == Place::Zero;
            if is_marked || can_mark && zeroing != Zeroing::Keep {
                if !is_marked {
                    self.limit_changes()?;
                    self.enter(&run, Entry(run.entry.0 | Entry::ZERO));
                }
                if zeroing != Zeroing::Keep {
                    self.host.discard(range)?;
                }
            } else if zeroing == Zeroing::Discard {
                self.host.discard(range)?;
            } else {
                self.host.zero(range, zeroing == Zeroing::Unmap)?;
            }
        } else if !self.is_blank(&run) {
            if !can_mark {
                return self.rewrite(run, None);
            }
            self.limit_changes()?;
            self.enter(&run, Entry(Entry::ZERO));
        }
        Ok(run.range.end)
    }

    /// Gives the start of a claimed run space of its own, holding `data` or else zeros, amid what
    /// its clusters held before. Returns how far it got, which may be nowhere.
    fn rewrite(&self, mut run: Run, data: Option<&mut Source<'_>>) -> io::Result<u64> {
        self.limit_changes()?;
        let size = self.layout.cluster_size;
        let start = run.range.start - run.within;
        if let Place::Data(space) = run.entry.place()
            && self.tables.lock().driver.own(&self.host, space)?
        {
            run.range.end = run.range.end.min(start + size);
            self.enter(&run, Entry::owned(space));
            return Ok(run.range.start);
        }

        let length = run.range.end.next_multiple_of(size) - start;
        let kept = run.entry.space().filter(|_| run.entry.is_owned());
        let space = match kept {
            Some(offset) => Allocation {
                offset,
                length,
                is_fresh: false,
            },
            None => self.allocate(length)?,
        };
        run.range.end = run.range.end.min(start + space.length);
        self.fill_space(&run, space, data).inspect_err(|_| {
            if kept.is_none() {
                let unused = space.offset..space.offset + space.length;
                self.tables.lock().spare.push(unused);
            }
        })?;
        self.enter(&run, Entry::owned(space.offset));
        Ok(run.range.end)
    }

    fn limit_changes(&self) -> io::Result<()> {
        let mut tables = self.tables.lock();
        if tables.changes.len() >= MAX_CHANGES {
            self.commit(&mut tables)?;
        }
        Ok(())
    }

    fn allocate(&self, length: u64) -> io::Result<Allocation> {
        let mut tables = self.tables.lock();
        let Some(spare) = tables.spare.pop() else {
            return tables.driver.allocate(&self.host, length);
        };
        let end = spare.end.min(spare.start + length);
        if end < spare.end {
            tables.spare.push(end..spare.end);
        }
        Ok(Allocation {
            offset: spare.start,
            length: end - spare.start,
            is_fresh: false,
        })
    }

    fn fill_space(
        &self,
        run: &Run,
        space: Allocation,
        data: Option<&mut Source<'_>>,
    ) -> io::Result<()> {
        let start = run.range.start - run.within;
        let in_file = |offset: u64| space.offset + (offset - start);
        let clear = |range: &Range<u64>| match space.is_fresh {
            true => Ok(()),
            false => (self.host).zero(in_file(range.start)..in_file(range.end), true),
        };
        let margins = [start..run.range.start, run.range.end..start + space.length];
        for range in margins.into_iter().filter(|range| !range.is_empty()) {
            let within = range.start % self.layout.cluster_size;
            let margin = Run {
                entry: run.entry.advanced(range.start - within - start),
                range,
                within,
            };
            let mut bytes = Vec::new();
            if !self.is_blank(&margin) {
                bytes.resize(margin.length() as usize, 0);
                self.read_run(&margin, bytes.as_mut_slice().into())?;
            }
            match is_zero(&bytes) {
                true => clear(&margin.range)?,
                false => self.host.write(in_file(margin.range.start), &bytes[..])?,
            }
        }
        match data {
            Some(data) => (self.host).write(in_file(run.range.start), data.take(run.length())),
            None => clear(&run.range),
        }
    }

    /// One thread at a time may grow an image. The new part reads as zeros.
    pub fn grow(&self, size: u64) -> io::Result<()> {
        self.prepare()?;
        // Beyond the old end, the image and a longer backing file may hold anything.
        let held = self.tables.lock().driver.make_room(&self.host, size)?;
        let backed = match self.lies_on_a_device() {
            true => size,
            false => self.backing.as_ref().map_or(0, Image::size),
        };
        let mut added = self.size()..size;
        self.zero(added.start..size.min(held.max(backed)), Zeroing::Unmap)?;
        while self.layout.is_fixed && !added.is_empty() {
            let (_claim, run) = self.claim(&self.step(&added)?)?;
            added.start = match run.entry.place() {
                Place::Absent => self.rewrite(run, None)?,
                _ => run.range.end,
            };
        }
        self.flush()?;
        self.tables.lock().driver.set_size(&self.host, size)?;
        self.size.store(size, Ordering::Release);
        Ok(())
    }
}
