//! What these tests do to a site.

use std::fs;
use std::path::Path;
use std::process::Command;

use stent_testkit::{LoopDevice, output};

use crate::harness::{Process, Site};

impl Site {
    /// Gives the VM in `directory` this disk in place of its own, with more of the table's keys.
    pub fn use_disk(&self, directory: &str, disk: &Path, keys: &str) {
        let path = self.path(directory).join("vm.toml");
        let settings = fs::read_to_string(&path).unwrap();
        let (start, _) = settings.split_once("[[disk]]").unwrap();
        let table = format!("[[disk]]\npath = {disk:?}\nserial = 'records'\n{keys}\n");
        fs::write(path, format!("{start}{table}")).unwrap();
    }

    /// Two devices over `disk.img`, each with a page cache of its own, as two hosts on a SAN have.
    /// The VM in `a` gets the first, and that in `b` the second.
    pub fn two_hosts(&self, keys: &str) -> Option<[LoopDevice; 2]> {
        let attach = |directory| {
            let device = LoopDevice::attach(&self.path("disk.img"), &[])?;
            self.use_disk(directory, &device.path, keys);
            Some(device)
        };
        Some([attach("a")?, attach("b")?])
    }

    /// `arguments` follow `stent run`, and start with the directory.
    #[track_caller]
    pub fn boot(&self, arguments: &str) -> Process {
        let mut vm = self.resume(arguments);
        vm.console.until("ready");
        vm
    }

    /// Like [`Self::boot`], for a guest that is past its greeting.
    #[track_caller]
    pub fn resume(&self, arguments: &str) -> Process {
        let vm = self.spawn(&format!("run {arguments}"));
        self.status_of(&vm, arguments.split(' ').next().unwrap());
        vm
    }

    #[track_caller]
    pub fn cut_power(&self, directory: &str, mut vm: Process) {
        self.expect(&format!("stop {directory} --force"), 0, &[]);
        vm.expect(1, &[]);
    }

    #[track_caller]
    pub fn shell(&self, script: &str) -> String {
        output((Command::new("sh").args(["-ec", script])).current_dir(self.path(".")))
    }
}

impl Process {
    /// Has a guest that has just booted write to its disk, again and again.
    pub fn work(&mut self) {
        self.console.send(crate::harness::WORKLOAD);
        self.console.until("working");
        while self.writes() < 3 {}
    }

    /// How many writes the guest has made. It checks its memory and what it has read first.
    #[track_caller]
    pub fn writes(&mut self) -> u64 {
        self.console.send("check");
        self.console
            .line()
            .rsplit(' ')
            .next()
            .unwrap()
            .parse()
            .unwrap()
    }
}
