//! The byte stream between the two sides, plain or in TLS. Every wait has a limit and can be cut
//! short. Without TLS, the kernel copies straight from and to guest memory.

#![expect(unsafe_code, reason = "the kernel is given pointers to guest memory")]

use std::io::{self, ErrorKind as IoKind, IoSlice, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{self, RecvFlags, SendAncillaryBuffer, SendFlags};
use rustls::Connection;
use vm_memory::VolatileSlice;

use super::watch::{TICK, Watch};
use crate::progress::Pacer;
use crate::{Error, ErrorKind};

/// What TLS is given at once, which stays in the processor's cache.
const BOUNCE_SIZE: usize = 64 << 10;
/// What is sent between two looks at the cap. The destination must never wait long for more.
const BURST: usize = 64 << 10;
const MOST_SEGMENTS: usize = libc::UIO_MAXIOV as usize;

pub(super) struct Link {
    socket: Socket,
    tls: Option<Box<Connection>>,
    bounce: Vec<u8>,
    /// "source" or "destination".
    pub peer: &'static str,
    pub has_failed_to_send: bool,
    /// Of the protocol, once both sides have greeted.
    pub version: u32,
    cap: Option<Pacer>,
    is_pausing: bool,
}

struct Socket {
    fd: OwnedFd,
    watch: Arc<Watch>,
    patience: Duration,
}

impl Link {
    pub fn new(
        fd: OwnedFd,
        tls: Option<Connection>,
        peer: &'static str,
        watch: Arc<Watch>,
        patience: Duration,
    ) -> Self {
        // Only TCP has it.
        _ = net::sockopt::set_tcp_nodelay(&fd, true);
        let tls = tls.map(|mut tls| {
            tls.set_buffer_limit(None);
            Box::new(tls)
        });
        Self {
            socket: Socket {
                fd,
                watch,
                patience,
            },
            bounce: vec![0; if tls.is_some() { BOUNCE_SIZE } else { 0 }],
            tls,
            peer,
            has_failed_to_send: false,
            version: 0,
            cap: None,
            is_pausing: false,
        }
    }

    pub fn watch(&self) -> &Arc<Watch> {
        &self.socket.watch
    }

    pub fn set_watch(&mut self, watch: Arc<Watch>) {
        self.socket.watch = watch;
    }

    /// How long the peer may be silent, or deaf.
    pub fn set_patience(&mut self, patience: Duration) {
        self.socket.patience = patience;
    }

    pub fn patience(&self) -> Duration {
        self.socket.patience
    }

    pub fn set_cap(&mut self, cap: Option<Pacer>) {
        self.cap = cap;
    }

    /// The guest stands still from now on, so the rest goes as fast as it can.
    pub fn begin_pause(&mut self) {
        (self.cap, self.is_pausing) = (None, true);
    }

    pub fn is_pausing(&self) -> bool {
        self.is_pausing
    }

    /// After an error, the peer can't have the last byte.
    pub fn send(&mut self, bytes: &[u8]) -> Result<(), Error> {
        match self.cap {
            Some(_) => bytes.chunks(BURST).try_for_each(|burst| {
                self.spend(burst.len())?;
                self.send_now(burst)
            }),
            None => self.send_now(bytes),
        }
    }

    fn spend(&mut self, bytes: usize) -> Result<(), Error> {
        (self.cap.iter_mut()).try_for_each(|cap| cap.spend(bytes, || self.socket.watch.check()))
    }

    fn send_now(&mut self, bytes: &[u8]) -> Result<(), Error> {
        let sent = match &mut self.tls {
            Some(tls) => (bytes.chunks(BOUNCE_SIZE))
                .try_for_each(|chunk| send_encrypted(tls, &mut self.socket, chunk)),
            None => self.socket.write_all(bytes),
        };
        self.has_failed_to_send |= sent.is_err();
        sent.map_err(|error| self.explain(error))
    }

    pub fn receive(&mut self, bytes: &mut [u8]) -> Result<(), Error> {
        let received = match &mut self.tls {
            Some(tls) => receive_encrypted(tls, &mut self.socket, bytes),
            None => self.socket.read_exact(bytes),
        };
        received.map_err(|error| self.explain(error))
    }

    pub fn send_memory(&mut self, slices: &[VolatileSlice<'_>]) -> Result<(), Error> {
        match self.cap {
            Some(_) => pieces(slices).try_for_each(|piece| {
                self.spend(piece.len())?;
                self.send_memory_now(&[piece])
            }),
            None => self.send_memory_now(slices),
        }
    }

    fn send_memory_now(&mut self, slices: &[VolatileSlice<'_>]) -> Result<(), Error> {
        let sent = match &mut self.tls {
            Some(tls) => pieces(slices).try_for_each(|piece| {
                let length = piece.copy_to(&mut self.bounce);
                send_encrypted(tls, &mut self.socket, &self.bounce[..length])
            }),
            None => self.socket.transfer(slices, PollFlags::OUT),
        };
        self.has_failed_to_send |= sent.is_err();
        sent.map_err(|error| self.explain(error))
    }

    pub fn receive_memory(&mut self, slices: &[VolatileSlice<'_>]) -> Result<(), Error> {
        let received = match &mut self.tls {
            Some(tls) => pieces(slices).try_for_each(|piece| {
                let bytes = &mut self.bounce[..piece.len()];
                receive_encrypted(tls, &mut self.socket, bytes).map(|()| piece.copy_from(bytes))
            }),
            None => self.socket.transfer(slices, PollFlags::IN),
        };
        received.map_err(|error| self.explain(error))
    }

    fn explain(&self, error: io::Error) -> Error {
        if let Err(interruption) = self.socket.watch.check() {
            return interruption;
        }
        let peer = self.peer;
        let refused = (error.get_ref()).is_some_and(|cause| cause.is::<rustls::Error>());
        let message = match error.kind() {
            _ if refused => {
                return Error::config(format_args!(
                    "TLS with the {peer} failed ({error}); both sides need a current certificate \
                     from the same authority, and the destination's must name it as it is dialled"
                ));
            }
            IoKind::TimedOut => format!(
                "the {peer} has not answered for {:.1?}; check it and the network, or raise the \
                 timeout",
                self.socket.patience
            ),
            IoKind::UnexpectedEof | IoKind::BrokenPipe | IoKind::ConnectionReset => {
                format!("the {peer} hung up; see its log, and check the network")
            }
            _ => format!("the link to the {peer} failed ({error}); check the network"),
        };
        Error::new(ErrorKind::Host, message)
    }
}

fn pieces<'a>(slices: &[VolatileSlice<'a>]) -> impl Iterator<Item = VolatileSlice<'a>> {
    slices.iter().flat_map(|slice| {
        let piece = |start| slice.subslice(start, BOUNCE_SIZE.min(slice.len() - start));
        (0..slice.len()).step_by(BOUNCE_SIZE).flat_map(piece)
    })
}

fn send_encrypted(tls: &mut Connection, socket: &mut Socket, bytes: &[u8]) -> io::Result<()> {
    while tls.is_handshaking() {
        tls.complete_io(socket)?;
    }
    tls.writer().write_all(bytes)?;
    while tls.wants_write() {
        tls.write_tls(socket)?;
    }
    Ok(())
}

fn receive_encrypted(
    tls: &mut Connection,
    socket: &mut Socket,
    mut bytes: &mut [u8],
) -> io::Result<()> {
    while !bytes.is_empty() {
        match tls.reader().read(bytes) {
            Ok(0) => return Err(IoKind::UnexpectedEof.into()),
            Ok(count) => bytes = &mut bytes[count..],
            Err(error) if error.kind() == IoKind::WouldBlock => _ = tls.complete_io(socket)?,
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

/// Waits until `fd` is ready for `events`.
pub(super) fn wait(
    fd: &OwnedFd,
    events: PollFlags,
    watch: &Watch,
    patience: Duration,
) -> io::Result<()> {
    let (start, tick) = (Instant::now(), Timespec::try_from(TICK).ok());
    while poll(&mut [PollFd::new(fd, events)], tick.as_ref()).unwrap_or(0) == 0 {
        watch.check().map_err(io::Error::other)?;
        if start.elapsed() >= patience {
            return Err(IoKind::TimedOut.into());
        }
    }
    Ok(())
}

impl Socket {
    fn when_ready(
        &self,
        events: PollFlags,
        mut attempt: impl FnMut() -> io::Result<usize>,
    ) -> io::Result<usize> {
        loop {
            // A peer that trickles would otherwise never let a wait look.
            self.watch.check().map_err(io::Error::other)?;
            match attempt() {
                Err(error) if error.kind() == IoKind::WouldBlock => {
                    wait(&self.fd, events, &self.watch, self.patience)?;
                }
                Err(error) if error.kind() == IoKind::Interrupted => {}
                result => return result,
            }
        }
    }

    fn transfer(&self, slices: &[VolatileSlice<'_>], direction: PollFlags) -> io::Result<()> {
        let segment = |slice: &VolatileSlice<'_>| libc::iovec {
            iov_base: slice.ptr_guard_mut().as_ptr().cast(),
            iov_len: slice.len(),
        };
        let mut segments: Vec<_> = slices.iter().map(segment).collect();
        let mut rest = &mut segments[..];
        while !rest.is_empty() {
            let mut moved = self.when_ready(direction, || {
                let (fd, flags) = (self.fd.as_raw_fd(), libc::MSG_DONTWAIT);
                // SAFETY: Zero is a valid `msghdr`. Each segment lies in one of `slices`, which
                // may be read and written for as long as they are borrowed.
                let count = unsafe {
                    let mut message: libc::msghdr = std::mem::zeroed();
                    message.msg_iov = rest.as_mut_ptr();
                    message.msg_iovlen = rest.len().min(MOST_SEGMENTS) as _;
                    match direction {
                        PollFlags::IN => libc::recvmsg(fd, &mut message, flags),
                        _ => libc::sendmsg(fd, &message, flags | libc::MSG_NOSIGNAL),
                    }
                };
                count.try_into().map_err(|_| io::Error::last_os_error())
            })?;
            if moved == 0 {
                return Err(IoKind::UnexpectedEof.into());
            }
            while rest.first().is_some_and(|first| first.iov_len <= moved) {
                moved -= rest[0].iov_len;
                rest = &mut rest[1..];
            }
            if let Some(first) = rest.first_mut() {
                first.iov_base = first.iov_base.wrapping_byte_add(moved);
                first.iov_len -= moved;
            }
        }
        Ok(())
    }
}

impl Read for Socket {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.when_ready(PollFlags::IN, || {
            Ok(net::recv(&self.fd, &mut *bytes, RecvFlags::DONTWAIT)?.0)
        })
    }
}

impl Write for Socket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        // A program that embeds the library may not ignore SIGPIPE.
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        self.when_ready(PollFlags::OUT, || {
            let nothing_else = &mut SendAncillaryBuffer::default();
            Ok(net::sendmsg(&self.fd, parts, nothing_else, flags)?)
        })
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
