//! Open descriptors that an embedder passes in place of paths.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use super::{Cdrom, ConfigBuilder, Disk, Net, NetSpec, SerialSpec, Spec};
use crate::Error;

/// Stands in a spec for an entry of [`Descriptors`]. It is unique in the process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct DescriptorId(u64);

/// Clones share their slots, so only one start gets a file or a tap. Two VMs on one open file would
/// not see each other's locks.
#[derive(Clone, Debug, Default)]
pub(crate) struct Descriptors(BTreeMap<DescriptorId, Slot>);

#[derive(Clone, Debug)]
enum Slot {
    Once(Arc<Mutex<Option<Vec<OwnedFd>>>>),
    Streams(Streams),
}

/// The descriptors that a serial port is connected to. They may block.
#[derive(Clone, Debug)]
pub(crate) struct Streams {
    pub input: Option<Arc<OwnedFd>>,
    pub output: Arc<OwnedFd>,
    /// The output is a file that we opened for appending.
    pub is_log: bool,
}

impl Descriptors {
    /// Takes a file. Without an id, the path counts.
    pub fn file(&self, id: Option<DescriptorId>) -> Result<Option<File>, Error> {
        Ok(self
            .tap(id)?
            .and_then(|mut only| only.pop())
            .map(File::from))
    }

    /// Takes a tap's queues. Without an id, the name counts.
    pub fn tap(&self, id: Option<DescriptorId>) -> Result<Option<Vec<OwnedFd>>, Error> {
        let take = |id| match self.0.get(&id) {
            Some(Slot::Once(slot)) => slot.lock().take().ok_or_else(used),
            _ => Err(used()),
        };
        id.map(take).transpose()
    }

    /// Every start may have these, and they stay open while any clone has them.
    pub fn streams(&self, id: DescriptorId) -> Result<Streams, Error> {
        match self.0.get(&id) {
            Some(Slot::Streams(streams)) => Ok(streams.clone()),
            _ => Err(used()),
        }
    }

    pub(super) fn merge(&mut self, other: Self) {
        self.0.extend(other.0);
    }

    pub(super) fn only(&self, ids: impl IntoIterator<Item = Option<DescriptorId>>) -> Self {
        let entry = |id: Option<DescriptorId>| Some((id?, self.0.get(&id?)?.clone()));
        Self(ids.into_iter().filter_map(entry).collect())
    }

    pub(super) fn add_streams(&mut self, streams: Streams) -> DescriptorId {
        self.insert(Slot::Streams(streams))
    }

    fn add(&mut self, descriptors: Vec<OwnedFd>) -> Option<DescriptorId> {
        Some(self.insert(Slot::Once(Arc::new(Mutex::new(Some(descriptors))))))
    }

    fn insert(&mut self, slot: Slot) -> DescriptorId {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let id = DescriptorId(NEXT.fetch_add(1, Ordering::Relaxed));
        self.0.insert(id, slot);
        id
    }
}

fn used() -> Error {
    Error::config("an earlier start has used a descriptor of these settings; open it anew")
}

impl Spec {
    pub(super) fn descriptor_ids(&self) -> impl Iterator<Item = Option<DescriptorId>> {
        let streams = match self.serial {
            SerialSpec::Streams(id) => Some(id),
            _ => None,
        };
        [self.kernel_file, self.initrd_file, streams]
            .into_iter()
            .chain(self.disks.iter().map(|disk| disk.file))
            .chain(self.cdroms.iter().map(|cdrom| cdrom.file))
            .chain(self.nets.iter().map(|net| net.open_tap))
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
        disk.0.file = disk.1.add(vec![file.into()]);
        disk
    }
}

impl Cdrom {
    /// Like [`Disk::from_file`].
    pub fn from_file(file: File, name: impl Into<PathBuf>) -> Self {
        let mut cdrom = Self::new(name);
        cdrom.0.file = cdrom.1.add(vec![file.into()]);
        cdrom
    }
}

impl Net {
    /// A card on a tap that is open already, with a descriptor for each queue. Each must have
    /// `IFF_TAP`, `IFF_NO_PI` and `IFF_VNET_HDR`. The first start takes them, even if it fails.
    pub fn from_tap(queues: Vec<OwnedFd>, mac: [u8; 6]) -> Self {
        let mut descriptors = Descriptors::default();
        let spec = NetSpec {
            mac: Some(stent_devices::virtio::net::MacAddress(mac)),
            open_tap: descriptors.add(queues),
            ..NetSpec::default()
        };
        Self(spec, descriptors)
    }
}

impl ConfigBuilder {
    /// Like [`ConfigBuilder::kernel`], for a file that is open already. Messages call it `name`.
    /// The first start takes it, even if it fails.
    pub fn kernel_file(self, file: File, name: impl Into<PathBuf>) -> Self {
        let mut this = self.kernel(name);
        this.0.spec.kernel_file = this.0.descriptors.add(vec![file.into()]);
        this
    }

    /// Like [`ConfigBuilder::kernel_file`], for the initial RAM disk.
    pub fn initrd_file(self, file: File, name: impl Into<PathBuf>) -> Self {
        let mut this = self.initrd(name);
        this.0.spec.initrd_file = this.0.descriptors.add(vec![file.into()]);
        this
    }
}
