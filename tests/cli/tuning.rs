//! Placement on the host, as the kernel reports it.

use std::fs;

use rustix::thread::sched_getaffinity;
use stent_testkit::Thread;

use crate::support::{Running, folder, wait_until};

/// The CPUs that the thread with this name may run on.
fn cpus_of(stent: &Running, name: &str) -> String {
    wait_until(|| !Thread::named(stent.id(), name).is_empty());
    let threads = Thread::named(stent.id(), name);
    threads[0].field("Cpus_allowed_list").into()
}

#[test]
fn threads_are_pinned_and_memory_is_bound() {
    let folder = folder!();
    let ours = sched_getaffinity(None).unwrap();
    let [first, second, ..] = (0..1024)
        .filter(|&cpu| ours.is_set(cpu))
        .collect::<Vec<_>>()[..]
    else {
        return stent_testkit::skip("this process has only one CPU");
    };
    let options = format!("--cpus 2 --pin-vcpus {second},{first} --pin-io {first} --numa-nodes 0");
    let (stent, _console) = Running::ready(folder.boot("power-button", &options));
    for (name, cpu) in [
        ("vcpu0", second),
        ("vcpu1", first),
        ("scsi0", first),
        ("serial", first),
    ] {
        assert_eq!(cpus_of(&stent, name), cpu.to_string(), "{name}");
    }
    // The command's own thread stands for an embedder's.
    assert_ne!(cpus_of(&stent, "stent"), first.to_string());
    let policies = fs::read_to_string(format!("/proc/{}/numa_maps", stent.id())).unwrap();
    assert_eq!(policies.matches(" bind:0 anon=").count(), 1, "{policies}");
}

#[test]
fn a_placement_that_cannot_be_had_is_refused() {
    let folder = folder!();
    for (arguments, phrases) in [
        ("--pin-vcpus 1023", ["CPU 1023", "choose from"]),
        ("--numa-nodes 1023", ["no NUMA node 1023", "lscpu"]),
        (
            "--dedicated-cores",
            ["a host CPU for each vCPU", "`pin-vcpus`"],
        ),
        (
            "--pmu-events cycles",
            ["counters that the VM lacks", "set `pmu`"],
        ),
    ] {
        folder.expect_refusal(&mut folder.boot("hello", arguments), 2, &phrases);
    }

    let free = fs::read_to_string("/sys/kernel/mm/hugepages/hugepages-2048kB/free_hugepages");
    let pages = free.unwrap().trim().parse::<u64>().unwrap() + 32;
    let arguments = format!("--hugepages 2M --memory {}M", 2 * pages);
    let phrases = [
        &format!("{pages} free pages of 2M"),
        "hugepages-2048kB/nr_hugepages",
    ];
    folder.expect_refusal(&mut folder.boot("hello", &arguments), 3, &phrases);
}
