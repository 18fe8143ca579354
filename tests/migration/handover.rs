//! Each fault at each phase. There are never two running copies, and so never two writers.

use std::thread;

use crate::harness::{Process, Site, WORKLOAD};
use crate::proxy::Message::{self, *};
use crate::proxy::Proxy;

const PHASES: [Message; 9] = [
    Offer, Blueprint, Accept, Pages, Synced, State, Ready, Go, Running,
];
const NEVER_RAN: &str = "The guest never ran here";
const STAYS: &str = "The guest stays here";
const ARRIVED: &str = "the guest has arrived";

/// A migration that waits for one message.
struct Scene {
    source: Process,
    destination: Process,
    command: Process,
    proxy: Proxy,
    /// The destination's.
    directory: &'static str,
    site: Site,
}

impl Scene {
    fn new(phase: Message, directory: &'static str, options: &str) -> Option<Self> {
        let site = Site::new("")?;
        let source = site.start(WORKLOAD);
        let destination = site.await_guest(&format!("{directory} --incoming in.sock"));
        let proxy = Proxy::holding(&site, phase);
        let command = site.spawn(&format!("migrate a proxy.sock {options}"));
        proxy.wait_for_the_message();
        Some(Self {
            source,
            destination,
            command,
            proxy,
            directory,
            site,
        })
    }

    fn expect_it_stayed(&mut self, cause: &str) {
        self.command.expect(3, &[cause, STAYS]);
        self.site.check(&mut self.source);
        assert_eq!(self.site.status_of(&self.source, "a")["state"], "running");
        assert!(!self.destination.log().contains(ARRIVED));
    }

    fn expect_it_is_unsettled(&mut self) {
        let ways = ["--settle here", "--settle there"];
        self.command.expect(7, &ways);
        for command in [
            "resume a",
            "reset a",
            "migrate a in.sock",
            "disk add a guest.elf,readonly",
            "disk remove a scsi:0",
            "disk grow a --to 2M",
        ] {
            self.site.expect(command, 7, &ways);
        }
        let status = self.site.status_of(&self.source, "a");
        assert_eq!(status["pause"]["reason"], "unsettled");
    }

    fn settle_here(&mut self) {
        assert!(!self.destination.log().contains(ARRIVED));
        self.site.expect("migrate a --settle here", 0, &[]);
        self.site.check(&mut self.source);
    }

    fn settle_there(&mut self) {
        // Without waiting, as it must be there before the guest runs.
        assert!(self.destination.log().contains(ARRIVED));
        let here = self.site.json("status a")["pause"]["reason"].clone();
        assert_eq!(here, "unsettled");
        self.site.expect("migrate a --settle there", 0, &[]);
        self.source.expect(0, &[]);
    }

    fn expect_it_moved(&mut self) {
        self.site.check(&mut self.destination);
        let status = self.site.status_of(&self.destination, self.directory);
        assert_eq!(status["state"], "running");
    }
}

/// Where the files change hands, it tries both a shared directory and a copy.
fn at_each_phase(fault: fn(Message, &mut Scene)) {
    for phase in PHASES {
        let directories: &[_] = if phase < Ready { &["a"] } else { &["a", "b"] };
        for directory in directories {
            println!("at {phase:?}, into {directory}");
            let Some(mut scene) = Scene::new(phase, directory, "--timeout 60") else {
                return;
            };
            fault(phase, &mut scene);
        }
    }
}

#[test]
fn a_link_that_is_cut_at_any_phase_leaves_one_guest() {
    at_each_phase(|phase, scene| {
        scene.proxy.cut();
        if phase < Running {
            scene.destination.expect(3, &[NEVER_RAN]);
        }
        match phase {
            Go => {
                let written = scene.site.disk_count();
                scene.expect_it_is_unsettled();
                assert_eq!(scene.site.disk_count(), written);
                scene.settle_here();
            }
            Running => {
                scene.expect_it_is_unsettled();
                scene.site.wait_for_a_write();
                let wrong = "migrate a --settle here";
                scene.site.expect(wrong, 2, &["has been written"]);
                scene.settle_there();
                scene.expect_it_moved();
            }
            _ => scene.expect_it_stayed("hung up"),
        }
    });
}

#[test]
#[ignore = "slow; `cargo xtask test` runs it"]
fn a_destination_that_is_killed_at_any_phase_leaves_at_most_one_guest() {
    at_each_phase(|phase, scene| {
        if phase == Running {
            scene.site.wait_for_a_write();
        }
        scene.destination.kill();
        scene.proxy.cut();
        match phase {
            Go => {
                scene.expect_it_is_unsettled();
                scene.settle_here();
            }
            Running => {
                scene.expect_it_is_unsettled();
                // No lock is in the way, but the disk is ahead of this copy's memory.
                let wrong = "migrate a --settle here";
                scene.site.expect(wrong, 2, &["has been written"]);
                scene.settle_there();
            }
            _ => scene.expect_it_stayed("hung up"),
        }
    });
}

