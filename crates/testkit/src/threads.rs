//! A process's threads, as `/proc` shows them.

use std::fs;

/// One thread's `status` file.
pub struct Thread(String);

impl Thread {
    /// Those whose name starts with `prefix`. Any may end meanwhile, and is then left out.
    pub fn all(pid: u32, prefix: &str) -> Vec<Self> {
        let tasks = fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
        let statuses = tasks.flat_map(|task| fs::read_to_string(task.path().join("status")));
        let threads = statuses.map(Self);
        threads.filter(|it| it.name().starts_with(prefix)).collect()
    }

    /// Those with exactly this name.
    pub fn named(pid: u32, name: &str) -> Vec<Self> {
        let mut threads = Self::all(pid, name);
        threads.retain(|thread| thread.name() == name);
        threads
    }

    pub fn name(&self) -> &str {
        self.field("Name")
    }

    #[track_caller]
    pub fn field(&self, key: &str) -> &str {
        let mut fields = self.0.lines().filter_map(|line| line.split_once(":\t"));
        fields.find(|field| field.0 == key).expect(key).1
    }

    /// A text that stays the same while the thread sleeps.
    pub fn activity(&self) -> String {
        let keys = [
            "State",
            "voluntary_ctxt_switches",
            "nonvoluntary_ctxt_switches",
        ];
        keys.map(|key| self.field(key)).join(" ")
    }
}

/// The [`Thread::activity`] of [`Thread::all`].
pub fn activity(pid: u32, prefix: &str) -> Vec<String> {
    Vec::from_iter(Thread::all(pid, prefix).iter().map(Thread::activity))
}
