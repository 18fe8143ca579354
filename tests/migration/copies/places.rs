//! What a destination does with what is already where a disk would go.

use std::fs;
use std::os::unix::fs::symlink;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use stent_testkit::LoopDevice;

use super::*;

impl Apart {
    #[track_caller]
    fn expect_refusal(&self, [from, to]: [&str; 2], cause: &str) {
        let mut destination = self.wait_in(to);
        let has_moved = Arc::new(AtomicBool::new(false));
        let (seen, data) = (has_moved.clone(), [Message::Pages, Message::Blocks]);
        Proxy::start(self, move |kind, _| {
            seen.fetch_or(data.iter().any(|&it| it as u32 == kind), Ordering::Relaxed);
        });
        let command = format!("migrate {from} proxy.sock --copy-disks");
        self.expect(&command, 2, &[cause, STAYS]);
        destination.expect(2, &[cause, NEVER_RAN]);
        assert!(!has_moved.load(Ordering::Relaxed));
    }
}

#[test]
fn nothing_is_copied_without_leave_and_no_data_is_overwritten() {
    let Some(site) = Apart::new() else { return };
    for host in ["a", "b"] {
        site.name(
            host,
            "disk.raw",
            "[[disk]]\npath = 'tools.img'\nreadonly = true",
        );
    }
    fs::write(site.path("a/tools.img"), [1; 512]).unwrap();
    let mut vm = site.boot();
    let mut unwilling = site.await_guest("b --incoming in.sock");
    site.expect("migrate a in.sock --copy-disks", 2, &["has not agreed"]);
    unwilling.expect(2, &[NEVER_RAN]);
    let mut unasked = site.wait_in("b");
    site.expect("migrate a in.sock", 2, &["give both sides `--copy-disks`"]);
    unasked.expect(2, &[NEVER_RAN]);
    site.expect_refusal(["a", "b"], "tools.img is missing");
    fs::copy(site.path("a/tools.img"), site.path("b/tools.img")).unwrap();

    fs::write(site.path("b/disk.raw"), [7; 4096]).unwrap();
    site.expect_refusal(["a", "b"], "not known to be a stale copy");
    assert_eq!(fs::read(site.path("b/disk.raw")).unwrap(), [7; 4096]);
    assert_eq!(site.disks_in("b"), ["disk.raw"]);

    // The file is made where a link leads.
    fs::remove_file(site.path("b/disk.raw")).unwrap();
    symlink("../far.raw", site.path("b/disk.raw")).unwrap();
    let files = "-f raw -F raw a/disk.raw .far.raw.partial";
    site.carry(&mut vm, ["a", "b"], files, "");
    assert!(site.path("b/disk.raw").is_symlink());

    // Someone has used the stale copy since.
    let stale = File::options().write(true).open(site.path("a/disk.raw"));
    stale.unwrap().write_all_at(b"rescued", 4096).unwrap();
    site.expect_refusal(["b", "a"], "not known to be a stale copy");
    assert_eq!(site.disks_in("a"), ["disk.raw", "disk.raw.stale"]);
    check(&mut vm);
}

#[test]
fn a_stale_copy_is_neither_backed_up_nor_cloned_nor_added() {
    let Some(site) = Apart::new() else { return };
    let mut vm = site.boot();
    let files = "-f raw -F raw a/disk.raw b/.disk.raw.partial";
    site.carry(&mut vm, ["a", "b"], files, "");
    // As in a directory that the hosts share.
    fs::remove_file(site.path("a/migrated")).unwrap();
    for command in ["backup a saved", "clone a ./c", "disk add b a/disk.raw"] {
        site.expect(command, 2, &[STALE]);
    }
}

#[test]
fn a_copy_that_would_forget_its_large_sectors_is_refused() {
    let Some(site) = Apart::new() else { return };
    site.name("a", "disk.raw", "sector-size = '4kn'");
    let mut vm = site.spawn("run a");
    vm.console.until("ready");
    site.status_of(&vm, "a");
    site.expect_refusal(["a", "b"], "add `sector-size");
    assert_eq!(site.disks_in("b"), [""; 0]);
}

