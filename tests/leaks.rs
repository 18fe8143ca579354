//! What a VM leaves in its process. This counts descriptors, threads and mappings, so it runs alone.

use std::path::PathBuf;
use std::{fs, thread};

use stent::{Bus, Config, Disk, Serial, Vm};
use stent_guests::TEST_GUEST;

const STARTS: usize = 1000;
const WORKERS: usize = 8;

/// Less the file that glibc's allocator opens for a moment, perhaps as the supervisor exits.
fn descriptors() -> Vec<PathBuf> {
    let entries = fs::read_dir("/proc/self/fd").unwrap();
    let targets = entries.filter_map(|entry| fs::read_link(entry.unwrap().path()).ok());
    let mut targets = Vec::from_iter(targets.filter(|it| !it.ends_with("overcommit_memory")));
    targets.sort();
    targets
}

fn threads() -> usize {
    fs::read_dir("/proc/self/task").unwrap().count()
}

/// Those of files and of KVM, and how many others there are.
fn mappings() -> (Vec<String>, usize) {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let names = maps.lines().map(|line| line.split_whitespace().nth(5));
    let named = names.clone().flatten().filter(|name| *name != "[heap]");
    let mut named = Vec::from_iter(named.map(String::from));
    named.sort();
    (named, names.filter(Option::is_none).count())
}

#[test]
fn a_thousand_starts_and_drops_leave_no_descriptor_thread_or_mapping() {
    if !stent_testkit::require_kvm() {
        return;
    }
    let files = tempfile::tempdir().unwrap();
    let file = |name: &str, contents: &[u8]| {
        let path = files.path().join(name);
        fs::write(&path, contents).unwrap();
        path
    };
    let config = Config::load(file(
        "vm.toml",
        b"display = '640x480'\nmemory = '64M'\ncpus = 2",
    ))
    .unwrap()
    .into_builder()
    .kernel(file("guest.elf", TEST_GUEST))
    .cmdline("spin")
    .disk(Disk::new(file("scsi.raw", &[0; 4096])))
    .disk(Disk::new(file("sata.raw", &[0; 4096])).bus(Bus::Sata));
    let start = |log: &str| {
        let serial = Serial::file(files.path().join(log));
        Vm::start(config.clone().serial(serial).build())
    };
    let before = (descriptors(), threads());

    // The serial log is the last thing that a start opens.
    start("absent/log").unwrap_err();
    assert_eq!(descriptors(), before.0);
    let vm = start("log").unwrap();
    vm.stop().unwrap();
    assert_eq!(descriptors(), before.0);
    vm.screenshot().unwrap();

    drop(vm);

    let machine = Config::builder()
        .sandbox(stent::Sandbox::Strict)
        .kernel(files.path().join("guest.elf"))
        .cmdline("spin")
        .memory("64M".parse().unwrap())
        .display("640x480".parse().unwrap())
        .agent(true);
    let named = mappings().0;
    // Most of a start is waiting for KVM, so several run at once.
    thread::scope(|scope| {
        for worker in 0..WORKERS {
            let disk = |bus| Disk::new(file(&format!("{worker}{bus:?}.raw"), &[0; 4096])).bus(bus);
            let config = machine.clone().disk(disk(Bus::Scsi)).disk(disk(Bus::Sata));
            let config = config.build();
            scope.spawn(move || {
                for round in 0..STARTS / WORKERS {
                    let vm = Vm::start(config.clone()).unwrap();
                    if round % 2 == 0 {
                        vm.pause().unwrap();
                    }
                }
            });
        }
    });
    assert_eq!(descriptors(), before.0);
    stent_testkit::wait_until(|| threads() == before.1);
    let after = mappings();
    assert_eq!(after.0, named);
    // The C library keeps some stacks and arenas, but far fewer than one for each start.
    assert!(after.1 < STARTS / 4, "{} anonymous mappings", after.1);
}
