//! Each mistake gets one message with its cause and its remedy, and changes nothing.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::process::{Command, Stdio};

use stent_guests::TEST_GUEST;
use stent_testkit::require_program;

use crate::support::{Running, folder, wait_until};

const USAGE: i32 = 2;
const HOST: i32 = 3;
const BUSY: i32 = 5;

#[test]
fn a_missing_or_wrong_file() {
    let folder = folder!();
    folder.write("notes.txt", "This is no kernel.\n".repeat(512));
    folder.write("cut.elf", &TEST_GUEST[..TEST_GUEST.len().min(5000)]);
    folder.write("disk.qcow2", [0; 512]);
    folder.write("empty/.keep", "");
    let mode = rustix::fs::Mode::RWXU;
    rustix::fs::mkfifoat(rustix::fs::CWD, folder.path().join("pipe"), mode).unwrap();
    for (arguments, phrases) in [
        (
            "--kernel absent",
            ["kernel absent: No such file", "check the path"],
        ),
        (
            "--kernel notes.txt",
            ["notes.txt: the kernel is neither", "/boot/vmlinuz"],
        ),
        (
            "--kernel cut.elf",
            ["cut.elf: the kernel is truncated", "copy or build it again"],
        ),
        (
            "--kernel pipe",
            ["not a regular file", "name the file itself"],
        ),
        (
            "--kernel guest.elf --initrd empty",
            ["empty: the initrd is not", "name the file"],
        ),
        (
            "--kernel guest.elf --disk absent.img",
            ["absent.img", "check the path"],
        ),
        (
            "--kernel guest.elf --disk pipe",
            ["it is a pipe", "name a regular file"],
        ),
        (
            "--kernel guest.elf --disk disk.qcow2",
            ["not a qcow2 image", "name the format"],
        ),
        ("--kernel guest.elf --cdrom disk.img", ["disk.img", "ISO"]),
        (
            "--disk disk.img --initrd guest.elf",
            ["mean nothing to firmware", "set `kernel` too"],
        ),
        ("empty", ["empty/vm.toml: No such file", "check the path"]),
        (
            "guest.elf",
            ["guest.elf is", "check that it is the VM's settings"],
        ),
    ] {
        let mut command = folder.run(&format!("{arguments} --serial new.log"));
        folder.expect_refusal(&mut command, USAGE, &phrases);
    }
}

#[test]
fn a_mistyped_or_impossible_setting() {
    let folder = folder!();
    folder.write("other.img", [0; 512]);
    for (arguments, phrases) in [
        ("--memory 4096", ["has no unit", "`4096M`"]),
        ("--memory 1M", ["too little", "at least 8M"]),
        ("--memory 8T", ["more than this host's", "give the VM less"]),
        ("--memory 65537K", ["not a whole number of MiB", "64M"]),
        ("--cpus 0", ["can't have 0", "at least 1"]),
        ("--cpus 9999", ["APIC ids", "at most 255"]),
        ("--hyperv stimr", ["stimr", "stimer"]),
        (
            "--disk disk.img,readnly=on",
            ["`readnly`", "did you mean `readonly`"],
        ),
        (
            "--disk disk.img,serial=a --disk other.img,serial=a",
            ["two disks", "change either"],
        ),
        (
            "--disk disk.img,wwn=5000c50015ea71ac --disk other.img,wwn=0x5000C50015EA71AC",
            ["two disks have the `wwn`", "change either"],
        ),
        (
            "--compat --disk disk.img,serial=01234567890123456789a \
             --disk other.img,serial=01234567890123456789b",
            ["only 20 characters", "change either"],
        ),
        ("--serial tcp::4444,server", ["can't go to", "`pty`"]),
        (
            "--disk disk.img --serial disk.img",
            ["one of the VM's own files", "name another"],
        ),
        ("--serial absent/log", ["absent/log", "check the path"]),
        ("--display 10x10", ["not a screen size", "640x480"]),
        ("--vnc 0.0.0.0:1", ["TLS", "password"]),
        ("--net tap=t0,forward=22", ["`forward`", "remove it"]),
        ("--net user,tap=t0", ["either `user`", "`tap=NAME`"]),
    ] {
        folder.expect_refusal(&mut folder.boot("hello", arguments), USAGE, &phrases);
    }
    let many = "--disk disk.img,readonly ".repeat(31) + "--compat";
    folder.expect_refusal(
        &mut folder.boot("hello", &many),
        USAGE,
        &["SATA takes 30", "`bus`"],
    );

    folder.write("vm.toml", "kernel = 'guest.elf'\nmemroy = '1G'\n");
    let phrases = ["vm.toml, line 2", "did you mean `memory`"];
    folder.expect_refusal(&mut folder.run("."), USAGE, &phrases);
}

