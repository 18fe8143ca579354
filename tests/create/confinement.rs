//! Which threads of the commands read what is untrusted, as `strace` sees it.

use std::fs;
use std::process::Command;
use std::thread;

use stent_testkit::{LoopDevice, ovmf, require_kvm, require_program, wait_until};

use crate::scene::{Scene, WINDOWS, scene};

const CALLS: &str =
    "trace=seccomp,clone,clone3,execve,read,pread64,preadv,preadv2,recvfrom,recvmsg";

/// Each system call, and whether its thread had a filter of stent's by then.
struct Trace(Vec<(String, bool)>);

impl Trace {
    #[track_caller]
    fn of(scene: &Scene, sandbox: &str, arguments: &str) -> Self {
        let logs = tempfile::tempdir().unwrap();
        let mut strace = Command::new("strace");
        strace.args(["-ff", "-y", "-s0", "-e", CALLS, "-o"]);
        strace.arg(logs.path().join("thread"));
        strace.arg(env!("CARGO_BIN_EXE_stent"));
        strace.args(arguments.split(' '));
        strace.env("PATH", &scene.virt_firmware.search_path);
        let strace = strace.env("STENT_SANDBOX", sandbox);
        let output = strace.current_dir(scene.path("")).output().unwrap();
        // This host may be unfit for guests.
        let is_a_verdict = arguments.starts_with("doctor") && output.status.code().is_some();
        assert!(output.status.success() || is_a_verdict, "{output:?}");

        let log = |thread: &str| fs::read_to_string(logs.path().join(thread)).unwrap();
        let mut threads = stent_testkit::names_in(logs.path());
        threads.retain(|it| log(it).starts_with("execve") && log(it).contains("/stent\""));
        let (mut pending, mut calls) = (vec![(log(&threads[0]), false)], Vec::new());
        while let Some((text, mut is_confined)) = pending.pop() {
            for call in text.lines() {
                let result = call.rsplit("= ").next().unwrap();
                is_confined |= call.starts_with("seccomp") && result == "0";
                if call.starts_with("clone") && result.parse::<u32>().is_ok() {
                    pending.push((log(&format!("thread.{result}")), is_confined));
                }
                calls.push((call.into(), is_confined));
            }
        }
        Self(calls)
    }

    /// Whether all reads of `file` were confined, or none. Anything else fails the test.
    #[track_caller]
    fn confines_reads(&self, file: &str) -> bool {
        let is_wanted = |call: &str| {
            ["read", "pread", "recv"]
                .iter()
                .any(|name| call.starts_with(name))
                && call.contains(&format!("{file}>"))
        };
        let reads = Vec::from_iter(self.0.iter().filter(|(call, _)| is_wanted(call)));
        assert!(!reads.is_empty(), "{file} was not read");
        assert!(reads.iter().all(|it| it.1 == reads[0].1), "{reads:#?}");
        reads[0].1
    }
}

fn strict(scene: &Scene, arguments: &str) -> Trace {
    Trace::of(scene, "strict", arguments)
}

fn has_tools() -> bool {
    (require_program("strace", "strace").and(require_program("qemu-img", "qemu-utils"))).is_some()
}

#[test]
fn every_format_is_read_only_by_confined_threads() {
    let (scene, true) = (scene!(), has_tools()) else {
        return;
    };
    scene.shell("seq 200000 > data.raw; truncate -s 2M data.raw");
    for (name, options) in [
        ("a.raw", "raw"),
        ("a.qcow2", "qcow2 -c"),
        ("a.vhdx", "vhdx"),
        ("a.vhd", "vpc -o force_size"),
        ("a.vmdk", "vmdk -o subformat=streamOptimized"),
    ] {
        scene.shell(&format!("qemu-img convert -O {options} data.raw {name}"));
        let copy = format!("disk convert {name} copy.raw --force");
        assert!(strict(&scene, &copy).confines_reads(name));
        scene.shell("cmp data.raw copy.raw");
        let mut commands = vec![format!("disk info {name}")];
        if name != "a.vmdk" {
            commands.push(format!("disk create over.qcow2 --backing {name} --force"));
            commands.push("disk convert over.qcow2 copy.raw --backing --force".into());
            commands.push(format!("disk grow {name} --by 1M"));
        }
        for command in &commands {
            let trace = strict(&scene, command);
            // It has no header.
            assert!(name == "a.raw" || trace.confines_reads(name), "{command}");
        }
    }
}

#[test]
fn the_vms_setting_outranks_the_environment_and_the_default_is_on() {
    let (scene, true) = (scene!(), has_tools()) else {
        return;
    };
    scene.shell("mkdir vm; qemu-img create -f qcow2 vm/a.qcow2 1M");
    for (setting, variable, is_confined) in [
        ("", "", true),
        ("", "off", false),
        ("sandbox = 'off'", "strict", false),
        ("sandbox = 'strict'", "off", true),
    ] {
        let settings = format!("{setting}\n[[disk]]\npath = 'a.qcow2'");
        scene.write("vm/vm.toml", settings);
        let trace = Trace::of(&scene, variable, "disk grow vm --by 1M");
        assert_eq!(trace.confines_reads("a.qcow2"), is_confined);
    }
}

