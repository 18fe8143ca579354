//! Runs the manual's main recipes as they are written, and checks what they do.

mod host;
mod manual;
mod syntax;

use std::fs;

use serde_json::Value;
use stent_testkit::{assert_has, require_program, wait_until};

use crate::host::{DISK, Guest, Host};
use crate::manual::recipe;

fn patterned() -> Vec<u8> {
    (0..1 << 20).map(|at: u32| (at % 251) as u8).collect()
}

#[test]
fn a_backup_is_verified_and_restored() {
    let tools = require_program("age", "age").and(require_program("qemu-img", "qemu-utils"));
    let Some((host, mut original)) = tools.and_then(|_| Host::start(Guest::Idle)) else {
        return;
    };
    fs::write(host.path(DISK), patterned()).unwrap();
    for step in recipe::<3>("Back up a VM") {
        host.paste(&step);
    }
    let [decrypt, convert] = recipe("Recover a disk without stent");
    let [make_key, encrypt, restore_with_key] = recipe("Encrypt backups");
    let [prune] = recipe("Remove old backups");
    for step in [make_key, encrypt, prune, restore_with_key, decrypt, convert] {
        host.paste(&step);
    }
    assert!(host.read("ehr1-decrypted/disk0.raw") == patterned());
    assert!(host.read("disk0.raw") == patterned());
    assert!(host.path("backups/secret/disk0.qcow2").exists());

    let [stop, copy, run] = recipe("Restore a backup");
    host.paste(&stop);
    assert_eq!(original.shell.wait(), Some(0));
    fs::remove_file(host.path(DISK)).unwrap();
    host.paste(&copy);
    let mut restored = host.open(&run);
    restored.console.until("ready");
    host.wait_for("ehr1-restored", &mut restored);
    assert!(host.read("ehr1-restored/disk0.raw") == patterned());
}

#[test]
fn a_product_pulls_a_backup_and_one_disk_is_restored() {
    let tools = require_program("nbdcopy", "libnbd-bin");
    let Some((host, mut vm)) = tools.and_then(|_| Host::start(Guest::Idle)) else {
        return;
    };
    fs::write(host.path("ehr1/data.raw"), patterned()).unwrap();
    host.paste("stent disk add ehr1 ehr1/data.raw,serial=DATA");
    let [serve, read, end, serve_again] = recipe("Let a backup product pull over NBD");
    for step in [&serve, &read, &end] {
        host.paste(step);
    }
    assert!(host.read("pulled.raw") == patterned());
    let id = stent::LastBackup::read(host.path("ehr1"))
        .unwrap()
        .unwrap()
        .id;
    assert_has(
        host.paste(&serve_again.replace("ID", &id)),
        &["1048576", "clean"],
    );
    host.paste(&end);

    host.paste("mkdir backups; stent backup ehr1 backups/tuesday; stent stop ehr1");
    vm.shell.wait();
    fs::write(host.path("ehr1/data.raw"), vec![0; 1 << 20]).unwrap();
    let [restore] = recipe("Restore one disk");
    host.paste(&restore);
    assert!(host.read("ehr1/data.raw") == patterned());
    host.paste("qemu-img compare data.qcow2 pulled.raw");
}

#[test]
fn a_backup_goes_on_in_the_background() {
    let Some((host, _vm)) = Host::start(Guest::Idle) else {
        return;
    };
    fs::write(host.path(DISK), patterned()).unwrap();
    for step in recipe::<2>("Run long work in the background") {
        host.paste(&step);
    }
    host.paste("stent verify backups/tuesday");
    assert!(host.read("backups/tuesday/disk0.raw") == patterned());
}

#[test]
fn a_saved_guest_resumes() {
    let Some((host, mut vm)) = Host::start(Guest::Writer) else {
        return;
    };
    let before = vm.writes();
    let [save, run] = recipe("Save and resume a guest");
    host.paste(&save);
    assert_eq!(vm.shell.wait(), Some(0));
    assert!(host.open(&run).writes() > before);
}

