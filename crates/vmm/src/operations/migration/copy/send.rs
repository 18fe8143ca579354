//! The source's side: a mirror of each disk, whose target is the link.

use std::io;
use std::ops::Range;
use std::time::Instant;

use stent_block::{Image, Mirror, MirrorScope, MirrorStep, MirrorTarget};
use zerocopy::IntoBytes;

use super::super::disks::has_file_lock;
use super::super::link::Link;
use super::super::stock::{CopyPlace, OfferedDevice, Stock, StockedDisk, Wanted};
use super::super::wire::{KEEP_ALIVE, Kind};
use super::{LARGEST_WRITE, is_blank};
use crate::{Error, ErrorKind};

/// Zeros take no room on the link, so nothing else keeps them from piling up at a slow device.
const MOST_UNANSWERED_ZEROS: u64 = 256 << 20;
/// What a disk may send for each message of pages, which is about as much again.
const SHARE: u64 = 4 << 20;

/// Reads the devices among `disks`.
pub(in super::super) fn take_stock(disks: &[(String, Image)]) -> Result<Stock, Error> {
    let describe = |(serial, image): &(String, Image)| {
        let device = image.is_device().then(|| {
            is_blank(image).map(|is_blank| OfferedDevice {
                identity: image.identity().map(String::from),
                has_file_lock: has_file_lock(image),
                is_blank,
            })
        });
        let (size, device) = (image.size(), device.transpose().map_err(failed)?);
        Ok((serial.clone(), StockedDisk { size, device }))
    };
    let own = disks.iter().filter(|(_, image)| !image.is_shared());
    own.map(describe).collect()
}

/// Dropping them lets the guest write as it likes.
#[derive(Default)]
pub(in super::super) struct Mirrors {
    mirrors: Vec<Mirror>,
    unanswered_zeros: u64,
    /// The disks' bytes that have crossed the link.
    pub sent: u64,
}

struct Remote<'a> {
    link: &'a mut Link,
    disk: usize,
    unanswered_zeros: &'a mut u64,
    sent: &'a mut u64,
    /// The link's, of which the mirror would keep only the words.
    failure: Option<Error>,
}

impl Mirrors {
    pub fn start(link: &Link, disks: &[(String, Image)], wanted: &[Wanted]) -> Result<Self, Error> {
        let mut this = Self::default();
        for Wanted { serial, is_empty } in wanted {
            let image = disks.iter().find(|(name, _)| name == serial);
            let (_, image) = image.ok_or_else(|| link.violation("it asks for an unknown disk"))?;
            if image.has_checkpoints() {
                return Err(Error::config(format_args!(
                    "{} has checkpoints; delete them first, with `stent checkpoint delete`",
                    image.path().display()
                )));
            }
            let scope = match is_empty {
                true => MirrorScope::Data,
                false => MirrorScope::Everything,
            };
            this.mirrors
                .push(Mirror::new(image, scope).map_err(failed)?);
        }
        Ok(this)
    }

    pub fn is_empty(&self) -> bool {
        self.mirrors.is_empty()
    }

    /// About how many bytes the pause would have to send.
    pub fn left(&self) -> u64 {
        self.mirrors.iter().map(|it| it.handle().remaining()).sum()
    }

    /// The bytes that are done, and the bytes in all.
    pub fn progress(&self) -> (u64, u64) {
        let each = self.mirrors.iter().map(|it| it.handle().progress());
        each.fold((0, 0), |sum, it| (sum.0 + it.0, sum.1 + it.1))
    }

    /// Slows a guest whose writes would leave the pause more than this.
    pub fn limit(&self, bytes: u64) {
        let each = (bytes / self.mirrors.len().max(1) as u64).min(SHARE * 2);
        (self.mirrors.iter()).for_each(|it| it.handle().set_residue(each));
    }

    /// They may then never catch up.
    pub fn never_slow_the_guest(&self) {
        (self.mirrors.iter()).for_each(|it| it.handle().set_residue(u64::MAX));
    }

