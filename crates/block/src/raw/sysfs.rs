//! What the kernel says of the block device that a file is, or lies on.

use std::fs;
use std::os::unix::fs::MetadataExt;

use super::RawFile;

impl RawFile {
    pub fn device_number(&self) -> Option<u64> {
        let metadata = self.file.metadata().ok()?;
        Some(match self.is_device {
            true => metadata.rdev(),
            false => metadata.dev(),
        })
    }

    /// One of the device's attributes. A partition has those of its disk that it lacks.
    pub fn device_attribute(&self, name: &str) -> Option<String> {
        let number = self.device_number()?;
        let (major, minor) = (rustix::fs::major(number), rustix::fs::minor(number));
        let read =
            |place| fs::read_to_string(format!("/sys/dev/block/{major}:{minor}/{place}/{name}"));
        read(".").or_else(|_| read("..")).ok()
    }
}
