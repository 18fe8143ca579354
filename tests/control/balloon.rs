use serde_json::json;
use stent_testkit::require_kvm;

use crate::harness::Site;

#[test]
fn the_target_is_checked_and_outlasts_a_reboot_and_a_snapshot() {
    if !require_kvm() {
        return;
    }
    let site = Site::new("balloon = true");
    let mut vm = site.start(&["--memory", "64M"]);
    let expected = json!({
        "has_driver": false, "memory_bytes": 64 << 20, "target_bytes": 48 << 20,
        "actual_bytes": 64 << 20, "available_bytes": null, "free_bytes": null, "reported_bytes": 0,
    });
    (site.stent("balloon", &["--to", "48M"])).expect(0, &["no driver", "virtio_balloon"]);
    for wrong in ["65M", "1M"] {
        (site.stent("balloon", &["--to", wrong])).refused(2, &["from 16M", "64M"]);
    }
    vm.reboot();
    assert_eq!(site.stent("balloon", &["--json"]).json(), expected);

    let snapshot = site.root.path().join("snapshot");
    let snapshot = snapshot.to_str().unwrap();
    site.stent("save", &[snapshot]).expect(0, &[]);
    assert_eq!(vm.process.wait(), Some(0));
    let (process, _console) = crate::save::restore(&site, &[snapshot, "--memory", "64M"]);
    site.wait_for_the_socket(&process);
    assert_eq!(site.stent("balloon", &["--json"]).json(), expected);
}

#[test]
fn without_one_it_says_how_to_add_it_and_pinned_memory_is_refused() {
    if !require_kvm() {
        return;
    }
    let site = Site::new("");
    for flag in ["--balloon", "--ksm"] {
        (site.stent("run", &[flag, "--hugepages", "2M"])).refused(2, &[&flag[2..], "`hugepages`"]);
    }
    let _vm = site.start(&[]);
    site.stent("balloon", &[]).refused(2, &["`balloon = true`"]);
}