    /// Sends until the copies keep pace, and the destination has synced nearly all of them.
    pub fn catch_up(&mut self, link: &mut Link, show: impl Fn(&Link, &Self)) -> Result<(), Error> {
        let (mut goal, mut spoke) = (None, Instant::now());
        loop {
            let before = self.sent;
            let (step, (done, total)) = (self.step(link)?, self.progress());
            match step {
                MirrorStep::Idle => return Ok(()),
                // A guest that keeps writing always leaves something, so one more pass must do.
                MirrorStep::Ready if done >= *goal.get_or_insert(total) => return Ok(()),
                _ => show(link, self),
            }
            // A long stretch of zeros must not look like a dead link, nor hide a cancel.
            if self.sent != before {
                spoke = Instant::now();
            } else if spoke.elapsed() > KEEP_ALIVE {
                link.synchronise()?;
                spoke = Instant::now();
            }
        }
    }

    /// Gives the disks their turn among the pages.
    pub fn keep_up(&mut self, link: &mut Link) -> Result<(), Error> {
        let (start, enough) = (Instant::now(), self.sent + SHARE);
        while self.step(link)? == MirrorStep::Busy
            && self.sent < enough
            && start.elapsed() < KEEP_ALIVE * 5
        {}
        Ok(())
    }

    /// Holding the guest waits for its writes, so they must not wait for the mirrors.
    pub fn let_go(&self) {
        self.mirrors.iter().for_each(|it| it.handle().let_go());
    }

    /// Sends the rest, once the guest is held. The destination syncs it before it is `Ready`.
    pub fn finish(&mut self, link: &mut Link) -> Result<(), Error> {
        (0..self.mirrors.len()).try_for_each(|disk| self.drive(link, disk, Mirror::finish))
    }

    /// Gives the step of the one that is furthest behind.
    fn step(&mut self, link: &mut Link) -> Result<MirrorStep, Error> {
        let mut worst = MirrorStep::Idle;
        for disk in 0..self.mirrors.len() {
            worst = match (self.drive(link, disk, Mirror::step)?, worst) {
                (MirrorStep::Idle, _) | (_, MirrorStep::Busy) => worst,
                (step, _) => step,
            };
        }
        Ok(worst)
    }

    fn drive<T>(
        &mut self,
        link: &mut Link,
        disk: usize,
        work: impl FnOnce(&mut Mirror, &mut dyn MirrorTarget) -> io::Result<T>,
    ) -> Result<T, Error> {
        let mut remote = Remote {
            link,
            disk,
            unanswered_zeros: &mut self.unanswered_zeros,
            sent: &mut self.sent,
            failure: None,
        };
        work(&mut self.mirrors[disk], &mut remote)
            .map_err(|error| remote.failure.unwrap_or_else(|| failed(error)))
    }
}

impl Remote<'_> {
    fn tell(&mut self, kind: Kind, range: &Range<u64>) -> Result<(), Error> {
        self.link
            .tell(kind, CopyPlace::new(self.disk, range).as_bytes())
    }

    fn attempt(&mut self, work: impl FnOnce(&mut Self) -> Result<(), Error>) -> io::Result<()> {
        work(self).map_err(|error| io::Error::other(self.failure.insert(error).clone()))
    }
}

impl MirrorTarget for Remote<'_> {
    fn write(&mut self, offset: u64, data: &[u8]) -> io::Result<()> {
        const { assert!(Mirror::LARGEST_WRITE <= LARGEST_WRITE) };
        *self.sent += data.len() as u64;
        self.attempt(|this| {
            this.tell(Kind::Blocks, &(offset..offset + data.len() as u64))?;
            this.link.send(data)
        })
    }

    fn zero(&mut self, range: Range<u64>) -> io::Result<()> {
        *self.unanswered_zeros += range.end - range.start;
        self.attempt(|this| {
            this.tell(Kind::Zeros, &range)?;
            if *this.unanswered_zeros >= MOST_UNANSWERED_ZEROS {
                *this.unanswered_zeros = 0;
                this.link.synchronise()?;
            }
            Ok(())
        })
    }

    fn flush(&mut self) -> io::Result<()> {
        match self.link.is_pausing() {
            true => Ok(()),
            false => self.attempt(|this| this.link.flush_copies()),
        }
    }
}

fn failed(error: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Host, error)
}
