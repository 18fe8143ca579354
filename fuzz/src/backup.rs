//! Stored backups: their manifests, images and age headers, under a check, a restore and a prune.
//!
//! Damage that keeps its old checksum must be found. Damage that is given a new one, as an attacker
//! would give it, may restore to anything, but must change nothing outside the folder.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use stent_backup::testing::{Series, forged_checksum, keys, recipients};
use stent_backup::{Chain, Identities, MANIFEST, Prune, Recipients};

use crate::{Input, scratch};

const NAMES: [&str; 3] = ["a", "b", "c"];
const CLUSTER: usize = 64 << 10;

pub fn run(input: &mut Input<'_>) {
    let root = scratch::directory();
    let (folder, outside) = (root.path().join("all"), root.path().join("disk0.raw"));
    fs::create_dir(&folder).unwrap();
    fs::write(&outside, "not a backup's").unwrap();
    let mut series = Series::new(&folder, &[5 * CLUSTER as u64 + 512]);
    series.recipients = input.one_in(4).then(recipients);
    let mut base = None;
    for name in NAMES {
        series.disks[0].size += 512 * input.below(3);
        (0..2).for_each(|_| series.disks[0].set(input.below(6), input.byte()));
        series.take(name, base.replace(name));
    }

    let victim = folder.join(input.pick(&NAMES));
    let mut manifest = serde_json::from_slice(&fs::read(victim.join(MANIFEST)).unwrap()).unwrap();
    let is_forged = !input.one_in(3);
    match is_forged && input.one_in(2) {
        true => (0..=input.below(2)).for_each(|_| alter(&mut manifest, input)),
        false => damage_disk(&victim, &mut manifest["files"][0], is_forged, input),
    }
    fs::write(victim.join(MANIFEST), manifest.to_string()).unwrap();

    let is_right = || {
        let chain = Chain::open(&folder.join("c"), Some(keys())).ok()?;
        let findings = chain.verify(&|_, _, _| true).unwrap_or_default();
        _ = chain.read_file("vm.toml");
        let restored = series.taken["c"]["D0"].is_restored_from(&chain, "D0").ok();
        let is_intact = findings.iter().all(|it| it.fault.is_none());
        assert!(is_forged || is_intact == restored.is_some(), "{findings:?}");
        restored
    };
    let before = is_right();
    input.reach_if(before.is_none(), "a refusal");
    input.reach_if(before == Some(false), "a forgery");
    let prune = Prune {
        keep: (1 + input.index(2)).try_into().unwrap(),
        dry_run: false,
        keys: Some(keys()),
        trusted: None,
    };
    input.reach_if(prune.run(&folder, &|_, _, _| true).is_ok(), "a merge");
    assert!(is_forged || ![before, is_right()].contains(&Some(false)));
    assert_eq!(fs::read(&outside).unwrap(), b"not a backup's");

    fs::write(&outside, input.bytes(80)).unwrap();
    _ = (
        Identities::from_file(&outside),
        Recipients::from_arguments([&outside]),
    );
}

/// Near the start of a cluster, where headers and tables have their entries.
fn damage_disk(backup: &Path, listed: &mut Value, is_forged: bool, input: &mut Input<'_>) {
    let path = backup.join(listed["file"].as_str().unwrap());
    let mut bytes = fs::read(&path).unwrap();
    for _ in 0..=input.below(3) {
        let start = input.index(bytes.len().div_ceil(CLUSTER)) * CLUSTER;
        let length = input.pick(&[8, 48, 160]).min(bytes.len() - start);
        input.alter(&mut bytes[start..][..length]);
    }
    if input.one_in(8) {
        bytes.truncate(input.index(bytes.len()));
    }
    fs::write(path, &bytes).unwrap();
    if is_forged {
        (listed["bytes"], listed["checksum"]) =
            (bytes.len().into(), forged_checksum(&bytes).into());
    }
}

/// Replaces one value, at any depth.
fn alter(value: &mut Value, input: &mut Input<'_>) {
    const KEYS: [&str; 6] = ["disks", "files", "base", "over", "under_bytes", "version"];
    const TEXTS: [&str; 8] = [
        "a",
        "c",
        "..",
        "../../disk0.raw",
        "disk0.raw",
        "disk0.qcow2",
        "vm.toml",
        "",
    ];
    match value {
        Value::Object(fields) if !fields.is_empty() => {
            let usual = fields
                .keys()
                .nth(input.index(fields.len()))
                .unwrap()
                .clone();
            let key = if input.one_in(2) {
                usual
            } else {
                input.pick(&KEYS).into()
            };
            alter(fields.entry(key).or_insert(Value::Null), input);
        }
        Value::Array(items) if !items.is_empty() => {
            let index = input.index(items.len());
            match input.below(8) {
                0 => items.push(items[index].clone()),
                1 => _ = items.remove(index),
                _ => alter(&mut items[index], input),
            }
        }
        Value::Bool(flag) => *flag ^= true,
        Value::Number(old) => *value = input.near(old.as_u64().unwrap_or(0)).into(),
        Value::Null if input.one_in(2) => *value = input.number().into(),
        _ => *value = json!(input.pick(&TEXTS)),
    }
}
