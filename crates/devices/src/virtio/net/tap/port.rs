//! One queue of a tap.
//!
//! A read must have room for the longest packet. While packets are long, that is the driver's buffers,
//! one packet at a time. Short ones are read in batches to slots of our own, and copied from there.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::io::Errno;
use stent_block::Segment;

use super::batch::{self, Batch, Direction, Outcome};
use crate::memory::Memory;
use crate::net::packet;
use crate::net::tap::spoils_only_the_packet;
use crate::virtio::QueueError;
use crate::virtio::net::port::{Outgoing, Port};
use crate::virtio::net::receive::Receiver;

const MOST_SEGMENTS: usize = libc::UIO_MAXIOV as usize;
const SLOTS: usize = 16;
/// The extra byte tells a packet that the kernel cut short from one that just fits.
const SLOT_SIZE: usize = (packet::LARGEST + 1).next_multiple_of(64);
/// A packet of this length costs less to copy than to have a system call of its own.
const SHORT: usize = 4096;
/// After so many short packets in a row, the next is expected to be short too.
const SHORT_RUN: usize = 16;

pub struct TapPort {
    queues: Arc<[OwnedFd]>,
    index: u16,
    batch: Batch,
    /// Made once they are needed. Pages that no packet reaches stay untouched.
    slots: Vec<u8>,
    /// The packets in `slots` that are yet to be delivered.
    waiting: VecDeque<Range<usize>>,
    /// How many packets in a row were short, and how many have come since the tap was last empty.
    short_run: usize,
    burst: usize,
    /// The tap has once had no room, as only one with a limited send buffer does.
    has_filled: bool,
}

impl TapPort {
    pub fn new(queues: Arc<[OwnedFd]>, index: u16) -> Self {
        Self {
            queues,
            index,
            batch: Batch::new(),
            slots: Vec::new(),
            waiting: VecDeque::new(),
            short_run: 0,
            burst: 0,
            has_filled: false,
        }
    }

    /// No packet may be waiting.
    fn make_slots(&mut self, count: usize) {
        if self.slots.len() < count * SLOT_SIZE {
            self.slots = vec![0; if count > 1 { SLOTS } else { 1 } * SLOT_SIZE];
        }
    }

    /// The first slot catches what the driver's buffers have no room for.
    fn read_to_driver(&mut self, driver: &mut Receiver<'_>) -> Result<(), QueueError> {
        self.make_slots(1);
        driver.reserve(packet::LARGEST)?;
        let reserved = || driver.held.segments().take(MOST_SEGMENTS - 1);
        let room = reserved().map(|segment| segment.length).sum();
        let queue = self.as_fd().as_raw_fd();
        let overflow = self.slots.get_mut(room..SLOT_SIZE).map(Segment::from);
        self.batch.push(queue, reserved().chain(overflow));
        // SAFETY: Each segment lies in `slots`, or in guest RAM, which the session keeps mapped and to
        // which Rust holds no reference.
        let outcome = unsafe { self.batch.run(Direction::Read) }[0];
        let Some(length) = self.note(outcome)? else {
            return Ok(());
        };
        driver.held.mark_dirty(driver.memory, length.min(room));
        if length <= room.min(packet::LARGEST) {
            driver.commit(length)?;
        } else if (packet::SMALLEST..=packet::LARGEST).contains(&length) {
            driver.held.read(driver.memory, &mut self.slots[..room]);
            self.waiting.push_back(0..length);
        }
        Ok(())
    }

