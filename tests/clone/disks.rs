//! What a clone's disks hold, and that a failure leaves no clone.

use std::ops::ControlFlow::{Break, Continue};
use std::os::unix::fs::MetadataExt;

use stent::clone::{Request, linked_to};
use stent::{ErrorKind, Sandbox};
use stent_testkit::{LoopDevice, Volume, in_private_network, names_in, require_program};

use crate::harness::Site;

#[test]
fn each_format_is_cloned_with_its_data_and_its_sectors() {
    let disks = "[[disk]]\npath = '../a.vhd'\n[[disk]]\npath = '../4k.vhdx'\n\
                 [[disk]]\npath = '../system.img'\nformat = 'qcow2'\nbacking = true\n\
                 [[disk]]\npath = '../shared.raw'\nreadonly = true\n";
    let Some(site) = Site::with_base("", disks) else {
        return;
    };
    site.expect(
        "disk convert base/system.raw 4k.vhdx --sector-size 4096",
        0,
        &[],
    );
    site.shell(
        "qemu-img convert -f raw -O vpc -o force_size base/system.raw a.vhd
        cp base/system.raw shared.raw
        qemu-img create -f qcow2 -F raw -b shared.raw system.img",
    );
    site.expect("clone base full --count 2", 0, &[]);
    site.expect("clone base linked --linked --count 2", 0, &[]);
    site.expect("clone linked-001 flat", 0, &[]);
    site.expect("clone linked-002 deep --linked", 0, &[]);
    for vm in ["full-001", "full-002", "linked-001", "flat", "deep"] {
        for (index, sectors) in [None, Some("512n"), Some("4Kn"), None]
            .into_iter()
            .enumerate()
        {
            let get = |key| site.get(vm, &format!("disk.{index}.{key}"));
            let path = get("path").unwrap();
            assert!(path.starts_with(site.path(vm).to_str().unwrap()), "{path}");
            assert_eq!(get("sector-size").as_deref(), sectors, "{path}");
            assert_eq!(get("backing").unwrap() == "true", !vm.starts_with('f'));
            // QEMU doesn't read a VHDX with large sectors.
            let format = if path.ends_with(".vhd") { "-F vpc" } else { "" };
            site.shell(&match sectors {
                Some("4Kn") => format!(
                    "{} disk convert {path} out.raw --backing --force; cmp out.raw shared.raw",
                    crate::harness::STENT
                ),
                _ => format!("qemu-img compare -f raw {format} shared.raw {path}"),
            });
        }
        assert_eq!(
            site.get(vm, "disk.4.path").as_deref(),
            site.path("shared.raw").to_str()
        );
    }
    let copy = site.path("full-002/system.raw").metadata().unwrap();
    assert!(copy.blocks() * 512 < 2 << 20 && copy.mode() & 0o777 == 0o600);
    site.use_once("deep");
    site.shell("qemu-img check deep/system.qcow2; rm -r base linked-* a.vhd 4k.vhdx system.img");
    site.use_once("full-002");
}

#[test]
fn a_device_is_copied_and_never_linked_to() {
    let Some(site) = Site::with_base("", "") else {
        return;
    };
    let Some(device) = LoopDevice::attach(&site.path("base/system.raw"), &[]) else {
        return;
    };
    site.use_disk("base", &device.path, "");
    site.refuse(
        "clone base one --linked",
        2,
        &["block device", "without `--linked`"],
    );
    site.expect("clone base one", 0, &[]);
    site.shell("cmp base/system.raw one/loop*.raw");
    assert_eq!(site.get("one", "disk.0.sector-size").unwrap(), "512n");
}

#[test]
fn a_file_system_that_shares_blocks_stores_full_clones_once() {
    in_private_network(|| {
        let mkfs = require_program("mkfs.btrfs", "btrfs-progs");
        let (Some(site), Some(mkfs)) = (Site::with_base("", ""), mkfs) else {
            return;
        };
        site.shell(&format!(
            "truncate -s 200M volume; {} -q volume; mkdir fs",
            mkfs.display()
        ));
        let Some(device) = LoopDevice::attach(&site.path("volume"), &[]) else {
            return;
        };
        site.shell(&format!(
            "mount {} fs; cp -r base fs; head -c 32M /dev/urandom >fs/base/system.raw",
            device.path.display()
        ));
        site.expect("clone fs/base fs/desk --count 20", 0, &[]);
        site.shell("cmp fs/base/system.raw fs/desk-020/system.raw; umount fs");
    });
}

#[test]
fn storage_that_fills_up_leaves_no_clone() {
    in_private_network(|| {
        let (Some(site), Some(volume)) = (Site::with_base("", ""), Volume::new(16 << 20)) else {
            return;
        };
        let place = volume.path().join("new/desk");
        let command = format!("clone base {} --count 50", place.display());
        site.refuse(&command, 3, &["free some space"]);
        assert_eq!(names_in(volume.path()), [""; 0]);
    });
}

#[test]
fn work_that_is_called_off_at_any_point_leaves_no_clone() {
    let Some(site) = Site::with_base("", "") else {
        return;
    };
    for linked in [true, false] {
        let mut request = Request::new(site.path("base"), site.path("new/desk"));
        (request.linked, request.count, request.sandbox) = (linked, Some(3), Sandbox::Strict);
        for allowed in 0.. {
            let mut told = Vec::new();
            let outcome = request.make(|now| {
                told.push(now);
                if told.len() > allowed {
                    Break(())
                } else {
                    Continue(())
                }
            });
            if let Ok(report) = outcome {
                assert_eq!((report.clones.len(), allowed > 3), (3, true));
                assert!(
                    told.last().is_some_and(|it| it.done == it.total),
                    "{told:?}"
                );
                break;
            }
            assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Cancelled);
            assert!(!site.path("new").exists());
            assert!(linked_to(site.path("base")).unwrap().is_empty());
        }
        site.shell("rm -r new");
    }
}

#[test]
fn what_cannot_be_cloned_is_refused_with_its_remedy() {
    let Some(site) = Site::with_base("", "") else {
        return;
    };
    for (arguments, remedy) in [
        ("base base", "already holds a VM"),
        ("base one --count 0", "from 1 to 5000"),
        ("base .. --count 2", "end it with a name"),
        ("base -", "give it a name"),
        ("nowhere one", "check the path"),
    ] {
        site.refuse(&format!("clone {arguments}"), 2, &[remedy]);
    }
    site.shell("mkdir one; echo mine >one/system.qcow2");
    site.refuse("clone base one --linked", 2, &["already exists"]);
    for (keys, cause) in [
        ("shared = true", "shared with other VMs"),
        (
            "[[vhost-user-scsi]]\npath = 'spdk.sock'",
            "a backend of its own",
        ),
    ] {
        site.use_disk("base", "system.raw".as_ref(), keys);
        site.refuse("clone base two", 2, &[cause]);
    }
}