#[test]
#[ignore = "slow; `cargo xtask test` runs it"]
fn a_source_that_is_killed_at_any_phase_leaves_at_most_one_guest() {
    at_each_phase(|phase, scene| {
        scene.source.kill();
        match phase {
            // The blueprint follows unasked, so the source may have died before or after sending it.
            Offer => scene.proxy.cut(),
            _ => scene.proxy.deliver(),
        }
        if phase >= Go {
            return scene.expect_it_moved();
        }
        let written = scene.site.disk_count();
        // Once it has built its machine, it notices that no one has the disk's lock.
        let status = if phase == Blueprint { 2 } else { 3 };
        scene.destination.expect(status, &[NEVER_RAN]);
        assert_eq!(scene.site.disk_count(), written);
    });
}

#[test]
#[ignore = "slow; `cargo xtask test` runs it"]
fn a_link_that_falls_silent_times_out_and_a_late_go_finds_the_locks_taken() {
    thread::scope(|scope| {
        for phase in [Ready, Go] {
            scope.spawn(move || {
                let Some(mut scene) = Scene::new(phase, "b", "--timeout 6") else {
                    return;
                };
                if phase == Ready {
                    return scene.expect_it_stayed("has not answered");
                }
                scene.expect_it_is_unsettled();
                scene.settle_here();
                scene.proxy.deliver();
                scene.destination.expect(5, &[NEVER_RAN]);
                scene.site.check(&mut scene.source);
            });
        }
    });
}

#[test]
fn a_destination_that_cannot_lock_its_directory_gives_the_guest_back() {
    let Some(mut scene) = Scene::new(Go, "b", "--timeout 60") else {
        return;
    };
    let rival = std::fs::File::open(scene.site.path("b")).unwrap();
    rival.lock().unwrap();
    scene.proxy.deliver();
    scene.destination.expect(5, &[NEVER_RAN]);
    scene.command.expect(5, &["the destination refused", STAYS]);
    scene.site.check(&mut scene.source);
    scene.site.expect("run a", 5, &["already running"]);
}

#[test]
fn a_paused_guest_that_is_settled_here_stays_paused() {
    let Some(site) = Site::new("") else { return };
    let mut source = site.start(WORKLOAD);
    site.expect("pause a", 0, &[]);
    let _destination = site.await_guest("b --incoming in.sock");
    let proxy = Proxy::holding(&site, Go);
    let mut command = site.spawn("migrate a proxy.sock");
    proxy.wait_for_the_message();
    proxy.cut();
    command.expect(7, &[]);
    site.expect("migrate a --settle here", 0, &[]);
    assert_eq!(site.json("status a")["pause"]["reason"], "requested");
    site.expect("resume a", 0, &[]);
    site.check(&mut source);
}

#[test]
fn stopping_an_unsettled_vm_does_not_wait_for_its_guest() {
    let Some(mut scene) = Scene::new(Go, "b", "--timeout 60") else {
        return;
    };
    scene.proxy.cut();
    scene.command.expect(7, &[]);
    let stop = "stop a --timeout 3600";
    scene.site.expect(stop, 1, &["cut at once", "unsettled"]);
    scene.source.expect(1, &["the power was cut"]);
}

#[test]
fn a_cancel_counts_until_the_handover_and_no_longer() {
    use rustix::process::Signal;
    for phase in [Accept, Synced, Ready, Running] {
        let Some(mut scene) = Scene::new(phase, "b", "--timeout 60") else {
            return;
        };
        match phase {
            Accept => scene.command.signal(Signal::INT),
            Synced => {
                (scene.site).expect("migrate a in.sock", 5, &["under way"]);
                scene.site.expect("migrate a --cancel", 0, &[]);
            }
            Ready => scene.site.expect("migrate a --cancel", 0, &[]),
            _ => {
                (scene.site).expect("migrate a --cancel", 2, &["handing its guest over"]);
                scene.proxy.deliver();
                scene.command.expect(0, &["has moved"]);
                return scene.expect_it_moved();
            }
        }
        scene.command.wait_to_say("cancelled. The guest stays here");
        scene.proxy.deliver();
        scene.destination.expect(3, &[NEVER_RAN]);
        scene.site.check(&mut scene.source);

        let mut second = scene.site.await_guest("b --incoming in.sock");
        scene.site.expect("migrate a in.sock", 0, &[]);
        scene.site.check(&mut second);
    }
}
