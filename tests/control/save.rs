//! `stent save` and `stent run --restore`.

use std::fs;
use std::process::Command;

use stent_guests::Console;
use stent_testkit::{require_kvm, require_program};

use crate::harness::{Process, SCREEN, Site, drawn_colour, json, names_in};

/// Returns once the guest obeys.
pub fn restore(site: &Site, arguments: &[&str]) -> (Process, Console) {
    let mut command = site.command("run", &[&["--restore"], arguments].concat());
    let (child, mut console) = Console::spawn(&mut command).unwrap();
    let process = Process(child);
    site.wait_for_the_socket(&process);
    console.send("probe");
    console.until("done");
    (process, console)
}

#[test]
fn a_saved_vm_ends_and_goes_on_later() {
    if !require_kvm() || require_program("curl", "curl").is_none() {
        return;
    }
    let site = Site::new(SCREEN);
    site.stent("save", &["a.snapshot"])
        .refused(6, &["is not running"]);
    let mut running = site.start(&[]);
    running.tell("draw 123456");
    site.stent("save", &["vm/vm.toml"])
        .refused(2, &["is not a snapshot"]);
    assert_eq!(
        site.curl("/v1/save", &["-d", r#"{"path":"relative"}"#]).0,
        422
    );
    let path = site.root.path().join("by-curl");
    let body = serde_json::json!({ "path": path, "keep_running": true });
    let (status, answer) = site.curl("/v1/save", &["-d", &body.to_string()]);
    assert_eq!(status, 200);
    assert_eq!(
        json(&answer)["file_bytes"],
        fs::metadata(&path).unwrap().len()
    );
    running.tell("draw 654321");

    let saved = site.stent("save", &["a.snapshot", "--json"]).expect(0, &[]);
    assert_eq!(saved.json()["memory_bytes"], 64 << 20);
    assert_eq!(site.status(6)["end"]["reason"], "saved");
    assert_eq!(running.process.wait(), Some(0));
    for (name, colour) in [("a.snapshot", 0x654321), ("by-curl", 0x123456)] {
        let (mut process, mut console) = restore(&site, &[name]);
        let picture = site.stent("screenshot", &["-"]).expect(0, &[]).output;
        assert_eq!(drawn_colour(&picture), Some(colour));
        console.send("off");
        assert_eq!(process.wait(), Some(0));
    }

    let whole = fs::read(&path).unwrap();
    fs::write(&path, &whole[..whole.len() / 2]).unwrap();
    site.stent("run", &["--restore", "by-curl"])
        .refused(2, &["by-curl is truncated"]);
}

#[test]
fn the_guest_outlives_a_save_that_runs_out_of_room() {
    if !require_kvm() {
        return;
    }
    let site = Site::new("");
    let mut limited = Command::new("sh");
    limited.args(["-c", r#"trap "" XFSZ; ulimit -f 64; exec "$@""#, "sh"]);
    let run = site.command("run", &[]);
    let mut running = site.launch(limited.arg(run.get_program()).args(run.get_args()));
    site.wait_for_the_socket(&running.process);
    site.stent("save", &["a.snapshot"])
        .refused(3, &["make room"]);
    assert_eq!(names_in(site.root.path()), ["run.log", "vm"]);
    running.power_off();
}
