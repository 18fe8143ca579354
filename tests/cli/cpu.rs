//! `stent cpu`, and the settings that choose a processor.

use std::process::Command;

use serde_json::{Value, json};

use crate::support::{Folder, folder};

const LAB_DUMP: &str = include_str!("../../crates/cpu/tests/plan/dump-v1.json");

fn cpu(folder: &Folder, arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_stent"));
    command.arg("cpu").args(arguments.split(' '));
    command.current_dir(folder.path());
    command
}

fn text(folder: &Folder, arguments: &str) -> String {
    let output = cpu(folder, arguments).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn parsed(folder: &Folder, arguments: &str) -> Value {
    serde_json::from_str(&text(folder, &format!("{arguments} --json"))).unwrap()
}

#[test]
fn list_says_which_models_show_accepts() {
    let folder = folder!();
    let (table, list) = (text(&folder, "list"), parsed(&folder, "list"));
    assert_eq!(list["models"].as_array().unwrap().len(), 9);
    for model in list["models"].as_array().unwrap() {
        let name = model["name"].as_str().unwrap();
        assert!(table.contains(name));
        let shown = cpu(&folder, &format!("show --cpu {name}"))
            .output()
            .unwrap();
        assert_eq!(model["runs"], shown.status.success(), "{name}");
    }
}

#[test]
fn this_hosts_baseline_boots_and_show_explains_it() {
    let folder = folder!();
    folder.write("here.json", text(&folder, "dump"));
    let line = text(&folder, "baseline here.json");
    // Its first line is a setting as vm.toml has it.
    folder.write(
        "vm/vm.toml",
        format!("version = 1\ncpus = 2\n{}", line.lines().next().unwrap()),
    );
    let plan = parsed(&folder, "show vm");
    assert_eq!(plan["cpu"], parsed(&folder, "baseline here.json")["cpu"]);
    assert_eq!(plan["topology"]["cores"], 2);
    assert!(text(&folder, "show vm").contains(plan["brand"].as_str().unwrap()));
    assert_eq!(parsed(&folder, "show vm --cpu host")["cpu"], "host");
    assert!(
        folder
            .boot("topology", "vm")
            .output()
            .unwrap()
            .stdout
            .ends_with(b"PASS\n")
    );
}

#[test]
fn a_dump_reads_the_same_however_it_was_saved() {
    let folder = folder!();
    let windows = format!("\u{FEFF}{}", LAB_DUMP.replace('\n', "\r\n"));
    let utf16 = |order: fn(u16) -> [u8; 2]| windows.encode_utf16().flat_map(order).collect();
    let answers = [
        LAB_DUMP.into(),
        windows.clone().into_bytes(),
        utf16(u16::to_le_bytes),
        utf16(u16::to_be_bytes),
    ]
    .map(|bytes: Vec<u8>| {
        folder.write("lab.json", bytes);
        parsed(&folder, "baseline lab.json")
    });
    assert!(answers.iter().all(|answer| *answer == answers[0]));
    assert_eq!(
        answers[0]["hosts"][0]["boot_options"],
        "nopku clearcpuid=mpx"
    );
    let with_pku = parsed(&folder, "baseline lab.json --cpu host");
    assert_eq!(
        with_pku["hosts"][0]["boot_options"],
        json!("clearcpuid=mpx")
    );
}

#[test]
fn a_bad_dump_or_setting_is_refused_with_its_remedy() {
    let folder = folder!();
    folder.write("lab.json", LAB_DUMP);
    folder.write("cut.json", &LAB_DUMP[..500]);
    for (arguments, phrases) in [
        (
            "baseline absent.json",
            &["absent.json can't be read", "stent cpu dump"],
        ),
        ("baseline .", &[". can't be read", "stent cpu dump"]),
        (
            "baseline lab.json cut.json",
            &["cut.json is not a CPU dump", "stent cpu dump"],
        ),
        ("baseline guest.elf", &["guest.elf is", "stent cpu dump"]),
        (
            "baseline lab.json --cpu epyc-genoa",
            &["lab.json", "avx512f"],
        ),
        ("show --cpu pentium", &["not a CPU model", "epyc-rome-v1"]),
        ("show --xsave always", &["not an xsave setting", "`match`"]),
    ] {
        folder.expect_refusal(&mut cpu(&folder, arguments), 2, phrases);
    }
    let mut mismatched = folder.boot("hello", "--cpu host,-avx --xsave match");
    folder.expect_refusal(
        &mut mismatched,
        2,
        &["xsave is `match`", "the guest's XCR0"],
    );
}
