//! What ends a disk's history, and what does not.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::process::Command;

use stent_testkit::faults::{Fault, Trap};
use stent_testkit::wait_until;

use super::run::{Change, Run, Step};
use crate::harness::STENT;
use crate::proxy::{Message, Proxy};

/// It has had a backup, and runs.
fn tracked(kind: &str) -> Option<Run> {
    let mut run = Run::new(kind)?;
    write(&mut run, 1);
    run.take(&Step::Backup);
    write(&mut run, 1000);
    Some(run)
}

fn write(run: &mut Run, place: u32) {
    let (verb, count) = ("write", 8);
    run.take(&Step::Guest(vec![Change { verb, place, count }]));
}

/// The next backup has the `doubt`, and the one after has none.
#[track_caller]
fn go_on(run: &mut Run, doubt: Option<&'static str>) {
    run.doubt = doubt;
    for place in [3000, 5000] {
        run.take(&Step::Backup);
        write(run, place);
    }
    run.compare_every_point();
}

#[test]
fn a_vm_that_was_never_backed_up_tracks_nothing() {
    let Some(mut run) = Run::new("raw") else {
        return;
    };
    write(&mut run, 1);
    let descriptors = format!("ls -l /proc/{}/fd", run.start().id());
    assert!(!run.site.shell(&descriptors).contains("inotify"));
    run.take(&Step::Stop);
    assert!(!run.site.path("a/tracking").exists());
}

#[test]
fn a_writer_that_still_has_the_file_open_is_noticed_and_a_reader_that_has_left_is_not() {
    let Some(mut run) = tracked("raw") else {
        return;
    };
    run.site.shell("cksum disk.img");
    run.take(&Step::Backup);
    let open = |name| File::options().write(true).open(run.site.path(name));
    let files = ["disk.img", "twin.raw"].map(|name| open(name).unwrap());
    (files.iter()).for_each(|file| file.write_all_at(b"outside", 6 << 20).unwrap());
    run.doubt = Some("disk.img open");
    run.take(&Step::Backup);
    drop(files);
    go_on(&mut run, Some("open for writing"));
}

#[test]
fn a_directory_from_a_copy_is_not_trusted_with_a_device() {
    let Some(mut run) = tracked("device") else {
        return;
    };
    run.take(&Step::Stop);
    run.site.shell("cp -a a copy");
    write(&mut run, 2000);
    run.take(&Step::Stop);
    run.site.shell("rm -r a; mv copy a");
    go_on(&mut run, Some("copied"));
}

#[test]
fn a_disk_keeps_its_history_while_it_is_out_of_the_vm() {
    let Some(mut run) = tracked("qcow2") else {
        return;
    };
    run.expect("disk remove HOME records");
    run.expect("disk add HOME disk.qcow2,serial=records,target=0");
    run.take(&Step::Stop);
    go_on(&mut run, None);
}

#[test]
fn a_migration_that_fails_or_is_settled_here_loses_no_history() {
    const UNSETTLED: i32 = 7;
    for (message, is_unsettled) in [(Message::Ready, false), (Message::Go, true)] {
        let Some(mut run) = tracked("qcow2") else {
            return;
        };
        let mut destination = run.site.await_guest("a --incoming in.sock");
        let proxy = Proxy::holding(&run.site, message);
        let mut command = run.site.spawn("migrate a proxy.sock --timeout 60");
        proxy.wait_for_the_message();
        destination.kill();
        proxy.cut();
        assert_eq!(command.wait_to_end() == Some(UNSETTLED), is_unsettled);
        if is_unsettled {
            run.expect("migrate HOME --settle here --destination-ended");
        }
        go_on(&mut run, None);
    }
}

#[test]
fn the_history_follows_the_disk_to_a_host_that_shares_nothing_and_back() {
    let Some(mut run) = Run::new("qcow2") else {
        return;
    };
    run.site.shell("mv disk.qcow2 a/own.qcow2");
    for home in ["a", "b"] {
        run.site.use_disk(home, "own.qcow2".as_ref(), "");
    }
    run.take(&Step::Backup);
    for place in [1000, 2000] {
        write(&mut run, place);
        run.migrate_with_disks();
    }
    go_on(&mut run, None);
}

