//! One writer, and `--settle here`, where two hosts are two loop devices over one file.

use std::fs;
use std::process::Command;

use stent_testkit::{LoopDevice, output, require_program};

use crate::harness::{Process, Site, WORKLOAD};
use crate::hosts::Hosts;
use crate::proxy::Message::{Go, Running};
use crate::proxy::Proxy;

const IN_USE: &str = "open for writing in another VM";
const HERE: &str = "migrate a --settle here";
const STATED: &str = "migrate a --settle here --destination-ended";

/// `keys` are the disk's.
fn two_hosts(keys: &str) -> Option<(Hosts, [LoopDevice; 2])> {
    let hosts = Hosts::new()?;
    let attach = |host| {
        let device = LoopDevice::attach(&hosts.path("disk.img"), &[])?;
        hosts.give(host, &device.path, keys);
        Some(device)
    };
    let devices = [attach("a")?, attach("b")?];
    Some((hosts, devices))
}

#[test]
fn a_second_host_is_refused_until_the_first_has_ended() {
    let Some((hosts, _devices)) = two_hosts("") else {
        return;
    };
    let mut first = hosts.boot("a");
    hosts.give("file", hosts.path("disk.img"), "");
    for rival in ["run b", "run b --take-over", "run file"] {
        hosts.expect(rival, 5, &[IN_USE]);
    }
    hosts.audit(&mut first);
    first.kill();
    let second = hosts.boot("b");
    hosts.expect("run a", 5, &[IN_USE]);
    let mut back = hosts.migrate(second, "b", "a");
    hosts.expect("run file", 5, &[IN_USE]);
    hosts.audit(&mut back);
}

#[test]
fn a_disk_that_is_added_is_fenced_too_unless_something_else_does_that() {
    let Some((hosts, [_a, b])) = two_hosts("") else {
        return;
    };
    let _first = hosts.boot("a");
    fs::write(hosts.path("own.img"), vec![0; 1 << 20]).unwrap();
    hosts.give("b", hosts.path("own.img"), "");
    let mut other = hosts.spawn("run b");
    other.console.until("ready");
    hosts.status_of(&other, "b");
    let add = format!("disk add b {}", b.path.display());
    hosts.expect(&add, 5, &[IN_USE]);
    hosts.expect(&format!("{add},fencing=none"), 2, &["`auto` or `external`"]);
    hosts.expect(&format!("{add},fencing=external"), 0, &[]);
    let settings = fs::read_to_string(hosts.path("b/vm.toml")).unwrap();
    assert!(settings.contains("fencing = \"external\""), "{settings}");
}

#[test]
fn parts_of_one_file_clash_only_where_they_overlap() {
    let (Some(hosts), Some(addpart)) = (Hosts::new(), require_program("addpart", "util-linux"))
    else {
        return;
    };
    let attach = |flags: &str| {
        LoopDevice::attach(&hosts.path("disk.img"), &Vec::from_iter(flags.split(' ')))
    };
    let (Some(low), Some(high), Some(whole)) = (
        attach("--sizelimit 512K"),
        attach("--offset 512K"),
        attach("--partscan"),
    ) else {
        return;
    };
    hosts.give("a", &low.path, "");
    hosts.give("b", &high.path, "");
    let _vms = ["run a", "run b"].map(|command| {
        let mut vm = hosts.spawn(command);
        vm.console.until("ready");
        vm
    });
    output(
        Command::new(addpart)
            .arg(&whole.path)
            .args(["1", "1000", "100"]),
    );
    for device in ["", "p1"].map(|suffix| format!("{}{suffix}", whole.path.display())) {
        hosts.give("c", device, "");
        hosts.expect("run c", 5, &[IN_USE]);
    }
}

#[test]
fn a_destination_on_a_copy_of_the_backing_file_is_refused() {
    let Some((hosts, _devices)) = two_hosts("") else {
        return;
    };
    let mut source = hosts.boot("a");
    fs::copy(hosts.path("disk.img"), hosts.path("copy.img")).unwrap();
    let copy = LoopDevice::attach(&hosts.path("copy.img"), &[]).unwrap();
    hosts.give("b", &copy.path, "");
    let _destination = hosts.await_guest("b --incoming in.sock");
    hosts.expect(
        "migrate a in.sock",
        2,
        &["not the disk that the guest uses"],
    );
    hosts.audit(&mut source);
}

