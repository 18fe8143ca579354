//! `stent prune`, and a fault at each of its writes.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::process::Command;

use stent_testkit::faults::{self, Fault};
use stent_testkit::output;

use super::chains::Bench;
use crate::harness::{Outcome, names_in, unprivileged};

/// Each file below the folder.
fn listing(bench: &Bench) -> BTreeSet<String> {
    let entries = walkdir::WalkDir::new(&bench.series.folder).into_iter();
    BTreeSet::from_iter(entries.map(|it| it.unwrap().path().display().to_string()))
}

#[test]
fn a_dry_run_says_what_the_prune_then_does() {
    let Some(bench) = Bench::new(&["a", "b", "c"], false) else {
        return;
    };
    let before = listing(&bench);
    let planned = bench
        .stent("prune all --keep 2 --json --dry-run")
        .expect(0, &[])
        .json();
    assert_eq!(listing(&bench), before);
    let done = bench
        .stent("prune all --keep 2 --json")
        .expect(0, &[])
        .json();
    assert_eq!(planned["backups"], done["backups"]);
    assert_eq!(done["backups"][0]["merged_into"], "b");
    assert_eq!(names_in(&bench.series.folder), ["b", "c"]);
    bench.stent("prune all --keep 0").expect(2, &[]);
    bench
        .stent("prune all/c --keep 1")
        .refused(2, &["name the folder"]);
}

#[test]
fn root_leaves_a_merged_backup_to_its_owner_and_its_own_backups_are_not_overlooked() {
    if !rustix::process::geteuid().is_root() {
        return stent_testkit::skip("only root can give a file away");
    }
    let Some(bench) = Bench::new(&["a", "b", "c"], false) else {
        return;
    };
    let file = |name| bench.series.folder.join(name);
    fs::set_permissions(file("c"), fs::Permissions::from_mode(0o000)).unwrap();
    if let Some(mut command) = unprivileged(bench.command("prune all --keep 1")) {
        Outcome::of(&mut command, b"").refused(2, &["all/c belongs to root"]);
    }
    chown(file("c/backup.json"), Some(4242), None).unwrap();
    bench.stent("prune all --keep 1").expect(0, &[]);
    let owners = ["c/backup.json", "c/disk0.qcow2"].map(|it| file(it).metadata().unwrap().uid());
    assert_eq!(owners, [4242; 2]);
}

/// `a` and `b` are merged into `c`, which `d` builds on.
fn survives_a_fault_at_each_write(is_encrypted: bool) {
    let Some(bench) = Bench::new(&["a", "b", "c", "d"], is_encrypted) else {
        return;
    };
    let (series, line) = (&bench.series, "prune all --keep 2 --identity key.txt");
    let copy = |from, to: &str| {
        _ = fs::remove_dir_all(bench.root.path().join(to));
        output(
            Command::new("cp")
                .args(["-a", from, to])
                .current_dir(&bench.root),
        );
    };
    // Whatever is still called a backup must be whole, and not only those that are to stay.
    let judge = || {
        let names = names_in(&series.folder).into_iter();
        names
            .filter(|it| !it.starts_with('.'))
            .for_each(|it| series.assert_restores(&it));
        let plain = series.decrypt(&bench.root.path().join("plain"));
        ["c", "d"]
            .iter()
            .for_each(|it| series.assert_recovers(&plain, it));
    };
    copy("all", "fresh");
    bench.stent(line).expect(0, &[]);
    let (finished, mut judged) = (listing(&bench), BTreeSet::new());
    let hit = faults::sweep(|trap| {
        let fault = trap.fault;
        copy("fresh", "all");
        let (output, hit) = trap.run(&bench.command(line));
        println!("{fault:?} at {hit:?}: {output:?}");
        assert!(fault == Fault::Kill || matches!(output.status.code(), Some(0 | 3)));
        // Many faults leave the same files behind.
        let sum = |path: &String| crc32fast::hash(&fs::read(path).unwrap_or_default());
        let names = listing(&bench);
        if judged.insert((Vec::from_iter(names.iter().map(sum)), names)) {
            judge();
            bench.stent(line).expect(0, &[]);
            assert_eq!(listing(&bench), finished);
            series.assert_restores("d");
        }
        hit
    });
    let calls = BTreeSet::from_iter(hit.iter().map(|it| it.call));
    assert!(
        ["write", "sync", "rename", "unlink"]
            .iter()
            .all(|it| calls.contains(it))
    );
}

#[test]
fn a_fault_at_any_write_loses_no_backup_and_the_next_prune_finishes() {
    survives_a_fault_at_each_write(false);
}

mod sweeps {
    #[test]
    #[ignore = "age decrypts the folder after each fault"]
    fn nor_does_any_fault_in_an_encrypted_chain() {
        super::survives_a_fault_at_each_write(true);
    }
}
