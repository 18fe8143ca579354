//! `stent clone`, on the real binary, judged by qemu-img, other people's readers and a running guest.

mod base;
mod disks;
#[expect(dead_code, reason = "the migration tests use the rest")]
#[path = "../migration/harness.rs"]
mod harness;
mod identity;
mod naming;
#[expect(dead_code, reason = "the durability tests use the rest")]
#[path = "../durability/scene.rs"]
mod scene;

use std::fs;

use stent::Config;
use stent_testkit::require_program;

use harness::Site;

impl Site {
    /// With a VM in `base`, whose disk `system.raw` has data and holes. `more` follows that disk's path.
    fn with_base(settings: &str, more: &str) -> Option<Self> {
        require_program("qemu-img", "qemu-utils")?;
        let site = Self::new("")?;
        site.shell(
            "rm -r a b disk.img; mkdir base; mv guest.elf base
            truncate -s 64M base/system.raw
            seq 100000 | dd of=base/system.raw bs=1M seek=9 conv=notrunc status=none",
        );
        let start = "kernel = \"guest.elf\"\nmemory = \"64M\"\n";
        let text = format!("{start}{settings}\n[[disk]]\npath = \"system.raw\"\n{more}\n");
        site.write("base/vm.toml", text);
        Some(site)
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(name), contents).unwrap();
    }

    #[track_caller]
    fn get(&self, vm: &str, key: &str) -> Option<String> {
        Config::load(self.path(vm)).unwrap().get(key).unwrap()
    }

    /// Boots a VM, has its guest write to the disk, and cuts the power.
    #[track_caller]
    fn use_once(&self, directory: &str) -> String {
        let mut vm = self.boot(directory);
        vm.work();
        let log = vm.log();
        self.cut_power(directory, vm);
        log
    }

    /// Expects a failure that leaves the same files as before.
    #[track_caller]
    fn refuse(&self, arguments: &str, status: i32, phrases: &[&str]) {
        let files = || {
            self.shell(
                "find . ! -name '.tmp*' ! -type d -printf '%p %s %T@\\n' -o -type d -print | sort",
            )
        };
        let before = files();
        self.expect(arguments, status, phrases);
        assert_eq!(files(), before);
    }
}