    fn read_to_slots(&mut self) -> io::Result<()> {
        // A read that finds nothing costs a lone packet time, so a batch grows only with a burst.
        let count = match self.burst {
            ..batch::FEWEST => 1,
            burst => burst.min(SLOTS),
        };
        self.make_slots(count);
        let queue = self.as_fd().as_raw_fd();
        for slot in self.slots.chunks_mut(SLOT_SIZE).take(count) {
            self.batch.push(queue, [Segment::from(slot)]);
        }
        let outcomes = &mut [Ok(0); SLOTS][..count];
        // SAFETY: Each segment lies in `slots`.
        outcomes.copy_from_slice(unsafe { self.batch.run(Direction::Read) });
        let mut result = Ok(());
        for (start, &outcome) in (0..).step_by(SLOT_SIZE).zip(&*outcomes) {
            match self.note(outcome) {
                Ok(Some(length @ packet::SMALLEST..=packet::LARGEST)) => {
                    self.waiting.push_back(start..start + length);
                }
                Ok(_) => {}
                Err(error) => result = Err(error),
            }
        }
        // An error that lasts comes again.
        if self.waiting.is_empty() {
            result
        } else {
            Ok(())
        }
    }

    /// Only packets at the end can be sent again in order, and only our own queue is watched for room.
    /// So a tap that has filled gets them one at a time, on that queue.
    fn send_batch(&mut self, memory: &Memory, packets: &[Outgoing]) -> (usize, io::Result<()>) {
        let mut copies = Vec::new();
        for outgoing in packets {
            let packet = &outgoing.chain.readable;
            let queue = if self.has_filled {
                self.index
            } else {
                outgoing.queue
            };
            let queue = self.queues[usize::from(queue)].as_raw_fd();
            if packet.pieces() <= MOST_SEGMENTS {
                self.batch
                    .push(queue, packet.segments(memory, 0..packet.len()));
            } else {
                let whole = copies.push_mut(vec![0; packet.len()]);
                packet.read(memory, 0, whole);
                self.batch.push(queue, [Segment::from(&mut whole[..])]);
            }
        }
        // SAFETY: Each segment lies in `memory` or in `copies`.
        let outcomes = unsafe { self.batch.run(Direction::Write) };
        self.has_filled |= outcomes.contains(&Err(Errno::AGAIN));
        let failure = |outcome: &Outcome| outcome.err().filter(|&it| !spoils_only_the_packet(it));
        let failures = outcomes.iter().rev().map_while(failure);
        let taken = packets.len() - failures.clone().count();
        (
            taken,
            failures.last().map_or(Ok(()), |errno| Err(errno.into())),
        )
    }

    /// Learns from a read, and gives the length of its packet unless that was lost.
    fn note(&mut self, outcome: Outcome) -> io::Result<Option<usize>> {
        match outcome {
            Ok(length) => {
                self.short_run = if length <= SHORT {
                    SHORT_RUN.min(self.short_run + 1)
                } else {
                    0
                };
                self.burst = SLOTS.min(self.burst + 1);
                Ok(Some(length))
            }
            Err(errno) if spoils_only_the_packet(errno) => Ok(None),
            Err(errno) => {
                self.burst = 0;
                Err(errno.into())
            }
        }
    }
}

impl Port for TapPort {
    fn receive(&mut self, driver: &mut Receiver<'_>) -> Result<bool, QueueError> {
        if self.waiting.is_empty() {
            // With RSS, the next packet may be for a pair that does have buffers.
            if driver.reserve(1)? == 0 && driver.settings.rss.is_none() {
                return Ok(false);
            }
            match self.short_run {
                SHORT_RUN => self.read_to_slots()?,
                _ => self.read_to_driver(driver)?,
            }
        }
        if let Some(place) = self.waiting.front() {
            let (header, frame) = self.slots[place.clone()].split_at(packet::HEADER_SIZE);
            if !driver.deliver(header, frame)? {
                return Ok(false);
            }
            self.waiting.pop_front();
        }
        Ok(true)
    }

    fn send(&mut self, memory: &Memory, packets: &[Outgoing]) -> (usize, io::Result<()>) {
        if !self.has_filled {
            return self.send_batch(memory, packets);
        }
        for (taken, packet) in packets.chunks(1).enumerate() {
            if let (_, Err(error)) = self.send_batch(memory, packet) {
                return (taken, Err(error));
            }
        }
        (packets.len(), Ok(()))
    }
}

impl AsFd for TapPort {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.queues[usize::from(self.index)].as_fd()
    }
}
