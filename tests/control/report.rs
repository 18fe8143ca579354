//! Reports, unpacked by tar.

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;

use serde_json::json;
use stent_testkit::{require_kvm, wait_until};
use tempfile::TempDir;

use crate::harness::{Outcome, SCREEN, Site, assert_has, drawn_colour, json, names_in};

const BLUE: u32 = 0x0078d7;

/// Also checks that the command lists each member, and warns if there is a picture.
fn report(site: &Site, flags: &[&str]) -> BTreeMap<String, Vec<u8>> {
    let outcome = site.stent("report", &[&["-o", "r.tar.gz"], flags].concat());
    let messages = outcome.expect(0, &["wrote r.tar.gz"]).messages;
    let unpacked = TempDir::new().unwrap();
    let mut tar = Command::new("tar");
    tar.arg("-xzf").arg(site.root.path().join("r.tar.gz"));
    Outcome::of(tar.current_dir(&unpacked), b"").expect(0, &[]);
    let top = unpacked.path().join("stent-report");
    let names = names_in(&top);
    for name in names.iter().filter(|name| *name != "contents.txt") {
        assert_has(&messages, &[name]);
    }
    let has_picture = names.iter().any(|name| name.ends_with(".png"));
    assert_eq!(messages.contains("patient data"), has_picture);
    let read = |name: String| (name.clone(), fs::read(top.join(name)).unwrap());
    names.into_iter().map(read).collect()
}

#[test]
fn it_has_the_clues_and_no_secrets_while_the_vm_runs_and_after() {
    if !require_kvm() {
        return;
    }
    let settings = "vnc-password-file = \"password\" # The password is hunter2\n";
    let site = Site::new(&format!("{SCREEN}{settings}"));
    let toml = fs::read_to_string(site.file("vm.toml")).unwrap();
    let toml = toml.replace("\"desktop\"", "\"desktop key=hunter2\"");
    fs::write(site.file("vm.toml"), toml).unwrap();
    for name in ["password", "autounattend.xml", "serial.log"] {
        fs::write(site.file(name), "hunter2").unwrap();
    }
    let never_ran = report(&site, &["--screenshots"]);
    assert_has(&never_ran["contents.txt"], &["no record of a run"]);

    let mut vm = site.start(&["--cmdline", "desktop key=hunter2", "--compat"]);
    vm.tell(&format!("draw {BLUE:x}"));
    vm.tell("probe");
    let live = report(&site, &["--screenshots"]);
    site.stent("stop", &["--force"]).expect(0, &[]);
    let ended = report(&site, &["--screenshots"]);
    let kernel = rustix::system::uname();
    for (members, screen, state) in [
        (&live, "screen.png", "running"),
        (&ended, "last-screen.png", "stopped"),
    ] {
        assert_eq!(members.len(), 8, "{:?}", members.keys());
        assert_eq!(drawn_colour(&members[screen]), Some(BLUE));
        assert_eq!(json(&members["status.json"])["state"], state);
        assert_has(&members["unclaimed.json"], &["0x2e8"]);
        assert_has(&members["command.txt"], &["--compat"]);
        assert_has(&members["vm.toml"], &["640x480"]);
        let release = kernel.release().to_str().unwrap();
        let facts = ["cpu model name: ", "stock kernel: ", "\nkvm.", "swtpm: "];
        assert_has(&members["host.txt"], &[release, "firmware", "passt: "]);
        assert_has(&members["host.txt"], &facts);
        for (name, bytes) in members {
            let text = String::from_utf8_lossy(bytes);
            assert!(!text.contains("hunter2"), "{name}");
        }
    }
    for flags in [&[][..], &["--no-screenshots"]] {
        assert_eq!(report(&site, flags).len(), 7);
    }

    // The next run's report must not show this one's screen.
    let _vm = site.start(&[]);
    assert!(!site.file("last-screen.png").exists());
}

#[test]
#[ignore = "needs a KVM with Hyper-V's crash registers"]
fn it_has_the_stop_code_and_the_blue_screen_after_a_reboot() {
    let site = Site::new(SCREEN);
    let mut vm = site.start(&[]);
    vm.tell("crash 7b");
    vm.tell(&format!("draw {BLUE:x}"));
    wait_until(|| {
        fs::read(site.file("crash-screen.png")).is_ok_and(|it| drawn_colour(&it) == Some(BLUE))
    });
    vm.reboot();
    vm.tell("draw 00ff00");
    let crash = json!({"code": "0x7b", "parameters": ["0x1", "0x2", "0x3", "0xffffffffffffffff"]});
    let members = report(&site, &["--screenshots"]);
    assert_eq!(json(&members["status.json"])["last_crash"], crash);
    assert_eq!(drawn_colour(&members["crash-screen.png"]), Some(BLUE));
    assert_eq!(drawn_colour(&members["screen.png"]), Some(0x00ff00));

    vm.power_off();
    assert_eq!(site.status(6)["last_crash"], crash);
    let names = names_in(&site.directory);
    assert_eq!(names, [".lock", "guest.elf", "last-run.json", "vm.toml"]);
}
