//! A socket's file, in a directory whose path may be of any length.

use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use rustix::fs::{Mode, OFlags};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType, sockopt};
pub use stent_host::SocketFile;

pub const NAME: &str = "control.sock";
/// That of a destination whose guest has yet to arrive.
pub const WAITING: &str = "waiting.sock";

const POLL: Duration = Duration::from_millis(10);

/// `patience` counts only while the server's backlog is full.
pub fn connect(directory: &Path, name: &str, patience: Duration) -> io::Result<UnixStream> {
    let flags = SocketFlags::CLOEXEC;
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    sockopt::set_socket_timeout(&socket, sockopt::Timeout::Send, Some(patience))?;
    with_address(directory, name, |address| net::connect(&socket, address))?;
    Ok(socket.into())
}

/// The listener never blocks. One who has the name gets `patience` to give it up.
pub fn listen(
    directory: &Path,
    name: &str,
    patience: Duration,
) -> io::Result<(UnixListener, SocketFile)> {
    clear(directory, name, patience)?;
    let bind = |socket: &OwnedFd| with_address(directory, name, |it| net::bind(socket, it));
    SocketFile::listen(&directory.join(name), bind).map(|(socket, file)| (socket.into(), file))
}

/// Removes a socket that no one listens on, and nothing else.
fn clear(directory: &Path, name: &str, patience: Duration) -> io::Result<()> {
    let (path, start) = (&directory.join(name), Instant::now());
    while let Ok(file) = fs::symlink_metadata(path) {
        if !file.file_type().is_socket() {
            return Err(io::Error::other("another kind of file has its name"));
        }
        match connect(directory, name, POLL).map_err(|error| error.kind()) {
            // Another user's socket can't be tried, but the VM has the directory's lock.
            Err(io::ErrorKind::ConnectionRefused | io::ErrorKind::PermissionDenied) => {
                return fs::remove_file(path);
            }
            _ if start.elapsed() > patience => return Err(io::ErrorKind::AddrInUse.into()),
            _ => thread::sleep(POLL),
        }
    }
    Ok(())
}

/// An address holds 108 bytes, so a longer path goes through a descriptor of the directory.
fn with_address(
    directory: &Path,
    name: &str,
    action: impl FnOnce(&SocketAddrUnix) -> rustix::io::Result<()>,
) -> rustix::io::Result<()> {
    if let Ok(address) = SocketAddrUnix::new(directory.join(name)) {
        return action(&address);
    }
    let handle = rustix::fs::open(directory, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    let short = format!("/proc/self/fd/{}/{name}", handle.as_raw_fd());
    action(&SocketAddrUnix::new(short)?)
}