#[test]
fn settling_here_is_refused_once_the_other_host_has_run_the_guest() {
    let Some((hosts, _devices)) = two_hosts("") else {
        return;
    };
    let _source = hosts.boot("a");
    let mut held = hosts.hold(Running);
    held.proxy.cut();
    held.command.expect(7, &[]);
    for _alive_and_dead in 0..2 {
        for command in [HERE, STATED] {
            hosts.expect(command, 2, &["has been written", "--settle there"]);
        }
        held.destination.kill();
    }
}

#[test]
fn a_destination_that_has_yet_to_read_the_word_never_runs_a_settled_guest() {
    let Some((hosts, _devices)) = two_hosts("") else {
        return;
    };
    let source = hosts.boot("a");
    let mut held = hosts.hold(Go);
    held.strand_the_source();
    hosts.expect(HERE, 0, &[]);
    // No lock is in its way any more.
    hosts.stop("a", source);
    held.proxy.deliver();
    (held.destination).expect(5, &["came late", "The guest never ran here"]);
}

#[test]
fn where_the_disks_show_nothing_the_user_must_state_it() {
    let Some((hosts, _devices)) = two_hosts("fencing = \"external\"") else {
        return;
    };
    let mut source = hosts.boot("a");
    let mut held = hosts.hold(Go);
    held.proxy.cut();
    held.command.expect(7, &[]);
    hosts.expect(HERE, 7, &["--destination-ended", "--settle there"]);
    held.destination.expect(3, &["The guest never ran here"]);
    hosts.expect(STATED, 0, &[]);
    hosts.audit(&mut source);
}

/// Cuts a migration of a guest that writes nothing, once it runs at the destination.
fn cut_at_the_last_message(site: &Site) -> [Process; 2] {
    let source = site.start("dirty 8 4 0");
    let destination = site.await_guest("b --incoming in.sock");
    let proxy = Proxy::holding(site, Running);
    let mut command = site.spawn("migrate a proxy.sock");
    proxy.wait_for_the_message();
    proxy.cut();
    command.expect(7, &[]);
    [source, destination]
}

#[test]
fn a_guest_without_disks_is_not_settled_here_unasked() {
    let Some(site) = Site::new("") else { return };
    for file in ["a/vm.toml", "b/vm.toml"] {
        fs::write(
            site.path(file),
            "kernel = \"../guest.elf\"\nmemory = \"64M\"\n",
        )
        .unwrap();
    }
    let _vms = cut_at_the_last_message(&site);
    site.expect(HERE, 7, &["--destination-ended"]);
    assert_eq!(site.json("status a")["pause"]["reason"], "unsettled");
}

#[test]
fn a_destination_that_ran_and_died_without_a_write_is_seen() {
    let Some(site) = Site::new("") else { return };
    let [_source, mut destination] = cut_at_the_last_message(&site);
    destination.kill();
    site.expect(HERE, 2, &["has been written"]);
}

#[test]
fn a_refused_guest_does_not_go_on_over_what_a_third_vm_wrote() {
    let Some(site) = Site::new("") else { return };
    let _source = site.start(WORKLOAD);
    let _destination = site.await_guest("b --incoming in.sock");
    let proxy = Proxy::holding(&site, Go);
    let mut command = site.spawn("migrate a proxy.sock --timeout 60");
    proxy.wait_for_the_message();
    let rival = fs::File::open(site.path("b")).unwrap();
    rival.lock().unwrap();
    let disk = fs::File::options()
        .write(true)
        .open(site.path("disk.img"))
        .unwrap();
    let time = || disk.metadata().unwrap().modified().unwrap();
    let before = time();
    stent_testkit::wait_until(|| {
        std::os::unix::fs::FileExt::write_all_at(&disk, b"third", 4096).unwrap();
        time() != before
    });
    proxy.deliver();
    command.expect(7, &["the destination refused", "has been written"]);
}

#[test]
fn a_guest_moves_between_sides_that_agree_on_nothing_about_its_disks() {
    let Some((hosts, _devices)) = two_hosts("") else {
        return;
    };
    let _source = hosts.boot("a");
    let mut destination = hosts.await_guest("b --incoming in.sock");
    hosts.as_the_first_release();
    hosts.expect("migrate a proxy.sock", 0, &[]);
    hosts.audit(&mut destination);
}
