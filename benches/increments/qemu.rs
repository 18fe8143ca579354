//! QEMU, with a dirty bitmap for increments, and fleecing for full backups.

use std::fs::{self, File};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};
use stent_guests::Qemu;
use stent_testkit::output;

use crate::qemus::Installed;
use crate::qmp::Monitor;
use crate::scene::{DISK, Disk, GRANULE, KERNEL, Vmm};

pub fn command(installed: &Installed, directory: &Path, disk: Disk) -> Command {
    let mut qemu = installed.command();
    let direct = if disk.direct { "on" } else { "off" };
    let file = format!("file,node-name=disk,aio=io_uring,cache.direct={direct},filename={DISK}");
    Qemu::configure(&mut qemu, KERNEL.as_ref(), "")
        .args([
            "-name",
            "qemu,debug-threads=on",
            "-object",
            "iothread,id=io",
        ])
        .args([
            "-blockdev",
            &file,
            "-qmp",
            "unix:qmp.sock,server=on,wait=off",
        ])
        .args(["-device", "virtio-scsi-pci,iothread=io,disable-legacy=on"])
        .args(["-device", "scsi-hd,drive=disk,id=hd"])
        .current_dir(directory);
    qemu
}

pub struct Peer {
    monitor: Monitor,
    directory: PathBuf,
    size: u64,
}

impl Peer {
    pub fn new(directory: &Path, disk: Disk) -> Self {
        Self {
            monitor: Monitor::new(UnixStream::connect(directory.join("qmp.sock")).unwrap()),
            directory: directory.into(),
            size: disk.size,
        }
    }

    /// An empty, sparse file in the page cache, which is the quickest that QEMU can write to.
    fn add_raw(&mut self, name: &str) {
        let file = File::create(self.directory.join(name)).unwrap();
        file.set_len(self.size).unwrap();
        self.add(json!({ "driver": "file", "node-name": name, "filename": name }));
    }

    fn add(&mut self, node: Value) {
        self.monitor.execute("blockdev-add", node);
    }

    fn remove(&mut self, name: &str) {
        self.monitor
            .execute("blockdev-del", json!({ "node-name": name }));
    }

    fn attach(&mut self, node: &str) {
        let setting = json!({ "path": "hd", "property": "drive", "value": node });
        self.monitor.execute("qom-set", setting);
    }

    /// Closing the target flushes it.
    fn finish_job(&mut self) {
        let end = self
            .monitor
            .read_until(|it| it["event"] == "BLOCK_JOB_COMPLETED");
        assert!(end["data"].get("error").is_none(), "{end}");
        self.monitor.read_until(|it| it["data"]["status"] == "null");
        self.remove("target");
    }
}

impl Vmm for Peer {
    fn track(&mut self) {
        let bitmap = json!({ "node": "disk", "name": "changes", "granularity": GRANULE });
        self.monitor.execute("block-dirty-bitmap-add", bitmap);
    }

    fn increment(&mut self) -> PathBuf {
        let path = self.directory.join("increment.qcow2");
        let create = ["create", "-f", "qcow2"];
        output(
            Command::new("qemu-img")
                .args(create)
                .arg(&path)
                .arg(self.size.to_string()),
        );
        let file = json!({ "driver": "file", "filename": path });
        self.add(json!({ "driver": "qcow2", "node-name": "target", "file": file }));
        let job = json!({
            "job-id": "job", "device": "disk", "target": "target", "sync": "incremental", "bitmap": "changes",
        });
        self.monitor.execute("blockdev-backup", job);
        self.finish_job();
        path
    }

    fn begin_backup(&mut self, rate: Option<u64>) {
        self.add_raw("fleece");
        self.add_raw("target");
        self.add(json!({
            "driver": "copy-before-write", "node-name": "filter", "file": "disk", "target": "fleece",
            "on-cbw-error": "break-snapshot",
        }));
        self.attach("filter");
        self.add(json!({ "driver": "snapshot-access", "node-name": "instant", "file": "filter" }));
        let job = json!({
            "job-id": "job", "device": "instant", "target": "target", "sync": "full", "speed": rate.unwrap_or(0),
            // Its default of 64 workers would fill the disk's queue ahead of the guest.
            "x-perf": { "max-workers": 2, "max-chunk": 1 << 20 },
        });
        self.monitor.execute("blockdev-backup", job);
    }

    fn end_backup(&mut self) {
        self.finish_job();
        self.remove("instant");
        self.attach("disk");
        self.remove("filter");
        self.remove("fleece");
        for name in ["fleece", "target"] {
            fs::remove_file(self.directory.join(name)).unwrap();
        }
    }
}
