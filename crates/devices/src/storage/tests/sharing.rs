//! Several VMs on one disk. The rules of reservations themselves are tested in `stent-scsi`.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{env, fs, thread};

use rustix::thread::{SecureComputingMode, set_secure_computing_mode};
use stent_testkit::wait_until;

use super::*;
use crate::storage::{Refusal, Sense, Sharer, Sharing, SharingError};

const REGISTER: u8 = 0;
const RESERVE: u8 = 1;
const PREEMPT_AND_ABORT: u8 = 5;
const REGISTRANTS_ONLY: u8 = 5;
const CONFLICT: Reply = Err(Refusal::Conflict);
const LEDGER: &str = "reservations";

fn sharer(name: &str) -> Sharer<'_> {
    Sharer {
        name,
        boot: "first boot",
        is_incoming: false,
        serial: None,
        new_serial: name,
    }
}

fn try_join(
    image: &Path,
    ledger: &str,
    sharer: Sharer<'_>,
) -> Result<(Image, Sharing), SharingError> {
    let options = OpenOptions {
        shared: true,
        ..OpenOptions::default()
    };
    let mut file = File::options();
    let file = file.read(true).write(true).create(true).truncate(false);
    let file = file.open(image.with_file_name(ledger)).unwrap();
    let image = Image::open(image, &options).unwrap();
    Sharing::join(&image, file, sharer).map(|sharing| (image, sharing))
}

fn unit((image, sharing): (Image, Sharing)) -> Unit {
    let serial = sharing.serial();
    let options = DiskOptions {
        sharing: Some(sharing),
        ..DiskOptions::default()
    };
    Unit::disk_with(image, serial, options)
}

impl Site {
    fn join(&self, sharer: Sharer<'_>) -> Result<(Image, Sharing), SharingError> {
        try_join(&self.path(), LEDGER, sharer)
    }

    fn vm(&self, name: &str) -> Unit {
        unit(self.join(sharer(name)).unwrap())
    }

    fn ledger(&self) -> PathBuf {
        self.0.path().join(LEDGER)
    }

    /// Two registered VMs, with the keys 1 and 2. The first holds the disk for registrants.
    fn cluster(&self, persist: bool) -> (Unit, Unit) {
        let (first, second) = (self.vm("first"), self.vm("second"));
        assert_eq!(out(&first, REGISTER, 0, 1, persist), GOOD);
        assert_eq!(out(&second, REGISTER, 0, 2, persist), GOOD);
        assert_eq!(out(&first, RESERVE, 1, 0, false), GOOD);
        (first, second)
    }
}

fn out(unit: &Unit, action: u8, key: u8, other_key: u8, persist: bool) -> Reply {
    let mut list = [0; 24];
    (list[7], list[15], list[20]) = (key, other_key, persist.into());
    send(
        unit,
        &[0x5f, action, REGISTRANTS_ONLY, 0, 0, 0, 0, 0, 24],
        &list,
    )
}

fn keys(unit: &Unit) -> Vec<u8> {
    let reply = run(unit, &[0x5e, 0, 0, 0, 0, 0, 0, 1, 0]).unwrap();
    reply[8..].chunks(8).map(|key| key[7]).collect()
}

#[test]
fn preempt_and_abort_answers_only_after_the_victims_writes_have_ended() {
    let site = Site::new();
    let (victim, winner) = site.cluster(false);
    let (write, has_ended) = (begin_write(&victim), AtomicBool::new(false));
    thread::scope(|scope| {
        scope.spawn(|| {
            assert_eq!(out(&winner, PREEMPT_AND_ABORT, 2, 1, false), GOOD);
            assert!(has_ended.load(Ordering::SeqCst));
        });
        wait_until(|| keys(&winner) == [2]);
        assert_eq!(
            run(&victim, WRITE),
            Err(Sense::REGISTRATIONS_PREEMPTED.into())
        );
        assert_eq!((run(&victim, WRITE), run(&victim, READ)), (CONFLICT, GOOD));
        has_ended.store(true, Ordering::SeqCst);
        drop(write);
    });
}