#[test]
fn a_dash_is_no_name_for_what_can_not_go_to_standard_output() {
    let folder = folder!();
    for words in [
        "backup . -",
        "save . -",
        "dump . -",
        "generate man -",
        "profile -o -",
    ] {
        let mut command = Command::new(env!("CARGO_BIN_EXE_stent"));
        let output = command
            .args(words.split(' '))
            .current_dir(folder.path())
            .output()
            .unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(message.contains("can't go to standard output"), "{message}");
        assert_eq!(output.status.code(), Some(USAGE));
        assert!(!folder.path().join("-").exists());
    }
}

#[test]
fn no_access_to_kvm() {
    let folder = folder!();
    let Some(unshare) = require_program("unshare", "util-linux") else {
        return;
    };
    let deny = "chmod 0 /dev/shm/kvm; mount --bind /dev/shm/kvm /dev/kvm";
    for (change, phrases) in [
        (
            "mount -t tmpfs none /dev".into(),
            ["/dev/kvm is not available", "load kvm_intel"],
        ),
        (
            format!("mount -t tmpfs none /dev/shm; touch /dev/shm/kvm; {deny}"),
            ["may not open /dev/kvm", "usermod"],
        ),
    ] {
        // In a private view of /dev, and without root's power to ignore permissions.
        let script = format!("{change}; exec setpriv --bounding-set=-all --inh-caps=-all \"$@\"");
        let mut command = Command::new(&unshare);
        command.args(["--map-root-user", "--mount", "sh", "-ec", &script, "sh"]);
        command.args([env!("CARGO_BIN_EXE_stent"), "run", "--kernel", "guest.elf"]);
        command
            .args(["--serial", "new.log"])
            .current_dir(folder.path());
        folder.expect_refusal(&mut command, HOST, &phrases);
    }
}

#[test]
fn a_disk_or_a_directory_that_another_stent_holds() {
    let folder = folder!();
    folder.write(
        "vm.toml",
        "kernel = 'guest.elf'\ncmdline = 'power-button'\n",
    );
    let (mut holder, _console) = Running::ready(folder.run(". --disk disk.img"));
    wait_until(|| folder.path().join("last-run.json").exists());
    for disk in ["--disk disk.img", "--disk disk.img,readonly"] {
        let phrases = ["disk.img", "open for writing", "stop that user"];
        folder.expect_refusal(&mut folder.boot("hello", disk), BUSY, &phrases);
    }
    folder.expect_refusal(
        &mut folder.run("."),
        BUSY,
        &["already running", "stent stop"],
    );

    holder.signal(rustix::process::Signal::KILL);
    assert_eq!(holder.status(), None);
    let again = folder
        .run(". --disk disk.img --cmdline hello")
        .output()
        .unwrap();
    assert!(again.status.success(), "{again:?}");
}

#[test]
fn a_disk_that_qemu_holds() {
    let folder = folder!();
    let Some(qemu_io) = require_program("qemu-io", "qemu-utils") else {
        return;
    };
    let mut holder = Command::new(qemu_io)
        .args(["-f", "raw", "disk.img"])
        .current_dir(folder.path())
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    // Its answer shows that it has the file.
    writeln!(holder.stdin.as_ref().unwrap(), "length").unwrap();
    let mut answers = BufReader::new(holder.stdout.take().unwrap()).lines();
    assert!(answers.next().unwrap().unwrap().contains("1 MiB"));

    let phrases = ["disk.img", "open for writing", "stop that user"];
    folder.expect_refusal(&mut folder.boot("hello", "--disk disk.img"), BUSY, &phrases);
    holder.wait().unwrap();
}

#[test]
fn a_busy_port() {
    let folder = folder!();
    if require_program("passt", "passt").is_none() {
        return;
    }
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port().to_string();
    for arguments in [
        format!("--vnc {port}"),
        format!("--net user,forward={port}:3389"),
    ] {
        folder.expect_refusal(
            &mut folder.boot("hello", &arguments),
            BUSY,
            &[&port, "another"],
        );
    }
}

#[test]
fn a_missing_program() {
    let folder = folder!();
    folder.write("vm.toml", "kernel = 'guest.elf'\n");
    for (arguments, remedy) in [
        (". --tpm", "install the swtpm"),
        (". --net user", "install the passt"),
    ] {
        let mut command = folder.run(arguments);
        folder.expect_refusal(command.env("PATH", folder.path()), HOST, &[remedy]);
    }
}

#[test]
fn a_late_refusal_leaves_no_new_state_and_spares_the_settings() {
    let folder = folder!();
    if require_program("swtpm", "swtpm").is_none() {
        return;
    }
    folder.write("vm.toml", "kernel = 'guest.elf'\ntpm = true\n");
    let phrases = ["one of the VM's own files", "name another"];
    folder.expect_refusal(&mut folder.run(". --serial vm.toml"), USAGE, &phrases);
}