#[test]
fn a_checkpoint_undoes_later_writes_more_than_once() {
    let Some((host, mut vm)) = Host::start(Guest::Writer) else {
        return;
    };
    let before = vm.writes();
    let [take] = recipe("Take a checkpoint");
    // This guest can go on only with its memory.
    let listed = host.paste(&take.replace("before-upgrade", "before-upgrade --memory"));
    assert_has(listed, &["before-upgrade"]);
    let disk_then = host.read(DISK);

    let [put_back, run] = recipe("Go back to a checkpoint");
    for _ in 0..2 {
        // The guest fails if its memory and its disk are from different times.
        assert!(vm.writes() > before);
        host.paste(&put_back);
        vm.shell.wait();
        assert!(host.read(DISK) == disk_then);
        vm = host.open(&run);
        host.wait_for("ehr1", &mut vm);
    }
    let [delete] = recipe("Delete a checkpoint");
    host.paste(&delete);
    wait_until(|| host.read(DISK) != disk_then);
    assert!(vm.writes() > before);
}

#[test]
fn a_guest_migrates_on_one_host() {
    let Some((host, mut source)) = Host::start(Guest::Writer) else {
        return;
    };
    let before = source.writes();
    let [listen, migrate] = recipe("Migrate on one host");
    let mut destination = host.open(&listen);
    wait_until(|| host.path("ehr1/incoming.sock").exists());
    host.paste(&migrate);
    assert_eq!(source.shell.wait(), Some(0));
    assert!(destination.writes() > before);
    host.wait_for("ehr1", &mut destination);
}

#[test]
fn the_certificates_are_those_that_a_migration_needs() {
    if require_program("openssl", "openssl").is_none() {
        return;
    }
    let Some(host) = Host::new(Guest::Idle) else {
        return;
    };
    for step in recipe::<2>("Make certificates") {
        host.paste(&step);
    }
    for name in ["host1", "host2"] {
        stent::Credentials::load(host.path(name)).unwrap();
        let verify = format!("openssl verify -CAfile ca.pem -verify_hostname {name}");
        host.paste(&format!("{verify} {name}/cert.pem"));
    }
}

#[test]
fn a_disk_is_added_grown_moved_and_removed() {
    let Some((host, _vm)) = Host::start(Guest::Idle) else {
        return;
    };
    let size_in_gib = || {
        let list = host.json("stent disk list ehr1 --json");
        let mut drives = list["drives"].as_array().unwrap().iter();
        let logs = drives.find(|drive| drive["serial"] == "logs")?;
        Some(logs["size_bytes"].as_u64().unwrap() >> 30)
    };
    let is_saved = || {
        String::from_utf8(host.read("ehr1/vm.toml"))
            .unwrap()
            .contains("logs.")
    };
    let [create, add] = recipe("Add a disk");
    host.paste(&create);
    assert_has(host.paste(&add), &["logs"]);
    assert_eq!((size_in_gib(), is_saved()), (Some(100), true));

    let [grow] = recipe("Grow a disk");
    host.paste(&grow);
    assert_eq!(size_in_gib(), Some(150));

    let [move_it] = recipe("Move a disk");
    host.paste(&move_it);
    assert!(is_saved() && !host.path("ehr1/logs.raw").exists());

    let [remove] = recipe("Remove a disk");
    host.paste(&remove);
    assert_eq!((size_in_gib(), is_saved()), (None, false));
    let image = host.json("stent disk info ehr1/logs.qcow2 --json");
    assert_eq!(image["size"], 150u64 << 30);
}

#[test]
fn an_image_is_converted() {
    if require_program("qemu-img", "qemu-utils").is_none() {
        return;
    }
    let Some(host) = Host::new(Guest::Idle) else {
        return;
    };
    fs::write(host.path(DISK), patterned()).unwrap();
    host.paste(&format!("qemu-img convert -f raw -O vmdk {DISK} old.vmdk"));
    let [convert] = recipe("Convert an image");
    host.paste(&convert);
    assert!(host.read("system.raw") == patterned());
}

#[test]
fn curl_reads_the_status_backs_up_and_stops() {
    if require_program("curl", "curl").is_none() {
        return;
    }
    let Some((host, mut vm)) = Host::start(Guest::Idle) else {
        return;
    };
    let [status, back_up, stop] = recipe("Call the HTTP API");
    assert_eq!(host.json(&status)["state"], "running");

    let lines = host.paste(&back_up);
    let last: Value = serde_json::from_str(lines.lines().last().unwrap()).unwrap();
    assert_eq!(last["result"]["disks"], 1, "{lines}");
    host.paste("stent verify tuesday");

    host.paste(&stop);
    assert_eq!(vm.shell.wait(), Some(0));
}
