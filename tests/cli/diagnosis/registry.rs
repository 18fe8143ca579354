//! What a VM's entry tells, and when there is one.

use std::process::Command;
use std::time::Duration;
use std::{env, fs, thread};

use rustix::process::Signal;
use stent::{Config, Serial, Vm};
use stent_registry::Snapshot;
use stent_testkit::Thread;

use super::RUNTIME;
use crate::support::{Folder, Running, folder, wait_until};

fn snapshots(folder: &Folder) -> Vec<Snapshot> {
    let found = stent_registry::survey(&[folder.path().join("run")], Duration::from_secs(60));
    found.running.into_iter().map(|vm| vm.snapshot).collect()
}

#[test]
fn a_snapshot_counts_the_guests_requests_and_names_its_threads() {
    let folder = folder!();
    let mut command = folder.boot("exitless-io", "--disk disk.img --cpus 2");
    command.env(RUNTIME, folder.path().join("run"));
    let (stent, mut console) = Running::with_console(command);
    console.until("before");
    let before = snapshots(&folder).remove(0);
    console.send("");
    console.until("after");
    let after = snapshots(&folder).remove(0);

    assert_eq!(
        (after.pid, &*after.description.name),
        (stent.id(), "disk.img")
    );
    let [used, unused] = &after.disk_queues[..] else {
        panic!("{after:?}");
    };
    assert_eq!((used.reads, used.read_bytes), (100, 100 * 512));
    assert_eq!((used.writes, used.written_bytes), (100, 100 * 512));
    assert_eq!((used.others, used.failures, used.in_flight), (0, 0, 0));
    assert_eq!(used.latencies.iter().sum::<u64>(), 200);
    assert!((1..after.uptime_ns - before.uptime_ns).contains(&used.latency_ns));
    assert_eq!((&*unused.name, unused.reads), ("scsi-1", 0));
    assert!(after.growth(&before, "exits").unwrap() >= 200);
    assert!(after.vm.contains_key("remote_tlb_flush"));

    assert!(after.threads.iter().any(|thread| thread.role == "scsi0"));
    for thread in &after.threads {
        let comm = fs::read_to_string(format!("/proc/{}/task/{}/comm", after.pid, thread.id));
        assert_eq!(comm.unwrap().trim(), thread.role);
    }
    let line = folder.tool("top --once --interval 0.1").output().unwrap();
    let text = String::from_utf8(line.stdout).unwrap();
    assert!(
        text.contains("scsi-0") && !text.contains("scsi-1"),
        "{text}"
    );
}

#[test]
fn the_monitor_sleeps_until_it_is_asked() {
    let folder = folder!();
    let (stent, mut console) = folder.start("idle", "echo");
    let monitor = || {
        let thread = Thread::named(stent.id(), "monitor").pop()?;
        Some(thread.activity()).filter(|it| it.starts_with('S'))
    };
    let mut chat = || {
        for _ in 0..20 {
            console.send("ping");
            assert_eq!(console.line(), "ping");
        }
        thread::sleep(Duration::from_millis(300));
    };
    wait_until(|| {
        let before = monitor();
        chat();
        before.is_some() && before == monitor()
    });
    let before = monitor();
    snapshots(&folder);
    wait_until(|| monitor().is_some_and(|now| Some(now) != before));
}

#[test]
fn an_entry_goes_with_its_vm_however_that_ends() {
    let folder = folder!();
    let entries = || fs::read_dir(folder.path().join("run")).unwrap().count();
    for (signal, left_behind) in [(Signal::QUIT, 0), (Signal::KILL, 1)] {
        let (mut stent, _console) = folder.start("vm", "echo");
        assert_eq!(entries(), 1);
        stent.signal(signal);
        stent.status();
        assert_eq!(entries(), left_behind);
        assert_eq!((folder.top().len(), entries()), (0, 0));
    }
}

#[test]
fn a_vm_that_cannot_register_says_so_and_runs() {
    let folder = folder!();
    let mut command = folder.boot("hello", "");
    let output = command.env(RUNTIME, "disk.img/run").output().unwrap();
    let messages = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{messages}");
    assert!(
        messages.contains("can't register in disk.img/run"),
        "{messages}"
    );
}

#[test]
fn embedded_vms_register_unless_they_opt_out() {
    let folder = folder!();
    // Only a new process can safely have another environment.
    if env::var_os("STENT_TEST_EMBEDDED").is_none() {
        let mut again = Command::new(env::current_exe().unwrap());
        again.args(["--exact", thread::current().name().unwrap()]);
        again.env("STENT_TEST_EMBEDDED", "1");
        let output = again
            .env(RUNTIME, folder.path().join("run"))
            .output()
            .unwrap();
        let report = String::from_utf8_lossy(&output.stdout);
        return assert!(report.contains("1 passed"), "{report}");
    }
    let start = |registered| {
        let config = Config::builder().kernel(folder.path().join("guest.elf"));
        let config = config.cmdline("echo").serial(Serial::file("/dev/null"));
        Vm::start(config.registered(registered).build()).unwrap()
    };
    let vcpu_threads = || {
        let directories = stent_registry::visible_directories();
        let found = stent_registry::survey(&directories, Duration::from_secs(60)).running;
        let ids = |vm: &Snapshot| Vec::from_iter(vm.vcpu_threads().map(|thread| thread.id));
        Vec::from_iter(found.iter().map(|vm| ids(&vm.snapshot)))
    };
    let vms = [true, false, true].map(start);
    wait_until(|| vcpu_threads().iter().all(|ids| ids.len() == 1));
    let found = vcpu_threads();
    assert!(found.len() == 2 && found[0] != found[1], "{found:?}");
    vms[0].stop().unwrap();
    assert_eq!(vcpu_threads().len(), 1);
}
