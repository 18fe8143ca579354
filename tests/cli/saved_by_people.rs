//! `vm.toml` as people save it gives the same VM, or a message with the line and the cause.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};
use stent_guests::TEST_GUEST;

use crate::support::{Folder, Running, folder};

const USAGE: i32 = 2;
const FILE: &str = "病院 Zoë/vm.toml";
const SAMPLE: &str = r#"# Zoë's VM
kernel = "../noyau é.elf"
cmdline = "power-button"
cpus = 2
memory = "4G"
on-reboot = "stop"
serial = "stdio"

[[disk]]
path = "données/ディスク.img"
readonly = true
"#;

fn furnish(folder: &Folder) {
    folder.write("noyau é.elf", TEST_GUEST);
    folder.write("病院 Zoë/données/ディスク.img", [0; 4096]);
}

fn run(folder: &Folder) -> Command {
    let mut command = folder.run("");
    command.arg("病院 Zoë");
    command
}

fn utf16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(bytes).collect()
}

/// Boots the VM, and asks it for its vCPUs, its memory and its drives.
fn vm_of(folder: &Folder, contents: &[u8]) -> Value {
    folder.write(FILE, contents);
    let _running = Running::ready(run(folder));
    let ask = |words: &[&str]| {
        let mut answer = None;
        stent_testkit::wait_until(|| {
            let mut command = Command::new(env!("CARGO_BIN_EXE_stent"));
            command.args(words).args(["病院 Zoë", "--json"]);
            let output = command.current_dir(folder.path()).output().unwrap();
            answer = output.status.success().then_some(output.stdout);
            answer.is_some()
        });
        serde_json::from_slice::<Value>(&answer.unwrap()).unwrap()
    };
    let status = ask(&["status"]);
    let drives = ask(&["disk", "list"]);
    json!([status["vcpus"], status["memory_bytes"], drives])
}

#[test]
fn each_way_of_saving_or_spelling_it_gives_the_same_vm() {
    let folder = folder!();
    furnish(&folder);
    let expected = vm_of(&folder, SAMPLE.as_bytes());
    assert_eq!(
        (&expected[0], &expected[1]),
        (&json!(2), &json!(4u64 << 30))
    );
    assert!(expected[2].to_string().contains("données/ディスク.img"));

    let crlf = SAMPLE.replace('\n', "\r\n");
    let marked = format!("\u{FEFF}{crlf}");
    let edit = |from: &str, to: &str| SAMPLE.replace(from, to).into_bytes();
    let absolute = format!("{}/病院 Zoë/données", folder.path().display());
    for (name, contents) in [
        ("a byte order mark", format!("\u{FEFF}{SAMPLE}").into()),
        ("CRLF", crlf.clone().into()),
        ("CR", edit("\n", "\r")),
        ("no last line end", SAMPLE.trim_end().into()),
        ("PowerShell's Unicode", utf16(&marked, u16::to_le_bytes)),
        ("its BigEndianUnicode", utf16(&marked, u16::to_be_bytes)),
        ("4g", edit("4G", "4g")),
        ("4 GiB", edit("4G", "4 GiB")),
        ("4096MB", edit("4G", "4096MB")),
        ("a no-break space in a size", edit("4G", "4\u{A0}GB")),
        ("an underscore", edit("on-reboot", "on_reboot")),
        ("capitals", edit("stdio", "STDIO")),
        ("a quoted switch", edit("true", "'On'")),
        ("a table", edit("cpus = 2", "cpus = { cores = 2 }")),
        ("an absolute path", edit("données", &absolute)),
    ] {
        assert_eq!(vm_of(&folder, &contents), expected, "with {name}");
    }
}

