//! The small records that backups, moves and migrations leave in a VM's directory.

use std::fs;

use stent_vmm::{LastBackup, is_move_note, is_stale_note};

use crate::tree::damage_json;
use crate::{Input, scratch};

macro_rules! fixture {
    ($path:literal) => {
        include_bytes!(concat!("../../crates/vmm/src/", $path))
    };
}

pub fn run(input: &mut Input<'_>) {
    let mut damaged = |fixture: &[u8]| {
        let mut bytes = damage_json(input, fixture);
        input.damage(4, &mut bytes);
        String::from_utf8_lossy(&bytes).into_owned()
    };
    let is_move = is_move_note(&damaged(fixture!("operations/move_note/moving-v1.json")));
    let is_stale = is_stale_note(&damaged(fixture!("carry/stale-v1.json")));
    let record = damaged(fixture!("jobs/output/backup/last-backup-v1.json"));
    input.reach_if(is_move, "a move's note");
    input.reach_if(is_stale, "a stale disk's note");

    let directory = scratch::directory();
    fs::write(directory.path().join("last-backup.json"), record).unwrap();
    let last = LastBackup::read(&directory);
    input.reach_if(last.is_err(), "a refusal");
    if let Ok(Some(last)) = last {
        // A migration sends it on.
        serde_json::from_slice::<LastBackup>(&serde_json::to_vec(&last).unwrap()).unwrap();
        input.reach_if(true, "a last backup");
    }
}
