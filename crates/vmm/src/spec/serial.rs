//! The `serial` setting.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;

use toml::Value;

use super::value::{Scalar, path_value};
use super::{DescriptorId, Descriptors, Streams};
use crate::Error;

/// What the first serial port is connected to. It parses from `stdio`, `none` or a file's path.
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
}

impl Serial {
    /// Discards the output.
    pub fn none() -> Self {
        Self(SerialSpec::None, Descriptors::default())
    }

    /// Appends the output to a file, which is created if need be.
    pub fn file(path: impl Into<PathBuf>) -> Self {
        Self(SerialSpec::File(path.into()), Descriptors::default())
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
        match text.trim().to_ascii_lowercase().as_str() {
            "" => Err(Error::config("give `stdio`, `none` or a file's path")),
            "stdio" => Ok(Self::Stdio),
            "none" => Ok(Self::None),
            _ => Ok(Self::File(text.into())),
        }
    }

    fn to_value(&self) -> Value {
        match self {
            Self::Stdio | Self::Streams(_) => "stdio".into(),
            Self::None => "none".into(),
            Self::File(path) => match Self::parse(&path.to_string_lossy()) {
                Ok(Self::Stdio | Self::None) => path_value(&Path::new(".").join(path)),
                _ => path_value(path),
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