#[test]
fn a_fence_that_runs_out_of_time_keeps_the_disk_busy_until_it_is_complete() {
    let site = Site::new();
    let (victim, _) = site.cluster(false);
    let (image, sharing) = site.join(sharer("second")).unwrap();
    let winner = unit((image, sharing.with_patience(Duration::ZERO)));
    let write = begin_write(&victim);
    assert_eq!(
        out(&winner, PREEMPT_AND_ABORT, 2, 1, false),
        Err(Refusal::Busy)
    );
    assert_eq!(run(&winner, WRITE), Err(Refusal::Busy));
    drop(write);
    assert_eq!((run(&winner, WRITE), keys(&winner)), (GOOD, vec![2]));
}

/// The test runs again as the victim, in a process that any system call but `read` and `write` kills.
#[test]
fn commands_make_no_system_call_and_a_killed_vm_holds_up_no_fence() {
    const IMAGE: &str = "STENT_TEST_SHARED_IMAGE";
    const IN_FLIGHT: &str = "a write is in flight";
    if let Some(image) = env::var_os(IMAGE) {
        let (image, sharing) = try_join(image.as_ref(), LEDGER, sharer("first")).unwrap();
        let victim = unit((image, sharing.with_lease(Duration::MAX)));
        let (mut input, mut output) = (io::stdin(), io::stdout());
        set_secure_computing_mode(SecureComputingMode::Strict).unwrap();
        assert!([READ, WRITE].iter().all(|cdb| run(&victim, cdb) == GOOD));
        let _write = begin_write(&victim);
        writeln!(output, "\n{IN_FLIGHT}").unwrap();
        _ = input.read(&mut [0]);
        return;
    }
    let site = Site::new();
    let (_, winner) = site.cluster(false);
    let mut child = Command::new(env::current_exe().unwrap());
    child.args(["--exact", thread::current().name().unwrap(), "--nocapture"]);
    child.env(IMAGE, site.path());
    let mut child = child
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap() == IN_FLIGHT));

    let is_killed = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            assert_eq!(out(&winner, PREEMPT_AND_ABORT, 2, 1, false), GOOD);
            assert!(is_killed.load(Ordering::SeqCst));
        });
        wait_until(|| keys(&winner) == [2]);
        is_killed.store(true, Ordering::SeqCst);
        child.kill().unwrap();
    });
    child.wait().unwrap();
    assert_eq!(run(&site.vm("first"), WRITE), CONFLICT);
}

#[test]
fn reservations_outlast_every_vm_and_with_aptpl_the_host() {
    for persist in [false, true] {
        let site = Site::new();
        drop(site.cluster(persist));
        let [stranger, holder] = ["stranger", "first"].map(|name| site.vm(name));
        assert_eq!(
            (run(&stranger, WRITE), run(&holder, WRITE)),
            (CONFLICT, GOOD)
        );
        assert_eq!([stranger.serial(), holder.serial()], ["first"; 2]);
        drop((stranger, holder));

        let boot = "second boot";
        let stranger = unit(
            site.join(Sharer {
                boot,
                ..sharer("stranger")
            })
            .unwrap(),
        );
        assert_eq!(run(&stranger, WRITE), if persist { CONFLICT } else { GOOD });
        assert_eq!(stranger.serial(), "first");
    }
}

#[test]
fn a_vm_that_migrates_stays_the_same_initiator() {
    let site = Site::new();
    let (source, other) = site.cluster(false);
    let incoming = Sharer {
        is_incoming: true,
        ..sharer("first")
    };
    let destination = unit(site.join(incoming).unwrap());
    assert_eq!(run(&destination, WRITE), GOOD);
    let state = source.save();
    // News from between the save and the restore is not lost.
    assert_eq!(out(&other, PREEMPT_AND_ABORT, 2, 1, false), GOOD);
    destination.restore(state);
    let attention = run(&destination, TEST_UNIT_READY);
    assert_eq!(attention, Err(Sense::REGISTRATIONS_PREEMPTED.into()));
}

