//! `--copy-disks`, between directories that each have a disk of their own. qemu-img judges the copies.

mod faults;
mod history;
mod moves;
mod places;

use std::fs::{self, File};
use std::ops::Deref;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use stent_testkit::{names_in, output, require_program};

use crate::harness::{Process, Site};
use crate::proxy::{Message, Proxy};

const SIZE: u64 = 1 << 30;
/// Where the disk has data that the guest never touches.
const ISLANDS: [u64; 3] = [1 << 20, 700 << 20, SIZE - ISLAND];
const ISLAND: u64 = 256 << 10;
const RECEIVE: &str = "--incoming in.sock --copy-disks";
const NEVER_RAN: &str = "The guest never ran here";
const STAYS: &str = "The guest stays here";
const STALE: &str = "is a stale copy";

/// The disk is `a/disk.raw`, and `b` names one that it lacks.
struct Apart {
    site: Site,
    qemu_img: PathBuf,
}

impl Deref for Apart {
    type Target = Site;

    fn deref(&self) -> &Site {
        &self.site
    }
}

impl Apart {
    fn new() -> Option<Self> {
        let (site, qemu_img) = (Site::new("")?, require_program("qemu-img", "qemu-utils")?);
        let disk = File::create(site.path("a/disk.raw")).unwrap();
        disk.set_len(SIZE).unwrap();
        for offset in ISLANDS {
            let words = (offset..offset + ISLAND).step_by(8);
            let bytes = Vec::from_iter(words.flat_map(u64::to_le_bytes));
            disk.write_all_at(&bytes, offset).unwrap();
        }
        let this = Self { site, qemu_img };
        this.name("a", "disk.raw", "");
        this.name("b", "disk.raw", "");
        Some(this)
    }

    /// Writes a directory's settings. `rest` follows the disk's lines.
    fn name(&self, host: &str, disk: impl AsRef<Path>, rest: &str) {
        let (start, disk) = ("kernel = '../guest.elf'\nmemory = '32M'", disk.as_ref());
        let settings = format!("{start}\n[[disk]]\npath = {disk:?}\nserial = 'data'\n{rest}");
        fs::write(self.path(host).join("vm.toml"), settings).unwrap();
    }

    /// Its guest keeps writing to the disk, and reads each write back.
    fn boot(&self) -> Process {
        self.start("dirty 1 1 16")
    }

    fn wait_in(&self, host: &str) -> Process {
        self.await_guest(&format!("{host} {RECEIVE}"))
    }

    #[track_caller]
    fn qemu_img(&self, arguments: &str) -> String {
        let mut command = Command::new(&self.qemu_img);
        output(
            command
                .args(arguments.split(' '))
                .current_dir(self.path("")),
        )
    }

    /// Moves the guest. While neither side runs it, qemu-img compares `files`.
    #[track_caller]
    fn carry(&self, vm: &mut Process, [from, to]: [&str; 2], files: &str, flags: &str) {
        let mut next = self.wait_in(to);
        let proxy = Proxy::holding(self, Message::Go);
        let flags = format!("--copy-disks --timeout 60 {flags}");
        let mut command = self.spawn(&format!("migrate {from} proxy.sock {flags}"));
        proxy.wait_for_the_message();
        self.qemu_img(&format!("compare -U {files}"));
        proxy.deliver();
        command.expect(0, &["of disks"]);
        vm.expect(0, &["is now a stale copy"]);
        self.status_of(&next, to);
        std::mem::swap(vm, &mut next);
    }

    /// The names in a directory that have to do with its disk.
    fn disks_in(&self, host: &str) -> Vec<String> {
        let mut names = names_in(&self.path(host));
        names.retain(|name| name.contains("disk."));
        names
    }
}

/// Checks that the guest runs in `vm`, goes on writing, and has lost nothing.
#[track_caller]
fn check(vm: &mut Process) {
    let mut writes = || {
        vm.console.send("check");
        let answer = vm.console.line();
        answer.rsplit(' ').next().unwrap().parse::<u64>().unwrap()
    };
    let before = writes();
    stent_testkit::wait_until(|| writes() > before);
}
