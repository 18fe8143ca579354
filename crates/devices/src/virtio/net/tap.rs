//! A tap as the backend. The kernel copies packets, header and all, straight to and from guest memory.

#![expect(
    unsafe_code,
    reason = "the kernel is given pointers to guest memory, and ioctls"
)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use rustix::io::Errno;
use stent_block::Segment;
use virtio_bindings::virtio_net::*;

use super::pair::Port;
use super::receive::Receiver;
use super::settings::Settings;
use super::{has, packet};
use crate::memory::{Memory, ScatterList};
use crate::virtio::QueueError;

const MOST_SEGMENTS: usize = libc::UIO_MAXIOV as usize;

const OFFLOADS: [(u32, libc::c_uint); 4] = [
    (VIRTIO_NET_F_GUEST_CSUM, libc::TUN_F_CSUM),
    (VIRTIO_NET_F_GUEST_TSO4, libc::TUN_F_TSO4),
    (VIRTIO_NET_F_GUEST_TSO6, libc::TUN_F_TSO6),
    (VIRTIO_NET_F_GUEST_ECN, libc::TUN_F_TSO_ECN),
];

/// The tap as a whole.
pub struct TapControl {
    queues: Vec<Arc<OwnedFd>>,
    /// The kernel deals packets out among the first so many queues.
    attached: AtomicUsize,
}

impl TapControl {
    pub fn new(queues: Vec<OwnedFd>) -> Self {
        Self {
            attached: queues.len().into(),
            queues: queues.into_iter().map(Arc::new).collect(),
        }
    }

    pub fn queues(&self) -> &[Arc<OwnedFd>] {
        &self.queues
    }

    /// Tells the kernel which packets the driver can take, and on how many queues.
    pub fn apply(&self, settings: &Settings) -> io::Result<()> {
        let first = self.queues.first().ok_or(io::ErrorKind::InvalidInput)?;
        let wanted = OFFLOADS
            .iter()
            .filter(|(feature, _)| has(settings.offloads, *feature));
        let offloads: libc::c_ulong = wanted.map(|&(_, flag)| libc::c_ulong::from(flag)).sum();
        // SAFETY: This request takes a number, and touches no memory of ours.
        check(unsafe { libc::ioctl(first.as_raw_fd(), libc::TUNSETOFFLOAD, offloads) })?;

        let active = usize::from(settings.active_pairs);
        let attached = self.attached.swap(active, Ordering::Relaxed);
        let (changing, action) = match active < attached {
            true => (active..attached, libc::IFF_DETACH_QUEUE),
            false => (attached..active, libc::IFF_ATTACH_QUEUE),
        };
        let mut request = [0; size_of::<libc::ifreq>()];
        request[libc::IFNAMSIZ..][..2].copy_from_slice(&(action as i16).to_ne_bytes());
        for queue in &self.queues[changing] {
            // SAFETY: The kernel reads one `ifreq`, which `request` holds.
            check(unsafe { libc::ioctl(queue.as_raw_fd(), libc::TUNSETQUEUE, request.as_ptr()) })?;
        }
        Ok(())
    }
}

/// Sets a queue up for a [`TapPort`].
pub fn prepare(queue: &OwnedFd) -> io::Result<()> {
    rustix::io::ioctl_fionbio(queue, true)?;
    let header_size = packet::HEADER_SIZE as libc::c_int;
    let request = libc::TUNSETVNETHDRSZ;
    // SAFETY: The kernel reads one `int`.
    check(unsafe { libc::ioctl(queue.as_raw_fd(), request, &raw const header_size) }).map(drop)
}

/// One queue of the tap.
pub struct TapPort {
    queue: Arc<OwnedFd>,
    segments: Vec<Segment>,
    /// Catches what the driver's buffers have no room for. Its pages are untouched until then.
    overflow: Vec<u8>,
    /// The length of the packet that waits in `overflow` for more buffers.
    waiting: Option<usize>,
}

impl TapPort {
    pub fn new(queue: Arc<OwnedFd>) -> Self {
        // The extra byte tells a packet that the kernel cut short from one that just fits.
        let overflow = vec![0; packet::LARGEST + 1];
        Self {
            queue,
            segments: Vec::new(),
            overflow,
            waiting: None,
        }
    }
}

impl Port for TapPort {
    const NAME: &str = "its tap";

    fn receive(&mut self, driver: &mut Receiver<'_>) -> Result<bool, QueueError> {
        if let Some(length) = self.waiting {
            let (header, frame) = self.overflow[..length].split_at(packet::HEADER_SIZE);
            let done = driver.deliver(header, frame)?;
            self.waiting.take_if(|_| done);
            return Ok(done);
        }
        if driver.reserve(packet::LARGEST)? == 0 {
            return Ok(false);
        }
        self.segments.clear();
        self.segments
            .extend(driver.segments().take(MOST_SEGMENTS - 1));
        let room = self.segments.iter().map(|segment| segment.length).sum();
        self.segments
            .extend(self.overflow.get_mut(room..).map(Segment::from));

        let (vector, count) = (
            self.segments.as_ptr().cast(),
            self.segments.len() as libc::c_int,
        );
        // SAFETY: A segment is an `iovec`. Each lies in `overflow`, or in guest RAM, which the session
        // keeps mapped and to which Rust holds no reference.
        let length = match check(unsafe { libc::readv(self.queue.as_raw_fd(), vector, count) }) {
            Err(error) if spoils_only_the_packet(&error) => return Ok(true),
            length => length?,
        };
        driver.mark_dirty(length.min(room));
        if length <= room.min(packet::LARGEST) {
            driver.commit(length)?;
        } else if (packet::SMALLEST..=packet::LARGEST).contains(&length) {
            driver.read(&mut self.overflow[..room]);
            self.waiting = Some(length);
        }
        Ok(true)
    }

    fn send(&mut self, memory: &Memory, packet: &ScatterList) -> io::Result<()> {
        self.segments.clear();
        self.segments
            .extend(packet.segments(memory, 0..packet.len()));
        let sent = if self.segments.len() <= MOST_SEGMENTS {
            let (vector, count) = (
                self.segments.as_ptr().cast(),
                self.segments.len() as libc::c_int,
            );
            // SAFETY: A segment is an `iovec`, and each lies in `memory`.
            check(unsafe { libc::writev(self.queue.as_raw_fd(), vector, count) })
        } else {
            let mut whole = vec![0; packet.len()];
            packet.read(memory, 0, &mut whole);
            rustix::io::write(&self.queue, &whole).map_err(io::Error::from)
        };
        match sent {
            Err(error) if !spoils_only_the_packet(&error) => Err(error),
            _ => Ok(()),
        }
    }
}

impl AsFd for TapPort {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.queue.as_fd()
    }
}

/// As with a header that makes no sense, a tap that is down, or a host that is short of memory.
fn spoils_only_the_packet(error: &io::Error) -> bool {
    !matches!(
        Errno::from_io_error(error),
        Some(Errno::AGAIN | Errno::BADFD)
    )
}

fn check(result: impl TryInto<usize>) -> io::Result<usize> {
    result.try_into().map_err(|_| io::Error::last_os_error())
}
