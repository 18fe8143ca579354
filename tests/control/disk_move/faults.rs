//! A kill, ENOSPC or EIO at each host write of a move.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::thread;

use stent_testkit::faults::{Fault, HostWrite, Trap, sweep};
use stent_testkit::{LoopDevice, wait_until};

use super::scene::{SIZE, Scene, audit};
use crate::harness::{Process, assert_has, names_in};

/// The images that have names which a person or a `vm.toml` would use.
fn plausible(scene: &Scene) -> Vec<PathBuf> {
    let names = ["vm/a.raw", "vm/a.qcow2", "far/b.raw", "far/b.qcow2"];
    let paths = names.map(|name| scene.outside(name));
    paths.into_iter().filter(|it| it.exists()).collect()
}

fn has_partial_file(scene: &Scene) -> bool {
    let mut names = names_in(&scene.outside("far")).into_iter();
    names.any(|name| name.contains(".partial"))
}

/// `succeeded` is what the command said, if it lived to.
fn check_aftermath(scene: &Scene, to: &Path, told: u64, succeeded: Option<bool>) {
    scene.judge(told);
    let (owner, format) = scene.owner();
    assert!(succeeded.is_none_or(|it| it == (owner == to)));
    assert!(succeeded.is_none() || !has_partial_file(scene));
    let others = || plausible(scene).into_iter().filter(|it| *it != owner);
    let mut is_untidy = has_partial_file(scene);
    for other in others() {
        // Until the next start sets it aside, it is as good as the disk.
        let (owner, other) = (owner.display(), other.display());
        assert!(succeeded.is_none(), "{other} is left");
        scene.qemu_img(&format!("compare -f {format} {owner} {other}"));
        is_untidy = true;
    }
    if is_untidy {
        let (mut vm, found) = scene.boot();
        assert!(found >= told && others().next().is_none());
        wait_until(|| !has_partial_file(scene));
        vm.process.kill();
    }
}

fn interrupt_running(scene: &Scene, to: &Path, trap: Trap) -> Option<HostWrite> {
    let (fault, (mut vm, mut told)) = (trap.fault, scene.boot());
    let armed = trap.attach(vm.process.id());
    let mut command = scene.stent_command(&format!("disk move vm scsi:0 {}", to.display()));
    command.stdout(Stdio::null()).stderr(Stdio::null());
    let mut command = Process(command.spawn().unwrap());
    while let Some(latest) = audit(&mut vm) {
        told = latest;
        if command.has_ended() {
            break;
        }
    }
    let (succeeded, hit) = (command.wait() == Some(0), armed.disarm());
    println!("{fault:?} at {hit:?}");
    let has_lived = hit.is_none() || fault != Fault::Kill;
    if has_lived {
        told = audit(&mut vm).expect("the guest has gone");
    }
    vm.process.kill();
    assert!(succeeded || hit.is_some());
    check_aftermath(scene, to, told, has_lived.then_some(succeeded));
    hit
}

fn assert_reaches_each_step(hit: &[HostWrite]) {
    for call in ["create", "write", "sync", "rename", "unlink"] {
        assert!(hit.iter().any(|it| it.call == call), "no {call} was hit");
    }
}

/// The copy's writes are counted apart, as their number depends on the guest.
fn sweep_vms(attempt: impl Fn(Trap) -> Option<HostWrite> + Sync) {
    let others = |it: &HostWrite| {
        let mut unrelated = ["mirror", "scsi", "recorder"].into_iter();
        !unrelated.any(|name| it.thread.starts_with(name))
    };
    let kinds: [fn(&HostWrite) -> bool; 2] = [others, |it| it.thread == "mirror"];
    let attempt = &attempt;
    thread::scope(|threads| {
        for fault in [Fault::Kill, Fault::NoSpace, Fault::Io] {
            threads.spawn(move || {
                let hits =
                    |kind| (1..).map_while(move |nth| attempt(Trap::new(fault, nth).only(kind)));
                assert_reaches_each_step(&Vec::from_iter(kinds.into_iter().flat_map(hits)));
            });
        }
    });
}

fn sweep_running(from: &str, to: &str) {
    if Scene::new(from, "").is_some() {
        sweep_vms(|trap| {
            let scene = Scene::new(from, "")?;
            interrupt_running(&scene, &scene.outside(to), trap)
        });
    }
}

#[test]
fn no_fault_in_a_running_vms_move_loses_a_write_or_leaves_two_owners() {
    sweep_running("a.raw", "far/b.raw");
}

#[test]
fn a_guest_waits_and_both_copies_stay_if_the_settings_cannot_be_made_durable() {
    let Some(scene) = Scene::new("a.raw", "") else {
        return;
    };
    let (mut vm, _) = scene.boot();
    let trap = Trap::new(Fault::Io, 1).lasting();
    let trap = trap.only(|it| it.thread == "supervisor" && it.call == "sync");
    let armed = trap.attach(vm.process.id());
    (scene.move_to("far/b.raw")).refused(3, &["a power cut may undo", "is paused"]);
    armed.disarm().unwrap();
    assert_has(names_in(&scene.directory).concat(), &["a.raw.unused-"]);
    assert_has(scene.run("status vm").output, &["paused"]);
    scene.run("resume vm").expect(0, &[]);
    let told = audit(&mut vm).unwrap();
    scene.stop(vm);
    scene.judge(told);
}

mod sweeps {
    use super::*;

    #[test]
    #[ignore = "it starts a VM for each of many faults"]
    fn nor_does_one_between_qcow2_images() {
        sweep_running("a.qcow2", "far/b.qcow2");
    }

    #[test]
    #[ignore = "it starts a VM for each of many faults"]
    fn nor_does_one_on_the_way_to_a_device() {
        let attach = || {
            let scene = Scene::new("a.raw", "")?;
            fs::write(scene.outside("lun"), vec![0; SIZE as usize]).unwrap();
            Some((LoopDevice::attach(&scene.outside("lun"), &[])?, scene))
        };
        if attach().is_some() {
            sweep_vms(|trap| {
                let (device, scene) = attach()?;
                interrupt_running(&scene, &device.path, trap)
            });
        }
    }

    #[test]
    #[ignore = "it makes a move for each of many faults"]
    fn nor_does_one_while_the_vm_is_stopped() {
        if Scene::new("a.raw", "").is_none() {
            return;
        }
        assert_reaches_each_step(&sweep(|trap| {
            let (scene, fault) = (Scene::new("a.raw", "")?, trap.fault);
            let (output, hit) = trap.run(&scene.stent_command("disk move vm a.raw far/b.qcow2"));
            println!("{fault:?} at {hit:?}: {output:?}");
            assert!(output.status.success() || hit.is_some());
            let succeeded = output.status.code().map(|code| code == 0);
            assert!(succeeded.is_some() || fault == Fault::Kill);
            check_aftermath(&scene, &scene.outside("far/b.qcow2"), 0, succeeded);
            hit
        }));
    }
}
