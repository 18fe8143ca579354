//! A VM whose guest keeps a ledger at the start of a sparse disk, and the judge of that disk.

use std::fs::{self, File};
use std::ops::Deref;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use stent_guests::BENCH_GUEST;
use stent_testkit::{output, require_kvm, require_program};

use crate::harness::{Outcome, Running, STENT, Site};

pub const SIZE: u64 = 4 << 20;
const PAGE: usize = 4096;
const RING_PAGES: u64 = 32;

pub struct Scene(Site);

impl Deref for Scene {
    type Target = Site;

    fn deref(&self) -> &Site {
        &self.0
    }
}

/// What the disk holds once the guest has written this many pages.
fn write_twin(path: &Path, latest: u64) {
    let file = File::create(path).unwrap();
    file.set_len(SIZE).unwrap();
    file.write_all_at(&[7; 2 * PAGE], SIZE / 2 + 512).unwrap();
    for number in latest.saturating_sub(RING_PAGES - 1)..=latest {
        let page = number.to_le_bytes().repeat(PAGE / 8);
        (file.write_all_at(&page, number % RING_PAGES * PAGE as u64)).unwrap();
    }
}

impl Scene {
    /// The disk is `name` in the VM's directory, and has these other `keys`.
    pub fn new(name: &str, keys: &str) -> Option<Self> {
        require_program("qemu-img", "qemu-utils").filter(|_| require_kvm())?;
        let disk = format!("[[disk]]\n# Patients\npath = '{name}' # on the old array\n{keys}");
        let this = Self(Site::new(&disk));
        fs::write(this.file("guest.elf"), BENCH_GUEST).unwrap();
        fs::create_dir(this.outside("far")).unwrap();
        write_twin(&this.outside("twin.raw"), 0);
        match name.split_once('.') {
            Some((_, "raw")) => write_twin(&this.file(name), 0),
            _ => this.qemu_img(&format!("convert -O qcow2 twin.raw vm/{name}")),
        }
        Some(this)
    }

    pub fn outside(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    #[track_caller]
    pub fn qemu_img(&self, arguments: &str) {
        let mut command = Command::new("qemu-img");
        output(command.args(arguments.split(' ')).current_dir(&self.root));
    }

    pub fn stent_command(&self, arguments: &str) -> Command {
        let mut command = Command::new(STENT);
        command.args(arguments.split(' ')).current_dir(&self.root);
        command
    }

    pub fn run(&self, arguments: &str) -> Outcome {
        Outcome::of(&mut self.stent_command(arguments), b"")
    }

    pub fn move_to(&self, arguments: &str) -> Outcome {
        self.run(&format!("disk move vm scsi:0 {arguments}"))
    }

    /// Also gives the latest number that the guest has found.
    pub fn boot(&self) -> (Running, u64) {
        let mut vm = self.start(&[]);
        vm.console.send("ledger");
        let found = vm.console.until("working")[0].parse().unwrap();
        (vm, found)
    }

    pub fn stop(&self, mut vm: Running) {
        self.stent("stop", &["--force"]).expect(0, &[]);
        vm.process.wait();
    }

    pub fn settings(&self) -> String {
        fs::read_to_string(self.file("vm.toml")).unwrap()
    }

    /// The disk that `vm.toml` names, and its format as QEMU calls it.
    pub fn owner(&self) -> (PathBuf, String) {
        let settings: toml::Table = self.settings().parse().unwrap();
        let disk = &settings["disk"][0];
        let path = self.directory.join(disk["path"].as_str().unwrap());
        let format = disk.get("format").map(|it| it.as_str().unwrap());
        let format = format.unwrap_or_else(|| path.extension().unwrap().to_str().unwrap());
        let format = if format == "vhd" { "vpc" } else { format }.into();
        (path, format)
    }

    /// Checks that the stopped VM's disk is whole, and has all that the guest was `told` of.
    #[track_caller]
    pub fn judge(&self, told: u64) {
        let (path, format) = self.owner();
        let path = path.display();
        self.qemu_img(&format!("convert -f {format} -O raw {path} seen.raw"));
        let seen = fs::read(self.outside("seen.raw")).unwrap();
        let pages = seen.chunks(PAGE).take(RING_PAGES as usize);
        let latest = pages.map(|it| u64::from_le_bytes(*it.first_chunk().unwrap()));
        let latest = latest.max().unwrap();
        assert!(latest >= told, "{path} has {latest} writes of {told}");
        assert_eq!(seen.len() as u64, SIZE);
        write_twin(&self.outside("twin.raw"), latest);
        self.qemu_img(&format!("compare -f {format} -F raw {path} twin.raw"));
    }
}

/// Has the guest write, flush and check its ledger. Gives its latest number, unless it has gone.
pub fn audit(vm: &mut Running) -> Option<u64> {
    vm.console.try_send("check").ok()?;
    let line = vm.console.try_line().ok()?;
    Some(line.parse().expect(&line))
}
