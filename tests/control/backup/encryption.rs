//! Verifying, restoring and pruning encrypted backups.

use std::fs;
use std::process::Command;

use stent_backup::Recipients;
use stent_backup::testing::recipients;
use stent_testkit::output;

use super::chains::Bench;
use crate::harness::{assert_has, names_in};

/// Makes `other.txt`, and gives its public key.
fn other_key(bench: &Bench) -> String {
    let keygen = |flag| {
        output(
            Command::new("age-keygen")
                .args([flag, "other.txt"])
                .current_dir(&bench.root),
        )
    };
    keygen("-o");
    keygen("-y").trim().into()
}

#[test]
fn it_is_checked_without_a_key_and_restored_only_with_the_right_one() {
    let Some(bench) = Bench::new(&["a", "b"], true) else {
        return;
    };
    for entry in walkdir::WalkDir::new(&bench.series.folder)
        .into_iter()
        .flatten()
    {
        let is_secret = entry.file_type().is_file() && entry.file_name() != "backup.json";
        assert!(!is_secret || stent_backup::is_encrypted(&fs::read(entry.path()).unwrap()));
    }
    let decrypted = |line| bench.stent(line).expect(0, &[]).json()["decrypted"].clone();
    assert_eq!(decrypted("verify all/b --json"), false);
    assert_eq!(decrypted("verify all/b --json --identity key.txt"), true);
    other_key(&bench);
    bench
        .stent("restore all/b vm")
        .refused(2, &["is encrypted", "--identity"]);
    for verb in ["verify all/b", "restore all/b vm"] {
        (bench.stent(&format!("{verb} --identity other.txt")))
            .refused(2, &["not encrypted to any key"]);
    }
    bench
        .stent("restore all/b vm --identity key.txt")
        .expect(0, &[]);
    let vm = bench.root.path().join("vm");
    bench.series.taken["b"]["D0"].assert_is(&vm.join("disk0.raw"));
    assert_eq!(
        fs::read(vm.join("tpm/tpm2-00.permall")).unwrap(),
        b"the TPM's secrets"
    );
}

#[test]
fn a_merge_needs_the_key_and_encrypts_only_to_recipients_that_the_user_names() {
    let Some(mut bench) = Bench::new(&[], true) else {
        return;
    };
    let other = other_key(&bench);
    bench.series.recipients = Recipients::parse([&other, &recipients().keys()[0]]).ok();
    for (name, base) in [("a", None), ("b", None), ("c", Some("b"))] {
        bench.series.disks[0].set(0, name.as_bytes()[0]);
        bench.series.take(name, base);
    }
    let prune = |flags: &str, words: &str, left: &[&str]| {
        let pruned = bench.stent(&format!("prune all --keep 1{flags}"));
        assert_has(pruned.expect(0, &[]).output, &[words]);
        assert_eq!(names_in(&bench.series.folder), left);
    };
    prune("", "only `--identity` can merge it", &["b", "c"]);
    prune(" --identity key.txt", &other, &["b", "c"]);
    prune(
        &format!(" --identity key.txt --encrypt-to {other}"),
        "b into c",
        &["c"],
    );
    bench.series.assert_restores("c");
    bench
        .stent("verify all/c --identity other.txt")
        .expect(0, &[]);
}
