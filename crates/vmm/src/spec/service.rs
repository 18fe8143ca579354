//! Settings for how the host serves disks: limits, errors, threads and polling.

use std::fmt;
use std::num::NonZeroU64;
use std::str::FromStr;
use std::time::Duration;

use stent_devices::storage::{ErrorPolicy, Limits, Service};
use stent_devices::virtio::scsi::MAX_REQUEST_QUEUES;

use super::value::Iops;
use super::{DiskSpec, HaltPoll, OnError, Size};
use crate::Error;

/// How many threads serve virtio-scsi. It parses from `auto`, which is up to four, and from a number
/// up to 64. There are never more than the guest has vCPUs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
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

impl fmt::Display for IoThreads {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            None => formatter.write_str("auto"),
            Some(count) => count.fmt(formatter),
        }
    }
}

/// How long a thread of virtio-scsi may poll for more work before it sleeps. It parses from `auto`,
/// which is 50 µs, from `off`, and from a time such as `20us`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct IoPoll(pub(crate) Option<Duration>);

impl FromStr for IoPoll {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let HaltPoll(nanoseconds) = text.parse()?;
        Ok(Self(nanoseconds.map(u64::from).map(Duration::from_nanos)))
    }
}

impl fmt::Display for IoPoll {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        HaltPoll(self.0.map(|time| time.as_nanos() as u32)).fmt(formatter)
    }
}

impl DiskSpec {
    pub fn service(&self) -> Result<Service, Error> {
        let path = self.path.display();
        let limit = |key, limit: Option<u64>| match limit {
            Some(0) => Err(Error::config(format_args!(
                "with `{key}` at 0, {path} could do nothing; raise it, or remove it for no limit"
            ))),
            _ => Ok(limit.and_then(NonZeroU64::new)),
        };
        let limits = Limits {
            requests_per_second: limit("iops", self.iops.map(|Iops(limit)| limit))?,
            bytes_per_second: limit("bandwidth", self.bandwidth.map(Size::bytes))?,
        };
        let policy = match (self.on_error, self.shared) {
            (Some(OnError::Report), _) | (None, true) => ErrorPolicy::Report,
            (Some(_), true) => {
                return Err(Error::config(format_args!(
                    "{path} is shared, and a cluster must see its errors to fail over; remove \
                     `on-error`"
                )));
            }
            (Some(OnError::Pause), false) => ErrorPolicy::Pause,
            (Some(OnError::PauseWhenFull) | None, false) => ErrorPolicy::PauseWhenFull,
        };
        Ok(Service::new(limits, policy))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Disk;

    #[test]
    fn what_can_not_work_is_refused_with_a_remedy() {
        let service = |keys: &str| {
            let disk: Disk = format!("a.raw{keys}").parse()?;
            disk.0.service().map(|it| format!("{it:?}"))
        };
        for (keys, remedy) in [
            (",iops=0", "remove it for no limit"),
            (",bandwidth=0M", "remove it for no limit"),
            (",iops=many", "such as `5000`"),
            (",bandwidth=100", "write `100M`"),
            (",on-error=stop", "use `pause-when-full` or"),
            (",on-error=pause,shared=true", "remove `on-error`"),
        ] {
            let error = service(keys).unwrap_err().to_string();
            assert!(error.contains(remedy), "{error}");
        }
        assert!(service(",shared=true").unwrap().contains("policy: Report"));
        assert!(service("").unwrap().contains("policy: PauseWhenFull"));
        let text = "a.raw,iops=5,bandwidth=1M,on-error=report";
        assert_eq!(text.parse::<Disk>().unwrap().to_string(), text);
        for text in ["0", "65", "-1", ""] {
            assert!(text.parse::<IoThreads>().is_err(), "{text}");
        }
        assert_eq!("off".parse(), Ok(IoPoll(Some(Duration::ZERO))));
    }
}
