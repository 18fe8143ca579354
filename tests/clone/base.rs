//! A base and its linked clones, through their lives.

use stent::clone::linked_to;
use stent_testkit::{Volume, in_private_network, names_in};

use crate::harness::Site;

const IS_A_BASE: &str = "it is the base of linked clones";

#[test]
fn nothing_writes_to_a_base_until_its_clones_are_gone() {
    let Some(site) = Site::with_base("", "") else {
        return;
    };
    site.expect("clone base desk --linked --count 2", 0, &[]);
    let before = site.shell("cksum base/system.raw; ln -s base/system.raw link.raw");
    let running = site.boot("desk-001");
    site.refuse("run base", 2, &[IS_A_BASE, "It has 2", "desk-001"]);
    site.cut_power("desk-001", running);
    site.use_once("desk-002");
    for writer in [
        "run base",
        "run --kernel base/guest.elf --disk link.raw",
        "disk grow base --by 1M",
        "disk grow link.raw --by 1M",
        "disk create base/system.raw 1M --force",
        "disk convert --from raw base/guest.elf link.raw --force",
        "create other --os linux --net none --disk base/system.raw",
    ] {
        site.refuse(writer, 2, &[IS_A_BASE]);
    }
    assert_eq!(site.shell("cksum base/system.raw"), before);

    // A copy of the base is nobody's base.
    site.shell("cp -a base copy");
    site.use_once("copy");
    site.shell("rm -r desk-001");
    assert_eq!(
        linked_to(site.path("base")).unwrap(),
        [site.path("desk-002")]
    );
    site.refuse("run base", 2, &[IS_A_BASE]);
    site.expect("clone base desk-001 --linked", 0, &[]);
    assert_eq!(names_in(&site.path("base/system.raw.clones")).len(), 2);
    site.shell("rm -r desk-00[12]");
    site.expect("clone base desk-002", 0, &[]);
    assert!(linked_to(site.path("base")).unwrap().is_empty());
    assert!(site.use_once("base").contains("are gone"));
    assert!(!site.path("base/system.raw.clones").exists());
}

#[test]
fn a_clone_that_is_moved_or_copied_keeps_its_base() {
    let Some(site) = Site::with_base("", "") else {
        return;
    };
    site.expect("clone base one --linked", 0, &[]);
    site.shell("mv one two");
    site.refuse("run base", 2, &[IS_A_BASE, "two/system.qcow2"]);
    site.shell("mkdir -p far/away; mv two far/away/three");
    site.refuse("run base", 2, &[IS_A_BASE, "that was at"]);
    site.use_once("far/away/three");
    let clones = || linked_to(site.path("base")).unwrap();
    assert_eq!(clones(), [site.path("far/away/three")]);

    site.shell("cp -a far/away/three four");
    site.use_once("four");
    assert_eq!(clones(), ["far/away/three", "four"].map(|it| site.path(it)));
    site.shell("rm -r far");
    site.refuse("run base", 2, &[IS_A_BASE, "four/system.qcow2"]);
}

#[test]
fn a_clone_on_other_storage_keeps_its_base_even_while_that_is_unmounted() {
    in_private_network(|| {
        let (Some(site), Some(volume)) = (Site::with_base("", ""), Volume::new(64 << 20)) else {
            return;
        };
        let mount = format!("mount --bind {} fast", volume.path().display());
        site.shell(&format!("mkdir fast; {mount}"));
        site.expect("clone base fast/one --linked", 0, &[]);
        site.shell("mv fast/one fast/two");
        site.refuse("run base", 2, &[IS_A_BASE, "fast/two"]);
        site.shell("umount fast");
        site.refuse("run base", 2, &[IS_A_BASE, "if that is gone for good"]);
        site.shell(&format!("{mount}; rm -r fast/two"));
        site.use_once("base");
        site.shell("umount fast");
    });
}

#[test]
fn even_a_clone_that_has_never_run_refuses_a_base_that_has_changed() {
    let Some(site) = Site::with_base("", "") else {
        return;
    };
    site.expect("clone base desk --linked --count 2", 0, &[]);
    site.shell("echo changed | dd of=base/system.raw conv=notrunc status=none");
    for command in ["run desk-001", "run desk-002", "clone desk-002 again"] {
        site.refuse(command, 2, &["has changed since"]);
    }
}

#[test]
fn a_linked_clone_migrates_and_its_backup_stands_alone() {
    let Some(site) = Site::with_base("", "") else {
        return;
    };
    site.write("user-data", "#cloud-config\n");
    site.expect("clone base one --linked --cloud-init user-data", 0, &[]);
    let mut source = site.boot("one");
    source.work();
    let mut vm = site.await_guest("one --incoming unix:in.sock");
    site.expect("migrate one unix:in.sock", 0, &[]);
    source.expect(0, &["has moved"]);
    let writes = vm.writes();
    while vm.writes() == writes {}
    site.status_of(&vm, "one");
    site.expect("pause one", 0, &[]);
    site.expect("backup one monday", 0, &[]);
    site.cut_power("one", vm);
    site.refuse("run base", 2, &[IS_A_BASE]);
    site.shell("qemu-img compare one/system.qcow2 monday/disk0.raw; rm -r one base/system.raw*");
    site.expect("verify monday", 0, &[]);
    site.expect("clone monday two", 0, &[]);
    assert_eq!(
        names_in(&site.path("two")),
        ["cloud-init.iso", "disk0.raw", "vm.toml"]
    );
    site.use_once("two");
    site.shell("echo damage | dd of=monday/disk0.raw conv=notrunc status=none");
    site.refuse("clone monday three", 2, &["is damaged"]);
}

#[test]
fn a_guest_that_is_not_powered_off_here_is_not_cloned() {
    let Some(site) = Site::with_base("", "") else {
        return;
    };
    let mut vm = site.boot("base");
    site.expect("clone base one", 5, &["is running", "stent backup"]);
    site.expect("save base base/snapshot", 0, &[]);
    vm.expect(0, &[]);
    site.refuse("clone base one --linked", 2, &["was saved", "shut it down"]);
    site.shell("rm base/saved.json; touch base/migrated");
    site.refuse("clone base one", 2, &["migrated away"]);
}

#[test]
fn read_only_and_renamed_disks_are_guarded_by_records_that_a_group_can_share() {
    let Some(site) = Site::with_base("", "[[disk]]\npath = 'tools.raw'\nreadonly = true") else {
        return;
    };
    site.shell("cp base/system.raw base/tools.raw; chmod 640 base/*.raw; chmod 2775 base");
    site.expect("clone base one --linked", 0, &[]);
    site.use_once("one");
    let modes = site.shell("stat -c %a base/system.raw.clones base/system.raw.clones/*");
    assert_eq!(modes, "2775\n640\n");
    site.refuse("disk create base/tools.raw 1M --force", 2, &[IS_A_BASE]);
    site.shell("mv base/system.raw base/moved.raw; ln base/tools.raw base/link.raw");
    for name in ["moved", "link"] {
        site.refuse(
            &format!("disk grow base/{name}.raw --by 1M"),
            2,
            &[IS_A_BASE],
        );
    }
}
