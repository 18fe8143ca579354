//! Backing up a guest that has no agent, through the library.

use std::fs;
use std::ops::ControlFlow::{Break, Continue};

use stent::{Consistency, ErrorKind, Freeze};
use tempfile::TempDir;

use crate::harness::{MIB, assert_same_bytes, noise, scenario};

#[test]
fn it_shows_the_instant_although_the_guest_overwrites_it_all_meanwhile() {
    let (first, second) = (noise(1, 4 * MIB), noise(2, 4 * MIB));
    let copier = scenario!("copy-disks bytes={} wait=true", first.len());
    let mut guest = copier.disk(&first).disk(&second).start();
    guest.console.until("ready");
    let (place, mut has_copied) = (TempDir::new().unwrap(), false);
    let backup = guest
        .vm
        .backup(place.path().join("b"), Freeze::Auto, |progress| {
            if progress.step == "copying" && !std::mem::replace(&mut has_copied, true) {
                guest.console.send("");
                guest.console.until("copied");
                let second = guest
                    .vm
                    .backup(place.path().join("c"), Freeze::Off, |_| Continue(()));
                assert_eq!(second.unwrap_err().kind(), ErrorKind::Busy);
            }
            Continue(())
        });
    let backup = backup.unwrap();
    assert_eq!((backup.consistency, backup.disks), (Consistency::Crash, 2));
    assert!(backup.notes[0].contains("set `agent`"), "{backup:?}");
    assert_same_bytes(&guest.disk(1), &first);
    assert_same_bytes(&fs::read(place.path().join("b/disk0.raw")).unwrap(), &first);
    assert_same_bytes(
        &fs::read(place.path().join("b/disk1.raw")).unwrap(),
        &second,
    );
}

#[test]
fn one_that_is_refused_called_off_or_cut_short_leaves_nothing() {
    let spinner = scenario!("spin").configure(|config| config.agent(true));
    let (guest, place) = (
        spinner.disk(&noise(1, MIB)).start(),
        TempDir::new().unwrap(),
    );
    let (vm, path) = (&guest.vm, place.path().join("b"));

    let unfrozen = vm
        .backup(&path, Freeze::Required, |_| Continue(()))
        .unwrap_err();
    assert!(
        unfrozen.to_string().contains("install qemu-guest-agent"),
        "{unfrozen}"
    );
    let called_off = vm.backup(&path, Freeze::Off, |now| match now.done {
        0 => Continue(()),
        _ => Break(()),
    });
    assert_eq!(called_off.unwrap_err().kind(), ErrorKind::Cancelled);
    let cut_short = vm.backup(&path, Freeze::Off, |now| {
        if now.done > 0 {
            vm.stop().unwrap();
            stent_block::Image::open(guest.disk_path(0), &Default::default()).unwrap();
        }
        Continue(())
    });
    assert_eq!(cut_short.unwrap_err().kind(), ErrorKind::Ended);
    assert_eq!(fs::read_dir(&place).unwrap().count(), 0);
}
