//! A VM that moves between hosts while something holds its device open, as multipathd does.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use crate::harness::Site;

const EACH_MODE: [&str; 2] = ["", "direct = false"];

#[test]
fn a_vm_that_comes_back_reads_what_it_wrote_on_the_other_host() {
    for keys in EACH_MODE {
        let Some(site) = Site::new("") else { return };
        let Some([first, _second]) = site.two_hosts(keys) else {
            return;
        };
        let holder = File::open(&first.path).unwrap();
        holder.read_exact_at(&mut [0; 4096], 0).unwrap();
        let mut vm = site.boot("b");
        vm.work();
        site.cut_power("b", vm);
        assert_ne!(site.disk_count(), 0);

        // A backup reads the disk as the guest would.
        let _vm = site.boot("a");
        site.expect("backup a seen --freeze off", 0, &[]);
        let [seen, stored] =
            ["seen/disk0.raw", "disk.img"].map(|it| fs::read(site.path(it)).unwrap());
        assert!(seen == stored, "stale data with `{keys}`");
    }
}

#[test]
fn nothing_of_a_killed_vms_lands_after_it_has_ended() {
    for keys in EACH_MODE {
        let Some(site) = Site::new("") else { return };
        let Some([first, second]) = site.two_hosts(keys) else {
            return;
        };
        let holder = File::open(&first.path).unwrap();
        let mut vm = site.boot("a");
        vm.work();
        vm.kill();

        let other_host = File::options().write(true).open(&second.path).unwrap();
        other_host.write_all_at(&[0xff; 4096], 0).unwrap();
        other_host.sync_all().unwrap();
        holder.sync_all().unwrap();
        assert_eq!(site.disk_count(), u64::MAX, "overwritten with `{keys}`");
    }
}
