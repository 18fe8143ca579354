//! Moves between file systems that are full, or that hang.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::symlink;

use stent_testkit::{Volume, in_private_network, wait_until};

use super::scene::{Scene, audit};
use crate::harness::{json, names_in};

/// The volume is `small`, beside the VM's directory.
fn with_a_volume(test: impl FnOnce(&Volume, &Scene)) {
    in_private_network(|| {
        if let Some((scene, volume)) = Scene::new("a.raw", "").zip(Volume::new(16 << 20)) {
            symlink(volume.path(), scene.outside("small")).unwrap();
            test(&volume, &scene);
        }
    });
}

#[test]
fn a_guest_that_a_full_host_disk_has_paused_goes_on_once_its_disk_has_moved() {
    with_a_volume(|volume, scene| {
        scene.move_to("small/b.raw").expect(0, &[]);
        let (mut vm, _) = scene.boot();
        let mut filler = File::create(volume.path().join("filler")).unwrap();
        io::copy(&mut io::repeat(1), &mut filler).unwrap_err();
        (0..32).for_each(|_| vm.console.send("check"));
        wait_until(|| vm.log().contains("No space left"));

        scene.move_to("far/c.raw").expect(0, &[]);
        scene.run("resume vm").expect(0, &[]);
        let told = (0..32).map(|_| vm.console.line()).last().unwrap();
        _ = io::copy(&mut io::repeat(1), &mut filler);
        scene.move_to("small/d.raw").refused(3, &["free space"]);
        assert_eq!(names_in(volume.path()), ["filler"]);
        assert!(audit(&mut vm).unwrap() > told.parse().unwrap());
        scene.stop(vm);
        scene.judge(told.parse().unwrap());
    });
}

#[test]
fn a_copy_leaves_the_guest_room_on_its_own_file_system() {
    with_a_volume(|volume, scene| {
        fs::write(scene.file("a.raw"), vec![1; 4 << 20]).unwrap();
        scene.move_to("small/b.raw").expect(0, &[]);
        let space = rustix::fs::statvfs(volume.path()).unwrap();
        let filling = space.f_bavail * space.f_frsize - (1280 << 10);
        fs::write(volume.path().join("filler"), vec![1; filling as usize]).unwrap();
        (scene.move_to("small/c.raw --bandwidth 1K")).refused(3, &["would fill"]);
        assert_eq!(names_in(volume.path()), ["b.raw", "filler"]);
    });
}

mod sweeps {
    use super::*;

    #[test]
    #[ignore = "it waits for storage that hangs"]
    fn a_destination_that_hangs_holds_up_neither_the_guest_nor_a_cancellation() {
        with_a_volume(|volume, scene| {
            let (mut vm, _) = scene.boot();
            let job = scene.move_to("small/b.raw --bandwidth 1M --detach --json");
            let job = format!("/v1/jobs/{}", job.json()["id"].as_str().unwrap());
            wait_until(|| !names_in(volume.path()).is_empty());
            let frozen = volume.freeze();
            (0..100).for_each(|_| _ = audit(&mut vm).unwrap());
            scene.curl(&format!("{job}/cancel"), &["-X", "POST"]);
            wait_until(|| json(&scene.curl(&job, &[]).1)["state"] != "running");
            let told = audit(&mut vm).unwrap();
            drop(frozen);
            wait_until(|| names_in(volume.path()).is_empty());
            scene.stop(vm);
            scene.judge(told);
        });
    }
}
