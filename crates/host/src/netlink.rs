//! Asking the kernel over netlink (Linux, `Documentation/userspace-api/netlink/intro.rst`).

use std::io;
use std::time::Duration;

use rustix::buffer::spare_capacity;
pub use rustix::net::netlink::GENERIC;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{self, AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType};

/// The protocol for network interfaces.
pub const ROUTE: Option<Protocol> = None;

const MESSAGE_HEADER: usize = 16;
const ATTRIBUTE_HEADER: usize = 4;
const ALIGNMENT: usize = 4;
const LARGEST_REPLY: usize = 64 << 10;
const PATIENCE: Duration = Duration::from_secs(5);

/// How much a request is about.
#[derive(Clone, Copy)]
pub enum Scope {
    One,
    All,
}

/// Returns the body of each answer before the acknowledgement or the end of the dump.
pub fn ask(
    protocol: Option<Protocol>,
    kind: u16,
    scope: Scope,
    body: &[u8],
) -> io::Result<Vec<Vec<u8>>> {
    let family = AddressFamily::NETLINK;
    let socket = net::socket_with(family, SocketType::RAW, SocketFlags::CLOEXEC, protocol)?;
    set_socket_timeout(&socket, Timeout::Recv, Some(PATIENCE))?;
    let flags = match scope {
        Scope::One => (libc::NLM_F_REQUEST | libc::NLM_F_ACK) as u16,
        Scope::All => (libc::NLM_F_REQUEST | libc::NLM_F_DUMP) as u16,
    };
    let length = (MESSAGE_HEADER + body.len()) as u32;
    let request = [
        &length.to_ne_bytes()[..],
        &kind.to_ne_bytes(),
        &flags.to_ne_bytes(),
        &[0; 8],
        body,
    ];
    net::send(&socket, &request.concat(), SendFlags::empty())?;
    let (mut answers, mut buffer) = (Vec::new(), Vec::with_capacity(LARGEST_REPLY));
    loop {
        // Left uninitialised, as most replies touch one page of it.
        buffer.clear();
        net::recv(&socket, spare_capacity(&mut buffer), RecvFlags::empty())?;
        let mut rest = &buffer[..];
        while !rest.is_empty() {
            let length = number(rest) as usize;
            let body = rest.get(MESSAGE_HEADER..length).ok_or_else(malformed)?;
            if let libc::NLMSG_ERROR | libc::NLMSG_DONE = number(&rest[4..6]).cast_signed() {
                return match number(body).cast_signed() {
                    0 => Ok(answers),
                    negated => Err(io::Error::from_raw_os_error(negated.saturating_neg())),
                };
            }
            answers.push(body.to_vec());
            rest = skip(rest, length);
        }
    }
}

/// Adds an attribute to a request's body.
pub fn append(body: &mut Vec<u8>, kind: u16, value: &[u8]) {
    let header = [(ATTRIBUTE_HEADER + value.len()) as u16, kind];
    body.extend(header.map(u16::to_ne_bytes).as_flattened());
    body.extend(value);
    body.resize(body.len().next_multiple_of(ALIGNMENT), 0);
}

/// The value of an attribute in a list of them.
pub fn attribute(list: &[u8], wanted: u16) -> Option<&[u8]> {
    attributes(list).find_map(|(kind, value)| (kind == wanted).then_some(value))
}

/// The kind and the value of each attribute in a list.
pub fn attributes(mut list: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    std::iter::from_fn(move || {
        let length = number(list.get(..2)?) as usize;
        let value = list.get(ATTRIBUTE_HEADER..length)?;
        let kind = number(&list[2..4]) & libc::NLA_TYPE_MASK.cast_unsigned();
        list = skip(list, length);
        Some((kind as u16, value))
    })
}

/// The little-endian number in up to four leading bytes.
pub fn number(bytes: &[u8]) -> u32 {
    let digits = bytes.iter().take(4).rev();
    digits.fold(0, |value, &byte| value << 8 | u32::from(byte))
}

pub fn malformed() -> io::Error {
    io::Error::other("the kernel's answer is not as expected")
}

fn skip(bytes: &[u8], length: usize) -> &[u8] {
    let rest = bytes.get(length.next_multiple_of(ALIGNMENT)..);
    rest.unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kernel_names_one_generic_family_or_all_or_refuses() {
        const GET_FAMILY: [u8; 4] = [libc::CTRL_CMD_GETFAMILY as u8, 1, 0, 0];
        let get = |scope, name: &[u8]| {
            let mut body = GET_FAMILY.to_vec();
            append(&mut body, libc::CTRL_ATTR_FAMILY_NAME as u16, name);
            ask(Some(GENERIC), libc::GENL_ID_CTRL as u16, scope, &body)
        };
        let id = |answer: &Vec<u8>| {
            attribute(
                &answer[GET_FAMILY.len()..],
                libc::CTRL_ATTR_FAMILY_ID as u16,
            )
            .map(number)
        };
        for scope in [Scope::One, Scope::All] {
            let answers = get(scope, b"nlctrl\0").unwrap();
            assert_eq!(id(&answers[0]), Some(libc::GENL_ID_CTRL as u32));
        }
        let unknown = get(Scope::One, b"no such\0").unwrap_err();
        assert_eq!(unknown.kind(), io::ErrorKind::NotFound);
    }
}
