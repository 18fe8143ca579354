//! Open descriptors that an embedder passes in place of paths.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;

use super::{Cdrom, ConfigBuilder, Disk, Net, NetSettings};
use crate::Error;

/// Only one start gets it. Two VMs on one open file would not see each other's locks.
#[derive(Debug)]
pub(crate) struct Handed<T>(Option<Arc<Mutex<Option<T>>>>);

impl<T> Handed<T> {
    fn new(value: T) -> Self {
        Self(Some(Arc::new(Mutex::new(Some(value)))))
    }

    pub fn was_given(&self) -> bool {
        self.0.is_some()
    }

    /// Gives `None` if the path counts.
    pub fn take(&self) -> Result<Option<T>, Error> {
        let taken = self.0.as_ref().map(|slot| slot.lock().take());
        let message = "an earlier start has used a descriptor of these settings; open it anew";
        taken
            .map(|it| it.ok_or_else(|| Error::config(message)))
            .transpose()
    }
}

impl<T> Default for Handed<T> {
    fn default() -> Self {
        Self(None)
    }
}

impl<T> Clone for Handed<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl Disk {
    /// Like [`Disk::new`], for an image that is open already, perhaps by a process with more rights.
    /// `name` stands for its path: it gives the format and the default serial, and starts the paths
    /// of backing files.
    ///
    /// The first start takes the file, even if it fails. Don't give a duplicate to another VM, as
    /// their locks would be one. Open a block device with `O_EXCL`. A file that this process could
    /// not open for itself bypasses the host's cache only with [`Disk::direct`].
    ///
    /// ```no_run
    /// let file = std::fs::File::options().read(true).write(true).open("/dev/vg0/ehr1")?;
    /// let config = stent::Config::builder().disk(stent::Disk::from_file(file, "ehr1.raw"));
    /// # Ok::<(), std::io::Error>(())
    /// ```
    pub fn from_file(file: File, name: impl Into<PathBuf>) -> Self {
        let mut disk = Self::new(name);
        disk.0.file = Handed::new(file);
        disk
    }
}

impl Cdrom {
    /// Like [`Disk::from_file`].
    pub fn from_file(file: File, name: impl Into<PathBuf>) -> Self {
        let mut cdrom = Self::new(name);
        cdrom.0.file = Handed::new(file);
        cdrom
    }
}

impl Net {
    /// A card on a tap that is open already, with a descriptor for each queue. Each must have
    /// `IFF_TAP`, `IFF_NO_PI` and `IFF_VNET_HDR`. The first start takes them, even if it fails.
    pub fn from_tap(queues: Vec<OwnedFd>, mac: [u8; 6]) -> Self {
        Self(NetSettings {
            mac: Some(stent_devices::virtio::net::MacAddress(mac)),
            open_tap: Handed::new(queues),
            ..NetSettings::default()
        })
    }
}

impl ConfigBuilder {
    /// Like [`ConfigBuilder::kernel`], for a file that is open already. Messages call it `name`.
    /// The first start takes it, even if it fails.
    pub fn kernel_file(self, file: File, name: impl Into<PathBuf>) -> Self {
        let mut this = self.kernel(name);
        this.0.kernel_file = Handed::new(file);
        this
    }

    /// Like [`ConfigBuilder::kernel_file`], for the initial RAM disk.
    pub fn initrd_file(self, file: File, name: impl Into<PathBuf>) -> Self {
        let mut this = self.initrd(name);
        this.0.initrd_file = Handed::new(file);
        this
    }
}