#[test]
fn a_run_by_an_older_stent_shows_even_if_a_device_does_not() {
    let Some(mut run) = tracked("device") else {
        return;
    };
    run.take(&Step::Stop);
    // All that such a run is sure to do.
    run.site.shell("hostname > a/.lock");
    go_on(&mut run, Some("older stent"));
}

/// Has the host fail one `call` for the guest's `order`, which pauses the VM.
fn fail_once(run: &mut Run, call: &'static str, order: &str) {
    let trap = Trap::new(Fault::Io, 1).only(move |it| it.call.contains(call));
    let armed = trap.attach(run.start().id());
    run.start().console.send(order);
    wait_until(|| run.site.json("status a")["state"] == "paused");
    assert!(armed.disarm().is_some());
}

#[test]
fn a_write_that_is_retried_after_a_backup_is_in_the_next() {
    let Some(mut run) = Run::sized("raw", 8 << 20, "direct = false\non-error = 'pause'") else {
        return;
    };
    fail_once(&mut run, "write", "write 9000 8 77");
    run.take(&Step::Backup);
    run.expect("resume HOME");
    run.start().console.until("done");
    run.note(9000, 8, 77);
    go_on(&mut run, None);
}

#[test]
fn a_flush_that_has_failed_is_a_doubt_after_a_restart() {
    let Some(mut run) = Run::sized("raw", 8 << 20, "direct = false\non-error = 'pause'") else {
        return;
    };
    run.take(&Step::Backup);
    write(&mut run, 9000);
    fail_once(&mut run, "sync", "flush");
    run.cut_power();
    go_on(&mut run, Some("did not stop cleanly"));
}

#[test]
fn checkpoints_and_moves_keep_the_history_whether_or_not_the_vm_runs() {
    let Some(mut run) = tracked("raw") else {
        return;
    };
    let mut places = (2000..).step_by(1000);
    for (is_stopped, file) in [(false, "moved.qcow2"), (true, "moved.vhdx")] {
        for command in [
            "checkpoint create HOME before",
            "checkpoint delete HOME before",
            &format!("disk move HOME records {file}"),
        ] {
            write(&mut run, places.next().unwrap());
            if is_stopped {
                run.take(&Step::Stop);
            }
            run.expect(command);
            write(&mut run, places.next().unwrap());
            run.take(&Step::Backup);
        }
    }
    run.compare_every_point();
}

#[test]
fn a_revert_ends_the_history() {
    let Some(mut run) = tracked("qcow2") else {
        return;
    };
    run.expect("checkpoint create HOME before");
    run.site.shell("cp twin.raw before.raw");
    write(&mut run, 2000);
    run.take(&Step::Backup);
    run.take(&Step::Stop);
    run.expect("checkpoint revert HOME before");
    run.site.shell("cp before.raw twin.raw");
    go_on(&mut run, Some("revert"));
}

#[test]
fn a_forced_stop_is_no_doubt() {
    let Some(mut run) = tracked("vhdx") else {
        return;
    };
    run.cut_power();
    go_on(&mut run, None);
}

#[test]
fn what_a_killed_vm_left_in_the_cache_is_no_base_unless_it_reaches_the_disk() {
    let Some(mut run) = tracked("raw") else {
        return;
    };
    run.take(&Step::Kill);
    let mut backup = Command::new(STENT);
    backup.args(["backup", "a", "backups/point001b"]);
    let trap = Trap::new(Fault::Io, 1).only(|it| it.path.ends_with("disk.img"));
    let (_, hit) = trap.run(backup.current_dir(run.site.path(".")));
    assert_eq!(hit.unwrap().call, "sync");
    go_on(&mut run, Some("did not stop cleanly"));
}

#[test]
fn a_backup_is_not_grown() {
    let Some(mut run) = tracked("raw") else {
        return;
    };
    run.take(&Step::Backup);
    let command = "disk grow backups/point001 records --by 1M";
    run.site.expect(command, 2, &["is a backup"]);
    run.compare_every_point();
}

#[test]
fn a_device_that_grows_while_the_vm_is_stopped_keeps_its_history() {
    let Some(mut run) = tracked("device") else {
        return;
    };
    run.take(&Step::Stop);
    run.take(&Step::Grow(100));
    go_on(&mut run, None);
}
