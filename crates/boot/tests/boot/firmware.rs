//! The fw_cfg files. The ACPI tests also run on what the table loader makes of them.

use proptest::prelude::*;
use stent_boot::acpi;
use stent_boot::firmware::{self, BootDevice, File};
use stent_testkit::seeded;

use crate::support::{E820_RAM, E820_RESERVED, GIB, bare_machine, full_machine, memory_map};

fn contents<'a>(files: &'a [File], name: &str) -> &'a [u8] {
    &files
        .iter()
        .find(|file| file.name == name)
        .unwrap()
        .contents
}

#[test]
fn the_directory_has_nothing_that_makes_ovmf_wait_or_offer_s3() {
    let names = |files: Vec<File>| files.iter().map(|file| file.name).collect::<Vec<_>>();
    let always = [
        "etc/acpi/rsdp",
        "etc/acpi/tables",
        "etc/e820",
        "etc/smbios/smbios-anchor",
        "etc/smbios/smbios-tables",
        "etc/table-loader",
        "opt/org.tianocore/UninstallMemAttrProtocol",
    ];
    assert_eq!(names(firmware::files(&bare_machine(GIB), &[])), always);

    let mut files = firmware::files(&full_machine(GIB), &[BootDevice::Ahci { port: 0 }]);
    let optional = [
        "bootorder",
        "etc/tpm/config",
        "etc/tpm/log",
        "etc/vmgenid_addr",
        "etc/vmgenid_guid",
    ];
    let mut all = [&always[..], &optional].concat();
    all.sort();
    assert_eq!(names(files.clone()), all);
    assert_eq!(
        contents(&files, "etc/tpm/config"),
        [0, 0x50, 0xD4, 0xFE, 2, 1]
    );
    // OVMF would look for a table in a blob as long as a table's header.
    assert!(contents(&files, "etc/vmgenid_guid").len() < 36);
    files.retain(|file| file.writable);
    assert_eq!(names(files), [firmware::GENERATION_ID_ADDRESS]);
}

#[test]
fn the_memory_map_has_low_ram_in_one_piece() {
    let files = firmware::files(&bare_machine(5 * GIB), &[]);
    let expected = [
        (0..2 * GIB, E820_RAM),
        (0xFEFF_C000..0xFF00_0000, E820_RESERVED),
        (4 * GIB..7 * GIB, E820_RAM),
    ];
    assert_eq!(memory_map(contents(&files, "etc/e820"), 20), expected);
}

#[test]
fn the_boot_order_is_open_firmware_paths_in_hexadecimal() {
    let order = [
        BootDevice::Ahci { port: 5 },
        BootDevice::Scsi {
            slot: 2,
            target: 31,
            lun: 7,
        },
    ];
    assert_eq!(
        contents(&firmware::files(&bare_machine(GIB), &order), "bootorder"),
        b"/pci@i0cf8/pci8086,2922@1f,2/drive@5/disk@0\n/pci@i0cf8/scsi@2/channel@0/disk@1f,7\0"
    );
}

#[test]
fn a_bios_is_told_where_to_stop_and_gets_the_older_anchors() {
    let machine = acpi::Machine {
        bios: true,
        ..full_machine(GIB)
    };
    let (tried, others) = (
        [BootDevice::Net { slot: 10 }],
        [BootDevice::Ahci { port: 1 }],
    );
    let files = firmware::bios_files(&machine, &tried, &others);
    assert_eq!(
        contents(&files, "bootorder"),
        b"/pci@i0cf8/ethernet@a/ethernet-phy@0\nHALT\n/pci@i0cf8/pci8086,2922@1f,2/drive@1/disk@0\0"
    );
    // SeaBIOS takes an anchor only of this length, and only with the tables' own.
    let anchor = contents(&files, "etc/smbios/smbios-anchor");
    let length = contents(&files, "etc/smbios/smbios-tables").len() as u16;
    assert_eq!((&anchor[..4], anchor.len()), (&b"_SM_"[..], 31));
    assert_eq!(anchor[0x16..0x18], length.to_le_bytes());

    let has_rsdt = |files: &[File]| {
        let mut names = contents(files, "etc/acpi/tables").windows(4);
        names.any(|name| name == b"RSDT")
    };
    assert!(has_rsdt(&files) && !has_rsdt(&firmware::files(&full_machine(GIB), &[])));
}

fn address() -> impl Strategy<Value = u64> {
    prop_oneof![0..4 * GIB, any::<u64>(), Just(0), Just(u64::MAX)]
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn regenerated_files_keep_their_names_and_sizes_whatever_the_guest_programs(
        ecam_base in address(),
        pm_base: u16,
        window in (address(), address()),
    ) {
        let mut machine = full_machine(3 * GIB);
        let before = firmware::files(&machine, &[]);
        machine.ecam_base = ecam_base;
        machine.pm_base = pm_base;
        machine.pci_window_64 = window.0..window.1;
        let after = firmware::acpi_files(&machine);
        for file in &after {
            assert_eq!(file.contents.len(), contents(&before, file.name).len());
        }
        assert_eq!(after.len(), 5);
        assert!(contents(&after, "etc/acpi/tables").ends_with(&[0; 1024]));
    }
}
