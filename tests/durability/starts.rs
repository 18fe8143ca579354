//! Starts that would spoil a saved guest, or make two of one.

use std::fs;

use stent_testkit::{in_private_network, ip, names_in};

use crate::harness::{Site, WORKLOAD};

const UUID: &str = "uuid = '5b0c7e0a-93f1-4d62-8a44-6d1e2f3c4b5a'";

#[test]
fn a_plain_start_after_a_save_resumes_once() {
    let Some(site) = Site::new("") else { return };
    let mut vm = site.start(WORKLOAD);
    site.expect("save a a/snapshot", 0, &[]);
    vm.expect(0, &[]);
    // The snapshot travels with its directory.
    site.shell("rm -r b; mv a b");
    let mut vm = site.resume("b");
    site.check(&mut vm);
    site.cut_power("b", vm);
    site.cut_power("b", site.boot("b"));
}

#[test]
fn a_save_that_cannot_be_resumed_must_be_discarded_by_name() {
    let Some(site) = Site::new("") else { return };
    let mut vm = site.start(WORKLOAD);
    site.expect("save a other --keep-running", 0, &[]);
    site.expect("save a snapshot", 0, &[]);
    vm.expect(0, &[]);
    site.shell("mv snapshot moved");
    site.expect("run a", 2, &["was saved", "--restore", "--discard-save"]);
    site.shell("mv other snapshot");
    site.expect("run a", 2, &["replaced by another snapshot"]);
    site.cut_power("a", site.boot("a --discard-save"));
    site.cut_power("a", site.boot("a"));
}

#[test]
fn the_copy_that_a_guest_has_left_starts_only_when_it_is_taken_over() {
    let Some(site) = Site::new("") else { return };
    let mut source = site.start(WORKLOAD);
    let destination = site.await_guest("b --incoming in.sock");
    site.expect("migrate a in.sock", 0, &[]);
    source.expect(0, &[]);
    site.status_of(&destination, "b");
    site.cut_power("b", destination);
    site.expect("run a", 2, &["has migrated away", "--take-over"]);
    site.cut_power("b", site.boot("b"));
    site.cut_power("a", site.boot("a --take-over"));
    site.cut_power("a", site.boot("a"));
}

#[test]
fn version_1_of_a_directory_tells_of_a_save_or_a_migration_in_its_record() {
    let record = include_str!("../control/fixtures/last-run-v1.json");
    for (reason, flag) in [("saved", "--discard-save"), ("migrated", "--take-over")] {
        let Some(site) = Site::new("") else { return };
        let mut record: serde_json::Value = serde_json::from_str(record).unwrap();
        record["status"]["end"]["reason"] = reason.into();
        fs::write(site.path("a/last-run.json"), record.to_string()).unwrap();
        site.expect("run a", 2, &[flag]);
        assert_eq!(names_in(&site.path("a")), ["last-run.json", "vm.toml"]);
        site.boot(&format!("a {flag}"));
    }
}

#[test]
fn a_copy_does_not_start_beside_its_original() {
    in_private_network(|| {
        ip("link add br0 type bridge");
        let card = "[[net]]\nbridge = 'br0'\nmac = '52:54:00:12:34:56'";
        for (settings, words) in [
            (UUID, ["UUID 5b0c", "`uuid`"]),
            (card, ["52:54:00:12", "`mac`"]),
        ] {
            let Some(site) = Site::new(settings) else {
                return;
            };
            site.shell("cp disk.img copy.img");
            site.use_disk("b", &site.path("copy.img"), "");
            let mut original = site.boot("a");
            site.expect("run b", 5, &words);
            original.kill();
            site.boot("b");
        }
    });
}

#[test]
fn a_guests_identity_goes_with_it_through_a_migration() {
    in_private_network(|| {
        let Some(site) = Site::new(UUID) else { return };
        site.shell("cp -a a copy; cp disk.img copy.img");
        site.use_disk("copy", &site.path("copy.img"), "");
        let mut source = site.start(WORKLOAD);
        let mut destination = site.await_guest("b --incoming in.sock");
        site.expect("migrate a in.sock", 0, &[]);
        source.expect(0, &[]);
        site.check(&mut destination);
        site.expect("run copy", 5, &["UUID 5b0c"]);
    });
}
