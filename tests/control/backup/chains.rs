//! `stent restore` and `stent verify` on chains.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::process::Command;

use stent_backup::testing::{KEY, Series, recipients};
use stent_testkit::{faults, require_kvm, require_program};
use tempfile::TempDir;

use super::restore::expect_refusal;
use super::{copy_of, settings_of};
use crate::harness::{Outcome, STENT, Site, assert_has, names_in};

/// A working directory with `key.txt`, and the backups `all/a`, `all/b` and so on in one chain.
pub struct Bench {
    pub root: TempDir,
    pub series: Series,
}

impl Bench {
    pub fn new(names: &[&str], is_encrypted: bool) -> Option<Self> {
        require_program("qemu-img", "qemu-utils").and(require_program("age", "age"))?;
        let root = TempDir::new().unwrap();
        fs::create_dir(root.path().join("all")).unwrap();
        fs::write(root.path().join("key.txt"), KEY).unwrap();
        let mut series = Series::new(&root.path().join("all"), &[(1 << 20) + 512]);
        series.recipients = is_encrypted.then(recipients);
        let mut base = None;
        for (round, name) in (0..).zip(names) {
            // Each grows the disk, writes over the last one's data, and erases that of the one before.
            series.disks[0].size += round * 512;
            for (cluster, byte) in [(16, 1), (round, 0), (round + 1, 200), (round + 2, 201)] {
                series.disks[0].set(cluster, if cluster == 0 { 199 } else { byte });
            }
            series.take(name, base.replace(name));
        }
        Some(Self { root, series })
    }

    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(STENT);
        command.args(line.split(' ')).current_dir(&self.root);
        command
    }

    pub fn stent(&self, line: &str) -> Outcome {
        Outcome::of(&mut self.command(line), b"")
    }

    fn site(self, name: &str) -> Site {
        let directory = self.root.path().join(name);
        let root = self.root;
        Site { root, directory }
    }
}

#[test]
fn any_point_is_restored_whole_with_its_holes() {
    let Some(bench) = Bench::new(&["a", "b", "c"], false) else {
        return;
    };
    for name in ["a", "b", "c"] {
        let made = bench.stent(&format!("restore all/{name} {name} --json"));
        assert_eq!(made.expect(0, &[]).json()["disks"][0]["serial"], "D0");
        let vm = bench.root.path().join(name);
        assert_eq!(names_in(&vm), ["disk0.raw", "tpm", "vm.toml"]);
        bench.series.taken[name]["D0"].assert_is(&vm.join("disk0.raw"));
        assert!(vm.join("disk0.raw").metadata().unwrap().blocks() < 512);
    }
    bench
        .stent("restore all/c a")
        .refused(2, &["already holds a VM"]);
    bench
        .stent("restore all/b b.qcow2 --disk D0")
        .expect(0, &[]);
    bench.series.taken["b"]["D0"].assert_is(&bench.root.path().join("b.qcow2"));
    bench
        .stent("restore all/c b.qcow2 --disk D0")
        .refused(2, &["exists"]);
    bench
        .stent("restore all/c x.raw --disk D7")
        .refused(2, &["(D0)"]);
    let found = bench.stent("verify all/c --json").expect(0, &[]).json();
    assert_eq!(found["bases"], serde_json::json!(["b", "a"]));
    assert_eq!(found["files"][4]["file"], "../a/disk0.raw");
}

#[test]
fn damage_to_a_base_is_found_even_where_it_is_hidden_and_nothing_is_left() {
    let Some(bench) = Bench::new(&["a", "b", "c"], false) else {
        return;
    };
    let file = File::options()
        .write(true)
        .open(bench.series.folder.join("a/disk0.raw"));
    file.unwrap().write_all_at(b"rot", 2 << 16).unwrap();
    let found = bench.stent("verify all/c").expect(2, &[]);
    assert_has(found.output, &["../a/disk0.raw does not match"]);
    for line in ["restore all/c new/vm", "restore all/c new.raw --disk D0"] {
        bench
            .stent(line)
            .refused(2, &["a/disk0.raw does not match"]);
    }
    fs::remove_dir_all(bench.series.folder.join("a")).unwrap();
    assert_has(
        bench.stent("verify all/c").expect(2, &[]).output,
        &["a, which is missing"],
    );
    bench
        .stent("restore all/c vm")
        .refused(2, &["a, which is missing"]);
    assert_eq!(names_in(bench.root.path()), ["all", "key.txt"]);
}

