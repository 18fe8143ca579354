//! A running VM whose reservations file someone writes over.

use std::fs;

use crate::harness::{Site, WORKLOAD};

#[test]
fn a_vm_outlives_its_reservations_file_and_says_so() {
    let Some(site) = Site::new("uuid = \"12345678-9abc-def0-1234-56789abcde15\"") else {
        return;
    };
    let settings = fs::read_to_string(site.path("a/vm.toml")).unwrap();
    fs::write(site.path("a/vm.toml"), settings + "shared = true\n").unwrap();
    let mut vm = site.start(WORKLOAD);
    site.wait_for_a_write();
    let ledger = site.path("disk.img.reservations");
    let open = fs::File::options().write(true).open(&ledger).unwrap();
    fs::remove_file(&ledger).unwrap();
    vm.wait_to_say("has been removed or replaced");
    site.wait_for_a_write();

    open.set_len(0).unwrap();
    vm.wait_to_say("its reservations file has been truncated");
    // The guest gives up at its first disk error. A signal would leave no status.
    site.spawn("stop a --force").wait_to_end();
    assert!(vm.wait_to_end().is_some(), "{}", vm.log());
}
