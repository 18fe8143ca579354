//! The socket's file, and clients that misbehave.

use std::fs::{self, Permissions};
use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::Duration;

use stent_control::MAX_CLIENTS;
use stent_testkit::{require_kvm, wait_until};

use crate::harness::{Outcome, SCREEN, Site, assert_has, names_in, unprivileged};

#[test]
fn a_stale_socket_is_replaced_even_beyond_the_longest_address() {
    if !require_kvm() {
        return;
    }
    let site = Site::named(&"long ".repeat(30), SCREEN);
    drop(site.start(&[]));
    assert!(site.file("control.sock").exists());
    wait_until(|| site.stent("status", &[]).messages.is_empty());
    assert_eq!(site.status(6)["end"]["reason"], "killed");

    let mut vm = site.start(&[]);
    assert_eq!(site.status(0)["pid"], vm.process.id());
    // A second start must not take the socket from the first.
    site.stent("run", &[]).refused(5, &["already running"]);
    assert_eq!(site.status(0)["pid"], vm.process.id());
    vm.power_off();
    assert!(!site.file("control.sock").exists());
}

#[test]
fn a_vm_in_a_read_only_directory_runs_with_a_warning() {
    let site = Site::new(SCREEN);
    let Some(mut run) = unprivileged(site.command("run", &[])).filter(|_| require_kvm()) else {
        return;
    };
    fs::set_permissions(&site.directory, Permissions::from_mode(0o555)).unwrap();
    let mut vm = site.launch(&mut run);
    let status = site.stent("status", &["--json"]);
    let status = status.expect(0, &["without a control socket"]);
    assert_eq!(status.json()["state"], "running");
    vm.power_off();
    assert_has(vm.log(), &["warning: cannot create", "control.sock"]);
    assert_eq!(names_in(&site.directory), ["guest.elf", "vm.toml"]);
    fs::set_permissions(&site.directory, Permissions::from_mode(0o755)).unwrap();
}

#[test]
fn a_file_with_the_sockets_name_is_left_alone() {
    if !require_kvm() {
        return;
    }
    let site = Site::new("");
    fs::write(site.file("control.sock"), "notes").unwrap();
    let mut vm = site.start(&[]);
    vm.power_off();
    assert_has(vm.log(), &["another kind of file"]);
    assert_eq!(fs::read(site.file("control.sock")).unwrap(), b"notes");
}

#[test]
fn each_command_explains_a_socket_that_it_may_not_use() {
    if !require_kvm() {
        return;
    }
    let site = Site::new(SCREEN);
    let _vm = site.start(&[]);
    fs::set_permissions(site.file("control.sock"), Permissions::from_mode(0o000)).unwrap();
    for verb in ["status", "stop", "screenshot", "keys", "report"] {
        let arguments: &[&str] = if verb == "keys" { &["a"] } else { &[] };
        let Some(mut command) = unprivileged(site.command(verb, arguments)) else {
            return;
        };
        Outcome::of(&mut command, b"").refused(2, &["no permission", "as the user who"]);
    }
}

#[test]
fn silent_clients_block_neither_others_nor_the_guest_nor_its_end() {
    if !require_kvm() {
        return;
    }
    let site = Site::new("");
    let mut vm = site.start(&[]);
    let connect = |index| {
        let mut stream = UnixStream::connect(site.file("control.sock")).unwrap();
        _ = stream
            .write_all(&b"POST /v1/stop HTTP/1.1\r\nContent-Length: 90\r\n\r\n{"[..index % 48]);
        stream
    };
    let mut silent: Vec<_> = (0..2 * MAX_CLIENTS).map(connect).collect();
    assert_eq!(site.status(0)["state"], "running");
    assert!(threads(vm.process.id(), "control-client").len() <= MAX_CLIENTS + 1);
    assert_eq!(silent[0].read(&mut [0]).unwrap(), 0, "it was pushed out");
    vm.power_off();
    // The end came before the client's time was up.
    let mut answer = String::new();
    silent.pop().unwrap().read_to_string(&mut answer).unwrap();
    assert_has(answer, &["ended early"]);
}

#[test]
fn a_trickle_runs_out_of_time() {
    if !require_kvm() {
        return;
    }
    let site = Site::new("");
    let _vm = site.start(&[]);
    let mut stream = UnixStream::connect(site.file("control.sock")).unwrap();
    let pause = Duration::from_millis(200);
    stream.set_read_timeout(Some(pause)).unwrap();
    stream.write_all(b"GET /").unwrap();
    let mut answer = [0; 12];
    wait_until(|| {
        _ = stream.write_all(b"v");
        stream.read_exact(&mut answer).is_ok()
    });
    assert_eq!(&answer, b"HTTP/1.1 408");
}

#[test]
fn an_idle_socket_wakes_no_thread() {
    if !require_kvm() {
        return;
    }
    let site = Site::new("");
    let vm = site.start(&[]);
    site.status(0);
    let switches = || ["control", "recorder"].map(|name| threads(vm.process.id(), name));
    wait_until(|| {
        let before = switches();
        thread::sleep(Duration::from_secs(2));
        before == switches()
    });
    assert_eq!(switches().map(|threads| threads.len()), [1, 1]);
    assert!(threads(vm.process.id(), "control-client").is_empty());
}

/// The counts of context switches of each thread with this name.
fn threads(pid: u32, name: &str) -> Vec<String> {
    let tasks = fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
    tasks
        .flat_map(|task| fs::read_to_string(task.path().join("status")))
        .filter(|status| status.starts_with(&format!("Name:\t{name}\n")))
        .map(|status| status.lines().filter(|it| it.contains("ctxt")).collect())
        .collect()
}
