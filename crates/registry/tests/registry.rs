//! Entries from both sides, in directories of the tests' own.

use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::thread;
use std::time::Duration;

use stent_registry::{Registration, Snapshot, Survey, VERSION, latency_bucket, survey};

/// Above the largest pid that Linux gives.
const NO_SUCH_PID: u32 = 5_000_000;

fn register(directory: &Path, name: &str) -> std::io::Result<Registration> {
    let mut snapshot = Snapshot {
        version: VERSION,
        ..Snapshot::default()
    };
    snapshot.description.name = name.into();
    Registration::new(directory, move || snapshot.clone())
}

fn ask(directory: &Path) -> Survey {
    survey(&[directory.into()], Duration::from_secs(60))
}

fn files(directory: &Path) -> usize {
    fs::read_dir(directory).unwrap().count()
}

#[test]
fn a_host_full_of_vms_is_found_privately_and_leaves_nothing() {
    let parent = tempfile::tempdir().unwrap();
    let directory = parent.path().join("stent");
    let names = Vec::from_iter((0..320).map(|number| format!("vm{number:03}")));
    let all = Vec::from_iter(names.iter().map(|name| register(&directory, name).unwrap()));

    let twice = [directory.clone(), directory.join("../stent")];
    let found = survey(&twice, Duration::from_secs(60)).running;
    let mut seen = Vec::from_iter(found.iter().map(|vm| vm.snapshot.description.name.clone()));
    seen.sort();
    assert_eq!(seen, names);
    assert!(found.iter().all(|vm| vm.snapshot.pid == std::process::id()));
    let mode = |path: &Path| fs::metadata(path).unwrap().mode() & 0o777;
    assert_eq!((mode(&directory), mode(&found[0].entry)), (0o700, 0o600));
    drop(all);
    assert_eq!(files(&directory), 0);
}

#[test]
fn a_killed_vms_entry_goes_at_the_next_survey_or_start() {
    let directory = tempfile::tempdir().unwrap();
    let directory = directory.path();
    let leave = |name: &str| drop(UnixListener::bind(directory.join(name)).unwrap());
    leave("vnc.sock");
    fs::write(directory.join("1-notes.vm"), "").unwrap();

    // Its pid has been given to another process.
    leave("1-0.vm");
    let found = ask(directory);
    assert_eq!((found.running.len(), found.silent.len()), (0, 0));
    assert_eq!(files(directory), 2);

    leave(&format!("{NO_SUCH_PID}-0.vm"));
    register(directory, "next").unwrap().sweep();
    assert_eq!(files(directory), 2);
}

#[test]
fn a_directory_that_others_could_change_is_refused() {
    let parent = tempfile::tempdir().unwrap();
    let (open, link) = (parent.path().join("open"), parent.path().join("link"));
    fs::create_dir(&open).unwrap();
    symlink(&open, &link).unwrap();
    let refusal = |directory| register(directory, "vm").err().unwrap().to_string();
    assert_eq!(refusal(&link), "it is a symbolic link");
    fs::set_permissions(&open, Permissions::from_mode(0o777)).unwrap();
    assert_eq!(refusal(&open), "other users may write to it");
    assert_eq!(files(&open), 0);
}

#[test]
fn a_suspended_vm_is_reported_and_kept() {
    let directory = tempfile::tempdir().unwrap();
    let _never_accepts = UnixListener::bind(directory.path().join("7-0.vm")).unwrap();
    let found = survey(&[directory.path().into()], Duration::from_millis(20));
    assert_eq!(found.silent[0].pid, 7);
    assert!(found.silent[0].reason.contains("does not answer"));
    assert_eq!(files(directory.path()), 1);
}

#[test]
fn other_releases_are_understood_or_named() {
    let hear = |answer: Vec<u8>| {
        let directory = tempfile::tempdir().unwrap();
        let listener = UnixListener::bind(directory.path().join("7-0.vm")).unwrap();
        thread::spawn(move || listener.accept().unwrap().0.write_all(&answer));
        let found = ask(directory.path());
        match found.silent.first() {
            Some(silent) => silent.reason.clone(),
            None => found.running[0].snapshot.description.name.clone(),
        }
    };
    for (answer, expected) in [
        (r#"{"version":1,"new":[],"description":{"name":"a"}}"#, "a"),
        (
            r#"{"version":2,"vcpus":"changed"}"#,
            "it answers in version 2",
        ),
        (r#"{"version":1,"vcpus":["#, "its answer is not a snapshot"),
    ] {
        assert!(hear(answer.into()).starts_with(expected), "{answer}");
    }
    assert_eq!(hear(vec![b' '; 9 << 20]), "its answer is too long");
}

#[test]
fn latencies_fall_under_their_buckets_bounds() {
    let buckets = [0, 1, 2, 3, 4, 1023, 1024, u64::MAX].map(Duration::from_micros);
    assert_eq!(buckets.map(latency_bucket), [0, 1, 2, 2, 3, 10, 11, 25]);
}
