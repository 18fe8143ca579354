//! Checksums and TCP segmentation, which one side may leave for the other to do.
//!
//! Whoever leaves a checksum puts the sum of the pseudo-header in its field. In a virtio header's
//! terms, that covers the whole length even of a packet that is yet to be cut into segments.

use virtio_bindings::virtio_net::*;

use super::checksum::*;
use super::flow::{self, Flow, IPV4_HEADER_SIZE, Transport};
use super::packet::{self, HEADER_SIZE, IPV6_HEADER_SIZE};

/// A frame, and what is yet to be done to it.
#[derive(Default)]
pub struct Packet {
    /// A virtio header, then the frame, and then spare room.
    bytes: Vec<u8>,
    length: usize,
    work: Work,
    /// How many of its frames have gone, and the next if it had to be made.
    done: usize,
    segment: Vec<u8>,
    /// Its TCP or UDP checksum needs no checking.
    is_vouched_for: bool,
}

/// Offsets count from the start of the frame.
#[derive(Clone, Copy, Default)]
enum Work {
    #[default]
    None,
    Checksum {
        start: usize,
        field: usize,
    },
    Segments(Segments),
}

#[derive(Clone, Copy)]
pub struct Segments {
    /// Where the IP header, the transport's header and the payload start.
    pub network: usize,
    pub transport: usize,
    pub payload: usize,
    pub protocol: Transport,
    /// The most payload in each.
    pub size: usize,
}

impl Packet {
    /// Whether no frame is left of it.
    pub fn is_done(&self) -> bool {
        self.length == 0
    }

    pub fn clear(&mut self) {
        (self.length, self.work, self.done, self.is_vouched_for) = Default::default();
    }

    pub fn frame(&self) -> &[u8] {
        (self.bytes.get(HEADER_SIZE..HEADER_SIZE + self.length)).unwrap_or_default()
    }

    fn frame_mut(&mut self) -> &mut [u8] {
        (self.bytes.get_mut(HEADER_SIZE..HEADER_SIZE + self.length)).unwrap_or_default()
    }

    /// Lengthens the frame, and gives the new part to be filled.
    pub fn extend(&mut self, more: usize) -> &mut [u8] {
        let start = HEADER_SIZE + self.length;
        self.length += more;
        if self.bytes.len() < start + more {
            self.bytes.resize(start + more, 0);
        }
        &mut self.bytes[start..start + more]
    }

    /// Becomes what `read` gives of a tap, or is done if that makes no sense.
    pub fn read_from_tap<E>(
        &mut self,
        read: impl FnOnce(&mut [u8]) -> Result<usize, E>,
    ) -> Result<(), E> {
        self.clear();
        // The extra byte tells a packet that the kernel cut short from one that just fits.
        if self.bytes.len() <= packet::LARGEST {
            self.bytes = vec![0; packet::LARGEST + 1];
        }
        if let length @ packet::SMALLEST..=packet::LARGEST = read(&mut self.bytes)? {
            self.length = length - HEADER_SIZE;
            if self.take_header().is_none() {
                self.clear();
            }
        }
        Ok(())
    }

    fn take_header(&mut self) -> Option<()> {
        let word = |at| usize::from(u16::from_le_bytes([self.bytes[at], self.bytes[at + 1]]));
        let (start, size) = (word(packet::CHECKSUM_START), word(packet::SEGMENT_SIZE));
        let field = start + word(packet::CHECKSUM_OFFSET);
        let flags = u32::from(self.bytes[packet::FLAGS]);
        let is_partial = flags & VIRTIO_NET_HDR_F_NEEDS_CSUM != 0;
        self.is_vouched_for = is_partial || flags & VIRTIO_NET_HDR_F_DATA_VALID != 0;
        match u32::from(self.bytes[packet::SEGMENTATION]) & !VIRTIO_NET_HDR_GSO_ECN {
            VIRTIO_NET_HDR_GSO_NONE if is_partial => self.leave_checksum(start, field, None),
            VIRTIO_NET_HDR_GSO_NONE => {}
            VIRTIO_NET_HDR_GSO_TCPV4 | VIRTIO_NET_HDR_GSO_TCPV6 => {
                let mut untagged = self.frame();
                while let (packet::TYPE_VLAN | packet::TYPE_OUTER_VLAN, _) =
                    packet::payload(untagged)?
                {
                    untagged = &untagged[packet::VLAN_TAG_SIZE..];
                }
                let flow = Flow::of(untagged)?;
                let network = self.length - flow.packet.len();
                let transport = network + flow.header_size;
                let segments = Segments {
                    network,
                    transport,
                    payload: transport + transport_header_size(&flow)?,
                    protocol: Transport::Tcp,
                    size,
                };
                // A sum that the host has merely checked is no seed.
                let (field, length) = (transport + TCP_CHECKSUM, self.length - transport);
                let seed = match is_partial {
                    true => add(&[get(self.frame(), field)?, !add_length(0, length)]),
                    false => pseudo_header(&flow, flow::TCP),
                };
                put(self.frame_mut().get_mut(field..field + 2)?, 0, seed);
                self.leave_segments(segments).then_some(())?;
            }
            _ => return None,
        }
        Some(())
    }

