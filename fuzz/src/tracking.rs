//! The record of changed blocks: its files, and its parts in a migration.
//!
//! Unless a checksum has been forged or a peer has lied, an answer must have every granule that was
//! written.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use stent_block::{GRANULE, Image, OpenOptions};
use stent_vmm::Tracking;
use uuid::Uuid;

use crate::{Input, scratch, tree};

const SERIAL: &str = "records";
const GRANULES: u64 = 3 * 4096;
const HEADING: usize = 32;
const CHECKSUM: usize = 4;

struct Vm {
    tracking: Tracking,
    image: Image,
}

pub fn run(input: &mut Input<'_>) {
    let scratch = scratch::directory();
    let directory = scratch.path();
    scratch::raw_image(
        &directory.join("disk.raw"),
        GRANULES * GRANULE,
        &OpenOptions::default(),
    );
    let mut vm = start(directory);
    // What has been written since each point.
    let (mut points, mut is_honest) = (Vec::<BTreeSet<u64>>::new(), true);
    for _ in 0..24 {
        match input.below(12) {
            0..5 => {
                let granule = input.below(GRANULES);
                vm.image.write_at(granule * GRANULE, &[1; 512]).unwrap();
                points.iter_mut().for_each(|it| _ = it.insert(granule));
            }
            5..9 => {
                let id = |number: usize| Uuid::from_u128(number as u128);
                let interval = vm.tracking.begin(id(points.len()), SERIAL, &vm.image);
                points.push(BTreeSet::new());
                let base = points.len() - 1 - input.index(points.len());
                let changes = interval.changes_since(id(base));
                input.reach_if(changes.is_err(), "a doubt");
                if let Ok(map) = changes {
                    assert!(map.ranges().all(|it| it.end <= vm.image.size()));
                    let mut written = points[base].iter();
                    assert!(!is_honest || written.all(|it| map.contains(it * GRANULE)));
                    input.reach_if(!map.is_empty(), "an increment");
                    input.reach_if(!is_honest && !map.is_empty(), "a forged file read");
                }
            }
            9 | 10 => {
                vm.tracking.end();
                drop(vm);
                is_honest &= !damage_files(input, &directory.join("tracking/disk-records"));
                vm = start(directory);
            }
            _ => vm = migrate(input, vm, directory, &mut is_honest),
        }
    }
}

fn open(directory: &Path, dormant: bool) -> Vm {
    let options = OpenOptions {
        dormant,
        ..OpenOptions::default()
    };
    Vm {
        tracking: Tracking::new(Some(directory)),
        image: Image::open(directory.join("disk.raw"), &options).unwrap(),
    }
}

fn start(directory: &Path) -> Vm {
    let vm = open(directory, false);
    vm.tracking.attach(SERIAL, &vm.image).unwrap();
    vm
}

/// Gives whether a checksum was forged.
fn damage_files(input: &mut Input<'_>, directory: &Path) -> bool {
    let mut has_forged = false;
    for entry in fs::read_dir(directory).into_iter().flatten() {
        let path = entry.unwrap().path();
        let mut bytes = fs::read(&path).unwrap();
        match input.below(8) {
            5 => bytes.truncate(input.index(bytes.len() + 1)),
            6 => input.damage(1, &mut bytes),
            7 if bytes.len() > HEADING + CHECKSUM => {
                bytes.truncate(bytes.len() - CHECKSUM);
                let body = bytes.split_off(HEADING);
                bytes.extend(damage_body(input, body));
                bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
                has_forged = true;
            }
            _ => continue,
        }
        fs::write(path, bytes).unwrap();
    }
    has_forged
}

fn damage_body(input: &mut Input<'_>, mut body: Vec<u8>) -> Vec<u8> {
    if serde_json::from_slice::<ciborium::Value>(&body).is_ok() {
        return tree::damage_json(input, &body);
    }
    input.damage(1, &mut body);
    body
}

fn migrate(input: &mut Input<'_>, source: Vm, directory: &Path, is_honest: &mut bool) -> Vm {
    let leaving = source.tracking.depart();
    let vm = open(directory, true);
    vm.tracking.await_disk(SERIAL, &vm.image).unwrap();
    let mut parts = Vec::from_iter(leaving.history(|_| true));
    parts.extend(leaving.rest());
    input.reach_if(parts.len() > 2, "a migration");
    for mut part in parts {
        match input.below(12) {
            9 => continue,
            10 => {
                input.damage(1, &mut part);
                *is_honest = false;
            }
            11 => {
                let end = part.iter().position(|&byte| byte == b'\n').unwrap();
                let heading = damage_body(input, part[1..end].into());
                part.splice(1..end, heading);
                *is_honest = false;
            }
            _ => {}
        }
        vm.tracking.receive(&part, |_| Some(vm.image.clone()));
    }
    source.tracking.set_handed_over(true);
    source.image.release().unwrap();
    source.tracking.end();
    vm.image.acquire().unwrap();
    vm.tracking.adopt(SERIAL, &vm.image);
    vm
}
