//! Finding and reading the disk's contents.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::{Mapped, Place, Retention, Run};
use crate::image::Route;
use crate::memory::Sink;
use crate::{Extent, Image, Operation};

impl Mapped {
    /// As [`Image::route`].
    pub fn route(&self, operation: &Operation, length: u64) -> Option<Route<'_>> {
        let (Operation::Read { offset } | Operation::Write { offset, .. }) = *operation else {
            return None;
        };
        let range = offset..offset + length;
        let run = (self.cache.read().run(&range)).filter(|run| run.range == range)?;
        let offset = match (operation, run.entry.place()) {
            (Operation::Write { fua, .. }, _) => {
                // The write would be durable, but the way to it might not.
                let needs_commit = *fua && self.has_changes.load(Ordering::Acquire);
                let is_ready = self.is_prepared.load(Ordering::Acquire) && !needs_commit;
                run.writable_at().filter(|_| is_ready)?
            }
            (_, Place::Data(space)) => Some(space + run.within)
                .filter(|&start| !self.host.is_patched(start..start + length))?,
            (_, Place::Absent) => {
                let backing = self.backing.as_ref()?;
                return (range.end <= backing.size()).then(|| backing.route(operation, length))?;
            }
            _ => return None,
        };
        Some(Route {
            file: &self.host.raw,
            offset,
        })
    }

    pub fn read(&self, offset: u64, mut sink: Sink<'_>) -> io::Result<()> {
        let mut rest = offset..offset + sink.length();
        while !rest.is_empty() {
            let mut run = self.run(&rest)?;
            // A write to a compressed cluster leads to a hole where it was.
            let _claim;
            if let Place::Compressed(_) = run.entry.place() {
                (_claim, run) = self.claim(&run)?;
            }
            self.read_run(&run, sink.take(run.length()))?;
            rest.start = run.range.end;
        }
        Ok(())
    }

    pub(super) fn read_run(&self, run: &Run, mut sink: Sink<'_>) -> io::Result<()> {
        match run.entry.place() {
            Place::Data(space) => return self.host.read_into(space + run.within, sink),
            Place::Compressed(descriptor) => {
                let cluster = self.unpack(descriptor, run.range.start - run.within)?;
                sink.copy_from(&cluster[run.within as usize..]);
            }
            Place::Absent | Place::Zero => {
                if let Some((backing, range)) = self.backed_part(run) {
                    let part = sink.take(range.end - range.start);
                    (backing.read_into(range.start, part))
                        .map_err(|error| blame(backing, error))?;
                }
                sink.zero();
            }
        }
        Ok(())
    }

    /// What the start of a run shows of the backing file, which may be shorter than the disk.
    fn backed_part(&self, run: &Run) -> Option<(&Image, Range<u64>)> {
        let backing = self.backing.as_ref()?;
        let [start, end] = [run.range.start, run.range.end].map(|it| it + self.backing_start);
        let range = start..end.min(backing.size());
        (run.entry.place() == Place::Absent && !range.is_empty()).then_some((backing, range))
    }

    /// A device may be extended, and then shows anything beyond its old end.
    pub(super) fn lies_on_a_device(&self) -> bool {
        (self.backing.as_ref()).is_some_and(|it| it.checkpoint_base().is_device())
    }

    /// Whether a run is known to read as zeros.
    pub(super) fn is_blank(&self, run: &Run) -> bool {
        if run.entry.place() == Place::Absent && self.lies_on_a_device() {
            return false;
        }
        matches!(run.entry.place(), Place::Absent | Place::Zero) && self.backed_part(run).is_none()
    }

    fn unpack(&self, descriptor: u64, cluster_start: u64) -> io::Result<Arc<Vec<u8>>> {
        if let Some((last, cluster)) = &*self.unpacked.lock()
            && *last == descriptor
        {
            return Ok(Arc::clone(cluster));
        }
        let compression = self.layout.compression.ok_or(io::ErrorKind::InvalidData)?;
        let size = self.layout.cluster_size;
        let needed = size.min(self.size().saturating_sub(cluster_start));
        let cluster = Arc::new(compression.unpack(&self.host, descriptor, size, needed)?);
        *self.unpacked.lock() = Some((descriptor, Arc::clone(&cluster)));
        Ok(cluster)
    }

    /// The run at `offset`, and the end of its slice. Callers go through whole disks, so what it
    /// loads doesn't stay.
    fn passing_run(&self, offset: u64) -> io::Result<(Run, u64)> {
        let slice_size = self.layout.slice_length * self.layout.cluster_size;
        let end = (offset + 1).next_multiple_of(slice_size).min(self.size());
        Ok((self.run_for(Retention::Short, &(offset..end))?, end))
    }

    /// As [`Image::own_extent_at`].
    pub fn own_extent(&self, offset: u64) -> io::Result<Extent> {
        let (run, slice_end) = self.passing_run(offset)?;
        let allocated = run.entry.place() != Place::Absent;
        let end = match !allocated && run.range.end == slice_end {
            true => self.skip_absent(slice_end..self.size())?,
            false => run.range.end,
        };
        let length = end - offset;
        Ok(Extent { length, allocated })
    }

    /// As [`Image::extent_at`].
    pub fn extent(&self, offset: u64) -> io::Result<Extent> {
        let (run, end) = self.passing_run(offset)?;
        let length = run.length();
        let mut extent = match (run.entry.place(), self.backed_part(&run)) {
            (_, Some((backing, range))) => backing
                .extent(range.start)
                .map_err(|it| blame(backing, it))?,
            (Place::Data(space), _) => return self.host.extent(space + run.within, length),
            (Place::Absent, _) => Extent {
                length: self.size() - offset,
                allocated: false,
            },
            (place, _) => Extent {
                length,
                allocated: matches!(place, Place::Compressed(_)),
            },
        };
        let (mut absent_until, limit) = (run.range.end, self.size().min(offset + extent.length));
        if absent_until == end && end < limit && !extent.allocated {
            absent_until = self.skip_absent(end..limit)?;
        }
        extent.length = absent_until.min(limit) - offset;
        Ok(extent)
    }
}

fn blame(backing: &Image, error: io::Error) -> io::Error {
    let path = backing.path().display();
    io::Error::new(error.kind(), format!("in its backing file {path}: {error}"))
}
