//! What a card needs when its guest has moved: a backend that came late, and an announcement.
//!
//! Switches learn the card's new place from a RARP frame. That carries no VLAN tag and no IP
//! address, so the driver is also asked to speak for itself (Virtio 1.2, section 5.1.6.5.4).

#![expect(
    unsafe_code,
    reason = "a descriptor that threads share is replaced in place"
)]

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};

use rustix::event::{EventfdFlags, eventfd};
use virtio_bindings::virtio_net::VIRTIO_NET_F_GUEST_ANNOUNCE;

use super::{Backend, CardState, MacAddress, Net, has, packet, tap};

const TYPE_RARP: [u8; 2] = [0x80, 0x35];
/// Ethernet, IPv4, their addresses' lengths, and "request reverse" (RFC 903).
const REVERSE_REQUEST: [u8; 8] = [0, 1, 0x08, 0, 6, 4, 0, 3];
const SHORTEST_FRAME: usize = 60;

/// The host's hold on a card. It keeps nothing open.
pub struct NetHandle(Weak<CardState>);

impl Net {
    /// A card for a tap with so many queues and such an MTU, or else for passt, that another VM
    /// still has. It drops what the guest sends until [`NetHandle::plug`].
    pub fn unplugged(mac: MacAddress, tap: Option<(u16, u16)>) -> io::Result<Self> {
        let stand_in = || eventfd(0, EventfdFlags::CLOEXEC);
        let backend = match tap {
            Some((pairs, mtu)) => Backend::Tap {
                queues: (0..pairs).map(|_| stand_in()).collect::<Result<_, _>>()?,
                mtu,
            },
            None => Backend::Stream(stand_in()?.into()),
        };
        let net = Self::new(mac, backend);
        net.card.is_plugged.store(false, Ordering::Release);
        Ok(net)
    }

    pub fn handle(&self) -> NetHandle {
        NetHandle(Arc::downgrade(&self.card))
    }
}

impl NetHandle {
    /// Gives an unplugged card the backend that it was made for. The card must be quiesced.
    pub fn plug(&self, backend: Backend) -> io::Result<()> {
        let card = self.0.upgrade().ok_or(io::ErrorKind::NotFound)?;
        match (backend, &card.tap, &card.stream) {
            (Backend::Tap { queues, .. }, Some(tap), _) if queues.len() == tap.queues().len() => {
                for (queue, stand_in) in queues.iter().zip(tap.queues()) {
                    tap::prepare(queue)?;
                    replace(stand_in, queue)?;
                }
                tap.apply(&card.settings.read())?;
            }
            (Backend::Stream(socket), _, Some(stand_in)) => replace(stand_in, &socket.into())?,
            _ => return Err(io::Error::other("its number of queues has changed")),
        }
        card.is_plugged.store(true, Ordering::Release);
        Ok(())
    }

    /// Lets packet sockets that don't block pass for the queues of an unplugged card's tap.
    #[cfg(any(test, feature = "testing"))]
    pub fn plug_mock_tap(&self, sockets: &[OwnedFd]) -> io::Result<()> {
        let card = self.0.upgrade().ok_or(io::ErrorKind::NotFound)?;
        for (stand_in, socket) in card.tap.iter().flat_map(|tap| tap.queues()).zip(sockets) {
            replace(stand_in, socket)?;
        }
        card.is_plugged.store(true, Ordering::Release);
        Ok(())
    }

    /// Tells the network, once, that the card is here.
    pub fn announce(&self) {
        let Some(card) = self.0.upgrade().filter(|card| card.link_is_up()) else {
            return;
        };
        let (address, driver_can) = card.change(|settings| {
            settings.announcing = has(settings.features, VIRTIO_NET_F_GUEST_ANNOUNCE);
            (settings.filter.address, settings.announcing)
        });
        if let Some(queue) = card.tap.as_ref().and_then(|tap| tap.queues().first()) {
            _ = rustix::io::write(queue, &reverse_request(address));
        }
        if let Some(signals) = card.signals.get().filter(|_| driver_can) {
            signals.config_changed();
        }
    }
}

fn reverse_request(MacAddress(own): MacAddress) -> Vec<u8> {
    let parts: [&[u8]; _] = [
        &[0; packet::HEADER_SIZE],
        &MacAddress::BROADCAST.0,
        &own,
        &TYPE_RARP,
        &REVERSE_REQUEST,
        &own,
        &[0; 4],
        &own,
    ];
    let mut packet = parts.concat();
    packet.resize(packet::HEADER_SIZE + SHORTEST_FRAME, 0);
    packet
}

fn replace(stand_in: &OwnedFd, real: &OwnedFd) -> io::Result<()> {
    // SAFETY: Both are open, and `stand_in` stays so, as its number passes to the other in one step.
    match unsafe { libc::dup3(real.as_raw_fd(), stand_in.as_raw_fd(), libc::O_CLOEXEC) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}
