//! What tracking costs a guest that writes all over a 2 TiB disk, in rate and in memory.

use std::convert::Infallible;
use std::fs;
use std::time::Duration;

use stent_bench::Verdict;

use crate::load::PAGE;
use crate::scene::{Bench, Contestant, Disk, TIB};
use crate::series::{Role, Sample};

/// In the page cache, where a write costs least, and so tracking shows most.
const DISK: Disk = Disk {
    size: 2 * TIB,
    places: 8192,
    filled: PAGE,
    direct: false,
};
const DEPTH: usize = 32;
const TURN: Duration = Duration::from_millis(40);
const LEAST_RATIO: f64 = 0.98;
const MOST_MIB: f64 = 8.0;

pub fn measure(bench: &Bench) -> bool {
    let (boots, turns) = if bench.is_quick { (1, 11) } else { (15, 21) };
    let names = bench.names();
    let start = |index: usize| {
        let mut guest = bench.start(index / 2, DISK, DEPTH);
        if index % 2 == 1 {
            guest.vmm.track();
        }
        bench.write(&mut guest, DISK.places, 10 * TURN);
        guest
    };
    let start = || Ok::<_, Infallible>((0..2 * names.len()).map(start).collect());
    let Ok(results) = stent_bench::interleave(boots, turns, start, |guest| {
        Ok((bench.write(guest, DISK.places, TURN), resident_mib(guest)))
    });

    println!("\n4 KiB writes all over a 2 TiB disk, {DEPTH} at a time:");
    let mut is_met = true;
    for ((name, role), [plain, tracked]) in names.iter().zip(results.as_chunks().0) {
        let (rate, memory) = (|it: &(Sample, f64)| it.0.rate, |it: &(Sample, f64)| it.1);
        let (ratio, mib) = (
            tracked.ratio_to(plain, rate),
            tracked.median(memory) - plain.median(memory),
        );
        println!(
            "  {name:<14}{:>8.0} a second; tracked / not: {ratio}, for {mib:.1} MiB",
            plain.median(rate)
        );
        if *role == Role::Stent {
            let verdict = ratio.at_least(LEAST_RATIO);
            println!(
                "    At least {LEAST_RATIO}: {verdict}. At most {MOST_MIB} MiB: {}",
                mib <= MOST_MIB
            );
            is_met = verdict != Verdict::Missed && mib <= MOST_MIB;
        }
    }
    is_met
}

fn resident_mib(guest: &Contestant) -> f64 {
    let status = fs::read_to_string(format!("/proc/{}/status", guest.driver.pid())).unwrap();
    let kib = status
        .lines()
        .find_map(|line| line.strip_prefix("RssAnon:"))
        .unwrap();
    kib.split_whitespace()
        .next()
        .unwrap()
        .parse::<f64>()
        .unwrap()
        / 1024.0
}
