//! A kill, ENOSPC or EIO at each host write of taking, reverting to and deleting a checkpoint.

use stent_testkit::faults::{Fault, Trap};
use tempfile::TempDir;

use super::*;

/// Whether the VM runs, the verb and the name.
type Case = (bool, &'static str, &'static str);

const TWO: [&str; 2] = ["old", "late"];
const STOPPED: [Case; 4] = [
    (false, "create", "new"),
    (false, "revert", "old"),
    (false, "delete", "old"),
    (false, "delete", "late"),
];
const RUNNING: [Case; 3] = [
    (true, "create", "new"),
    (true, "delete", "old"),
    (true, "delete", "late"),
];

/// A VM with checkpoints, and what its disk held at each and holds now.
struct Original {
    site: Site,
    kept: Vec<(&'static str, Vec<Vec<u8>>)>,
    now: Vec<Vec<u8>>,
}

impl Original {
    fn new(names: &[&'static str]) -> Self {
        let ((site, mut now), mut kept) = (site_with(&["a.raw"], MIB / 2), Vec::new());
        write(&site, None, &mut now, 0, 0, 9);
        for (round, name) in (1..).zip(names.iter().copied()) {
            checkpoint(&site, "create", name);
            kept.push((name, now.clone()));
            for page in [1, 40 * round] {
                write(&site, None, &mut now, 0, page, round as u8);
            }
        }
        Self { site, kept, now }
    }

    fn copy(&self) -> Site {
        let root = TempDir::new().unwrap();
        let directory = root.path().join("vm");
        output(
            Command::new("cp")
                .arg("-a")
                .args([&self.site.directory, &directory]),
        );
        Site { root, directory }
    }

    /// Gives whether the trap sprang.
    fn suffer(&self, (is_running, verb, name): Case, trap: Trap) -> bool {
        let (site, mut now, mut kept) = (self.copy(), self.now.clone(), self.kept.clone());
        let (mut command, fault) = (command(&site, verb, &[name]), trap.fault);
        let mut vm = is_running.then(|| site.start(&[]));
        let (outcome, hit) = match &vm {
            Some(vm) => {
                let armed = trap
                    .only(|it| it.thread != "recorder")
                    .attach(vm.process.id());
                (command.output().unwrap(), armed.disarm())
            }
            None => trap.run(&command),
        };
        println!("{fault:?} at {hit:?} of {verb} {name}: {outcome:?}");
        assert!(hit.is_some() || outcome.status.success());
        vm.take_if(|_| fault == Fault::Kill);

        // What `vm.toml` names has all the data, before anything has been cleared up.
        let listed = list(&site);
        let entry = listed.iter().find(|it| it["name"] == name);
        let is_done = match verb {
            "create" => entry.is_some(),
            "revert" => entry.unwrap()["current"] == true,
            _ => entry.is_none(),
        };
        assert!(is_done || !outcome.status.success());
        match verb {
            "create" if is_done => kept.push((name, now.clone())),
            "revert" if is_done => now.clone_from(&kept[0].1),
            "delete" if entry.is_none_or(|it| it["deleting"] == true) => {
                kept.retain(|it| it.0 != name)
            }
            _ => {}
        }
        assert_like(&site, &now);

        // The guest goes on, and its next write is kept.
        let mut vm = vm.unwrap_or_else(|| site.start(&[]));
        write(&site, Some(&mut vm), &mut now, 0, 40, 7);
        for it in listed.iter().filter(|it| it["deleting"] == true) {
            checkpoint(&site, "delete", it["name"].as_str().unwrap());
        }
        vm.power_off();
        assert_like(&site, &now);
        if kept.is_empty() {
            checkpoint(&site, "create", "last");
            kept.push(("last", now));
        }
        for (name, then) in kept.iter().rev() {
            checkpoint(&site, "revert", name);
            assert_like(&site, then);
            checkpoint(&site, "delete", name);
        }
        assert_eq!(fs::read(site.file("a.raw")).unwrap(), kept[0].1[0]);
        assert_no_trace(&site);
        hit.is_some()
    }
}

/// With each fault at every `stride`th write, each from another start.
fn sweep(checkpoints: &[&'static str], cases: &[Case], stride: usize) {
    if !can_run() {
        return;
    }
    let original = Original::new(checkpoints);
    for &case in cases {
        for (index, fault) in [Fault::Kill, Fault::NoSpace, Fault::Io]
            .into_iter()
            .enumerate()
        {
            let writes = (stride - index * stride / 3..).step_by(stride);
            let hit = writes.take_while(|&nth| original.suffer(case, Trap::new(fault, nth)));
            assert_ne!(hit.count(), 0);
        }
    }
}

#[test]
fn some_faults_lose_nothing_of_a_stopped_vm() {
    sweep(&TWO, &STOPPED, 23);
}

#[test]
fn some_faults_lose_nothing_of_a_running_vm() {
    sweep(&TWO, &RUNNING, 23);
}

#[test]
fn wherever_a_revert_is_killed_the_variables_go_with_the_settings() {
    let site = Site::new("");
    let store = site.file("uefi-vars.fd");
    fs::write(site.file("vm.toml"), "").unwrap();
    fs::write(&store, "then").unwrap();
    checkpoint(&site, "create", "a");
    let has_gone_back = |nth| {
        fs::write(site.file("vm.toml"), "").unwrap();
        fs::write(&store, "now").unwrap();
        let (_, hit) = Trap::new(Fault::Kill, nth).run(&command(&site, "revert", &["a"]));
        attempt(&site, "delete", &["none"]).refused(2, &["no checkpoint called"]);
        let has_gone_back = settings(&site).contains("generation-id");
        let expected = if has_gone_back { "then" } else { "now" };
        assert_eq!(fs::read_to_string(&store).unwrap(), expected, "{hit:?}");
        hit.map(|_| has_gone_back)
    };
    let outcomes = Vec::from_iter((1..).map_while(has_gone_back));
    assert!(outcomes.contains(&true) && outcomes.contains(&false));
}

mod sweeps {
    #[test]
    #[ignore = "it takes minutes"]
    fn no_fault_in_taking_the_first_checkpoint_loses_anything() {
        super::sweep(&[], &[(false, "create", "new"), (true, "create", "new")], 1);
    }

    #[test]
    #[ignore = "it takes minutes"]
    fn no_fault_in_deleting_the_last_checkpoint_loses_anything() {
        super::sweep(
            &["old"],
            &[(false, "delete", "old"), (true, "delete", "old")],
            1,
        );
    }

    #[test]
    #[ignore = "it takes minutes"]
    fn no_fault_loses_anything_of_a_stopped_vm() {
        super::sweep(&super::TWO, &super::STOPPED, 1);
    }

    #[test]
    #[ignore = "it takes minutes"]
    fn no_fault_loses_anything_of_a_running_vm() {
        super::sweep(&super::TWO, &super::RUNNING, 1);
    }
}
