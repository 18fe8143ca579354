//! The store of UEFI variables.

use std::fs;
use std::path::Path;

use stent_host::{Firmware, FirmwareError, FirmwareRequest};

use crate::Input;

const SIZE: usize = 16384;
const HEADER_LENGTH: usize = 72;
const VOLUME: &[u8] = b"\x8D\x2B\xF1\xFF\x96\x76\x8B\x4C\xA9\x85\x27\x47\x07\x5B\x4F\x50\
    \0\x40\0\0\0\0\0\0_FVH\0\0\0\0\x48\0";
const STORE: &[u8] = b"\x78\x2C\xF3\xAA\x7B\x94\x9A\x43\xA1\x80\x2E\x14\x4E\xC3\x77\x92\
    \0\x02\0\0\x5A\xFE\0\0\0\0\0\0";
const JOURNAL: &[u8] = b"\x2B\x29\x58\x9E\x68\x7C\x7D\x49\xA0\xCE\x65\x00\xFD\x9F\x1B\x95\
    \0\0\0\0\xFE\xFF\xFF\xFF\xE0\x0F\0\0\0\0\0\0";

fn journal(input: &mut Input<'_>) -> Vec<u8> {
    let mut journal = JOURNAL.to_vec();
    for _ in 0..input.below(4) {
        let (entry, write) = input.pick(&[(0xF8, 0xF9), (0xFC, 0xFD), (0xFC, 0xFF)]);
        let to_start = (SIZE as u64 / 2).wrapping_neg();
        for word in [entry, 0, 0, 1, 0, write, 0, 72, 4024, to_start] {
            journal.extend(input.usually(word).to_le_bytes());
        }
    }
    journal
}

pub fn read(input: &mut Input<'_>, directory: &Path) {
    let mut volume = [&[0; 16], VOLUME].concat();
    volume.resize(HEADER_LENGTH, 0);
    volume.extend(STORE);
    for _ in 0..input.below(6) {
        let mut record = [0; 68];
        record[..3].copy_from_slice(&[0xAA, 0x55, input.pick(&[0x3F, 0x3E, 0xFF])]);
        (record[36], record[40]) = (6, input.pick(&[2, 1, 0, 9]));
        volume.extend(record);
    }
    let half = |_| {
        let mut half = volume.clone();
        input.damage(2, &mut half);
        half.resize(SIZE / 2, 0xFF);
        let words = half[..HEADER_LENGTH].as_chunks().0.iter();
        let sum = words.fold(0u16, |sum, word| {
            sum.wrapping_add(u16::from_le_bytes(*word))
        });
        let old = u16::from_le_bytes([half[50], half[51]]);
        half[50..52].copy_from_slice(&old.wrapping_sub(sum).to_le_bytes());
        half
    };
    // The second half is the spare copy, and the block before it the journal.
    let mut bytes = [0, 1].map(half).concat();
    let journal = journal(input);
    bytes[SIZE / 4..][..journal.len()].copy_from_slice(&journal);
    bytes.truncate(input.usually(u64::MAX) as usize);
    let (store, code) = (directory.join("store"), directory.join("missing"));
    fs::write(&store, &bytes).unwrap();
    // The store is checked before the code is looked for.
    let found = Firmware::find(&FirmwareRequest {
        file: Some(&code),
        store: Some(&store),
        ..FirmwareRequest::default()
    });
    input.reach_if(
        matches!(found, Err(FirmwareError::Unreadable { .. })),
        "variables",
    );
    assert!(fs::read(&store).unwrap() == bytes);
}
