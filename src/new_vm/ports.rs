//! Ports of the host for new VMs.

use std::collections::HashSet;
use std::fs;
use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::path::Path;

use uuid::Uuid;

use super::SETTINGS;
use crate::{Error, ErrorKind};

/// Below the ports that Linux gives to outgoing connections.
const FIRST_PORT: u16 = 20000;
const PORT_COUNT: u16 = 10000;

/// A stopped VM holds no port. So this avoids those that its neighbours name, and starts at random
/// for the sake of VMs elsewhere.
pub(crate) struct Ports {
    taken: HashSet<u16>,
    next: u16,
}

impl Ports {
    /// For VMs beside `directory`.
    pub fn beside(directory: &Path) -> Self {
        let mut this = Self {
            taken: HashSet::new(),
            next: Uuid::new_v4().as_u128() as u16 % PORT_COUNT,
        };
        let neighbours = directory.parent().into_iter().flat_map(fs::read_dir);
        let files = (neighbours.flatten().flatten()).map(|entry| entry.path().join(SETTINGS));
        for text in files.filter(|it| it.is_file()).flat_map(fs::read_to_string) {
            this.avoid(&text);
        }
        this
    }

    /// Any number in these settings may be a port.
    pub fn avoid(&mut self, settings: &str) {
        let numbers = settings.split(|letter: char| !letter.is_ascii_alphanumeric());
        self.taken.extend(numbers.flat_map(str::parse::<u16>));
    }

    pub fn take(&mut self) -> Result<u16, Error> {
        for _ in 0..PORT_COUNT {
            self.next = (self.next + 1) % PORT_COUNT;
            let address = (Ipv4Addr::LOCALHOST, FIRST_PORT + self.next);
            if self.taken.insert(address.1)
                && TcpListener::bind(address).is_ok()
                && UdpSocket::bind(address).is_ok()
            {
                return Ok(address.1);
            }
        }
        Err(Error::new(
            ErrorKind::Host,
            "no port on 127.0.0.1 is free to forward; bring the loopback interface up, or choose a \
             network with `--net`",
        ))
    }
}
