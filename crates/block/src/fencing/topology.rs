//! What a block device is made of, and who else can reach it, as far as sysfs shows.

use std::collections::BTreeSet;
use std::fs;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use super::ioctl::Kind;
use crate::SECTOR_SIZE;

/// Devices that other hosts reach and that have no reservations, by how their names start.
const NETWORK_DEVICES: [(&str, &str); 6] = [
    ("rbd", "an RBD image"),
    ("drbd", "a DRBD device"),
    ("nbd", "an NBD device"),
    ("rnbd", "an RNBD device"),
    ("etherd!", "an ATA over Ethernet device"),
    ("scini", "a PowerFlex volume"),
];
/// No real stack is this deep.
const MAX_DEPTH: u32 = 16;
/// The sectors of a file that a loop device without a limit may reach.
pub(super) const ALL_SECTORS: u64 = 1 << 55;

#[derive(Debug)]
pub(super) struct Device {
    pub name: String,
    directory: PathBuf,
    pub reach: Reach,
    /// The same on every host, and by every path.
    pub identity: Option<String>,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Reach {
    Local,
    /// A whole LUN or namespace.
    Lun(Lun),
    /// A loop device, or something on some.
    Loop(Vec<LoopFile>),
    /// Other hosts reach it, and it can't be reserved.
    Shared {
        what: String,
        volume: Option<Volume>,
    },
}

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Lun {
    pub what: &'static str,
    pub kind: Kind,
    /// The initiator's and the target's names on each path, if all are known.
    pub nexuses: Option<String>,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) struct LoopFile {
    pub path: PathBuf,
    pub part: Part,
}

/// How much of a backing file a device takes.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Part {
    Sectors(Range<u64>),
    /// The volume with this name.
    Volume(String),
}

/// A logical volume.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Volume {
    pub group: String,
    pub name: String,
    /// Without its hyphens.
    pub uuid: String,
    /// This host has joined its group's lockspace.
    pub has_lockspace: bool,
    /// It is of a type that lvmlockd activates on one host only.
    pub is_never_shared: bool,
}

fn text(path: impl AsRef<Path>) -> Option<String> {
    let bytes = fs::read(path).ok()?;
    let words = String::from_utf8_lossy(&bytes);
    let words = Vec::from_iter(words.split_whitespace()).join(" ");
    (!words.is_empty()).then_some(words)
}

fn number(path: impl AsRef<Path>) -> Option<u64> {
    text(path)?.parse().ok()
}

fn name_of(directory: &Path) -> &str {
    (directory.file_name().and_then(|name| name.to_str())).unwrap_or_default()
}

fn entries(directory: impl AsRef<Path>) -> Vec<PathBuf> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let mut paths = Vec::from_iter(entries.filter_map(|it| it.path().canonicalize().ok()));
    paths.sort();
    paths
}

fn backing_file(device: &Path) -> Option<PathBuf> {
    let line = fs::read(device.join("loop/backing_file")).ok()?;
    Some(std::ffi::OsStr::from_bytes(line.strip_suffix(b"\n")?).into())
}

/// How many loop devices have this backing file.
pub(super) fn loops_over(sysfs: &Path, file: &Path) -> usize {
    let is_over = |device: &&PathBuf| backing_file(device).is_some_and(|it| it == file);
    entries(sysfs.join("block")).iter().filter(is_over).count()
}

impl Device {
    pub fn find(sysfs: &Path, number: u64) -> Option<Self> {
        Self::numbered(sysfs, number, 0)
    }

    fn numbered(sysfs: &Path, number: u64, depth: u32) -> Option<Self> {
        let (major, minor) = (rustix::fs::major(number), rustix::fs::minor(number));
        let link = sysfs.join(format!("dev/block/{major}:{minor}"));
        Some(Self::at(sysfs, link.canonicalize().ok()?, depth))
    }

