//! `stent disk move`, with `qemu-img` as the judge.

mod faults;
mod scene;
mod storage;

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use rustix::process::Signal;
use stent_testkit::{LoopDevice, require_kvm, wait_until};

use crate::harness::{Outcome, Process, Site, assert_has, json, names_in};
use scene::{SIZE, Scene, audit};

#[test]
fn a_disk_moves_through_each_format_while_its_guest_writes() {
    let Some(scene) = Scene::new("a.raw", "iops = 100000\n") else {
        return;
    };
    fs::set_permissions(scene.file("a.raw"), Permissions::from_mode(0o640)).unwrap();
    let (mut vm, _) = scene.boot();
    let listed = || scene.run("disk list vm --json").json()["drives"][0].clone();
    let before = listed();
    for to in [
        "b.qcow2",
        "c.vhdx",
        "d.vhd",
        "e.img --format qcow2",
        "f.img",
    ] {
        let moved = scene.move_to(&format!("far/{to} --json")).expect(0, &[]);
        let name = to.split(' ').next().unwrap();
        assert_eq!(names_in(&scene.outside("far")), [name]);
        assert_eq!(moved.json()["path"], listed()["path"]);
        assert!(moved.json()["kept_source"].is_null());
        audit(&mut vm).unwrap();
    }
    let told = audit(&mut vm).unwrap();
    scene.stop(vm);
    scene.judge(told);
    let file = scene.owner().0.metadata().unwrap();
    assert!(file.blocks() * 512 < SIZE / 8 && file.mode() & 0o777 == 0o640);
    let kept = ["# Patients", "# on the old array", "iops = 100000", "raw"];
    assert_has(scene.settings(), &kept);
    let names = ["guest.elf", "last-run.json", "vm.toml"];
    let left = names_in(&scene.directory);
    assert_eq!(
        Vec::from_iter(left.iter().filter(|it| *it != ".lock")),
        names
    );

    let (vm, found) = scene.boot();
    assert!(found >= told);
    assert_eq!(listed()["serial"], before["serial"]);
    scene.stop(vm);
}

#[test]
fn a_sata_disk_keeps_its_sectors_and_its_serial() {
    if !require_kvm() {
        return;
    }
    let site = Site::new("[[disk]]\npath = 'a.vhd'\nbus = 'sata'\n");
    let stent = |arguments: &str| {
        let mut command = std::process::Command::new(crate::harness::STENT);
        command.args(arguments.split(' ')).current_dir(&site.root);
        Outcome::of(&mut command, b"").expect(0, &[])
    };
    stent("disk create vm/a.vhd 4M");
    let mut vm = site.start(&[]);
    stent("disk move vm a.vhd vm/b.raw");
    vm.reboot();
    vm.power_off();
    let settings = fs::read(site.file("vm.toml")).unwrap();
    assert_has(settings, &["b.raw", "sector-size = \"512n\"", "serial"]);
}

#[test]
fn a_stopped_vms_overlay_is_flattened_and_what_others_may_need_stays() {
    let Some(scene) = Scene::new("a.qcow2", "backing = true\n") else {
        return;
    };
    fs::rename(scene.file("a.qcow2"), scene.outside("gold.qcow2")).unwrap();
    scene.qemu_img("create -f qcow2 -F qcow2 -b ../gold.qcow2 vm/a.qcow2");
    scene.move_to("far/b.qcow2").expect(0, &[]);
    assert!(!scene.file("a.qcow2").exists() && !scene.settings().contains("backing"));
    fs::remove_file(scene.outside("gold.qcow2")).unwrap();
    scene.judge(0);

    scene.qemu_img("snapshot -c before far/b.qcow2");
    (scene.move_to("far/c.raw")).expect(0, &["internal snapshots"]);
    let moved = scene.move_to("far/d.raw --keep-source --json").json();
    assert_has(moved["kept_source"].as_str().unwrap(), &["far/c.raw"]);
    let settings = scene.settings() + "readonly = true\n";
    fs::write(scene.file("vm.toml"), settings).unwrap();
    let vm = scene.start(&[]);
    (scene.move_to("far/e.qcow2")).expect(0, &["others may be reading"]);
    assert_eq!(
        scene.run("disk list vm --json").json()["drives"][0]["readonly"],
        true
    );
    scene.stop(vm);
    let names = ["b.qcow2", "c.raw", "d.raw", "e.qcow2"];
    assert_eq!(names_in(&scene.outside("far")), names);
    scene.judge(0);
}