    /// Sets the checksum of the IPv4 header at `start`, if there is one.
    pub fn sum_ipv4_header(&mut self, start: usize) {
        if let Some(header) = self.frame_mut().get_mut(start..).and_then(ipv4_header) {
            set_ipv4_checksum(header);
        }
    }

    /// Has the bytes from `start` to `end`, or else to the frame's, summed into `field`.
    pub fn leave_checksum(&mut self, start: usize, field: usize, end: Option<usize>) {
        let end = end.map_or(self.length, |end| end.min(self.length));
        if start > end || field + 2 > self.length {
            return;
        }
        // A tap takes only what looks like a transport's checksum.
        let earliest = packet::ETHERNET_HEADER_SIZE + IPV4_HEADER_SIZE;
        match end == self.length && (earliest..=field).contains(&start) {
            true => self.work = Work::Checksum { start, field },
            false => complete(self.frame_mut(), start..end, field),
        }
    }

    /// Has the frame cut up, if its headers are as `segments` says. The checksum's field holds the
    /// sum of the pseudo-header without its length.
    pub fn leave_segments(&mut self, segments: Segments) -> bool {
        let frame = self.frame_mut();
        let (least, _) = layout(segments.protocol);
        let fits = segments.network >= packet::ETHERNET_HEADER_SIZE
            && segments.transport + least <= segments.payload
            && segments.payload <= frame.len()
            && segments.size > 0
            && segments.payload + segments.size <= u16::MAX.into()
            && (frame.get_mut(segments.network..segments.transport)).is_some_and(|header| {
                ipv4_header(header).is_some() || header.len() >= IPV6_HEADER_SIZE
            });
        if fits {
            self.work = Work::Segments(segments);
        }
        fits
    }

    /// The frame has at least its addresses.
    pub fn insert_tag(&mut self, kind: u16, tag: u16) {
        const SIZE: usize = packet::VLAN_TAG_SIZE;
        self.extend(SIZE);
        let rest = &mut self.frame_mut()[packet::ETHER_TYPE..];
        rest.rotate_right(SIZE);
        put(rest, 0, kind);
        put(rest, 2, tag);
        match &mut self.work {
            Work::None => {}
            Work::Checksum { start, field } => (*start, *field) = (*start + SIZE, *field + SIZE),
            Work::Segments(it) => {
                for offset in [&mut it.network, &mut it.transport, &mut it.payload] {
                    *offset += SIZE;
                }
            }
        }
    }

    /// The lengths of its frames on a wire, each with how many are so long.
    pub fn lengths(&self) -> [(usize, usize); 2] {
        let Work::Segments(Segments { payload, size, .. }) = self.work else {
            return [(self.length, 1), (0, 0)];
        };
        let whole = (self.length - payload).saturating_sub(1) / size;
        [(self.length - whole * size, 1), (payload + size, whole)]
    }

    pub fn is_vouched_for(&self) -> bool {
        self.is_vouched_for
    }

    /// The next frame as it would be on a wire. It stays the next until [`Packet::advance`].
    pub fn next_frame(&mut self) -> &[u8] {
        self.next(false).split_at(HEADER_SIZE).1
    }

    /// The same behind a virtio header, which leaves all the work that it can to the tap.
    pub fn next_for_tap(&mut self) -> &[u8] {
        self.next(true)
    }

    pub fn advance(&mut self) {
        self.done += 1;
        let [(_, last), (_, others)] = self.lengths();
        if self.done >= last + others {
            self.clear();
        }
    }

