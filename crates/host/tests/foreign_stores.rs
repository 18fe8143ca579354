//! Variable stores as other hypervisors keep them, and a guest's boot entries, judged by `virt-fw-vars`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use proptest::prelude::*;
use stent_host::{
    BootCard, BootedDisks, Firmware, FirmwareError, FirmwareRequest, Rom, adopt_variables,
    with_boot_entry,
};
use stent_testkit::ovmf::{self, DESCRIPTORS, EMPTY, ENROLLED};
use stent_testkit::{VirtFirmware, assert_has, output, require_program};
use tempfile::TempDir;

fn store_of(bytes: &[u8]) -> (TempDir, PathBuf) {
    let directory = TempDir::new().unwrap();
    let store = directory.path().join("uefi-vars.fd");
    fs::write(&store, bytes).unwrap();
    (directory, store)
}

/// The variables that a start gets.
fn start(store: &Path, disks: BootedDisks) -> Result<Vec<u8>, FirmwareError> {
    start_with(store, disks, Vec::new())
}

fn start_with(
    store: &Path,
    disks: BootedDisks,
    cards: Vec<BootCard>,
) -> Result<Vec<u8>, FirmwareError> {
    let mut firmware = Firmware::find(&FirmwareRequest {
        directories: &[DESCRIPTORS.into()],
        store: Some(store),
        ..FirmwareRequest::default()
    })?;
    firmware.will_boot(disks, cards);
    let _locked = firmware.claim_store()?;
    assert!(fs::read(store).unwrap().starts_with(firmware.variables()));
    Ok(firmware.variables().into())
}

fn utf16(text: &str) -> Vec<u8> {
    Vec::from_iter(text.encode_utf16().chain([0]).flat_map(u16::to_le_bytes))
}

/// An active entry for a file.
fn entry(title: &str) -> Vec<u8> {
    let file = utf16(r"\EFI\debian\shimx64.efi");
    let path = [
        &[4, 4, 4 + file.len() as u8, 0],
        &file[..],
        &[0x7F, 0xFF, 4, 0],
    ]
    .concat();
    [&[1, 0, 0, 0, path.len() as u8, 0], &utf16(title)[..], &path].concat()
}

#[test]
fn a_store_is_taken_padded_and_as_qcow2() {
    let (Some(_), Some(qemu_img)) = (ovmf::require(), require_program("qemu-img", "qemu-utils"))
    else {
        return;
    };
    let enrolled = fs::read(ENROLLED).unwrap();
    for (size, fill) in [
        (enrolled.len(), 0),
        (1 << 20, 0),
        (4 << 20, 0xFF),
        (4 << 20, 0x5A),
    ] {
        let mut padded = enrolled.clone();
        padded.resize(size, fill);
        let (directory, raw) = store_of(&padded);
        let packed = directory.path().join("packed");
        let options = ["convert", "-f", "raw", "-O", "qcow2"];
        output(Command::new(&qemu_img).args(options).args([&raw, &packed]));
        for store in [raw, packed] {
            assert!(start(&store, BootedDisks::All).unwrap() == enrolled);
        }
    }
}

#[test]
fn a_qcow2_store_reaches_no_backing_file() {
    let (Some(_), Some(qemu_img)) = (ovmf::require(), require_program("qemu-img", "qemu-utils"))
    else {
        return;
    };
    let (directory, base) = store_of(&fs::read(ENROLLED).unwrap());
    let overlay = directory.path().join("overlay");
    let options = ["create", "-f", "qcow2", "-F", "raw", "-b"];
    output(Command::new(qemu_img).args(options).args([&base, &overlay]));
    let refusal = start(&overlay, BootedDisks::All).unwrap_err();
    assert_has(refusal.to_string(), &["backing"]);
}

#[test]
fn the_variables_of_a_small_store_are_carried_into_this_hosts() {
    let (Some(_), Some(judge)) = (ovmf::require(), VirtFirmware::require()) else {
        return;
    };
    let Ok(mut small) = fs::read("/usr/share/OVMF/OVMF_VARS.ms.fd") else {
        return stent_testkit::skip("this OVMF package has no store of 128 KiB");
    };
    let (_directory, store) = store_of(&small);
    let expected = judge.list(&store);
    small.resize(1 << 20, 0);
    let adopted = adopt_variables("efidisk0".as_ref(), &small, true).unwrap();
    fs::write(&store, &adopted).unwrap();
    assert_eq!(judge.list(&store), expected);
    assert!(start(&store, BootedDisks::All).unwrap() == adopted);

    let keyless = adopt_variables("efidisk0".as_ref(), &fs::read(EMPTY).unwrap(), true);
    assert!(matches!(keyless, Err(FirmwareError::NotEnforcing { .. })));
}

