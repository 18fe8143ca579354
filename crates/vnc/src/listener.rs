//! The listening socket.

use std::fs;
use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpListener};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileTypeExt;
use std::path::Path;

use rustix::net::{self, SocketFlags, sockopt};
use stent_host::SocketFile;

use crate::{Address, Error};

/// Never blocks.
pub struct Listener {
    /// Declared first, so that the file goes while the socket still keeps its inode in use.
    _file: Option<SocketFile>,
    socket: OwnedFd,
    /// With the port that the kernel chose, if it was asked to.
    pub address: Address,
}

impl Listener {
    pub fn bind(address: &Address) -> Result<Self, Error> {
        let bound = match address {
            Address::Tcp(address) => Self::bind_tcp(*address),
            Address::Unix(path) => {
                if fs::symlink_metadata(path).is_ok_and(|file| !file.file_type().is_socket()) {
                    return Err(Error::NotASocket(path.clone()));
                }
                Self::bind_unix(path)
            }
        };
        bound.map_err(|cause| {
            let address = address.clone();
            let remedy = match (cause.kind(), &address) {
                (ErrorKind::AddrInUse, _) => return Error::Busy(address),
                (ErrorKind::InvalidFilename, _) => "choose a path of at most 107 bytes",
                (_, Address::Unix(_)) => "choose a directory that exists and that you can write",
                (ErrorKind::PermissionDenied, _) => "choose a port above 1023",
                _ => "choose an address that this host has",
            };
            Error::Listen {
                address,
                cause,
                remedy,
            }
        })
    }

    fn bind_tcp(address: SocketAddr) -> io::Result<Self> {
        let listener = TcpListener::bind(address)?;
        listener.set_nonblocking(true)?;
        // Connections inherit both. Probes free the place of a viewer whose host has vanished.
        sockopt::set_tcp_nodelay(&listener, true)?;
        sockopt::set_socket_keepalive(&listener, true)?;
        Ok(Self {
            _file: None,
            address: Address::Tcp(listener.local_addr()?),
            socket: listener.into(),
        })
    }

    fn bind_unix(path: &Path) -> io::Result<Self> {
        let (socket, file) = stent_host::listen_unix(path)?;
        Ok(Self {
            _file: Some(file),
            socket,
            address: Address::Unix(path.into()),
        })
    }

    pub fn accept(&self) -> io::Result<OwnedFd> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        Ok(net::accept_with(&self.socket, flags)?)
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
