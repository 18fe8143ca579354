//! `stent backup`, without an agent. The lab has one.

mod chains;
mod encryption;
mod export;
mod increments;
mod prune;
mod restore;
mod settings;
mod stopped;
mod storage;

use std::fs;
use std::ops::ControlFlow;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use stent::control::api::{Backup, Code};
use stent::control::{Client, ClientError};
use stent_testkit::{output, require_kvm, require_program, wait_until};
use tempfile::TempDir;

use crate::harness::{Site, assert_has, json, names_in};

const SETTINGS: &str = "tpm = true\nagent = true\n\
    [[disk]]\npath = 'a.img'\nformat = 'raw'\n[[disk]]\npath = 'b.raw'\nbus = 'sata'\nserial = 'LOG'\n";

/// Restores a backup as the manual says to.
fn copy_of(backup: &Path) -> Site {
    let root = TempDir::new().unwrap();
    let directory = root.path().join("copy");
    let mut cp = Command::new("cp");
    output(
        cp.args(["-a", "--sparse=always"])
            .arg(backup)
            .arg(&directory),
    );
    Site { root, directory }
}

/// Backs up the VM, which must be running, and restores that.
fn backup_of(site: &Site) -> Site {
    site.stent("backup", &["monday"]).expect(0, &[]);
    copy_of(&site.root.path().join("monday"))
}

fn settings_of(site: &Site) -> toml::Table {
    let text = fs::read_to_string(site.file("vm.toml")).unwrap();
    text.parse().unwrap()
}

#[test]
fn a_backup_is_a_private_vm_directory_that_runs() {
    if !require_kvm() || require_program("swtpm", "swtpm").is_none() {
        return;
    }
    let site = Site::new(SETTINGS);
    fs::write(site.file("a.img"), [1; 4096]).unwrap();
    fs::write(site.file("b.raw"), [2; 8192]).unwrap();
    let mut vm = site.start(&[]);
    let got = site.stent("backup", &["monday", "--json"]);
    let got = got
        .expect(0, &["not frozen: no guest agent is running"])
        .json();
    assert_eq!(
        (&got["consistency"], &got["bytes"]),
        (&"crash".into(), &12288.into())
    );
    site.stent("backup", &["monday"])
        .refused(2, &["exists", "name a new directory"]);
    site.stent("backup", &["no/such"])
        .refused(2, &["create its parent"]);
    site.stent("backup", &["x", "--freeze=required"])
        .refused(4, &["qemu-guest-agent"]);
    site.stent_in("agent", "addresses")
        .refused(4, &["qemu-guest-agent"]);
    let tpm = fs::read(site.file("tpm/tpm2-00.permall")).unwrap();
    vm.power_off();

    let backup = Site {
        directory: site.root.path().join("monday"),
        root: site.root,
    };
    assert_eq!(names_in(backup.root.path()), ["monday", "run.log", "vm"]);
    let names = ["backup.json", "disk0.raw", "disk1.raw", "tpm", "vm.toml"];
    assert_eq!(names_in(&backup.directory), names);
    for name in names.iter().chain(&["."]) {
        assert_eq!(
            fs::metadata(backup.file(name))
                .unwrap()
                .permissions()
                .mode()
                & 0o77,
            0
        );
    }
    assert_eq!(fs::read(backup.file("disk1.raw")).unwrap(), [2; 8192]);
    assert_eq!(fs::read(backup.file("tpm/tpm2-00.permall")).unwrap(), tpm);
    let manifest = json(&fs::read(backup.file("backup.json")).unwrap());
    assert_eq!(manifest["version"], 3);
    let serial = manifest["disks"][0]["serial"].to_string();
    assert_has(
        fs::read(backup.file("vm.toml")).unwrap(),
        &[&serial, "generation-id"],
    );
    backup.start(&[]).power_off();
}

#[test]
fn a_client_sees_progress_and_calls_the_work_off() {
    if !require_kvm() {
        return;
    }
    let site = Site::new("[[disk]]\npath = 'a.raw'\n");
    fs::write(site.file("a.raw"), vec![1; 32 << 20]).unwrap();
    let mut vm = site.start(&[]);
    let (client, mut steps) = (Client::new(&site.directory).unwrap(), Vec::new());
    let backup = site.root.path().join("b");
    wait_until(|| {
        let outcome = client.backup(&Backup::new(&backup), |progress| {
            steps.push(progress.step);
            ControlFlow::Break(())
        });
        match outcome {
            Err(ClientError::Refused(it)) if it.error == Code::Cancelled => true,
            // The work may end before this thread has had its turn.
            outcome => {
                outcome.unwrap();
                fs::remove_dir_all(&backup).unwrap();
                false
            }
        }
    });
    assert!(["opening files", "freezing"].contains(&&*steps[0]));
    assert_eq!(names_in(site.root.path()), ["run.log", "vm"]);
    vm.power_off();
}