#[test]
fn a_refusal_gives_the_remedy_and_changes_nothing() {
    let uuid = "uuid = '12345678-9abc-def0-1234-56789abcde15'\n";
    let Some(scene) = Scene::new("a.raw", "") else {
        return;
    };
    let settings = scene.settings();
    fs::write(scene.outside("far/taken.raw"), "another's").unwrap();
    let refusals = || {
        for (to, remedy) in [
            ("far/taken.raw", "name a new file"),
            ("far/taken.raw --force", "name a new file"),
            ("vm/a.raw", "name a new file"),
            ("far", "name a new file"),
            ("no/such.raw", "a directory that exists"),
            ("far/b.vmdk", "only reads VMDK"),
            ("far/b.raw --format qcow2", "end it in .qcow2"),
        ] {
            scene.move_to(to).refused(2, &[remedy]);
        }
        assert_eq!(names_in(&scene.outside("far")), ["taken.raw"]);
    };
    refusals();
    let (mut vm, _) = scene.boot();
    refusals();
    let told = audit(&mut vm).unwrap();
    scene.run("save vm vm/snapshot").expect(0, &[]);
    vm.process.wait();
    (scene.move_to("far/b.raw")).refused(2, &["is saved", "resume it"]);
    assert_eq!(scene.settings(), settings);
    assert_eq!(
        fs::read(scene.outside("far/taken.raw")).unwrap(),
        b"another's"
    );
    scene.judge(told);

    fs::write(
        scene.file("vm.toml"),
        format!("{uuid}{settings}shared = true\n"),
    )
    .unwrap();
    let vm = scene.start(&["--discard-save"]);
    (scene.move_to("far/b.raw")).refused(2, &["is shared", "stop them all"]);
    scene.stop(vm);
    (scene.move_to("far/b.raw")).refused(2, &["is shared", "stop them all"]);
}

#[test]
fn a_move_that_is_called_off_leaves_the_disk_in_use_and_no_debris() {
    let Some(scene) = Scene::new("a.raw", "") else {
        return;
    };
    fs::write(
        scene.file("a.raw"),
        [vec![0; 1 << 20], vec![1; 3 << 20]].concat(),
    )
    .unwrap();
    let (settings, far) = (scene.settings(), scene.outside("far"));
    let slow = "disk move vm a.raw far/b.raw --bandwidth 1K";
    let assert_unmoved = || {
        assert!(names_in(&far).is_empty() && scene.settings() == settings);
        let mut names = names_in(&scene.directory).into_iter();
        assert_eq!(names.find(|it| it.starts_with('.') && it != ".lock"), None);
    };
    let begin = || {
        let job = scene.run(&format!("{slow} --detach --json")).expect(0, &[]);
        wait_until(|| !names_in(&far).is_empty());
        format!("/v1/jobs/{}", job.json()["id"].as_str().unwrap())
    };

    let (mut vm, _) = scene.boot();
    let job = begin();
    scene.move_to("far/c.raw").refused(5, &["a disk's move"]);
    scene.curl(&format!("{job}/cancel"), &["-X", "POST"]);
    wait_until(|| json(&scene.curl(&job, &[]).1)["state"] == "cancelled");
    assert_unmoved();
    audit(&mut vm).unwrap();
    begin();
    scene.stop(vm);
    assert_unmoved();

    let mut command = Process(scene.stent_command(slow).spawn().unwrap());
    wait_until(|| !names_in(&far).is_empty());
    scene.run("run vm").expect(5, &["a disk's move"]);
    command.signal(Signal::INT);
    assert_ne!(command.wait(), Some(0));
    assert_unmoved();
}