#[test]
fn a_block_device_is_written_and_grown_confined() {
    let (scene, true) = (scene!(), has_tools()) else {
        return;
    };
    scene.shell("qemu-img create -f qcow2 image.raw 1M; truncate -s 4M image.raw volume");
    let Some(volume) = LoopDevice::attach(&scene.path("volume"), &[]) else {
        return;
    };
    let device = volume.path.to_str().unwrap();
    strict(&scene, &format!("disk convert image.raw {device} --force"));
    let grow = format!("disk grow {device},format=qcow2 --to 8M");
    assert!(strict(&scene, &grow).confines_reads(device));
    assert!(strict(&scene, &format!("disk info {device}")).confines_reads(device));
}

#[test]
fn media_and_variables_are_read_confined_and_programs_run_free() {
    let (scene, true) = (scene!().with_media(), has_tools()) else {
        return;
    };
    scene.shell("qemu-img create -f qcow2 old.qcow2 64G");
    fs::copy(ovmf::ENROLLED, scene.path("keys.fd")).unwrap();
    let flags = "--disk old.qcow2 --uefi-vars-template keys.fd --memory 1G --net none";
    let trace = strict(&scene, &format!("create {WINDOWS} {flags}"));
    for file in ["windows.iso", "virtio.iso", "old.qcow2", "keys.fd"] {
        assert!(trace.confines_reads(file), "{file}");
    }

    scene.write("old/vm.toml", "secure-boot = true");
    fs::copy(ovmf::ENROLLED, scene.path("old/uefi-vars.fd")).unwrap();
    assert!(strict(&scene, "doctor old").confines_reads("uefi-vars.fd"));
    let trace = strict(&scene, "update-certificates old --yes");
    assert!(trace.confines_reads("uefi-vars.fd"));
    let mut programs = (trace.0.iter()).filter(|(call, _)| call.starts_with("execve"));
    assert!(programs.all(|(_, is_confined)| !is_confined));
    (scene.virt_firmware).assert_both_generations(&scene.path("old/uefi-vars.fd"));
}

#[test]
fn a_backup_is_read_confined() {
    let (scene, true) = (scene!(), has_tools()) else {
        return;
    };
    let fixtures = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/control/fixtures");
    scene.shell(&format!("cp -r '{fixtures}'/backup-v* ."));
    let trace = strict(&scene, "verify backup-v2");
    assert!(trace.confines_reads("backup.json") && trace.confines_reads("disk0.raw"));
    assert!(strict(&scene, "verify backup-v1").confines_reads("vm.toml"));
}

#[test]
fn a_vm_reads_its_images_its_snapshot_and_a_migration_confined() {
    let (scene, true) = (scene!(), has_tools() && require_kvm()) else {
        return;
    };
    scene.shell("mkdir vm; qemu-img create -f qcow2 vm/a.qcow2 1M");
    scene.write("vm/kernel", stent_guests::TEST_GUEST);
    let settings = "kernel = 'kernel'\ncmdline = 'echo'\nmemory = '64M'\nserial = 'none'";
    scene.write(
        "vm/vm.toml",
        format!("{settings}\n[[disk]]\npath = 'a.qcow2'"),
    );
    let stent = |arguments: &str| {
        let mut stent = Command::new(env!("CARGO_BIN_EXE_stent"));
        let stent = stent.args(arguments.split(' ')).current_dir(scene.path(""));
        stent.output().unwrap()
    };

    let succeeds = |arguments| stent(arguments).status.success();
    let until_saved = |flags: &str, meanwhile: &dyn Fn()| {
        thread::scope(|scope| {
            let trace = scope.spawn(|| strict(&scene, &format!("run vm{flags}")));
            meanwhile();
            wait_until(|| succeeds("save vm guest.snapshot"));
            trace.join().unwrap()
        })
    };
    let boot = until_saved("", &|| ());
    assert!(boot.confines_reads("a.qcow2") && boot.confines_reads("vm/kernel"));
    for flags in ["", " --restore guest.snapshot"] {
        assert!(until_saved(flags, &|| ()).confines_reads("guest.snapshot"));
    }

    let arrival = until_saved(" --incoming unix:in.sock", &|| {
        thread::scope(|scope| {
            scope.spawn(|| stent("run vm"));
            wait_until(|| succeeds("migrate vm unix:in.sock"));
        });
    });
    // Only the guest's pages are read so.
    let (pages, _) = (arrival.0.iter().find(|it| it.0.starts_with("recvmsg"))).unwrap();
    let socket = pages.split(['<', '>']).nth(1).unwrap();
    assert!(arrival.confines_reads(socket) && arrival.confines_reads("a.qcow2"));
}