#[test]
fn a_guest_on_a_file_is_not_handed_over_onto_a_device() {
    let Some(site) = Apart::new() else { return };
    File::create(site.path("lun"))
        .unwrap()
        .set_len(SIZE)
        .unwrap();
    let Some(device) = LoopDevice::attach(&site.path("lun"), &[]) else {
        return;
    };
    site.name("b", &device.path, "fencing = 'external'");
    let (_source, _destination) = (site.boot(), site.await_guest("b --incoming in.sock"));
    site.expect("migrate a in.sock", 2, &["vm.toml again", STAYS]);
}

#[test]
fn a_disk_with_checkpoints_is_refused() {
    let Some(site) = Apart::new() else { return };
    let mut vm = site.boot();
    site.expect("checkpoint create a before", 0, &[]);
    site.expect_refusal(["a", "b"], "`stent checkpoint delete`");
    fs::copy(site.path("a/vm.toml"), site.path("b/vm.toml")).unwrap();
    site.expect_refusal(["a", "b"], "`stent checkpoint delete`");
    assert_eq!(site.disks_in("b"), [""; 0]);
    check(&mut vm);
}

#[test]
fn only_a_blank_or_stale_device_is_filled_and_half_of_one_never_starts() {
    const SMALL: u64 = 16 << 20;
    let Some(site) = Apart::new() else { return };
    let open = |name| {
        File::options()
            .create(true)
            .append(true)
            .open(site.path(name))
    };
    for name in ["a/disk.raw", "lun"] {
        open(name).unwrap().set_len(SMALL).unwrap();
    }
    let Some(device) = LoopDevice::attach(&site.path("lun"), &[]) else {
        return;
    };
    let write = |bytes: &[u8], offset| {
        let device = File::options().write(true).open(&device.path).unwrap();
        device.write_all_at(bytes, offset).unwrap();
        device.sync_all().unwrap();
    };
    site.name("b", &device.path, "");
    let mut vm = site.boot();
    write(b"LABELONE", 512);
    site.expect_refusal(["a", "b"], "it holds data");
    write(&[0; 8], 512);
    write(b"where the disk has a hole", SMALL / 2);

    let mut destination = site.wait_in("b");
    let proxy = Proxy::holding(&site, Message::Zeros);
    let mut command = site.spawn("migrate a proxy.sock --copy-disks");
    proxy.wait_for_the_message();
    destination.kill();
    proxy.cut();
    command.expect(3, &[STAYS]);
    for command in ["run b --take-over", "backup b saved"] {
        site.expect(command, 2, &["may be half copied"]);
    }
    // It has been put to another use since.
    write(b"LABELONE", 512);
    site.expect_refusal(["a", "b"], "it holds data");
    write(&[0; 8], 512);

    let lun = device.path.display();
    // Its ends come last of all, so only a guest that arrives paused leaves time to compare.
    let fill = |vm: &mut Process| {
        site.expect("pause a", 0, &[]);
        let next = site.wait_in("b");
        site.expect("migrate a in.sock --copy-disks", 0, &[]);
        vm.expect(0, &[]);
        site.qemu_img(&format!("compare -U -f raw -F raw a/disk.raw {lun}"));
        site.status_of(&next, "b");
        site.expect("resume b", 0, &[]);
        *vm = next;
    };
    fill(&mut vm);
    let back = format!("-f raw -F raw {lun} a/.disk.raw.partial");
    site.carry(&mut vm, ["b", "a"], &back, "");
    site.expect("run b --take-over", 2, &[STALE]);
    fill(&mut vm);
    check(&mut vm);
}

#[test]
fn the_sources_own_file_behind_a_device_is_handed_over() {
    let Some(site) = Apart::new() else { return };
    let Some(device) = LoopDevice::attach(&site.path("a/disk.raw"), &[]) else {
        return;
    };
    site.name("b", &device.path, "");
    let (_source, mut destination) = (site.boot(), site.wait_in("b"));
    assert_eq!(site.json("migrate a in.sock --copy-disks")["disk_bytes"], 0);
    check(&mut destination);
    assert_eq!(site.disks_in("a"), ["disk.raw"]);
}
