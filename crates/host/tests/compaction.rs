//! A variable store whose compaction was cut short, made from Debian's `ovmf` package.

use std::fs;
use std::path::Path;
use std::process::Command;

use proptest::prelude::*;
use stent_host::{Firmware, FirmwareRequest, finish_compaction};
use stent_testkit::ovmf::{self, ENROLLED, PLAIN, SECBOOT};
use stent_testkit::{Process, require_program, wait_until};
use tempfile::TempDir;

const VARIABLES_END: usize = 0x4_0000;
const QUEUE: usize = 0x4_1020;
const SPARE: usize = 0x4_2000;
const ENTRY_LENGTH: usize = 80;

/// The flags of an entry and of its write, at each step of OVMF's.
const FILLING_SPARE: [u8; 2] = [0xFC, 0xFF];
const REWRITING: [u8; 2] = [0xFC, 0xFD];
const REWRITTEN: [u8; 2] = [0xFC, 0xF9];
const CLOSED: [u8; 2] = [0xF8, 0xF9];

fn enrolled() -> Option<Vec<u8>> {
    ovmf::require()?;
    Some(fs::read(ENROLLED).unwrap())
}

/// The store with these entries in its journal, a whole spare copy, and only `written` bytes in place.
fn cut(store: &[u8], entries: &[[u8; 2]], written: usize) -> Vec<u8> {
    let mut bytes = store.to_vec();
    bytes.copy_within(..VARIABLES_END, SPARE);
    bytes[written..VARIABLES_END].fill(0xFF);
    bytes[QUEUE..SPARE].fill(0xFF);
    let flags = |flags| !0xFF | usize::from(flags);
    let words = entries.iter().flat_map(|&[entry, write]| {
        let (offset, to_start) = (72, SPARE.wrapping_neg());
        let write = [flags(write), 0, offset, VARIABLES_END - offset, to_start];
        [[flags(entry), 0, 0, 1, 0], write].concat()
    });
    let queue = Vec::from_iter(words.flat_map(usize::to_le_bytes));
    bytes[QUEUE..][..queue.len()].copy_from_slice(&queue);
    bytes
}

fn has_its_keys(store: &Path) -> bool {
    let found = Firmware::find(&FirmwareRequest {
        file: Some(SECBOOT.as_ref()),
        store: Some(store),
        secure_boot: true,
        ..FirmwareRequest::default()
    });
    found.is_ok()
}

#[test]
fn ovmf_keeps_its_keys_and_closes_the_entry() {
    let qemu = require_program("qemu-system-x86_64", "qemu-system-x86");
    let (Some(store), Some(qemu)) = (enrolled(), qemu) else {
        return;
    };
    // OVMF alone would lose the keys, which come later.
    let mut bytes = cut(&store, &[CLOSED, REWRITING], 8192);
    finish_compaction(&mut bytes).unwrap();
    let directory = TempDir::new().unwrap();
    let [store, console] = ["store", "console"].map(|name| directory.path().join(name));
    fs::write(&store, bytes).unwrap();

    let options = format!(
        "-M q35 -m 256 -nodefaults -display none -serial file:console \
         -drive if=pflash,format=raw,readonly=on,file={PLAIN} -drive if=pflash,format=raw,file=store"
    );
    let mut qemu = Command::new(qemu);
    qemu.args(options.split(' ')).current_dir(&directory);
    let mut qemu = Process(qemu.spawn().unwrap());
    wait_until(|| {
        let output = fs::read(&console).unwrap_or_default();
        String::from_utf8_lossy(&output).contains("BdsDxe")
    });
    qemu.kill();
    assert!(has_its_keys(&store));
    assert_eq!(fs::read(&store).unwrap()[QUEUE + ENTRY_LENGTH], CLOSED[0]);
}

#[test]
fn a_store_without_its_header_is_accepted_only_with_the_journals_word() {
    let Some(store) = enrolled() else { return };
    let directory = TempDir::new().unwrap();
    let path = directory.path().join("store");
    for (entry, is_accepted) in [(REWRITING, true), (FILLING_SPARE, false), (CLOSED, false)] {
        let bytes = cut(&store, &[entry], 0);
        fs::write(&path, &bytes).unwrap();
        assert_eq!(has_its_keys(&path), is_accepted, "{entry:x?}");
        assert!(fs::read(&path).unwrap() == bytes);
    }
}

proptest! {
    #![proptest_config(stent_testkit::seeded(64))]

    #[test]
    fn a_cut_anywhere_in_the_rewriting_loses_nothing(earlier in 0..50usize, written in 0..30_000usize) {
        let Some(store) = enrolled() else { return Ok(()) };
        let entries = |last| [vec![CLOSED; earlier], vec![last]].concat();
        let mut bytes = cut(&store, &entries(REWRITING), written);
        let mark = QUEUE + earlier * ENTRY_LENGTH + 40;
        prop_assert_eq!(finish_compaction(&mut bytes), Some([0..VARIABLES_END, mark..mark + 1]));
        prop_assert!(bytes == cut(&store, &entries(REWRITTEN), VARIABLES_END));

        for step in [FILLING_SPARE, REWRITTEN, CLOSED] {
            prop_assert_eq!(finish_compaction(&mut cut(&store, &entries(step), written)), None);
        }
    }

    #[test]
    fn a_damaged_journal_changes_only_what_it_reports(
        damage in prop::collection::vec((0..2 * ENTRY_LENGTH, any::<u8>()), 1..4),
    ) {
        let Some(store) = enrolled() else { return Ok(()) };
        let mut bytes = cut(&store, &[CLOSED, REWRITING], 0);
        for (offset, value) in damage {
            bytes[QUEUE + offset] = value;
        }
        let mut expected = bytes.clone();
        for change in finish_compaction(&mut bytes).into_iter().flatten() {
            prop_assert!(change.end <= SPARE);
            expected[change.clone()].copy_from_slice(&bytes[change]);
        }
        prop_assert!(bytes == expected);
    }
}