#[test]
fn what_cannot_be_read_gets_its_line_and_its_cause() {
    let folder = folder!();
    furnish(&folder);
    let refuse = |contents: &[u8], line: u32, cause: &str| {
        folder.write(FILE, contents);
        let (at, from) = (format!(", line {line}: "), format!("from line {line} on"));
        let place = if cause == "UTF-8" { from } else { at };
        folder.expect_refusal(&mut run(&folder), USAGE, &["vm.toml", &place, cause]);
    };
    let disk = "\"données/ディスク.img\"";
    for (from, to, line, cause) in [
        (disk, r#""C:\VMs\ehr1.vhdx""#, 10, "backslash"),
        (disk, r"'C:\VMs\ehr1.vhdx'", 10, "a Windows path"),
        (disk, r#""D:/VMs/ehr1.vhdx""#, 10, "a Windows path"),
        (disk, r"'\\nas\vms\ehr1.vhdx'", 10, "a Windows path"),
        (disk, r"'données\ディスク.img'", 10, "backslash"),
        // These two are valid TOML, for a line feed and a tab.
        (disk, r#""disks\new.img""#, 10, "backslash"),
        ("stdio", r"logs\tty.log", 7, "backslash"),
        (disk, r#""~/ehr1.img""#, 10, "only a shell"),
        (disk, r#""""#, 10, "is empty"),
        (".img", ".img ", 10, "ends with a space"),
        (".img", ".raw", 10, "does not exist"),
        ("é.elf", "e\u{301}.elf", 2, "an accent"),
        ("\"4G\"", "4G", 5, "`key = \"value\"`"),
        ("\"4G\"", "4096", 5, "has no unit"),
        ("4G", "1,5G", 5, "is not a size"),
        ("true", "True", 11, "`true`"),
        ("cpus", "\u{200B}cpus", 4, "U+200B"),
        ("true\n", "true\nmemory = '8G'", 12, "above the first table"),
    ] {
        refuse(SAMPLE.replace(from, to).as_bytes(), line, cause);
    }
    // PowerShell 5 writes Windows-1252 with Set-Content, and appends UTF-16 with `>>`.
    refuse(b"cpus = 2\r\nkernel = 'noyau \xe9.elf'\r\n", 2, "UTF-8");
    refuse(&utf16("cpus = 2\r\n", u16::to_le_bytes), 1, "UTF-8");
    let appended = utf16("direct = true\r\n", u16::to_le_bytes);
    refuse(&[SAMPLE.as_bytes(), &appended].concat(), 12, "UTF-8");

    let file = folder.path().join(FILE);
    fs::rename(&file, file.with_added_extension("txt")).unwrap();
    folder.expect_refusal(&mut run(&folder), USAGE, &["vm.toml.txt", "rename it"]);
}

#[test]
fn a_file_past_the_limits_on_size_and_nesting_is_refused_in_a_few_words() {
    let folder = folder!();
    let refuse = |contents: String, cause: &str| {
        folder.write("vm.toml", contents);
        let output = folder.run(".").output().unwrap();
        let message = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(USAGE), "{message}");
        assert!(message.contains(cause) && message.len() < 3000, "{message}");
    };
    let nested = |open: &str, close: &str, depth| {
        format!("\ncpus = {}2{}", open.repeat(depth), close.repeat(depth))
    };
    let dotted = |parts| vec!["a"; parts].join(".");
    refuse("#".repeat(1 << 20), "nothing to boot");
    refuse("#".repeat((1 << 20) + 1), "larger than 1 MiB");
    refuse(nested("[", "]", 8), "nothing to boot");
    refuse(nested(&format!("{{{}=", dotted(8)), "}", 8), "line 2: `a");
    for contents in [
        nested("[", "]", 9),
        nested("[", "]", 400_000),
        nested("[}", "", 400_000),
        nested(&format!("{{{}=", dotted(79)), "}", 79),
        format!("\n[{}]", dotted(400_000)),
    ] {
        refuse(contents, "line 2: it nests more than 8 deep");
    }
    let long = "x".repeat(500_000);
    refuse(format!("{long} = 1"), "use one of");
    refuse(format!("memory = '{long}'"), "is not a size");
}
