//! Settings for how the host serves disks: threads and polling.

use std::str::FromStr;
use std::time::Duration;

use stent_devices::virtio::scsi::MAX_REQUEST_QUEUES;

use super::HaltPoll;
use crate::Error;

/// How many threads serve virtio-scsi. It parses from `auto`, which is up to four, and from a number
/// up to 64. There are never more than the guest has vCPUs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, derive_more::Display)]
#[display("{}", _0.map_or("auto".into(), |count| count.to_string()))]
pub struct IoThreads(pub(crate) Option<usize>);

impl FromStr for IoThreads {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        match text.trim().parse::<u16>() {
            Ok(count @ 1..=MAX_REQUEST_QUEUES) => Ok(Self(Some(count.into()))),
            _ if text.trim().eq_ignore_ascii_case("auto") => Ok(Self(None)),
            _ => Err(Error::config(format_args!(
                "`{text}` is not a number of threads; give `auto`, or 1 to {MAX_REQUEST_QUEUES}"
            ))),
        }
    }
}

/// How long a thread of virtio-scsi may poll for more work before it sleeps. It parses from `auto`,
/// which is 50 µs, from `off`, and from a time such as `20us`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, derive_more::Display)]
#[display("{}", HaltPoll(_0.map(|time| time.as_nanos() as u32)))]
pub struct IoPoll(pub(crate) Option<Duration>);

impl FromStr for IoPoll {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let HaltPoll(nanoseconds) = text.parse()?;
        Ok(Self(nanoseconds.map(u64::from).map(Duration::from_nanos)))
    }
}
