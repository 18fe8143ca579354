//! Checkpoints beside backups, saves and migrations, and a merge that is called off.

use std::ops::ControlFlow;

use stent::{Config, ErrorKind};
use stent_testkit::faults::{Fault, HostWrite, Trap};

use super::*;
use crate::incoming::{address, await_guest};

#[test]
fn backups_stay_increments_through_checkpoints_and_merges_but_not_through_a_revert() {
    if !can_run() {
        return;
    }
    let (site, mut twins) = site_with(&["a.raw"], 4 * MIB);
    site.stent("backup", &["0"]).expect(0, &[]);
    let mut count = 0;
    let mut back_up = |twins: &[Vec<u8>]| {
        let (base, name) = (count.to_string(), (count + 1).to_string());
        let got = site.stent("backup", &[&name, "--base", &base, "--json"]);
        let disk = got.expect(0, &[]).json()["per_disk"][0].take();
        let backup = site.root.path().join(name);
        let mut files = ["disk0.qcow2", "disk0.raw"]
            .map(|it| backup.join(it))
            .into_iter();
        assert!(is_file_like(
            &site,
            &files.find(|it| it.exists()).unwrap(),
            &twins[0]
        ));
        count += 1;
        disk
    };
    for is_running in [false, true] {
        let mut vm = is_running.then(|| site.start(&[]));
        let steps = [
            ("create", "a"),
            ("create", "b"),
            ("delete", "a"),
            ("delete", "b"),
        ];
        for (page, (verb, name)) in (1..).zip(steps) {
            checkpoint(&site, verb, name);
            let mut guest = vm.take().unwrap_or_else(|| site.start(&[]));
            write(
                &site,
                Some(&mut guest),
                &mut twins,
                0,
                16 * page,
                1 + u8::from(is_running),
            );
            match is_running {
                true => vm = Some(guest),
                false => guest.power_off(),
            }
            let disk = back_up(&twins);
            assert_eq!(disk["copied_bytes"], 64 << 10, "{verb} {name}: {disk}");
            assert_eq!(disk["incremental"], true, "{verb} {name}: {disk}");
        }
        vm.iter_mut().for_each(Running::power_off);
    }
    checkpoint(&site, "create", "a");
    checkpoint(&site, "revert", "a");
    assert_has(back_up(&twins)["full_because"].to_string(), &["revert"]);
}

#[test]
fn a_guest_takes_its_checkpoints_through_a_migration_and_a_save() {
    if !can_run() {
        return;
    }
    let (site, mut twins) = site_with(&["a.qcow2"], MIB);
    let mut vm = site.start(&[]);
    write(&site, Some(&mut vm), &mut twins, 0, 1, 1);
    // Its settings name the base, and it must take the overlay all the same.
    let early = await_guest(&site);
    checkpoint(&site, "create", "a");
    let then = twins.clone();
    write(&site, Some(&mut vm), &mut twins, 0, 2, 2);
    site.stent("migrate", &[&address(&site)]).expect(0, &[]);
    site.wait_for_the_socket(&early);

    checkpoint(&site, "create", "b");
    let mut destination = await_guest(&site);
    site.stent("migrate", &[&address(&site)]).expect(0, &[]);
    site.wait_for_the_socket(&destination);
    checkpoint(&site, "delete", "b");
    site.stent("save", &["a.snapshot"]).expect(0, &[]);
    assert_eq!(destination.wait(), Some(0));
    attempt(&site, "delete", &["a"]).refused(2, &["waiting to resume"]);
    let (mut process, mut console) = state::resume(&site, &[]);
    console.send("off");
    assert_eq!(process.wait(), Some(0));
    assert_like(&site, &twins);
    checkpoint(&site, "revert", "a");
    assert_like(&site, &then);
}

#[test]
fn a_merge_that_is_called_off_goes_on_later_and_its_checkpoint_is_no_way_back() {
    if !can_run() {
        return;
    }
    let (site, mut twins) = site_with(&["a.raw"], MIB);
    checkpoint(&site, "create", "a");
    write(&site, None, &mut twins, 0, 1, 1);
    let config = Config::load(&site.directory).unwrap();
    let outcome = stent::checkpoint::delete(&config, "a", |now| {
        assert_eq!(now.step, "merging");
        site.stent("run", &[]).refused(5, &["a checkpoint's merge"]);
        ControlFlow::Break(())
    });
    assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Cancelled);
    attempt(&site, "revert", &["a"]).refused(2, &["deleted in part"]);
    checkpoint(&site, "create", "b");
    checkpoint(&site, "delete", "a");
    assert_eq!(fs::read(site.file("a.raw")).unwrap(), twins[0]);
    assert_eq!(list(&site)[0]["parent"], Value::Null);
}

#[test]
fn a_merge_that_fails_half_way_spoils_no_later_stamp() {
    if !can_run() {
        return;
    }
    let (site, mut twins) = site_with(&["a.qcow2"], 4 * MIB);
    let mut vm = site.start(&[]);
    checkpoint(&site, "create", "a");
    for page in [1, 600] {
        write(&site, Some(&mut vm), &mut twins, 0, page, 1);
    }
    let is_commit = |it: &HostWrite| it.thread == "mirror" && it.call.contains("sync");
    let armed = Trap::new(Fault::Io, 1)
        .only(is_commit)
        .attach(vm.process.id());
    attempt(&site, "delete", &["a"]).expect(3, &["No data is lost"]);
    assert!(armed.disarm().is_some());
    checkpoint(&site, "create", "b");
    vm.power_off();
    checkpoint(&site, "delete", "a");
    assert_like(&site, &twins);
}
