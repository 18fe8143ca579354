//! Flags, `vm.toml`, and the two together.

use std::fs;
use std::process::Command;

use crate::support::folder;

const HELLO: &str = "Hello from the guest\nPASS\n";

#[track_caller]
fn console_of(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn flags_describe_a_vm_whose_console_alone_is_on_standard_output() {
    let folder = folder!();
    assert_eq!(
        console_of(&mut folder.boot("hello", "--cpus 2 --disk disk.img")),
        HELLO
    );
    assert_eq!(console_of(&mut folder.boot("hello", "--serial none")), "");
}

#[test]
fn a_file_finds_its_paths_from_its_own_directory_and_flags_override_it() {
    let folder = folder!();
    folder.write(
        "a vm/vm.toml",
        "kernel = '../guest.elf'\ncmdline = 'hello'\nserial = 'serial.log'\n\
         [[disk]]\npath = '../disk.img'\n",
    );
    for target in ["a vm", "a vm/vm.toml"] {
        assert_eq!(console_of(folder.run("").arg(target)), "");
    }
    let log = fs::read_to_string(folder.path().join("a vm/serial.log")).unwrap();
    assert_eq!(log, HELLO.repeat(2));

    let mut overridden = folder.run("--cmdline reboot --on-reboot stop --serial stdio");
    assert_eq!(console_of(overridden.arg("a vm")), "rebooting\n");
}

#[test]
fn every_key_of_the_file_is_a_flag_and_is_documented() {
    let folder = folder!();
    folder.write("vm.toml", "no-such-key-anywhere = 1");
    let refusal = String::from_utf8(folder.run(".").output().unwrap().stderr).unwrap();
    let keys = refusal
        .split_once("use one of ")
        .unwrap()
        .1
        .trim()
        .split(", ");
    let help = console_of(&mut folder.run("--help"));
    let manual = include_str!("../../docs/configuration.md");
    for key in keys {
        let is_flag = help.contains(&format!("--{key} ")) || help.contains(&format!("--{key}["));
        assert!(
            is_flag || ["version", "machine"].contains(&key),
            "no --{key}"
        );
        let documented = [format!("`{key}`"), format!("[[{key}]]")];
        assert!(
            documented.iter().any(|name| manual.contains(name)),
            "{key} is not in the manual"
        );
    }
}

#[test]
fn every_key_of_each_table_has_a_row_in_the_reference() {
    let folder = folder!();
    let sections = include_str!("../../docs/configuration.md").split("\n## ");
    for table in ["[[disk]]", "[[cdrom]]", "[[net]]", "[[vhost-user-scsi]]"] {
        folder.write("vm.toml", format!("{table}\nno-such-key-anywhere = 1"));
        let refusal = String::from_utf8(folder.run(".").output().unwrap().stderr).unwrap();
        let (_, keys) = refusal.trim().split_once("use one of ").unwrap();
        let mut sections = sections.clone();
        let section = sections.find(|it| it.contains(&format!("`{table}` table")));
        for key in keys.split(", ") {
            let row = format!("\n| `{key}` |");
            assert!(section.unwrap().contains(&row), "{table} lacks {key}");
        }
    }
}
