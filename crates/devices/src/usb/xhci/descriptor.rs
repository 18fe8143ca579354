//! Transfer descriptors: chains of TRBs, their buffers and their events (sections 4.10 and 4.11).

use super::ring::{Cursor, Dma, Fault};
use super::trb::{Code, Trb, flag, kind};

/// More TRBs than any transfer to our devices can use.
const LENGTH_LIMIT: usize = 512;
const IMMEDIATE_LIMIT: usize = 8;

/// A TRB and its place in the ring.
pub type PlacedTrb = (Cursor, Trb);

/// An event, and the TRB that names its interrupter.
pub type TransferEvent = (Trb, Trb);

/// One transfer. A control transfer's three stages count as one.
pub struct Descriptor {
    /// Never empty.
    pub entries: Vec<PlacedTrb>,
    /// Where the next descriptor starts.
    pub end: Cursor,
}

impl Descriptor {
    /// Reads the next descriptor, if the driver has handed all of it over.
    pub fn fetch(dma: &Dma, mut cursor: Cursor) -> Result<Option<Self>, Fault> {
        let (mut entries, mut awaits_status) = (Vec::new(), false);
        while let Some((place, trb)) = cursor.next(dma)? {
            entries.push((place, trb));
            awaits_status = match trb.kind() {
                kind::SETUP => true,
                kind::STATUS => false,
                _ => awaits_status,
            };
            if !(awaits_status || trb.has(flag::CHAIN)) || entries.len() > LENGTH_LIMIT {
                return Ok(Some(Self {
                    entries,
                    end: cursor,
                }));
            }
        }
        Ok(None)
    }

    fn trbs(&self) -> impl Iterator<Item = Trb> {
        self.entries.iter().map(|&(_, trb)| trb)
    }

    /// Whether it involves the device, and is not only events and cancelled TRBs.
    pub fn is_transfer(&self) -> bool {
        self.trbs()
            .any(|trb| !matches!(trb.kind(), kind::EVENT_DATA | kind::NO_TRANSFER))
    }

    /// The index of the first TRB that makes no sense where it is.
    pub fn first_error(&self, control: bool, reads: bool) -> Option<usize> {
        let opens_with_setup = self.entries[0].1.kind() == kind::SETUP;
        self.trbs().enumerate().position(|(index, trb)| {
            let belongs = match trb.kind() {
                kind::SETUP => control && index == 0 && trb.has(flag::IMMEDIATE),
                kind::DATA | kind::STATUS => opens_with_setup,
                kind::NORMAL => opens_with_setup || !control,
                kind::EVENT_DATA | kind::NO_TRANSFER => true,
                _ => false,
            };
            let immediate = trb.carries_data() && trb.has(flag::IMMEDIATE);
            let misused = immediate && (reads || trb.length() > IMMEDIATE_LIMIT);
            !belongs || misused || index == LENGTH_LIMIT
        })
    }

    /// The index of the first TRB that a device can refuse. It must accept a setup stage.
    pub fn first_refusable(&self) -> usize {
        let refusable = |trb: Trb| trb.carries_data() || trb.kind() == kind::STATUS;
        self.trbs().position(refusable).unwrap_or(0)
    }

    pub fn capacity(&self) -> usize {
        self.trbs().map(Trb::length).sum()
    }

    /// The first `limit` bytes of its buffers.
    pub fn gather(&self, dma: &Dma, limit: usize) -> Result<Vec<u8>, Fault> {
        let mut data = vec![0; limit.min(self.capacity())];
        let mut rest = &mut data[..];
        for trb in self.trbs() {
            let part;
            (part, rest) = rest.split_at_mut(trb.length().min(rest.len()));
            if trb.has(flag::IMMEDIATE) {
                part.copy_from_slice(&trb.parameter.to_le_bytes()[..part.len()]);
            } else if !part.is_empty() {
                dma.read_into(trb.parameter, part)?;
            }
        }
        Ok(data)
    }

    pub fn scatter(&self, dma: &Dma, mut data: &[u8]) -> Result<(), Fault> {
        for trb in self.trbs() {
            let part;
            (part, data) = data.split_at(trb.length().min(data.len()));
            if !part.is_empty() {
                dma.write(trb.parameter, part)?;
            }
        }
        Ok(())
    }
}

/// The events that these TRBs ask for once `bytes` have moved.
pub fn completions(entries: &[PlacedTrb], mut bytes: usize) -> Vec<TransferEvent> {
    let mut events = Vec::new();
    let (mut code, mut accumulated, mut told_of_short) = (Code::Success, 0, false);
    for &(place, trb) in entries {
        if trb.kind() == kind::STATUS {
            (code, accumulated, told_of_short) = (Code::Success, 0, false);
        }
        let moved = trb.length().min(bytes);
        bytes -= moved;
        accumulated += moved;
        let falls_short = moved < trb.length() && code == Code::Success;
        if falls_short {
            code = Code::ShortPacket;
        }
        // Windows ends every stage with event data, and learns the whole length from it.
        if trb.kind() == kind::EVENT_DATA {
            let total = std::mem::take(&mut accumulated);
            if trb.has(flag::INTERRUPT) {
                let mut event = Trb::event(kind::TRANSFER_EVENT, code, trb.parameter);
                event.control |= flag::FROM_EVENT_DATA;
                events.push((event.counting(total), trb));
            }
        } else if trb.has(flag::INTERRUPT) && !told_of_short
            || trb.has(flag::INTERRUPT_IF_SHORT) && falls_short
        {
            let event = Trb::event(kind::TRANSFER_EVENT, code, place.address);
            events.push((event.counting(trb.length() - moved), trb));
            told_of_short = code == Code::ShortPacket;
        }
    }
    events
}

/// The event for a TRB at which a transfer ended before it moved anything.
pub fn failure((place, trb): PlacedTrb, code: Code) -> TransferEvent {
    let event = Trb::event(kind::TRANSFER_EVENT, code, place.address);
    (event.counting(trb.length()), trb)
}
