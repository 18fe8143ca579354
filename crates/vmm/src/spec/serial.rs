//! The `serial` setting.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::{Arc, Weak};

use toml::Value;

use super::value::{Scalar, path_value};
use super::{DescriptorId, Descriptors, Streams};
use crate::Error;

/// What the first serial port is connected to. It parses from `stdio`, `none`, `pty` or a file's
/// path.
///
/// A slow reader never stalls the guest: output more than 1 MiB ahead of it is dropped.
#[derive(Clone, Debug)]
pub struct Serial(pub(super) SerialSpec, pub(super) Descriptors);

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) enum SerialSpec {
    #[default]
    Stdio,
    None,
    File(PathBuf),
    Streams(DescriptorId),
    Pty(Master),
}

/// Our end of a pseudoterminal, while a VM has one. It is no part of the setting.
#[derive(Clone, Debug, Default)]
pub(crate) struct Master(pub Weak<OwnedFd>);

impl PartialEq for Master {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

/// What else QEMU's `-serial` takes, alone or before a colon.
const QEMUS: [&str; 12] = [
    "braille",
    "chardev",
    "mon",
    "msmouse",
    "pipe",
    "pty",
    "tcp",
    "telnet",
    "udp",
    "unix",
    "vc",
    "websocket",
];

impl Serial {
    /// Discards the output.
    pub fn none() -> Self {
        Self(SerialSpec::None, Descriptors::default())
    }

    /// Appends the output to a file, which is created if need be.
    pub fn file(path: impl Into<PathBuf>) -> Self {
        Self(SerialSpec::File(path.into()), Descriptors::default())
    }

    /// Makes a pseudoterminal at each start, and logs its name.
    pub fn pty() -> Self {
        Self(SerialSpec::Pty(Master::default()), Descriptors::default())
    }

    /// Reads and writes a socket or a pseudoterminal, and closes it when the VM ends.
    pub fn stream(stream: impl Into<OwnedFd>) -> Self {
        let stream = Arc::new(stream.into());
        Self::on(Streams {
            input: Some(stream.clone()),
            output: stream,
            is_log: false,
        })
    }

    /// Like [`Serial::stream`], with a descriptor for each direction.
    pub fn streams(input: Option<OwnedFd>, output: OwnedFd) -> Self {
        Self::on(Streams {
            input: input.map(Arc::new),
            output: Arc::new(output),
            is_log: false,
        })
    }

    fn on(streams: Streams) -> Self {
        let mut descriptors = Descriptors::default();
        Self(
            SerialSpec::Streams(descriptors.add_streams(streams)),
            descriptors,
        )
    }
}

impl FromStr for Serial {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        SerialSpec::parse(text).map(|spec| Self(spec, Descriptors::default()))
    }
}

impl Scalar for SerialSpec {
    fn parse(text: &str) -> Result<Self, Error> {
        const REMEDY: &str = "give `stdio`, `none`, `pty` or a file's path";
        let word = text.trim().to_ascii_lowercase();
        let kind = word.split(':').next().unwrap_or_default();
        match word.as_str() {
            "" | "file:" => Err(Error::config(REMEDY)),
            "stdio" | "mon:stdio" | "-" | "true" | "on" => Ok(Self::Stdio),
            "none" | "null" | "false" | "off" => Ok(Self::None),
            "pty" => Ok(Self::Pty(Master::default())),
            _ if QEMUS.contains(&kind) => Err(Error::config(format_args!(
                "the serial port can't go to `{text}`; {REMEDY}, with `./` before such a name"
            ))),
            _ => Ok(Self::File(
                text.strip_prefix("file:").unwrap_or(text).into(),
            )),
        }
    }

    fn to_value(&self) -> Value {
        match self {
            Self::Stdio | Self::Streams(_) => "stdio".into(),
            Self::None => "none".into(),
            Self::Pty(_) => "pty".into(),
            Self::File(path) => match Self::parse(&path.to_string_lossy()) {
                Ok(Self::File(same)) if same == *path => path_value(path),
                _ => path_value(&Path::new(".").join(path)),
            },
        }
    }

    fn path(&mut self) -> Option<&mut PathBuf> {
        match self {
            Self::File(path) => Some(path),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn qemus_words_mean_the_same_or_are_refused_and_no_files_name_is_taken_for_one() {
        for (text, meant) in [
            ("null", Some("none")),
            ("mon:stdio", Some("stdio")),
            ("-", Some("stdio")),
            ("PTY", Some("pty")),
            ("file:a.log", Some("a.log")),
            ("tcp::4444,server=on", None),
            ("unix:/run/a.sock", None),
            ("vc", None),
        ] {
            let parsed = SerialSpec::parse(text).ok().map(|it| it.to_value());
            assert_eq!(parsed, meant.map(Value::from), "{text}");
            let written = SerialSpec::File(text.into()).to_value();
            let file = SerialSpec::File(Path::new(".").join(text));
            assert_eq!(SerialSpec::from_value(&written).unwrap(), file);
        }
    }
}
