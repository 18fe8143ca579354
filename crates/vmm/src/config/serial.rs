//! The `serial` setting.

use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;

use crate::Error;
use crate::console::Streams;

/// What the first serial port is connected to. It parses from `stdio`, `none` or a file's path.
///
/// A slow reader never stalls the guest: output more than 1 MiB ahead of it is dropped.
#[derive(Clone, Debug)]
pub struct Serial(pub(super) SerialSetting);

#[derive(Clone, Debug, Default)]
pub(crate) enum SerialSetting {
    #[default]
    Stdio,
    None,
    File(PathBuf),
    Streams(Streams),
}

impl Serial {
    /// Discards the output.
    pub fn none() -> Self {
        Self(SerialSetting::None)
    }

    /// Appends the output to a file, which is created if need be.
    pub fn file(path: impl Into<PathBuf>) -> Self {
        Self(SerialSetting::File(path.into()))
    }

    /// Reads and writes a socket or a pseudoterminal, and closes it when the VM ends.
    pub fn stream(stream: impl Into<OwnedFd>) -> Self {
        let stream = Arc::new(stream.into());
        Self(SerialSetting::Streams(Streams {
            input: Some(stream.clone()),
            output: stream,
            is_log: false,
        }))
    }

    /// Like [`Serial::stream`], with a descriptor for each direction.
    pub fn streams(input: Option<OwnedFd>, output: OwnedFd) -> Self {
        Self(SerialSetting::Streams(Streams {
            input: input.map(Arc::new),
            output: Arc::new(output),
            is_log: false,
        }))
    }
}

impl FromStr for Serial {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        text.parse().map(Self)
    }
}

impl SerialSetting {
    pub(super) fn path_mut(&mut self) -> Option<&mut PathBuf> {
        match self {
            Self::File(path) => Some(path),
            _ => None,
        }
    }
}

impl FromStr for SerialSetting {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        match text.trim().to_ascii_lowercase().as_str() {
            "" => Err(Error::config("give `stdio`, `none` or a file's path")),
            "stdio" => Ok(Self::Stdio),
            "none" => Ok(Self::None),
            _ => Ok(Self::File(text.into())),
        }
    }
}