#[test]
fn any_vms_reset_breaks_a_scsi_2_reservation() {
    let site = Site::new();
    let (holder, other) = (site.vm("first"), site.vm("second"));
    assert_eq!((run(&holder, &[0x16]), run(&other, READ)), (GOOD, CONFLICT));
    other.reset_by_initiator();
    for unit in [&holder, &other] {
        assert_eq!(run(unit, READ), Err(Sense::UNIT_WAS_RESET.into()));
        assert_eq!(run(unit, READ), GOOD);
    }
}

#[test]
fn vms_that_would_not_see_each_others_reservations_are_refused() {
    let site = Site::new();
    let _first = site.vm("first");
    let (boot, serial) = ("another host", Some("other"));
    for (ledger, sharer, remedy) in [
        (LEDGER, sharer("first"), "a `uuid` of its own"),
        (
            LEDGER,
            Sharer {
                serial,
                ..sharer("b")
            },
            "know it as `first`",
        ),
        (
            LEDGER,
            Sharer {
                boot,
                ..sharer("b")
            },
            "on one host",
        ),
        ("elsewhere", sharer("b"), "the same `reservations`"),
    ] {
        let error = try_join(&site.path(), ledger, sharer).unwrap_err();
        assert!(error.to_string().contains(remedy), "{error}");
    }
    site.vm("second");
}

#[test]
fn a_change_that_was_cut_short_leaves_the_old_reservations() {
    let site = Site::new();
    drop(site.cluster(true));
    // Three changes have been made, so the next would go to the even record.
    let file = File::options().write(true).open(site.ledger()).unwrap();
    file.write_all_at(&[0xff; 100], 8 << 10).unwrap();
    assert_eq!(keys(&site.vm("first")), [1, 2]);
}

#[test]
fn a_wrong_or_damaged_file_is_refused_and_left_alone() {
    let site = Site::new();
    drop(site.cluster(true));
    let good = fs::read(site.ledger()).unwrap();
    let with = |at: usize, byte| {
        let mut bytes = good.clone();
        bytes[at] = byte;
        bytes
    };
    for (bytes, cause) in [
        (b"my notes".to_vec(), "not a reservations file"),
        (vec![0; 1 << 20], "not a reservations file"),
        (with(20, 2), "version 2"),
        (good[..5000].to_vec(), "damaged"),
        (with((40 << 10) + 30, b'?'), "damaged"),
        (with((40 << 10) + 11, 0xff), "damaged"),
    ] {
        fs::write(site.ledger(), &bytes).unwrap();
        let error = site.join(sharer("first")).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
        assert!(fs::read(site.ledger()).unwrap() == bytes);
    }
}

#[test]
fn a_file_of_version_1_still_opens() {
    let site = Site::new();
    fs::write(site.ledger(), include_bytes!("fixtures/reservations-v1")).unwrap();
    let [stranger, holder] = ["stranger", "first"].map(|name| site.vm(name));
    assert_eq!((keys(&holder), holder.serial()), (vec![1, 2], "first"));
    assert_eq!(
        (run(&stranger, WRITE), run(&holder, WRITE)),
        (CONFLICT, GOOD)
    );
}

const FAILURE: Reply = Err(Refusal::Check(Sense::INTERNAL_FAILURE));

/// A copy of the file from before the winner preempted a victim, which has been idle since.
fn fenced(site: &Site) -> (Vec<u8>, Unit, Unit) {
    let (victim, winner) = site.cluster(true);
    assert_eq!(run(&victim, WRITE), GOOD);
    let older = fs::read(site.ledger()).unwrap();
    assert_eq!(out(&winner, PREEMPT_AND_ABORT, 2, 1, true), GOOD);
    (older, victim, winner)
}

fn assert_cannot_join(site: &Site, words: &str) {
    let error = site.join(sharer("third")).unwrap_err();
    assert!(error.to_string().contains(words), "{error}");
}

