//! As much of HTTP/1.1 (RFC 9112) as one request to a connection needs.

mod clients;
mod request;
mod response;
#[cfg(test)]
mod tests;

use std::io::{self, ErrorKind, Read, Write};
use std::ops::Deref;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{SendFlags, send};
use serde::Serialize;

pub use clients::{Clients, MAX_CLIENTS};
pub use request::Request;
pub use response::{Response, ResponseBody};

pub const JSON: &str = "application/json";
pub const JSON_LINES: &str = "application/x-ndjson";
/// For a request to arrive, and again for each piece of its response to be taken.
pub const PATIENCE: Duration = Duration::from_secs(10);

const MAX_HEAD: usize = 8 << 10;
const MAX_HEADERS: usize = 64;

/// A stream with one deadline for all that passes, so that a trickle can't hold it.
pub struct Timed<S> {
    stream: S,
    deadline: Option<Instant>,
}

impl<S: Deref<Target: AsFd>> Timed<S> {
    pub fn new(stream: S, patience: Duration) -> Self {
        let deadline = Instant::now().checked_add(patience);
        Self { stream, deadline }
    }

    fn left(&self) -> io::Result<Option<Duration>> {
        let left = self.deadline.map(|at| at.duration_since(Instant::now()));
        match left {
            Some(Duration::ZERO) => Err(ErrorKind::WouldBlock.into()),
            left => Ok(left),
        }
    }
}

impl<S: Deref<Target: AsFd>> Read for Timed<S> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        set_socket_timeout(&*self.stream, Timeout::Recv, self.left()?)?;
        Ok(rustix::io::read(&*self.stream, buffer)?)
    }
}

impl<S: Deref<Target: AsFd>> Write for Timed<S> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        set_socket_timeout(&*self.stream, Timeout::Send, self.left()?)?;
        // The timeout starts again for each buffer that the kernel fills.
        let piece = &bytes[..bytes.len().min(32 << 10)];
        Ok(send(&*self.stream, piece, SendFlags::NOSIGNAL)?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn values<'a>(headers: &[httparse::Header<'a>], name: &str) -> impl Iterator<Item = &'a [u8]> {
    let named = move |header: &&httparse::Header<'_>| header.name.eq_ignore_ascii_case(name);
    headers.iter().filter(named).map(|header| header.value)
}

fn names_lines(headers: &[httparse::Header<'_>], name: &str) -> bool {
    values(headers, name).any(|value| String::from_utf8_lossy(value).contains(JSON_LINES))
}

/// Zero without the header, and `None` if it is malformed or repeated.
fn content_length(headers: &[httparse::Header<'_>]) -> Option<usize> {
    let mut lengths = values(headers, "content-length");
    match (lengths.next(), lengths.next()) {
        (None, _) => Some(0),
        (Some(length), None) => str::from_utf8(length).ok()?.trim().parse().ok(),
        _ => None,
    }
}

pub fn to_json(value: &impl Serialize) -> Vec<u8> {
    ended(serde_json::to_vec_pretty(value))
}

pub fn to_line(value: &impl Serialize) -> Vec<u8> {
    ended(serde_json::to_vec(value))
}

fn ended(json: serde_json::Result<Vec<u8>>) -> Vec<u8> {
    let mut json = json.expect("the API's replies are all JSON");
    json.push(b'\n');
    json
}