    pub fn at(sysfs: &Path, directory: PathBuf, depth: u32) -> Self {
        let mut this = Self {
            name: name_of(&directory).into(),
            directory,
            reach: Reach::Local,
            identity: None,
        };
        if depth < MAX_DEPTH {
            (this.reach, this.identity) = this.examine(sysfs, depth + 1);
        }
        this
    }

    fn path(&self, name: &str) -> PathBuf {
        self.directory.join(name)
    }

    fn examine(&self, sysfs: &Path, depth: u32) -> (Reach, Option<String>) {
        if let (Some(partition), Some(parent)) =
            (number(self.path("partition")), self.directory.parent())
        {
            let disk = Self::at(sysfs, parent.into(), depth);
            let identity = disk.identity.map(|it| format!("{it} part{partition}"));
            return (self.partition_of(disk.reach), identity);
        }
        let is_named = |start| self.name.starts_with(start);
        if let Some((_, what)) = NETWORK_DEVICES.iter().find(|(start, _)| is_named(start)) {
            let image = text(self.path("device/image_id"));
            return (shared(*what), image.map(|id| format!("rbd.{id}")));
        }
        if let Some(path) = backing_file(&self.directory) {
            return (self.loop_over(sysfs, path, depth), None);
        }
        let below = entries(self.path("slaves")).into_iter();
        let below = Vec::from_iter(below.map(|directory| Self::at(sysfs, directory, depth)));
        let uuid = text(self.path("dm/uuid")).or_else(|| text(self.path("md/uuid")));
        match uuid {
            Some(uuid) if uuid.starts_with("mpath-") => self.multipath(below),
            _ if !below.is_empty() => self.volume_on(sysfs, below, uuid),
            _ => {
                let wwid = text(self.path("wwid")).or_else(|| text(self.path("device/wwid")));
                let lun = self.nvme().or_else(|| self.scsi());
                (lun.map_or(Reach::Local, Reach::Lun), wwid)
            }
        }
    }

    fn partition_of(&self, disk: Reach) -> Reach {
        match disk {
            Reach::Local => Reach::Local,
            Reach::Loop(mut files) => {
                let [start, size] = ["start", "size"].map(|it| number(self.path(it)).unwrap_or(0));
                for file in &mut files {
                    match &mut file.part {
                        Part::Sectors(all) => *all = all.start + start..all.start + start + size,
                        Part::Volume(name) => *name += &format!(" {start}"),
                    }
                }
                Reach::Loop(files)
            }
            Reach::Lun(Lun { what, .. }) => shared(format!("a partition of {what}")),
            Reach::Shared { what, volume } => Reach::Shared {
                what: format!("a partition of {what}"),
                volume,
            },
        }
    }

    fn loop_over(&self, sysfs: &Path, path: PathBuf, depth: u32) -> Reach {
        let device = path
            .metadata()
            .ok()
            .filter(|it| it.file_type().is_block_device());
        let device = device.and_then(|it| Self::numbered(sysfs, it.rdev(), depth));
        if let Some(what) = device.as_ref().and_then(Self::shared_as) {
            return shared(format!("a loop device on {what}"));
        }
        let [offset, limit] = ["loop/offset", "loop/sizelimit"].map(|it| number(self.path(it)));
        let offset = offset.unwrap_or(0);
        let end = limit.filter(|&limit| limit != 0);
        let end = end.map(|limit| offset.saturating_add(limit).div_ceil(SECTOR_SIZE));
        let part = Part::Sectors(offset / SECTOR_SIZE..end.unwrap_or(ALL_SECTORS));
        Reach::Loop(vec![LoopFile { path, part }])
    }

    fn shared_as(&self) -> Option<&str> {
        match &self.reach {
            Reach::Lun(lun) => Some(lun.what),
            Reach::Shared { what, .. } => Some(what),
            Reach::Local | Reach::Loop(_) => None,
        }
    }