#[test]
fn an_entry_that_firmware_drops_with_its_disk_comes_back_with_it() {
    let (Some(_), Some(judge)) = (ovmf::require(), VirtFirmware::require()) else {
        return;
    };
    let add = |store, title| with_boot_entry(store, &entry(title)).unwrap();
    let (_directory, store) = store_of(
        &["second", "first"]
            .into_iter()
            .fold(fs::read(EMPTY).unwrap(), add),
    );
    assert_has(judge.list(&store), &["boot order: 0001, 0000", "first"]);

    let with_copies = start(&store, BootedDisks::NotAll).unwrap();
    assert!(start(&store, BootedDisks::NotAll).unwrap() == with_copies);
    let drop_first = ["--delete", "Boot0001", "--output"];
    output(
        judge
            .command()
            .arg("--input")
            .arg(&store)
            .args(drop_first)
            .arg(&store),
    );
    assert!(!judge.list(&store).contains("name=Boot0001"));

    start(&store, BootedDisks::All).unwrap();
    let listing = judge.list(&store);
    assert_has(&listing, &["boot order: 0001, 0000", "title=\"first\""]);
    assert!(
        !listing.contains("KeptBoot") && !listing.contains("Boot0002"),
        "{listing}"
    );
}

#[test]
fn a_rom_that_is_missing_or_cut_short_names_its_package() {
    let directory = TempDir::new().unwrap();
    for (rom, package) in [
        (Rom::Bios, "`seabios`"),
        (Rom::Vga, "`seabios`"),
        (Rom::VirtioNet, "`ipxe-qemu`"),
        (Rom::E1000e, "`ipxe-qemu`"),
    ] {
        let refusal = || {
            rom.read_from(&[directory.path()])
                .err()
                .unwrap()
                .to_string()
        };
        assert_has(refusal(), &["not installed", package]);
        let Ok(installed) = rom.read() else {
            return stent_testkit::skip(&format!("{package} is not installed"));
        };
        assert!(installed.bytes.len().is_power_of_two());
        let copy = directory.path().join(installed.path.file_name().unwrap());
        fs::write(copy, &installed.bytes[..8192]).unwrap();
        assert_has(refusal(), &["damaged", package]);
    }
}

proptest! {
    #![proptest_config(stent_testkit::seeded(16))]

    #[test]
    fn whatever_an_entry_holds_setting_it_aside_and_back_changes_nothing(
        entries in prop::collection::vec(
            prop_oneof![prop::collection::vec(0..5u8, 1..40), "[a-c]".prop_map(|it| entry(&it))],
            1..5,
        ),
    ) {
        let Some(_) = ovmf::require() else { return Ok(()) };
        let add = |store, entry: &Vec<u8>| with_boot_entry(store, entry).unwrap();
        let before = entries.iter().fold(fs::read(EMPTY).unwrap(), add);
        let (_directory, store) = store_of(&before);
        start(&store, BootedDisks::NotAll).unwrap();
        prop_assert!(start(&store, BootedDisks::All).unwrap() == before);
    }
}

#[test]
fn a_card_has_one_entry_for_the_firmwares_own_pxe_while_it_boots() {
    if ovmf::require().is_none() {
        return;
    }
    let (_directory, store) = store_of(&fs::read(EMPTY).unwrap());
    let start = |macs: &[[u8; 6]]| {
        let cards = macs.iter().map(|&mac| BootCard { slot: 8, mac }).collect();
        start_with(&store, BootedDisks::All, cards).unwrap()
    };
    let count = |bytes: &[u8], mac: [u8; 6]| bytes.windows(6).filter(|it| *it == mac).count();
    let [old, new] = [*b"\x02older", *b"\x02newer"];
    let first = start(&[old]);
    assert!(count(&first, old) == 1 && start(&[old]) == first);
    let changed = start(&[new]);
    assert_eq!([old, new].map(|it| count(&changed, it)), [0, 1]);
    assert_eq!(count(&start(&[]), new), 0);
}
