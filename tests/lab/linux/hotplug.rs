//! `stent disk` on a running guest, which must notice each change without being asked to look.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use crate::support::{Debian, assert_has, on_host};

const NEW: &str = "new.raw";
const MIB: u64 = 1 << 20;

/// A drive on SATA with a disc, and an empty one at target 9.
pub fn prepare(directory: &Path) -> &'static str {
    File::create(directory.join(NEW))
        .unwrap()
        .set_len(8 * MIB)
        .unwrap();
    for name in ["one", "two"] {
        fs::write(directory.join("name"), name).unwrap();
        let mut xorriso = Command::new("xorriso");
        xorriso.args(["-as", "mkisofs", "-R", "-o", &format!("{name}.iso"), "name"]);
        on_host(xorriso.current_dir(directory));
    }
    "[[cdrom]]\npath = 'one.iso'\n[[cdrom]]\nbus = 'scsi'\ntarget = 9\n"
}

fn command(guest: &Debian, words: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_stent"));
    command.arg("disk").args(words.split(' '));
    command.current_dir(&guest.directory);
    command
}

fn stent_disk(guest: &Debian, words: &str) {
    on_host(&mut command(guest, words));
}

fn wait_until(guest: &mut Debian, condition: &str) {
    guest.run(&format!("until {condition}; do sleep 0.2; done"));
}

pub fn linux_finds_a_new_disk(guest: &mut Debian) {
    stent_disk(
        guest,
        "add . new.raw,serial=hot,sector-size=4Kn,discard-granularity=1M",
    );
    assert_has(&guest.run("sg_vpd --page=sn $(disk 2)"), &["number: hot"]);
    let granularity = "cat /sys/block/$(basename $(disk 2))/queue/discard_granularity";
    assert_eq!(guest.number(granularity), MIB);
    guest.run("echo plugged | dd of=$(disk 2) conv=fsync");
    assert!(
        fs::read(guest.directory.path().join(NEW))
            .unwrap()
            .starts_with(b"plugged\n")
    );
}

pub fn linux_sees_it_grow(guest: &mut Debian) {
    stent_disk(guest, "grow . hot --by 4M");
    let sectors = "$(cat /sys/block/$(basename $(disk 2))/size)";
    wait_until(guest, &format!("[ {sectors} = {} ]", 12 * MIB / 512));
    guest.run("echo grown | dd of=$(disk 2) bs=1M seek=11 conv=fsync");
    let image = fs::read(guest.directory.path().join(NEW)).unwrap();
    assert!(image[11 * MIB as usize..].starts_with(b"grown\n"));
}

pub fn linux_sees_it_go_and_the_file_is_free(guest: &mut Debian) {
    let reader = "while dd if=$d of=/dev/null bs=64k iflag=direct; do touch /tmp/read; done";
    guest.run(&format!("d=$(disk 2); ({reader}) >/dev/null 2>&1 &"));
    wait_until(guest, "[ -e /tmp/read ]");
    stent_disk(guest, "remove . new.raw");
    // Only an image that nobody has can be grown by its name.
    stent_disk(guest, "grow new.raw --to 16M");
    wait_until(guest, "[ ! -e /sys/class/scsi_device/*:0:2:0 ]");
    guest.run("dd if=$(disk 1) of=/dev/null iflag=direct count=1");
}

pub fn linux_follows_the_sata_drive(guest: &mut Debian) {
    follows_the_drive(
        guest,
        "sata:0",
        "/sys/bus/pci/devices/*1f.2/ata*/host*/target*/*/block/*",
    );
}

pub fn linux_follows_the_scsi_drive(guest: &mut Debian) {
    stent_disk(guest, "insert . one.iso scsi:9");
    follows_the_drive(
        guest,
        "scsi:9",
        "/sys/class/scsi_device/*:0:9:0/device/block/*",
    );
}

/// The drive has `one.iso`.
fn follows_the_drive(guest: &mut Debian, place: &str, in_sysfs: &str) {
    guest.run("modprobe -a ahci sr_mod isofs && mkdir -p /tmp/cd");
    wait_until(guest, &format!("[ -b /dev/$(basename {in_sysfs}) ]"));
    let mount = format!("mount -t iso9660 -o ro /dev/$(basename {in_sysfs}) /tmp/cd");
    let name = format!("{mount} && cat /tmp/cd/name");
    assert_eq!(guest.run(&name), "one");

    let refusal = command(guest, &format!("insert . two.iso {place}"))
        .output()
        .unwrap();
    assert_has(
        &String::from_utf8_lossy(&refusal.stderr),
        &["locked the tray"],
    );
    guest.run("umount /tmp/cd");
    stent_disk(guest, &format!("insert . two.iso {place}"));
    assert_eq!(guest.run(&name), "two");

    stent_disk(guest, &format!("eject . {place} --force"));
    guest.run("umount /tmp/cd");
    assert_has(&guest.try_run(&mount).1.to_lowercase(), &["no medium"]);
}
