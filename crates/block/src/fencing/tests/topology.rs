//! Made-up sysfs trees, for the transports that no test machine has.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use crate::FencingError;
use crate::fencing::ioctl::Kind;
use crate::fencing::lvmlockd::check_exclusive;
use crate::fencing::topology::{Device, Reach};

const FC: &str = "pci/host7/rport-7:0-1/target7:0:1/7:0:1:0";
const SAS: &str = "pci/host2/port-2:0/end_device-2:0/target2:0:0/2:0:0:0";
const GROUP: &str = "LVM-gggggggggggggggggggggggggggggggg";

struct Sysfs(TempDir);

impl Sysfs {
    fn new() -> Self {
        let this = Self(TempDir::new().unwrap());
        fs::create_dir(this.0.path().join("block")).unwrap();
        this
    }

    fn write(&self, path: impl AsRef<Path>, text: &str) {
        let path = self.0.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{text}\n")).unwrap();
    }

    fn disk(&self, parent: &str, name: &str, files: &[(&str, &str)]) -> PathBuf {
        let parent = self.0.path().join(parent);
        let disk = parent.join("block").join(name);
        fs::create_dir_all(disk.join("slaves")).unwrap();
        symlink(parent, disk.join("device")).unwrap();
        symlink(&disk, self.0.path().join("block").join(name)).unwrap();
        (files.iter()).for_each(|(file, text)| self.write(disk.join(file), text));
        disk
    }

    fn stack(&self, name: &str, files: &[(&str, &str)], below: &[&Path]) -> PathBuf {
        let disk = self.disk("virtual", name, files);
        for device in below {
            symlink(
                device,
                disk.join("slaves").join(device.file_name().unwrap()),
            )
            .unwrap();
        }
        disk
    }

    fn volume(&self, name: &str, suffix: &str, below: &Path) -> PathBuf {
        let uuid = format!("{GROUP}{name:x<32}{suffix}");
        let files = [("dm/uuid", &*uuid), ("dm/name", &format!("san--1-{name}"))];
        self.stack(name, &files, &[below])
    }

    fn device(&self, directory: &Path) -> Device {
        Device::at(self.0.path(), directory.into(), 0)
    }

    fn verdict(&self, directory: &Path) -> String {
        match self.device(directory).reach {
            Reach::Local => "local".into(),
            Reach::Loop(files) => format!("lock {} files", files.len()),
            Reach::Lun(lun) => format!("reserve {}", lun.what),
            Reach::Shared { what, .. } => format!("refuse {what}"),
        }
    }
}

#[test]
fn each_transport_is_told_from_a_local_disk() {
    let (array, drive) = ("\0\0\x06\x12\x5b\x10", "\0\0\x06\x12\x5b\0");
    let srp = "pci/host9/target9:0:0/9:0:0:0";
    let fabrics = "reserve an NVMe over fabrics namespace";
    for (parent, name, file, text, expected) in [
        (
            "pci/ata1/host0/target0:0:0/0:0:0:0",
            "sda",
            "device/inquiry",
            array,
            "local",
        ),
        ("pci/virtio1", "vda", "size", "8", "local"),
        (FC, "sdb", "size", "8", "reserve a Fibre Channel LUN"),
        (
            "platform/host3/session12/target3:0:0/3:0:0:1",
            "sdb",
            "size",
            "8",
            "reserve an iSCSI LUN",
        ),
        (
            SAS,
            "sdb",
            "device/inquiry",
            array,
            "reserve a SAS array's LUN",
        ),
        (SAS, "sdb", "device/inquiry", drive, "local"),
        (
            srp,
            "sdb",
            "../../../../scsi_host/host9/proc_name",
            "ib_srp",
            "reserve an SRP LUN",
        ),
        (
            "pci/nvme/nvme0",
            "nvme0n1",
            "device/transport",
            "pcie",
            "local",
        ),
        (
            "fabrics/ctl/nvme1",
            "nvme1n1",
            "device/transport",
            "tcp",
            fabrics,
        ),
        (
            "subsystem/nvme-subsys0",
            "nvme0n1",
            "device/nvme0/transport",
            "pcie",
            "local",
        ),
        (
            "subsystem/nvme-subsys1",
            "nvme1n1",
            "device/nvme3/transport",
            "rdma",
            fabrics,
        ),
        ("rbd/0", "rbd0", "size", "8", "refuse an RBD image"),
        ("virtual", "drbd1", "size", "8", "refuse a DRBD device"),
        ("virtual", "nbd0", "size", "8", "refuse an NBD device"),
        ("virtual", "zd16", "size", "8", "local"),
        (
            "virtual",
            "loop0",
            "loop/backing_file",
            "/srv/a.img",
            "lock 1 files",
        ),
    ] {
        let sysfs = Sysfs::new();
        let disk = sysfs.disk(parent, name, &[(file, text)]);
        assert_eq!(sysfs.verdict(&disk), expected, "{parent}");

        // Nothing that is only on a LUN may reserve it.
        let partition = disk.join("part");
        sysfs.write(partition.join("partition"), "1");
        let local = sysfs.disk("pci/virtio9", "vdz", &[]);
        let mirror = sysfs.stack("md0", &[("md/uuid", "1234")], &[&local, &disk]);
        let volume = sysfs.volume("lv", "", &mirror);
        for (device, words) in [
            (partition, "a partition of"),
            (mirror, "a volume on"),
            (volume, "a volume on"),
        ] {
            let expected = match expected.split_once(' ') {
                Some(("reserve" | "refuse", what)) => format!("refuse {words} {what}"),
                _ => expected.into(),
            };
            assert_eq!(sysfs.verdict(&device), expected, "{parent}");
        }
    }
}

