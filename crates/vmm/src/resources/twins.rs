//! Keeping two VMs with one UUID or one MAC address from running side by side, as a copy and its
//! original would.
//!
//! Each is claimed by a socket in the abstract namespace. That spans the host's users, ends with the
//! process, and keeps to a network namespace as a MAC address does.

use std::collections::BTreeSet;
use std::os::fd::OwnedFd;
use std::thread;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use stent_devices::virtio::net::MacAddress;
use uuid::Uuid;

use crate::spec::Spec;
use crate::{Error, ErrorKind};

/// A child that another VM is starting shares the socket of one that has ended, until its `exec`.
const TRIES: u32 = 20;
const PAUSE: Duration = Duration::from_millis(10);

pub(super) struct Identities {
    /// Each as a message names it, and the key that sets it.
    names: BTreeSet<(String, &'static str)>,
    claims: Vec<OwnedFd>,
}

impl Identities {
    pub fn of(spec: &Spec, macs: &[MacAddress]) -> Self {
        let uuid = spec.uuid.filter(|uuid| !uuid.is_nil());
        let uuid = uuid.map(|uuid| (format!("UUID {uuid}"), "uuid"));
        // passt's network is the VM's own.
        let on_taps = spec.nets.iter().zip(macs).filter(|(net, _)| net.uses_tap());
        let macs = on_taps.map(|(_, mac)| (format!("MAC address {mac}"), "mac"));
        Self {
            names: uuid.into_iter().chain(macs).collect(),
            claims: Vec::new(),
        }
    }

    pub fn claim(&mut self) -> Result<(), Error> {
        if self.claims.is_empty() {
            let claims = self.names.iter().rev().map(|(name, key)| claim(name, key));
            self.claims = claims.collect::<Result<_, _>>()?;
        }
        Ok(())
    }

    pub fn release(&mut self) {
        self.claims.clear();
    }
}

fn claim(name: &str, key: &str) -> Result<OwnedFd, Error> {
    // Anyone can list these names, so they give nothing away.
    let digest = Uuid::new_v5(&Uuid::nil(), name.as_bytes());
    let bind = || {
        let address = SocketAddrUnix::new_abstract_name(format!("stent-{digest}").as_bytes())?;
        let flags = SocketFlags::CLOEXEC;
        let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
        net::bind(&socket, &address).map(|()| socket)
    };
    for _ in 0..TRIES {
        match bind() {
            Err(Errno::ADDRINUSE) => thread::sleep(PAUSE),
            bound => return bound.map_err(Error::host("claim the VM's identity")),
        }
    }
    Err(Error::new(
        ErrorKind::Busy,
        format_args!(
            "another VM on this host is running with the {name}, so one is a copy of the other; stop \
             that one (`stent top --once` lists them), or give this one a `{key}` of its own"
        ),
    ))
}
