//! The file of a Unix socket that only its owner can connect to.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{self, Path, PathBuf};
use std::{fs, io};

use rustix::fs::Mode;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

const BACKLOG: i32 = 64;

/// Removes the file on drop, unless another has taken its name.
pub struct SocketFile {
    path: PathBuf,
    identity: (u64, u64),
}

impl SocketFile {
    /// `bind` binds `socket` to some address of `path`.
    pub fn create(
        socket: impl AsFd,
        path: &Path,
        bind: impl FnOnce() -> rustix::io::Result<()>,
    ) -> io::Result<Self> {
        // The file takes the socket's mode, so there is no moment at which others could connect.
        rustix::fs::fchmod(socket, Mode::RUSR | Mode::WUSR)?;
        bind()?;
        Ok(Self {
            path: path::absolute(path)?,
            identity: identity(path)?,
        })
    }
}

/// Listens at `path` without blocking, in place of a socket that nobody listens on.
pub fn listen_unix(path: &Path) -> io::Result<(OwnedFd, SocketFile)> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let new = || net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None);
    let name = SocketAddrUnix::new(path)?;
    let is_socket = fs::symlink_metadata(path).is_ok_and(|it| it.file_type().is_socket());
    if is_socket && net::connect(new()?, &name) == Err(Errno::CONNREFUSED) {
        fs::remove_file(path)?;
    }
    let socket = new()?;
    let file = SocketFile::create(&socket, path, || net::bind(&socket, &name))?;
    net::listen(&socket, BACKLOG)?;
    Ok((socket, file))
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        if identity(&self.path).is_ok_and(|now| now == self.identity) {
            _ = fs::remove_file(&self.path);
        }
    }
}

fn identity(path: &Path) -> io::Result<(u64, u64)> {
    fs::symlink_metadata(path).map(|file| (file.dev(), file.ino()))
}