#[test]
fn a_lun_has_one_identity_by_every_route_and_a_failed_path_is_named() {
    let sysfs = Sysfs::new();
    let path = |parent: &str, name, state| {
        sysfs.disk(
            parent,
            name,
            &[("device/wwid", "naa.6001"), ("device/state", state)],
        )
    };
    let (up, down) = (
        path(FC, "sdb", "running"),
        path(&FC.replace('7', "8"), "sdc", "blocked"),
    );
    let multipath = sysfs.stack("dm-0", &[("dm/uuid", "mpath-36001")], &[&up, &down]);
    let mapped = sysfs.stack("dm-1", &[("dm/uuid", "part2-mpath-36001")], &[&multipath]);
    sysfs.write(up.join("sdb2/partition"), "2");
    let identity = |device: &Path| sysfs.device(device).identity.unwrap();
    assert_eq!([identity(&up), identity(&multipath)], ["naa.6001"; 2]);
    assert_eq!(
        [identity(&up.join("sdb2")), identity(&mapped)],
        ["naa.6001 part2"; 2]
    );

    assert_eq!(sysfs.verdict(&mapped), "refuse a volume on a multipath LUN");
    let multipath = sysfs.device(&multipath);
    assert_eq!(multipath.failed_path().as_deref(), Some("sdc"));
    assert!(
        matches!(multipath.reach, Reach::Lun(lun) if lun.kind == Kind::Registrants && lun.nexuses.is_none())
    );
}

#[test]
fn without_the_daemon_only_a_type_that_is_never_shared_passes_and_only_in_a_lockspace() {
    for lock_manager in ["none", "dlm", "sanlock"] {
        let sysfs = Sysfs::new();
        let lun = sysfs.disk(FC, "sdb", &[]);
        match lock_manager {
            "dlm" => sysfs.write("kernel/dlm/lvm_san-1/id", "1"),
            "sanlock" => _ = sysfs.volume("lvmlock", "", &lun),
            _ => {}
        }
        let check = |device: &Path| {
            let Reach::Shared { what, volume } = sysfs.device(device).reach else {
                panic!("it is on a LUN");
            };
            check_exclusive(&sysfs.0.path().join("socket"), &volume.unwrap(), &what)
        };
        let thin = sysfs.volume("thin", "", &sysfs.volume("pool", "-tpool", &lun));
        let encrypted = sysfs.stack("dm-9", &[("dm/uuid", "CRYPT-LUKS2-1")], &[&thin]);
        let verdicts = [sysfs.volume("linear", "", &lun), thin, encrypted].map(|it| check(&it));
        let is_right = match lock_manager {
            "none" => verdicts
                .iter()
                .all(|it| matches!(it, Err(FencingError::Unfenced(_)))),
            _ => matches!(verdicts, [Err(FencingError::LockDaemon(_)), Ok(()), Ok(())]),
        };
        assert!(is_right, "{lock_manager}: {verdicts:?}");
    }
}

#[test]
fn a_device_that_is_its_own_slave_ends_the_search() {
    let sysfs = Sysfs::new();
    let device = sysfs.disk("virtual", "dm-0", &[]);
    symlink(&device, device.join("slaves/dm-0")).unwrap();
    assert_eq!(sysfs.verdict(&device), "local");
}
