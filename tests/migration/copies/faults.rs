//! Each fault at each phase. There is never a second guest, and nothing is in the next try's way.

use stent_testkit::faults::{Fault, sweep};

use super::*;
use crate::proxy::Message::{Blocks, Flush, Go, Pages, Ready, Running};

const ARRIVED: &str = "the guest has arrived";
const RAW: &str = "-f raw -F raw a/disk.raw b/.disk.raw.partial";
const STATED: &str = "migrate a --settle here --destination-ended";

/// Gives the destination and the command.
fn hold(site: &Apart, phase: Message) -> (Process, Process, Proxy) {
    println!("at {phase:?}");
    let (destination, proxy) = (site.wait_in("b"), Proxy::holding(site, phase));
    let command = site.spawn("migrate a proxy.sock --copy-disks --timeout 60");
    proxy.wait_for_the_message();
    (destination, command, proxy)
}

#[test]
fn a_cut_link_or_a_killed_destination_leaves_the_guest_at_its_source() {
    let Some(site) = Apart::new() else { return };
    let mut source = site.boot();
    for is_killed in [false, true] {
        for phase in [Blocks, Flush, Pages, Ready, Go] {
            let (mut destination, mut command, proxy) = hold(&site, phase);
            if is_killed {
                destination.kill();
            }
            proxy.cut();
            if !is_killed {
                destination.expect(3, &[NEVER_RAN]);
                assert_eq!(site.disks_in("b"), [""; 0]);
            }
            site.expect("run b", 2, &["disk.raw"]);
            if phase == Go {
                command.expect(7, &[]);
                // No disk is a witness.
                site.expect("migrate a --settle here", 7, &["--destination-ended"]);
                site.expect(STATED, 0, &[]);
            } else {
                command.expect(3, &[STAYS]);
            }
            assert_eq!(site.disks_in("a"), ["disk.raw"]);
            check(&mut source);
        }
    }
    site.carry(&mut source, ["a", "b"], RAW, "");
    assert_eq!(site.disks_in("b"), ["disk.raw"]);
}

#[test]
fn a_guest_whose_arrival_went_untold_is_settled_there_and_can_come_back() {
    let Some(site) = Apart::new() else { return };
    let mut source = site.boot();
    let (mut vm, mut command, proxy) = hold(&site, Running);
    proxy.cut();
    command.expect(7, &[]);
    site.expect("migrate a --settle here", 7, &[ARRIVED]);
    assert!(vm.log().contains(ARRIVED));
    site.expect("migrate a --settle there", 0, &[]);
    source.expect(0, &[]);
    site.expect("run a --take-over", 2, &[STALE]);
    site.status_of(&vm, "b");
    let back = "-f raw -F raw b/disk.raw a/.disk.raw.partial";
    site.carry(&mut vm, ["b", "a"], back, "");
    check(&mut vm);
}

#[test]
fn a_killed_source_leaves_one_disk_that_starts() {
    for phase in [Blocks, Flush, Ready, Go] {
        let Some(site) = Apart::new() else { return };
        let mut source = site.boot();
        let (mut destination, _command, proxy) = hold(&site, phase);
        source.kill();
        proxy.deliver();
        if phase == Go {
            check(&mut destination);
            site.expect("run a --take-over", 2, &[STALE]);
        } else {
            destination.expect(3, &[NEVER_RAN]);
            assert_eq!(site.disks_in("b"), [""; 0]);
            site.spawn("run a").console.until("ready");
        }
    }
}

#[test]
fn a_cancel_on_the_way_back_leaves_the_stale_copy_as_it_was() {
    let Some(site) = Apart::new() else { return };
    let mut vm = site.boot();
    site.carry(&mut vm, ["a", "b"], RAW, "");
    let note = || fs::read(site.path("a/disk.raw.stale")).unwrap();
    let (before, mut destination) = (note(), site.wait_in("a"));
    let mut command = site.spawn("migrate b in.sock --copy-disks --bandwidth 256K");
    stent_testkit::wait_until(|| note() != before);
    site.expect("migrate b --cancel", 0, &[]);
    command.wait_to_say("cancelled. The guest stays here");
    destination.expect(3, &[NEVER_RAN]);
    assert_eq!(site.disks_in("a"), ["disk.raw", "disk.raw.stale"]);
    assert_eq!(note(), before);
    check(&mut vm);
}

#[test]
fn blocks_outside_the_disk_end_the_destination_and_spare_the_guest() {
    let Some(site) = Apart::new() else { return };
    let mut source = site.boot();
    // The disk's number, the offset and the length.
    for (field, value) in [(0, 1), (1, SIZE), (1, !511), (1, 1), (2, 0), (2, 2 << 20)] {
        let mut destination = site.wait_in("b");
        Proxy::start(&site, move |kind, body| {
            if kind == Blocks as u32 {
                body[field * 8..][..8].copy_from_slice(&u64::to_le_bytes(value));
            }
        });
        site.expect("migrate a proxy.sock --copy-disks", 3, &["outside", STAYS]);
        destination.expect(3, &["outside", NEVER_RAN]);
        assert_eq!(site.disks_in("b"), [""; 0]);
    }
    check(&mut source);
}

mod long {
    use super::*;

    /// On the way back, where there is a stale copy to replace.
    #[test]
    #[ignore = "slow; `cargo xtask test` runs it"]
    fn a_fault_at_each_write_of_the_destination_leaves_one_owner() {
        if Apart::new().is_none() {
            return;
        }
        sweep(|trap| {
            let (site, fault) = (Apart::new()?, trap.fault);
            let mut vm = site.boot();
            site.carry(&mut vm, ["a", "b"], RAW, "");
            site.expect("pause b", 0, &[]);
            let mut destination = site.wait_in("a");
            let trap = trap.only(|it| it.path.to_string_lossy().contains("disk.raw"));
            let armed = trap.attach(destination.id());
            let status = site.spawn("migrate b in.sock --copy-disks").wait_to_end();
            let hit = armed.disarm();
            println!("{fault:?} at {hit:?} gave {status:?}");
            let has_arrived = destination.log().contains(ARRIVED);
            assert!(has_arrived == (status == Some(0)) || status == Some(7));
            if has_arrived {
                site.qemu_img("compare -U -f raw -F raw a/disk.raw b/disk.raw");
                assert!(site.path("b/disk.raw.stale").exists());
                return hit;
            }
            destination.wait_to_end();
            if status == Some(7) {
                assert_eq!(fault, Fault::Kill);
                site.expect("migrate b --settle here --destination-ended", 0, &[]);
            }
            site.expect("run a --take-over", 2, &["disk.raw"]);
            site.expect("resume b", 0, &[]);
            let back = "-f raw -F raw b/disk.raw a/.disk.raw.partial";
            site.carry(&mut vm, ["b", "a"], back, "");
            check(&mut vm);
            hit
        });
    }
}
