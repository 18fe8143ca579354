//! Listening sockets. Only its owner can connect to one that has a file.

use std::net::{SocketAddr, TcpListener, ToSocketAddrs};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{self, Path, PathBuf};
use std::{fs, io};

use rustix::fs::Mode;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

const BACKLOG: i32 = 64;

/// Never blocks.
pub struct Listener {
    /// Declared first, so that the file goes while the socket still keeps its inode in use.
    _file: Option<SocketFile>,
    pub socket: OwnedFd,
}

impl Listener {
    /// Also gives the port that the kernel chose, if it was asked to.
    pub fn tcp(address: impl ToSocketAddrs) -> io::Result<(Self, SocketAddr)> {
        let listener = TcpListener::bind(address)?;
        listener.set_nonblocking(true)?;
        let (address, socket, _file) = (listener.local_addr()?, listener.into(), None);
        Ok((Self { _file, socket }, address))
    }

    /// It takes the place of a socket that nobody listens on.
    pub fn unix(path: &Path) -> io::Result<Self> {
        let name = SocketAddrUnix::new(path)?;
        let is_socket = fs::symlink_metadata(path).is_ok_and(|it| it.file_type().is_socket());
        if is_socket && net::connect(unix_socket()?, &name) == Err(Errno::CONNREFUSED) {
            fs::remove_file(path)?;
        }
        let (socket, file) = SocketFile::listen(path, |socket| net::bind(socket, &name))?;
        let _file = Some(file);
        Ok(Self { _file, socket })
    }
}

/// Removes the file on drop, unless another has taken its name.
pub struct SocketFile {
    path: PathBuf,
    identity: (u64, u64),
}

impl SocketFile {
    /// `bind` binds the socket to some address of `path`. The socket never blocks.
    pub fn listen(
        path: &Path,
        bind: impl FnOnce(&OwnedFd) -> rustix::io::Result<()>,
    ) -> io::Result<(OwnedFd, Self)> {
        let socket = unix_socket()?;
        // The file takes the socket's mode, so there is no moment at which others could connect.
        rustix::fs::fchmod(&socket, Mode::RUSR | Mode::WUSR)?;
        bind(&socket)?;
        let (path, identity) = (path::absolute(path)?, identity(path)?);
        let file = Self { path, identity };
        net::listen(&socket, BACKLOG)?;
        Ok((socket, file))
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        if identity(&self.path).is_ok_and(|now| now == self.identity) {
            _ = fs::remove_file(&self.path);
        }
    }
}

fn unix_socket() -> rustix::io::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)
}

fn identity(path: &Path) -> io::Result<(u64, u64)> {
    fs::symlink_metadata(path).map(|file| (file.dev(), file.ino()))
}
