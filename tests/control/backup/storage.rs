//! Backups while storage hangs or fails, at either end.

use std::fs::{self, File};
use std::ops::ControlFlow;
use std::path::Path;
use std::process::{Command, Stdio};

use rustix::process::Signal;
use stent::control::api::{Backup, Code};
use stent::control::{Client, ClientError};
use stent_block::{Image, OpenOptions};
use stent_testkit::{Frozen, Volume, in_private_network, output, require_kvm, wait_until};
use tempfile::TempDir;

use crate::harness::{Process, Running, Site, names_in};

const MIB: usize = 1 << 20;
/// Enough to need the scratch file.
const OVERWRITTEN: usize = 24 * MIB;

/// A guest that copies `bytes` from its first disk to its second when it is told to.
fn copier(second: &Path, keys: &str, bytes: usize) -> (Site, Running) {
    let site = Site::new(&format!(
        "[[disk]]\npath = 'a.raw'\n[[disk]]\npath = {second:?}\n{keys}"
    ));
    fs::write(site.file("a.raw"), vec![1; 2 * bytes]).unwrap();
    if second.is_relative() {
        fs::write(site.directory.join(second), vec![2; bytes]).unwrap();
    }
    let cmdline = format!("--cmdline=copy-disks bytes={bytes} wait=true");
    let vm = site.start(&[&cmdline, "--memory=128M"]);
    (site, vm)
}

pub(super) fn copy(vm: &mut Running) {
    vm.console.send("");
    vm.console.until("copied");
}

fn back_up(site: &Site, volume: &Volume) -> Process {
    let mut command = site.command("backup", &[]);
    let command = command.arg(volume.path().join("b")).stderr(Stdio::null());
    Process(command.stdout(Stdio::null()).spawn().unwrap())
}

/// Freezes the destination once the copying has begun, and before the second disk has its turn.
fn freeze_during_a_backup(site: &Site, volume: &Volume) -> (Process, Frozen) {
    let written = |name| {
        let draft = names_in(volume.path()).pop()?;
        let file = volume.path().join(draft).join(name).metadata().ok()?;
        Some(std::os::unix::fs::MetadataExt::blocks(&file))
    };
    for _ in 0..20 {
        let mut backup = back_up(site, volume);
        wait_until(|| written("disk0.raw") > Some(0));
        let frozen = volume.freeze();
        if written("disk1.raw") == Some(0) {
            return (backup, frozen);
        }
        drop(frozen);
        backup.wait();
        fs::remove_dir_all(volume.path().join("b")).unwrap();
    }
    panic!("every backup was quicker than this test");
}

fn with_a_volume(test: impl FnOnce(&Volume, &Site, Running)) {
    in_private_network(|| {
        if let Some(volume) = require_kvm().then(|| Volume::new(256 << 20)).flatten() {
            let (site, vm) = copier("b.raw".as_ref(), "", OVERWRITTEN);
            test(&volume, &site, vm);
        }
    });
}

#[test]
fn the_guest_writes_on_while_the_destination_hangs_and_the_backup_still_shows_the_instant() {
    with_a_volume(|volume, site, mut vm| {
        let (mut backup, frozen) = freeze_during_a_backup(site, volume);
        copy(&mut vm);
        for verb in ["pause", "status", "resume"] {
            site.stent(verb, &[]).expect(0, &[]);
        }
        drop(frozen);
        assert_eq!(backup.wait(), Some(0));
        assert!(fs::read(site.file("b.raw")).unwrap() == [1; OVERWRITTEN]);
        assert!(fs::read(volume.path().join("b/disk1.raw")).unwrap() == [2; OVERWRITTEN]);
        let backup = super::copy_of(&volume.path().join("b"));
        backup.stent("verify", &[]).expect(0, &[]);
    });
}

#[test]
fn a_forced_stop_frees_the_disks_while_the_destination_hangs() {
    with_a_volume(|volume, site, mut vm| {
        let (mut backup, frozen) = freeze_during_a_backup(site, volume);
        let mut stop = Process(site.command("stop", &["--force"]).spawn().unwrap());
        assert_eq!(stop.wait(), Some(0));
        assert_eq!(backup.wait(), Some(6));
        for name in ["a.raw", "b.raw"] {
            Image::open(site.file(name), &OpenOptions::default()).unwrap();
        }
        drop(frozen);
        vm.process.wait();
        site.start(&[])
            .power_off_after(|| names_in(volume.path()).is_empty());
    });
}

