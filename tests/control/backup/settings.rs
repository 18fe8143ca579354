//! What a backup's `vm.toml` says.

use std::fs;
use std::process::Stdio;

use stent_testkit::{ovmf, require_kvm, require_program};

use super::{backup_of, settings_of};
use crate::harness::{Outcome, Process, STENT, Site};

const UUID: &str = "7d1c0a52-3e0b-4c8e-9f21-5b6a90d4e377";

#[test]
fn it_has_the_running_settings_although_the_file_is_mistyped_and_the_directory_renamed() {
    if !require_kvm() || require_program("swtpm", "swtpm").is_none() {
        return;
    }
    let mut site = Site::new(&format!(
        "uuid = '{UUID}'\ntpm = true\n[[disk]]\npath = 'a.raw'\niops = 900\n"
    ));
    for name in ["a.raw", "b.raw"] {
        fs::write(site.file(name), [1; 4096]).unwrap();
    }
    let mut vm = site.start(&["--cpus=2", "--memory=96M"]);
    let mut add = std::process::Command::new(STENT);
    add.args(["disk", "add", ".", "b.raw,serial=LATER", "--temporary"]);
    Outcome::of(add.current_dir(&site.directory), b"").expect(0, &[]);
    fs::write(site.file("vm.toml"), "cpuss = 4\n").unwrap();
    let renamed = site.root.path().join("renamed");
    fs::rename(&site.directory, &renamed).unwrap();
    site.directory = renamed;

    let copy = backup_of(&site);
    let tpm = "tpm/tpm2-00.permall";
    assert!(fs::read(copy.file(tpm)).unwrap() == fs::read(site.file(tpm)).unwrap());
    vm.power_off();
    let settings = settings_of(&copy);
    assert_eq!(settings.get("uuid"), Some(&UUID.into()));
    assert_eq!(
        settings["disk"][0]["iops"].to_string().trim_matches('"'),
        "900"
    );
    assert_eq!(settings["disk"][1]["serial"].as_str(), Some("LATER"));
    let mut vm = copy.start(&[]);
    let status = copy.status(0);
    assert_eq!(status["vcpus"], 2);
    assert_eq!(status["memory_bytes"], 96 << 20);
    vm.power_off();
}

#[test]
fn it_has_the_uefi_variables_although_their_file_has_moved() {
    if !require_kvm() {
        return;
    } else if fs::metadata(ovmf::PLAIN).is_err() {
        return stent_testkit::skip("OVMF is missing; install ovmf");
    }
    let site = Site::new("");
    // Not every KVM can run OVMF, so its first instructions become `hlt` and a jump back to that.
    let mut code = fs::read(ovmf::PLAIN).unwrap();
    let reset_vector = code.len() - 16;
    code[reset_vector..][..3].copy_from_slice(&[0xf4, 0xeb, 0xfd]);
    fs::write(site.file("code.fd"), code).unwrap();
    let settings = format!(
        "firmware = 'code.fd'\nuefi-vars = '../vars.fd'\nuefi-vars-template = '{}'\n",
        ovmf::EMPTY
    );
    fs::write(site.file("vm.toml"), settings).unwrap();
    let vm = Process(
        site.command("run", &[])
            .stdin(Stdio::null())
            .spawn()
            .unwrap(),
    );
    site.wait_for_the_socket(&vm);
    let [old, new] = ["vars.fd", "moved.fd"].map(|name| site.root.path().join(name));
    fs::rename(old, &new).unwrap();
    let copy = backup_of(&site);
    assert!(fs::read(copy.file("uefi-vars.fd")).unwrap() == fs::read(new).unwrap());
    assert!(!settings_of(&copy).contains_key("uefi-vars"));
}

#[test]
fn a_copy_has_its_own_serial_log_and_vnc_socket() {
    if !require_kvm() {
        return;
    }
    let site = Site::new("");
    let [log, socket] = ["ehr1.log", "ehr1.sock"].map(|name| site.root.path().join(name));
    let more = format!("serial = {log:?}\nvnc = 'unix:{}'\n", socket.display());
    let settings = fs::read_to_string(site.file("vm.toml")).unwrap() + &more;
    fs::write(site.file("vm.toml"), settings).unwrap();
    let start = |site: &Site, log: &std::path::Path| {
        let vm = Process(site.command("run", &[]).spawn().unwrap());
        site.wait_for_the_socket(&vm);
        stent_testkit::wait_until(|| fs::read_to_string(log).is_ok_and(|it| it.contains("ready")));
        vm
    };
    let _original = start(&site, &log);
    let copy = backup_of(&site);
    assert_eq!(settings_of(&copy)["serial"].as_str(), Some("serial.log"));
    let _restored = start(&copy, &copy.file("serial.log"));
    assert!(copy.file("vnc.sock").exists());
    assert_eq!(fs::read_to_string(log).unwrap().matches("ready").count(), 1);
}
