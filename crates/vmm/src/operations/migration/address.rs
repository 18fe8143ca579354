//! Where a destination listens.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use crate::Error;

/// Where a migration's destination listens: `unix:PATH`, or `HOST:PORT` for TCP with mutual TLS.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MigrationAddress(pub(super) Endpoint);

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Endpoint {
    Unix(PathBuf),
    Tcp { host: String, port: u16 },
}

impl MigrationAddress {
    /// A Unix socket.
    pub fn unix(path: impl Into<PathBuf>) -> Self {
        Self(Endpoint::Unix(path.into()))
    }

    /// The file, if it is a Unix socket.
    pub fn path(&self) -> Option<&Path> {
        match &self.0 {
            Endpoint::Unix(path) => Some(path),
            Endpoint::Tcp { .. } => None,
        }
    }
}

impl FromStr for MigrationAddress {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let tcp = text.strip_prefix("tcp://").or(text.strip_prefix("tcp:"));
        let is_path = text.contains('/') || text.ends_with(".sock");
        let place = match (text.strip_prefix("unix:"), tcp) {
            (Some(""), _) => None,
            (Some(path), _) => Some(Endpoint::Unix(path.into())),
            (None, Some(rest)) => host_and_port(rest),
            (None, None) if text.contains("://") => None,
            (None, None) if is_path => Some(Endpoint::Unix(text.into())),
            (None, None) => host_and_port(text),
        };
        place.map(Self).ok_or_else(|| {
            Error::config(format_args!(
                "`{text}` is not an address to migrate to; give a socket (unix:PATH), or a host \
                 and a port (host2:4780, 192.0.2.7:4780, [2001:db8::7]:4780)"
            ))
        })
    }
}

fn host_and_port(text: &str) -> Option<Endpoint> {
    let (host, port) = text.trim().rsplit_once(':')?;
    let host = match host.strip_prefix('[') {
        Some(bracketed) => bracketed.strip_suffix(']')?,
        None if host.contains(':') => return None,
        None => host,
    };
    let is_plain = |letter: char| letter.is_ascii_alphanumeric() || ".-_:".contains(letter);
    let (host, port) = (host.to_owned(), port.parse().ok()?);
    (!host.is_empty() && host.chars().all(is_plain)).then_some(Endpoint::Tcp { host, port })
}

impl fmt::Display for MigrationAddress {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Endpoint::Unix(path) => write!(formatter, "unix:{}", path.display()),
            Endpoint::Tcp { host, port } if host.contains(':') => {
                write!(formatter, "[{host}]:{port}")
            }
            Endpoint::Tcp { host, port } => write!(formatter, "{host}:{port}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_read_as_people_write_them() {
        let spelled = |text: &str| Some(text.parse::<MigrationAddress>().ok()?.to_string());
        for (text, expected) in [
            ("unix:a", "unix:a"),
            ("/run/a", "unix:/run/a"),
            ("in.sock", "unix:in.sock"),
            ("host2:4780", "host2:4780"),
            ("tcp:192.0.2.7:1", "192.0.2.7:1"),
            ("tcp://[::1]:4780", "[::1]:4780"),
        ] {
            assert_eq!(spelled(text).as_deref(), Some(expected));
        }
        for text in ["", "unix:", "host2", ":1", "::1", "a:65536", "ssh://a:22"] {
            assert_eq!(spelled(text), None, "{text}");
        }
    }
}
