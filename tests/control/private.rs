//! Whatever stent creates is its owner's alone, and that owner need not be root.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use rustix::process::geteuid;
use stent_testkit::{
    Process, in_private_network, lend_device, require_kvm, require_program, wait_until,
};

use crate::harness::{Outcome, SCREEN, STENT, Site};

const NOBODY: u32 = 65534;
const SETTINGS: &str = "tpm = true\nuuid = '6f1c2a54-8d3b-4e7a-9c10-2b5d7e8f9a01'\n\
    [[disk]]\npath = '../a.qcow2'\n\
    [[disk]]\npath = '../b.raw'\nshared = true\n";

#[test]
fn every_file_and_socket_is_private_under_umask_0() {
    use_everything(geteuid().as_raw(), "");
}

#[test]
fn a_user_who_is_not_root_can_do_it_all() {
    // Otherwise the other test has shown it.
    if !geteuid().is_root() || !require_kvm() {
        return;
    }
    if require_program("setpriv", "util-linux").is_some() {
        in_private_network(|| {
            lend_device("/dev/kvm", NOBODY);
            let launcher = format!("setpriv --reuid {NOBODY} --regid {NOBODY} --clear-groups");
            use_everything(NOBODY, &launcher);
        });
    }
}

/// `launcher` starts a program as `user`.
fn use_everything(user: u32, launcher: &str) {
    if !require_kvm() || require_program("swtpm", "swtpm").is_none() {
        return;
    }
    let site = Site::new(&format!("{SCREEN}{SETTINGS}"));
    let root = site.root.path();
    fs::create_dir(root.join("tmp")).unwrap();
    fs::write(root.join("run.log"), "").unwrap();
    for path in all_within(root) {
        fs::set_permissions(&path, Permissions::from_mode(0o700)).unwrap();
        chown(path, Some(user), None).unwrap();
    }
    let command = |arguments: &str| {
        // The user may have no way to the binary's path.
        let script = format!("umask 0; exec {launcher} /proc/self/fd/9 {arguments} 9<\"$0\"");
        let mut shell = Command::new("sh");
        shell.args(["-c", &script, STENT]).current_dir(root);
        shell.env("TMPDIR", root.join("tmp")).stdin(Stdio::null());
        shell.env("STENT_RUNTIME_DIR", root.join("registry/stent"));
        shell
    };
    let stent = |arguments| _ = Outcome::of(&mut command(arguments), b"").expect(0, &[]);
    let check = |expected: &[&str]| {
        wait_until(|| expected.iter().all(|name| root.join(name).exists()));
        for path in all_within(root) {
            if let Ok(found) = fs::symlink_metadata(&path) {
                let (owner, mode) = (found.uid(), found.mode());
                assert_eq!((owner, mode & 0o077), (user, 0), "{path:?} is {mode:o}");
            }
        }
    };

    stent("create new --os linux --disk-size 1G --net none");
    stent("disk create a.qcow2 1M");
    stent("disk convert a.qcow2 b.raw");
    stent("run --kernel vm/guest.elf --cmdline hello --memory 64M --serial serial.log");
    let throwaway = "run --kernel vm/guest.elf --cmdline desktop --memory 64M --tpm";
    let mut vm = site.launch(&mut command(throwaway));
    assert!(all_within(&root.join("tmp")).len() > 1);
    check(&["new/vm.toml", "serial.log", "registry/stent"]);
    vm.power_off();

    let mut vm = site.launch(&mut command("run vm"));
    check(&["vm/control.sock", "vm/vnc.sock", "vm/last-run.json"]);
    stent("screenshot vm screen.png");
    stent("report vm -o report.tar.gz");
    stent("backup vm backup");
    stent("save vm snapshot --keep-running");
    let mut incoming = command("run vm --serial none --incoming unix:incoming.sock");
    let mut destination = Process(incoming.stderr(Stdio::null()).spawn().unwrap());
    check(&[
        "incoming.sock",
        "b.raw.reservations",
        "backup/tpm",
        "vm/tpm",
    ]);
    stent("migrate vm unix:incoming.sock");
    assert_eq!(vm.process.wait(), Some(0), "{}", vm.log());
    site.wait_for_the_socket(&destination);
    check(&["vm/control.sock", "vm/vnc.sock"]);
    stent("stop vm --force");
    assert_eq!(destination.wait(), Some(1));
    check(&["vm/last-screen.png"]);
    assert!(!site.file("control.sock").exists());
}

/// The path itself included.
fn all_within(path: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(path).into_iter().flatten().flatten();
    let below = entries.flat_map(|entry| all_within(&entry.path()));
    below.chain([path.into()]).collect()
}
