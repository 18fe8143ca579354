//! How an increment's time follows what changed, and the disk's size.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};

use stent_bench::median;

use crate::scene::{Bench, Contestant, Disk, GRANULE, TIB, noise};
use crate::series::Role;

const SIZES: [u64; 2] = [200 << 30, 2 * TIB];
/// How many granules change, all over the disk.
const CHANGES: [u64; 2] = [1024, 8192];
/// So many writes for each place leave hardly one untouched.
const COVER: f64 = 12.0;
const MOST_RATIO: f64 = 1.5;

pub fn measure(bench: &Bench) -> bool {
    let rounds = if bench.is_quick { 1 } else { 5 };
    println!("\nSeconds for an increment, and in brackets for a plain write of its data:");
    println!("{:<24}{:>16}{:>16}{:>8}", "", "200 GiB", "2 TiB", "ratio");
    let mut is_met = true;
    for (vmm, (name, role)) in bench.names().into_iter().enumerate() {
        let mut guests = SIZES.map(|size| {
            let (places, filled, direct) = (CHANGES[1], GRANULE, true);
            let mut guest = bench.start(
                vmm,
                Disk {
                    size,
                    places,
                    filled,
                    direct,
                },
                32,
            );
            guest.vmm.track();
            guest
        });
        for changes in CHANGES {
            let round = |_| {
                guests
                    .each_mut()
                    .map(|guest| take_turn(bench, guest, changes))
            };
            let rounds = Vec::from_iter((0..rounds).map(round));
            let typical = |figure: &dyn Fn(&[[f64; 2]; 2]) -> f64| {
                median(&Vec::from_iter(rounds.iter().map(figure)))
            };
            let [small, large] = [0, 1].map(|size| {
                let [time, floor] = [0, 1].map(|which| typical(&|it| it[size][which]));
                format!("{time:.2} ({floor:.2})")
            });
            let ratio = typical(&|[small, large]| large[0] / small[0]);
            let title = format!("{name}, {} MiB", (changes * GRANULE) >> 20);
            println!("  {title:<22}{small:>16}{large:>16}{ratio:>8.2}");
            is_met &= role != Role::Stent || ratio <= MOST_RATIO;
        }
    }
    println!("  stent's ratios are at most {MOST_RATIO}: {is_met}");
    is_met
}

/// The seconds that the increment took, and those of the floor.
fn take_turn(bench: &Bench, guest: &mut Contestant, changes: u64) -> [f64; 2] {
    let (turn, mut writes) = (Duration::from_millis(100), 0.0);
    while writes < COVER * changes as f64 {
        writes += bench.write(guest, changes, turn).rate * turn.as_secs_f64();
    }
    let start = Instant::now();
    let image = guest.vmm.increment();
    let time = start.elapsed().as_secs_f64();
    // The tables may take as much again as the data.
    let stored = fs::metadata(image).unwrap().blocks() * 512 / GRANULE;
    assert!(
        (changes * 99 / 100..3 * changes).contains(&stored),
        "{stored} granules"
    );
    [
        time,
        write_plainly(&guest.directory.path().join("floor"), changes),
    ]
}

fn write_plainly(path: &Path, granules: u64) -> f64 {
    let (data, start) = (noise(GRANULE), Instant::now());
    let mut file = File::create_new(path).unwrap();
    (0..granules).for_each(|_| file.write_all(&data).unwrap());
    file.sync_all().unwrap();
    let time = start.elapsed().as_secs_f64();
    fs::remove_file(path).unwrap();
    time
}