#[test]
fn a_truncated_file_kills_no_vm_and_lets_none_write() {
    for length in [0, 100, 5000, 9000, 50_000] {
        let site = Site::new();
        let (_, victim, winner) = fenced(&site);
        let in_flight = begin_write(&winner);
        let file = File::options().write(true).open(site.ledger()).unwrap();
        file.set_len(length).unwrap();
        assert_cannot_join(&site, "stop ");
        drop(in_flight);
        for unit in [&victim, &winner] {
            assert_eq!((run(unit, WRITE), run(unit, READ)), (FAILURE, FAILURE));
            assert_eq!(out(unit, REGISTER, 0, 9, false), FAILURE);
        }
        assert_eq!(file.metadata().unwrap().len(), length);
        drop((victim, winner));
        fs::remove_file(site.ledger()).unwrap();
        assert_eq!(run(&site.vm("first"), WRITE), GOOD);
    }
}

#[test]
fn an_older_copy_that_is_put_back_gives_a_preempted_vm_nothing() {
    // As `cp` does it, with the winner gone, and as `dd conv=notrunc` does.
    for truncates in [true, false] {
        let site = Site::new();
        let (older, victim, winner) = fenced(&site);
        let winner = (!truncates).then_some(winner);
        let file = File::options()
            .write(true)
            .truncate(truncates)
            .open(site.ledger());
        file.unwrap().write_all(&older).unwrap();
        assert_eq!(run(&victim, WRITE), FAILURE);
        assert_cannot_join(&site, "stop ");
        drop((victim, winner));
        assert_cannot_join(&site, "damaged");
    }
}

#[test]
fn an_older_copy_is_refused_to_a_preempted_vm_that_starts_again() {
    let site = Site::new();
    let (older, victim, idle_winner) = fenced(&site);
    drop(victim);
    fs::write(site.ledger(), older).unwrap();
    assert_cannot_join(&site, "overwritten");
    drop(idle_winner);
    assert_cannot_join(&site, "damaged");
}

#[test]
fn a_file_that_is_removed_or_replaced_goes_on_for_its_vms_and_admits_no_other() {
    for is_replaced in [false, true] {
        let site = Site::new();
        let (older, victim, winner) = fenced(&site);
        fs::remove_file(site.ledger()).unwrap();
        if is_replaced {
            fs::write(site.ledger(), older).unwrap();
        }
        assert_eq!(
            run(&victim, WRITE),
            Err(Sense::REGISTRATIONS_PREEMPTED.into())
        );
        assert_eq!((run(&victim, WRITE), run(&winner, WRITE)), (CONFLICT, GOOD));
        assert_cannot_join(&site, "removed or replaced");
    }
}

/// The test runs again, in a process that touches a truncated file of its own.
#[test]
fn any_other_bus_error_still_ends_the_process() {
    use std::os::unix::process::ExitStatusExt;
    use vm_memory::{Bytes, FileOffset, MmapRegion, VolatileMemory};

    const INSIDE: &str = "STENT_TEST_BUS_ERROR";
    if let Some(image) = env::var_os(INSIDE) {
        let _vm = try_join(image.as_ref(), LEDGER, sharer("first")).unwrap();
        let file = tempfile::tempfile().unwrap();
        file.set_len(4096).unwrap();
        let mapped = FileOffset::new(file.try_clone().unwrap(), 0);
        let mapping = MmapRegion::<()>::from_file(mapped, 4096).unwrap();
        file.set_len(0).unwrap();
        _ = mapping.as_volatile_slice().write_obj(1u8, 0);
        return;
    }
    let site = Site::new();
    let mut child = Command::new("sh");
    child
        .args(["-c", "ulimit -c 0; exec \"$@\"", "sh"])
        .arg(env::current_exe().unwrap());
    child.args(["--exact", thread::current().name().unwrap()]);
    let status = child.env(INSIDE, site.path()).output().unwrap().status;
    assert_eq!(status.signal(), Some(libc::SIGBUS));
}
