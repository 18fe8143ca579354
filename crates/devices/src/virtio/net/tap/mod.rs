//! A tap as the backend, with packets moved in batches and straight to and from the driver's buffers.

#![expect(unsafe_code, reason = "the kernel is given pointers to guest memory")]

mod batch;
mod port;

use std::io;

use virtio_bindings::virtio_net::*;

pub use port::TapPort;

use super::has;
use super::settings::Settings;
use crate::net::tap::TapControl;

const OFFLOADS: [(u32, libc::c_uint); 4] = [
    (VIRTIO_NET_F_GUEST_CSUM, libc::TUN_F_CSUM),
    (VIRTIO_NET_F_GUEST_TSO4, libc::TUN_F_TSO4),
    (VIRTIO_NET_F_GUEST_TSO6, libc::TUN_F_TSO6),
    (VIRTIO_NET_F_GUEST_ECN, libc::TUN_F_TSO_ECN),
];

/// Tells the kernel which packets the driver can take, and on how many queues.
pub fn apply(tap: &TapControl, settings: &Settings) -> io::Result<()> {
    let wanted = OFFLOADS
        .iter()
        .filter(|(feature, _)| has(settings.offloads, *feature));
    tap.apply(wanted.map(|(_, flag)| flag).sum(), settings.active_pairs)
}