    fn next(&mut self, is_for_tap: bool) -> &[u8] {
        let end = HEADER_SIZE + self.length;
        match self.work {
            // The header is written once, and then says what is left.
            Work::None if is_for_tap && self.done > 0 => return &self.bytes[..end],
            Work::None => self.bytes[..HEADER_SIZE].fill(0),
            Work::Checksum { start, field } if is_for_tap => self.ask_for_checksum(start, field),
            Work::Checksum { start, field } => {
                complete(&mut self.bytes[HEADER_SIZE..end], start..self.length, field);
                self.work = Work::None;
            }
            Work::Segments(segments) if is_for_tap && self.tap_can_cut(segments) => {
                self.ask_for_segments(segments);
                (self.work, self.done) = (Work::None, 1);
            }
            Work::Segments(segments) => {
                self.cut(segments);
                return &self.segment;
            }
        }
        &self.bytes[..end]
    }

    fn ask_for_checksum(&mut self, start: usize, field: usize) {
        self.bytes[..HEADER_SIZE].fill(0);
        self.bytes[packet::FLAGS] = VIRTIO_NET_HDR_F_NEEDS_CSUM as u8;
        self.set_in_header(packet::CHECKSUM_START, start);
        self.set_in_header(packet::CHECKSUM_OFFSET, field - start);
    }

    fn tap_can_cut(&self, segments: Segments) -> bool {
        segments.protocol == Transport::Tcp
            && self.done == 0
            && (segments.payload + segments.size + 1..=u16::MAX.into()).contains(&self.length)
    }

    fn ask_for_segments(&mut self, segments: Segments) {
        let (transport, frame) = (segments.transport, self.frame_mut());
        let is_ipv4 = set_lengths(frame, segments, 0);
        let kind = match is_ipv4 {
            true => VIRTIO_NET_HDR_GSO_TCPV4,
            false => VIRTIO_NET_HDR_GSO_TCPV6,
        };
        let ecn = VIRTIO_NET_HDR_GSO_ECN * u32::from(frame[transport + TCP_FLAGS] & CWR != 0);
        self.ask_for_checksum(transport, transport + TCP_CHECKSUM);
        self.bytes[packet::SEGMENTATION] = (kind | ecn) as u8;
        self.set_in_header(packet::HEADERS_LENGTH, segments.payload);
        self.set_in_header(packet::SEGMENT_SIZE, segments.size);
    }

    fn set_in_header(&mut self, offset: usize, value: usize) {
        self.bytes[offset..][..2].copy_from_slice(&(value as u16).to_le_bytes());
    }

    /// Makes the next segment, behind an empty virtio header.
    fn cut(&mut self, segments: Segments) {
        let whole = &self.bytes[HEADER_SIZE..][..self.length];
        let (headers, payload) = whole.split_at(segments.payload);
        let start = self.done * segments.size;
        let end = payload.len().min(start + segments.size);
        self.segment.clear();
        for part in [&[0; HEADER_SIZE], headers, &payload[start..end]] {
            self.segment.extend_from_slice(part);
        }
        let frame = &mut self.segment[HEADER_SIZE..];
        set_lengths(frame, segments, self.done as u16);
        let (length, header) = (frame.len(), &mut frame[segments.transport..]);
        match segments.protocol {
            Transport::Udp => put(header, UDP_LENGTH, header.len() as u16),
            Transport::Tcp => {
                if let Some(sequence) = header[TCP_SEQUENCE..].first_chunk_mut() {
                    let number = u32::from_be_bytes(*sequence).wrapping_add(start as u32);
                    *sequence = number.to_be_bytes();
                }
                header[TCP_FLAGS] &= !(CWR * u8::from(start > 0));
                header[TCP_FLAGS] &= !(FIN_AND_PSH * u8::from(end < payload.len()));
            }
        }
        let field = segments.transport + layout(segments.protocol).1;
        complete(frame, segments.transport..length, field);
    }
}

/// Makes the IP header and the checksum's seed fit the frame. Returns whether it is IPv4.
fn set_lengths(frame: &mut [u8], segments: Segments, index: u16) -> bool {
    let (length, field) = (
        frame.len(),
        segments.transport + layout(segments.protocol).1,
    );
    let seed = get(frame, field).unwrap_or_default();
    put(frame, field, add_length(seed, length - segments.transport));
    let length = length - segments.network;
    let header = &mut frame[segments.network..segments.transport];
    let Some(header) = ipv4_header(header) else {
        put(header, IPV6_LENGTH, (length - IPV6_HEADER_SIZE) as u16);
        return false;
    };
    let id = get(header, IPV4_ID).unwrap_or_default();
    put(header, IPV4_ID, id.wrapping_add(index));
    put(header, IPV4_LENGTH, length as u16);
    set_ipv4_checksum(header);
    true
}