#[test]
fn a_device_must_have_the_disks_size_and_hold_nothing_unless_forced() {
    let Some(scene) = Scene::new("a.raw", "") else {
        return;
    };
    let attach = |name: &str, size: u64| {
        fs::write(scene.outside(name), vec![9; size as usize]).unwrap();
        LoopDevice::attach(&scene.outside(name), &["--sector-size=4096"])
    };
    let (Some(large), Some(right)) = (attach("large", 2 * SIZE), attach("right", SIZE)) else {
        return;
    };
    let [large, right] = [&large, &right].map(|it| it.path.display());
    let (mut vm, _) = scene.boot();
    (scene.move_to(&format!("{large} --force"))).refused(2, &["stent disk grow --to 8388608"]);
    (scene.move_to(&format!("{right}"))).refused(2, &["holds data", "--force"]);
    (scene.move_to(&format!("{right} --force --format qcow2"))).refused(2, &["only a raw"]);
    for name in ["large", "right"] {
        assert!(
            fs::read(scene.outside(name))
                .unwrap()
                .iter()
                .all(|&it| it == 9)
        );
    }
    scene.move_to(&format!("{right} --force")).expect(0, &[]);
    // The fence of a loop device is its file's lock.
    (scene.run("disk grow right,format=raw --by 1M")).refused(5, &[]);
    let told = audit(&mut vm).unwrap();
    scene.stop(vm);
    scene.judge(told);
    scene.move_to("far/b.qcow2").expect(0, &["never wiped"]);
    scene.judge(told);
}

#[test]
fn a_move_ends_although_the_guest_writes_faster_than_it_may_copy() {
    let Some(scene) = Scene::new("a.raw", "direct = false\n") else {
        return;
    };
    let disk = File::options().write(true).open(scene.file("a.raw"));
    disk.unwrap().set_len(32 << 20).unwrap();
    let mut vm = scene.start(&[]);
    vm.console.send("disk 1 65536 16 0 1");
    vm.console.until("ready");
    // For ever, over 509 places that are 64 KiB apart.
    vm.console.send("1000000000000000 1 0 509 65536");
    wait_until(|| scene.file("a.raw").metadata().unwrap().blocks() * 512 > 30 << 20);
    (scene.move_to("far/b.qcow2 --bandwidth 40M --keep-source")).expect(0, &[]);
    scene.stop(vm);
    // Each place always gets the same data, but for the offset at both its ends.
    scene.qemu_img("check far/b.qcow2");
    scene.qemu_img("convert -O raw far/b.qcow2 seen.raw");
    let [old, new] = ["vm/a.raw", "seen.raw"].map(|it| fs::read(scene.outside(it)).unwrap());
    let mut places = old.chunks(65536).zip(new.chunks(65536));
    assert!(places.all(|(old, new)| old[8..65528] == new[8..65528]));
}

#[test]
fn the_next_backup_is_still_an_increment_and_checkpoints_must_go_first() {
    let Some(scene) = Scene::new("a.raw", "") else {
        return;
    };
    let increment = |arguments: &str| {
        let backup = scene.run(&format!("backup vm {arguments} --json"));
        let disk = &backup.expect(0, &[]).json()["per_disk"][0];
        assert_eq!(disk["incremental"], true, "{disk}");
    };
    let (vm, _) = scene.boot();
    scene.run("backup vm first").expect(0, &[]);
    scene.move_to("far/b.qcow2").expect(0, &[]);
    increment("second --base first");
    scene.stop(vm);
    scene.move_to("far/c.raw").expect(0, &[]);
    increment("third --base second");
    scene.qemu_img("compare third/disk0.qcow2 far/c.raw");

    (scene.run("disk move first scsi:0 far/e.raw")).expect(2, &["is the base of"]);
    scene.run("backup vm alone").expect(0, &[]);
    (scene.run("disk move alone scsi:0 far/e.raw")).expect(0, &["belongs to a backup"]);

    scene.run("checkpoint create vm before").expect(0, &[]);
    (scene.move_to("far/d.raw")).refused(2, &["stent checkpoint delete"]);
}

#[test]
fn a_linked_clone_that_has_moved_frees_its_base() {
    let Some(scene) = Scene::new("a.raw", "") else {
        return;
    };
    scene.run("clone vm twin --linked").expect(0, &[]);
    scene.move_to("far/b.raw").refused(2, &["linked clone"]);
    scene.run("disk move twin scsi:0 far/c.raw").expect(0, &[]);
    scene.move_to("far/b.raw").expect(0, &[]);
    scene.judge(0);
    scene.qemu_img("compare far/b.raw far/c.raw");
}

#[test]
fn a_migrations_note_stays_with_the_stale_copy_that_it_is_about() {
    let Some(scene) = Scene::new("a.raw", "") else {
        return;
    };
    File::create(scene.outside("far/b.raw.stale")).unwrap();
    scene.move_to("far/b.raw").expect(0, &[]);
    assert_eq!(names_in(&scene.outside("far")), ["b.raw"]);
    File::create(scene.outside("far/b.raw.stale")).unwrap();
    scene.move_to("far/c.raw").refused(2, &["is a stale copy"]);
}