    fn multipath(&self, paths: Vec<Self>) -> (Reach, Option<String>) {
        let nexus = |path: &Self| match &path.reach {
            Reach::Lun(lun) => lun.nexuses.clone(),
            _ => None,
        };
        let nexuses: Option<BTreeSet<_>> = paths.iter().map(nexus).collect();
        let is_nvme = paths.first().is_some_and(|it| it.name.starts_with("nvme"));
        let lun = Lun {
            what: "a multipath LUN",
            kind: if is_nvme {
                Kind::Holder
            } else {
                Kind::Registrants
            },
            nexuses: nexuses.filter(|it| !it.is_empty()).map(String::from_iter),
        };
        (
            Reach::Lun(lun),
            paths.into_iter().find_map(|it| it.identity),
        )
    }

    /// Device-mapper, md, bcache and their like. None is known to take a whole LUN.
    fn volume_on(
        &self,
        sysfs: &Path,
        below: Vec<Self>,
        uuid: Option<String>,
    ) -> (Reach, Option<String>) {
        let identity = match (uuid.as_deref(), &below[..]) {
            (Some(uuid), _) if uuid.starts_with("LVM-") || self.path("md").exists() => {
                Some(uuid.into())
            }
            // From kpartx.
            (Some(uuid), [disk]) if uuid.starts_with("part") => {
                let part = uuid.split('-').next().unwrap_or_default();
                disk.identity.as_ref().map(|it| format!("{it} {part}"))
            }
            _ => None,
        };
        if let Some(what) = below.iter().find_map(Self::shared_as) {
            let what = format!("a volume on {}", what.trim_start_matches("a volume on "));
            let volume = self.logical_volume(sysfs, &below).or_else(|| {
                // What lies on one volume alone, as encryption does, is as exclusive as that.
                match <[Self; 1]>::try_from(below).ok()?.map(|it| it.reach) {
                    [Reach::Shared { volume, .. }] => volume,
                    _ => None,
                }
            });
            return (Reach::Shared { what, volume }, identity);
        }
        let name = uuid.or_else(|| text(self.path("dm/name")));
        let name = name.unwrap_or_else(|| self.name.clone());
        let mut files: Vec<LoopFile> = Vec::new();
        for device in below {
            if let Reach::Loop(more) = device.reach {
                let part = || Part::Volume(name.clone());
                files.extend(more.into_iter().map(|it| LoopFile { part: part(), ..it }));
            }
        }
        // A thin pool's data and metadata may be on one file, whose locks would clash.
        files.sort_by(|a, b| a.path.cmp(&b.path));
        files.dedup();
        let is_local = files.is_empty();
        (
            if is_local {
                Reach::Local
            } else {
                Reach::Loop(files)
            },
            identity,
        )
    }

    fn logical_volume(&self, sysfs: &Path, below: &[Self]) -> Option<Volume> {
        let uuid = text(self.path("dm/uuid"))?;
        let (group_uuid, uuid) = uuid.strip_prefix("LVM-")?.split_at_checked(32)?;
        // One hyphen parts the two names, in which each is doubled.
        let both = text(self.path("dm/name"))?.replace("--", "/");
        let (group, name) = both.split_once('-')?;
        let [group, name] = [group, name].map(|name| name.replace('/', "-"));
        let has = |device: &Path, file: &str, test: &dyn Fn(String) -> bool| {
            text(device.join(file)).is_some_and(test)
        };
        // sanlock keeps its leases in a hidden volume.
        let is_lock_volume = |device: &PathBuf| {
            has(device, "dm/name", &|it| it.ends_with("-lvmlock"))
                && has(device, "dm/uuid", &|it| it.contains(group_uuid))
        };
        let is_thin_pool_or_raid_image = |device: &Self| {
            has(&device.directory, "dm/uuid", &|it| it.ends_with("-tpool"))
                || has(&device.directory, "dm/name", &|it| it.contains("_rimage_"))
        };
        Some(Volume {
            has_lockspace: sysfs.join(format!("kernel/dlm/lvm_{group}")).exists()
                || entries(sysfs.join("block")).iter().any(is_lock_volume),
            is_never_shared: below.iter().any(is_thin_pool_or_raid_image),
            uuid: uuid.get(..32)?.into(),
            group,
            name,
        })
    }