#[test]
fn a_backup_to_a_destination_that_hangs_from_the_start_is_called_off_and_cleans_up_later() {
    with_a_volume(|volume, site, mut vm| {
        let frozen = volume.freeze();
        let (client, mut ticks) = (Client::new(&site.directory).unwrap(), 0);
        let (path, (sender, outcome)) = (volume.path().join("b"), std::sync::mpsc::channel());
        std::thread::spawn(move || {
            _ = sender.send(client.backup(&Backup::new(path), |_| {
                ticks += 1;
                match ticks {
                    ..3 => ControlFlow::Continue(()),
                    _ => ControlFlow::Break(()),
                }
            }))
        });
        let outcome = outcome.recv_timeout(std::time::Duration::from_secs(50));
        assert!(
            matches!(outcome, Ok(Err(ClientError::Refused(it))) if it.error == Code::Cancelled)
        );
        copy(&mut vm);
        site.stent("backup", &["elsewhere"]).expect(0, &[]);
        drop(frozen);
        let has_the_thread = || {
            let threads = fs::read_dir(format!("/proc/{}/task", vm.process.id())).unwrap();
            let mut names = threads.flat_map(|it| fs::read_to_string(it?.path().join("comm")));
            names.any(|name| name == "file-work\n")
        };
        wait_until(|| !has_the_thread());
        assert_eq!(names_in(volume.path()), [""; 0]);
    });
}

#[test]
fn what_a_killed_backup_leaves_is_cleared_at_the_next_start() {
    with_a_volume(|volume, site, mut vm| {
        let (_backup, frozen) = freeze_during_a_backup(site, volume);
        vm.process.signal(Signal::KILL);
        drop(frozen);
        vm.process.wait();
        assert!(names_in(volume.path())[0].starts_with(".b.partial-"));
        site.start(&[])
            .power_off_after(|| names_in(volume.path()).is_empty());
    });
}

impl Running {
    #[track_caller]
    fn power_off_after(mut self, condition: impl FnMut() -> bool) {
        wait_until(condition);
        self.power_off();
    }
}

/// Runs `test` with a file system of 8 MiB.
fn with_little_room(test: impl FnOnce(&Path)) {
    in_private_network(|| {
        let place = TempDir::new().unwrap();
        let mount = ["-t", "tmpfs", "-o", "size=8M", "tmpfs"];
        output(Command::new("mount").args(mount).arg(place.path()));
        if require_kvm() {
            test(place.path());
        }
        output(Command::new("umount").arg("--lazy").arg(place.path()));
    });
}

#[test]
fn a_disk_that_has_lost_a_write_is_not_backed_up() {
    with_little_room(|place| {
        let Some(thin) = Volume::within(place, 32 << 20) else {
            return;
        };
        let disk = thin.path().join("b.raw");
        File::create(&disk).unwrap().set_len(12 << 20).unwrap();
        let (site, mut vm) = copier(&disk, "direct = false", 12 * MIB);
        copy(&mut vm);
        // The host's own write-back fails, which the guest has yet to hear of.
        File::open(&disk).unwrap().sync_all().unwrap_err();
        site.stent("backup", &["monday"]).refused(
            3,
            &[
                "no backup was made",
                "lack some of the guest's writes",
                "b.raw",
            ],
        );
        assert_eq!(names_in(site.root.path()), ["run.log", "vm"]);
    });
}

#[test]
fn a_backup_of_a_vm_that_is_paused_for_its_disk_says_so() {
    with_little_room(|place| {
        let disk = place.join("b.raw");
        File::create(&disk).unwrap().set_len(12 << 20).unwrap();
        let (site, mut vm) = copier(&disk, "serial = 'RECORDS'", 12 * MIB);
        vm.console.send("");
        wait_until(|| site.status(0)["state"] == "paused");
        let words = ["the disk RECORDS failed", "lacks the writes"];
        site.stent("backup", &["monday"]).expect(0, &words);
        let manifest = fs::read(site.root.path().join("monday/backup.json")).unwrap();
        stent_testkit::assert_has(manifest, &words);
    });
}
