//! What a process and the host have in use, from `/proc`.

use std::collections::BTreeMap;
use std::fs;

use stent_testkit::Thread;

const KIB_PER_MIB: f64 = 1024.0;
/// A mapping of at least this size is the guest's RAM.
const RAM_KIB: u64 = 1 << 20;
const FRAMEBUFFER_KIB: u64 = 16 << 10;

fn kib(line: &str, key: &str) -> Option<u64> {
    line.strip_prefix(key)?
        .trim_end_matches("kB")
        .trim()
        .parse()
        .ok()
}

/// The pages that no other process maps, outside guest RAM and the framebuffer. A program's code is
/// among them unless it runs twice.
pub fn private_mib(process: u32) -> f64 {
    let (mut size, mut total) = (0, 0);
    for line in fs::read_to_string(format!("/proc/{process}/smaps"))
        .unwrap()
        .lines()
    {
        size = kib(line, "Size:").unwrap_or(size);
        if size < RAM_KIB && size != FRAMEBUFFER_KIB {
            let keys = ["Private_Clean:", "Private_Dirty:", "Swap:"];
            total += keys.into_iter().find_map(|key| kib(line, key)).unwrap_or(0);
        }
    }
    total as f64 / KIB_PER_MIB
}

/// All that processes and the kernel hold, less the page cache and what else could be dropped.
pub fn host_mib() -> f64 {
    let text = fs::read_to_string("/proc/meminfo").unwrap();
    let keys = [
        "AnonPages:",
        "Shmem:",
        "SUnreclaim:",
        "KernelStack:",
        "PageTables:",
        "SecPageTables:",
        "VmallocUsed:",
        "Percpu:",
    ];
    let held = text
        .lines()
        .flat_map(|line| keys.map(|key| kib(line, key)))
        .flatten();
    held.sum::<u64>() as f64 / KIB_PER_MIB
}

/// How often each thread has left a processor, by its id and name.
pub fn switches(process: u32) -> BTreeMap<String, u64> {
    let entry = |thread: &Thread| {
        let keys = ["voluntary_ctxt_switches", "nonvoluntary_ctxt_switches"];
        let counts = keys.map(|key| thread.field(key).parse::<u64>().unwrap());
        (
            format!("{} ({})", thread.field("Pid"), thread.name()),
            counts.iter().sum(),
        )
    };
    Thread::all(process, "").iter().map(entry).collect()
}

pub fn children(process: u32) -> Vec<u32> {
    let tasks = fs::read_dir(format!("/proc/{process}/task"))
        .unwrap()
        .flatten();
    let lists = tasks.flat_map(|task| fs::read_to_string(task.path().join("children")));
    let lists = String::from_iter(lists);
    lists.split_whitespace().flat_map(str::parse).collect()
}