#[test]
fn a_disk_is_replaced_whole_or_not_at_all_and_never_under_the_old_generation() {
    let Some(bench) = Bench::new(&["a", "b"], false) else {
        return;
    };
    let vm = bench.root.path().join("vm");
    let settings = format!(
        "uuid = '{}'\n[[disk]]\npath = 'd.raw'\nserial = 'D0'\n",
        bench.series.vm
    );
    faults::sweep(|trap| {
        _ = fs::remove_dir_all(&vm);
        fs::create_dir(&vm).unwrap();
        fs::write(vm.join("vm.toml"), &settings).unwrap();
        fs::write(vm.join("d.raw"), [7; 512]).unwrap();
        let (output, hit) = trap.run(&bench.command("restore all/b vm --disk D0"));
        if output.status.success() || fs::read(vm.join("d.raw")).unwrap() != [7; 512] {
            bench.series.taken["b"]["D0"].assert_is(&vm.join("d.raw"));
            assert_has(fs::read(vm.join("vm.toml")).unwrap(), &["generation-id"]);
        }
        assert!(hit.is_some() || output.status.success(), "{output:?}");
        hit
    });
    fs::write(vm.join("vm.toml"), settings.replace("0001'", "0002'")).unwrap();
    bench
        .stent("restore all/a vm --disk D0")
        .refused(2, &["of another VM"]);
}

#[test]
fn a_restored_vm_runs_and_a_replaced_disk_is_backed_up_in_full() {
    if !require_kvm() {
        return;
    }
    let site = Site::new("[[disk]]\npath = 'd.qcow2'\nserial = 'D0'\n");
    let stent = |line: &str| {
        let mut command = Command::new(STENT);
        Outcome::of(command.args(line.split(' ')).current_dir(&site.root), b"")
    };
    stent("disk create vm/d.qcow2 1M").expect(0, &[]);
    stent("backup vm a").expect(0, &[]);
    stent("backup vm b --base a").expect(0, &[]);
    let mut vm = site.start(&[]);
    stent("restore b vm --disk D0").refused(5, &[]);
    vm.power_off();
    stent("checkpoint create vm one").expect(0, &[]);
    stent("restore b vm --disk D0").refused(2, &["has checkpoints"]);
    stent("checkpoint delete vm one").expect(0, &[]);
    stent("restore b vm --disk D0").expect(0, &[]);
    stent("backup vm c --base b").expect(0, &[]);
    assert!(site.root.path().join("c/disk0.raw").exists());
    site.start(&[]).power_off();

    stent("restore b new").expect(0, &[]);
    let [new, b] = ["new", "b"].map(|it| copy_of(&site.root.path().join(it)));
    assert_ne!(
        settings_of(&new)["generation-id"],
        settings_of(&b)["generation-id"]
    );
    new.start(&[]).power_off();
    // What a merge leaves is a full backup like any other.
    fs::remove_dir_all(site.root.path().join("c")).unwrap();
    stent("prune . --keep 1").expect(0, &[]);
    copy_of(&site.root.path().join("b")).start(&[]).power_off();
}

#[test]
fn only_a_full_backup_that_no_other_needs_starts_in_place() {
    for (name, words) in [("all/a", "is the base of b"), ("all/b", "is an increment")] {
        let Some(bench) = Bench::new(&["a", "b"], false) else {
            return;
        };
        expect_refusal(&bench.site(name), &[], &[words, "stent restore"]);
    }
    let bench = Bench::new(&["a"], true).unwrap();
    expect_refusal(
        &bench.site("all/a"),
        &[],
        &["is encrypted", "stent restore"],
    );
}

#[test]
fn backups_of_each_version_are_restored() {
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/control/fixtures");
    for (version, name, expected) in [
        (
            "backup-v1",
            "",
            fs::read(fixtures.join("backup-v1/disk0.raw")).unwrap(),
        ),
        (
            "backup-v2",
            "",
            fs::read(fixtures.join("backup-v2/disk0.raw")).unwrap(),
        ),
        ("backup-v3", "/tuesday", vec![b't'; 4096]),
    ] {
        let copy = copy_of(&fixtures.join(version));
        for line in [
            format!("verify copy{name}"),
            format!("restore copy{name} vm"),
        ] {
            let mut command = Command::new(STENT);
            command.args(line.split(' '));
            Outcome::of(command.current_dir(&copy.root), b"").expect(0, &[]);
        }
        assert_eq!(
            fs::read(copy.root.path().join("vm/disk0.raw")).unwrap(),
            expected
        );
    }
}
