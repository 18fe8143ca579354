//! A VM whose names try to act on whatever shows them.

use std::fs;
use std::process::Command;

use stent_testkit::require_kvm;

use crate::harness::{Outcome, SCREEN, STENT, Site};

const NAME: &str = "a\nFORGED\r\x1b[2J\u{9b}\u{202e}\u{2028}";
const IN_TOML: &str = r"a\nFORGED\r\u001b[2J\u009b\u202e\u2028";

#[test]
fn no_command_lets_a_name_act() {
    if !require_kvm() {
        return;
    }
    let site = Site::named(NAME, &format!("{SCREEN}[[disk]]\npath = \"{IN_TOML}.raw\""));
    let image = site.file(&format!("{NAME}.raw"));
    fs::write(&image, [0; 4096]).unwrap();
    let registry = site.root.path().join("registry");
    let mut run = site.command("run", &[]);
    let mut vm = site.launch(run.env("STENT_RUNTIME_DIR", &registry));
    site.wait_for_the_socket(&vm.process);

    #[track_caller]
    fn check(text: &str) {
        assert!(text.contains("FORGED"), "the name is not in: {text}");
        let acts = text.contains(['\r', '\x1b', '\u{9b}', '\u{202e}', '\u{2028}']);
        assert!(!acts && !text.contains("\nFORGED"), "{text:?}");
    }
    for line in [
        "status DIR",
        "status DIR --json",
        "disk list DIR",
        "disk list DIR --json",
        "disk info IMAGE",
        "disk info IMAGE --json",
        "top --once --interval 0.1",
        "top --once --interval 0.1 --json",
        "doctor DIR",
        "metrics",
        "run DIR",
    ] {
        let mut command = Command::new(STENT);
        command.args(line.split(' ').map(|word| match word {
            "DIR" => site.directory.as_os_str(),
            "IMAGE" => image.as_os_str(),
            word => word.as_ref(),
        }));
        let outcome = Outcome::of(command.env("STENT_RUNTIME_DIR", &registry), b"");
        check(&(String::from_utf8_lossy(&outcome.output).into_owned() + &outcome.messages));
    }
    vm.power_off();
    check(&vm.log());
}
