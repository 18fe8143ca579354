//! Each of these names its remedy, and leaves every file as it was.

use std::ffi::OsStr;
use std::fs;
use std::net::TcpListener;
use std::os::unix::ffi::OsStrExt;
use std::thread;

use crate::media::{LIKE_MICROSOFT, LIKE_VIRTIO_WIN, SERVER_2025, WINDOWS_11};
use crate::scene::{WINDOWS, scene};

#[test]
fn nothing_is_overwritten() {
    let scene = scene!().with_media();
    scene.create(WINDOWS);
    scene.refuse(WINDOWS).says("already holds a VM");
    for file in [
        "system.raw",
        "setup.iso",
        "first-boot",
        "uefi-vars.fd",
        "tpm/state",
    ] {
        scene.shell("rm -r vm");
        scene.write(&format!("vm/{file}"), "precious");
        scene.refuse(WINDOWS).says("already exists");
    }
    scene.shell("rm -r vm; mkdir vm; ln -s ../elsewhere vm/system.raw");
    scene.refuse(WINDOWS).says("already exists");
    scene
        .refuse("windows.iso --os linux")
        .says("not a directory");
    scene
        .refuse("windows.iso/vm --os linux")
        .says("cannot make");
}

#[test]
fn of_several_at_once_one_wins() {
    let scene = scene!();
    let winners = thread::scope(|scope| {
        let attempts = [(); 4].map(|()| scope.spawn(|| scene.attempt(["vm", "--os=linux"])));
        attempts.map(|attempt| attempt.join().unwrap().status == Some(0))
    });
    assert_eq!(winners.iter().filter(|&&won| won).count(), 1);
    assert_eq!(scene.shell("ls vm"), "system.raw\nvm.toml");
}

#[test]
fn a_late_failure_takes_back_its_directories() {
    let outcome = scene!().refuse("new/parents/vm --os linux --disk-size 9000P");
    outcome.says("smaller `--disk-size`");
}

#[test]
fn the_wrong_disc_is_named() {
    let scene = scene!().with_media();
    scene.linux_installer();
    scene.shell(
        "head -c 600000 windows.iso > short.iso
        head -c 100000 virtio.iso > short-virtio.iso
        echo '<html>Access denied</html>' > page.iso
        genisoimage -o data.iso linux
        genisoimage -b efi.img -no-emul-boot -o bios.iso linux",
    );
    for (flags, complaint) in [
        ("--iso short.iso", "it is truncated"),
        (
            "--iso windows.iso --drivers short-virtio.iso",
            "it is truncated",
        ),
        ("--iso page.iso", "not a CD or DVD image"),
        ("--iso absent.iso", "does not exist"),
        ("--iso windows", "a directory"),
        ("--iso data.iso", "not bootable"),
        ("--iso bios.iso --firmware uefi", "boots only by BIOS"),
        (
            "--iso virtio.iso --drivers windows.iso",
            "give it to `--drivers`",
        ),
        (
            "--iso windows.iso --drivers windows.iso",
            "give it to `--iso`",
        ),
        ("--iso windows.iso --drivers data.iso", "has no vioscsi"),
    ] {
        scene
            .refuse(&format!("vm --os windows {flags}"))
            .says(complaint);
    }
    scene
        .refuse("vm --os linux --iso windows.iso")
        .says("use `--os windows`");

    let name = OsStr::from_bytes(b"--iso=caf\xE9.iso");
    fs::rename(
        scene.path("linux.iso"),
        scene.path(OsStr::from_bytes(b"caf\xE9.iso")),
    )
    .unwrap();
    scene
        .attempt(["vm".as_ref(), "--os=linux".as_ref(), name])
        .says("not UTF-8");
}

#[test]
fn media_that_cannot_work_are_refused() {
    let scene = scene!().with_media();
    for (version, complaint) in [
        ((12, 26100, "Client"), "Arm Windows"),
        ((0, 19045, "Client"), "32-bit Windows"),
        ((9, 7601, "Server"), "needs a BIOS"),
    ] {
        scene.installer(version, "install.wim", LIKE_MICROSOFT);
        scene.refuse(WINDOWS).says(complaint);
    }
    scene.shell(&format!(
        "truncate -s -100 windows/sources/install.wim; {LIKE_MICROSOFT} -o windows.iso windows"
    ));
    scene.refuse(WINDOWS).says("is cut short");

    scene.installer(SERVER_2025, "install.wim", LIKE_MICROSOFT);
    scene.shell(&format!(
        "rm virtio/NetKVM/2k25/amd64/netkvm.cat; {LIKE_VIRTIO_WIN} -o virtio.iso virtio"
    ));
    scene
        .refuse(WINDOWS)
        .says("NetKVM/2k25/amd64/netkvm.cat is missing");
    scene.drivers("2k22 w11", LIKE_VIRTIO_WIN);
    scene
        .refuse(WINDOWS)
        .says("no vioscsi driver for Windows Server 2025");
}

#[test]
fn flags_that_cannot_work_are_refused() {
    let scene = scene!().with_media();
    scene.installer(WINDOWS_11, "install.wim", LIKE_MICROSOFT);
    let busy = TcpListener::bind("127.0.0.1:0").unwrap();
    let forward = format!(
        "--net user,forward={}:3389",
        busy.local_addr().unwrap().port()
    );
    for (flags, complaint) in [
        (
            "--disk-size 40G",
            "too small for Windows 11; give `--disk-size` at least 64G",
        ),
        ("--disk-size 80", "has no unit"),
        ("--disk-size 99999999999B", "not whole sectors"),
        ("--disk-size 80G --disk old.img", "remove `--disk-size`"),
        ("--memory 2G", "at least 4G"),
        ("--memory 4P", "more than this host's"),
        ("--cpus 1", "needs 2 processors"),
        ("--net tap=tap0,forward=22", "only with `user`"),
        ("--net user,queues=2", "passt has one queue"),
        ("--net none --net user", "contradicts"),
        (&forward, "choose another host port"),
        (
            "--uefi-vars-template virtio.iso",
            "not usable as UEFI variables",
        ),
    ] {
        scene.refuse(&format!("{WINDOWS} {flags}")).says(complaint);
    }
    scene
        .refuse("vm --os windows --disk-size 80M")
        .says("at least 32G");
    scene
        .refuse("vm --os windows --unattend answers.xml")
        .says("add `--iso`");
    scene
        .refuse("vm --os linux --drivers virtio.iso")
        .says("are for Windows");
}
