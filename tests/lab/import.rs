//! Debian, packed as other hypervisors would hand it over, then imported and booted.

use std::fs;
use std::path::Path;
use std::process::Command;

use stent_testkit::in_private_network;

use crate::support::{Debian, Run, assert_has, on_host};
use crate::uefi::side_by_side;
use crate::uefi::vm::images;

const SECOND_DISK: &str = "the second disk";

/// Runs `script` beside the definition, with the system's disk as `$1` and the second as `second`.
fn import(name: &str, definition: &str, disk: &Path, script: &str, source: &str) -> Debian {
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join(name), definition).unwrap();
    let script = format!(
        "echo {SECOND_DISK} >second; truncate -s 8M second
         {script}
         '{}' import {source} vm",
        env!("CARGO_BIN_EXE_stent")
    );
    let mut shell = Command::new("sh");
    on_host(
        shell
            .args(["-ec", &script, "sh"])
            .arg(disk)
            .current_dir(&directory),
    );
    Debian::boot(Run::command().args(["vm", "--serial", "stdio"]), directory)
}

fn expect(guest: &mut Debian, uuid: &str, driver: &str, mac: &str) {
    assert_eq!(guest.run("cat /sys/class/dmi/id/product_uuid"), uuid);
    assert_eq!(
        guest.run(&format!(
            "modprobe {driver}; cat /sys/class/net/eth0/address"
        )),
        mac
    );
    assert_eq!(guest.run("head -n 1 $(disk 1)"), SECOND_DISK);
}

fn a_bios_guest_from_an_ova() {
    let script = r#"
        qemu-img convert -f raw -O vmdk -o subformat=streamOptimized "$1" system.vmdk
        qemu-img convert -f raw -O vmdk -o subformat=streamOptimized second data.vmdk
        sed -i s/VmxNet3/E1000E/ ehr.ovf
        sha256sum --tag ehr.ovf *.vmdk >ehr.mf
        tar --format=ustar --remove-files -cf ehr.ova ehr.ovf ehr.mf *.vmdk"#;
    let (definition, disk) = (
        include_str!("../import/fixtures/ehr.ovf"),
        crate::bios::image("disk.img"),
    );
    let guest = &mut import("ehr.ovf", definition, &disk, script, "ehr.ova");
    expect(
        guest,
        "03020142-0504-0706-0809-0a0b0c0d0e0f",
        "e1000e",
        "00:50:56:81:00:01",
    );
    assert_has(
        &guest.run("cat /sys/class/dmi/id/product_serial"),
        &["VMware-42 01"],
    );
    assert_eq!(
        guest.run("[ ! -e /sys/firmware/efi ] && cat /sys/block/sda/queue/physical_block_size"),
        "512"
    );
}

/// Its loader is where Debian installs it, and its variables have stayed behind.
fn a_uefi_guest_from_libvirt() {
    let script = r#"
        cp --sparse=always "$1" system.img; chmod u+w system.img
        mmove -i system.img@@1M ::EFI/BOOT/BOOTX64.EFI ::EFI/debian/shimx64.efi
        mmove -i system.img@@1M ::EFI/BOOT/grubx64.efi ::EFI/debian/
        qemu-img create -f qcow2 -F raw -b system.img system.qcow2
        mv second data.img
        sed -i "s/<loader /<loader secure='yes' /" libvirt.xml"#;
    let (definition, disk) = (
        include_str!("../import/fixtures/libvirt.xml"),
        images().join("disk.img"),
    );
    let guest = &mut import("libvirt.xml", definition, &disk, script, "libvirt.xml");
    expect(
        guest,
        "3f2b8c1e-5d47-4a90-b6e3-7c1d9a0e4f58",
        "virtio_net",
        "52:54:00:12:34:56",
    );
    assert_has(
        &guest.run("dmesg | grep -i secure"),
        &["Secure boot enabled"],
    );
    let second = "cd /sys/block/$(basename $(disk 1)); cat device/wwid queue/physical_block_size";
    assert_eq!(guest.run(second), "naa.5000c50015ea71ac\n4096");
    assert_eq!(guest.run("cat /sys/class/tpm/tpm0/tpm_version_major"), "2");
}

#[test]
#[ignore = "needs a KVM that can run a stock kernel; run `cargo xtask lab-test`"]
fn imported_guests_find_their_uuids_addresses_and_second_disks() {
    in_private_network(|| side_by_side(a_bios_guest_from_an_ova, a_uefi_guest_from_libvirt));
}