    /// A namespace's parent is its controller or, with native multipath, a subsystem of several.
    fn nvme(&self) -> Option<Lun> {
        let parent = self.name.starts_with("nvme").then(|| self.path("device"))?;
        let is_remote = |it: &PathBuf| text(it.join("transport")).is_some_and(|it| it != "pcie");
        let controller = [parent.clone()]
            .into_iter()
            .chain(entries(&parent))
            .find(is_remote)?;
        let names = ["hostnqn", "hostid"].map(|it| text(controller.join(it)));
        Some(Lun {
            what: "an NVMe over fabrics namespace",
            kind: Kind::Holder,
            nexuses: names.into_iter().collect(),
        })
    }

    /// A SCSI device's ancestors are named after its transport.
    fn scsi(&self) -> Option<Lun> {
        let device = self.path("device").canonicalize().ok()?;
        let ancestor = |start: &str| {
            let is_it = |it: &&Path| {
                let rest = name_of(it).strip_prefix(start);
                rest.is_some_and(|rest| rest.starts_with(|it: char| it.is_ascii_digit()))
            };
            device.ancestors().find(is_it)
        };
        let attribute = |start: &str, class: &str, name: &str| {
            let ancestor = ancestor(start)?;
            text(ancestor.join(class).join(name_of(ancestor)).join(name))
        };
        // A disk in a server has no target port groups, and an array's LUN does (SPC, TPGS).
        let has_port_groups = || {
            let inquiry = fs::read(device.join("inquiry")).unwrap_or_default();
            inquiry.get(5).is_some_and(|byte| byte & 0x30 != 0)
        };
        let (what, names) = if ancestor("session").is_some() {
            let names = ["initiatorname", "targetname", "tpgt"];
            let names = names.map(|name| attribute("session", "iscsi_session", name));
            let connections = entries(ancestor("session")?);
            let address = |it: &PathBuf| {
                text(
                    it.join("iscsi_connection")
                        .join(name_of(it))
                        .join("persistent_address"),
                )
            };
            let portal = connections.iter().find_map(address);
            ("an iSCSI LUN", names.into_iter().chain([portal]).collect())
        } else if ancestor("rport-").is_some() {
            let initiator = attribute("host", "fc_host", "port_name");
            let target = attribute("rport-", "fc_remote_ports", "port_name");
            ("a Fibre Channel LUN", vec![initiator, target])
        } else if attribute("host", "scsi_host", "proc_name").is_some_and(|it| it == "ib_srp") {
            let names = ["sgid", "dgid"].map(|name| attribute("host", "scsi_host", name));
            ("an SRP LUN", names.to_vec())
        } else if ancestor("end_device-").is_some() && has_port_groups() {
            let initiator = attribute("host", "scsi_host", "host_sas_address");
            let target = text(device.join("sas_address"));
            ("a SAS array's LUN", vec![initiator, target])
        } else {
            return None;
        };
        Some(Lun {
            what,
            kind: Kind::Holder,
            nexuses: names.into_iter().collect(),
        })
    }

    /// A multipath device's path that takes no commands now.
    pub fn failed_path(&self) -> Option<String> {
        let is_down = |path: &PathBuf| {
            text(path.join("device/state")).is_some_and(|it| it != "running" && it != "live")
        };
        let failed = entries(self.path("slaves")).into_iter().find(is_down)?;
        Some(name_of(&failed).into())
    }
}

fn shared(what: impl Into<String>) -> Reach {
    Reach::Shared {
        what: what.into(),
        volume: None,
    }
}
