//! What a guest's writes wait in the first moments of a full backup, when most meet uncopied data.

use std::convert::Infallible;
use std::time::Duration;

use crate::scene::{Bench, Contestant, Disk, GRANULE};
use crate::series::{self, Role, Sample, Series};

const DISK: Disk = Disk {
    size: 1 << 30,
    places: (1 << 30) / GRANULE,
    filled: GRANULE,
    direct: true,
};
const TURN: Duration = Duration::from_millis(500);
/// How many writes are in flight, and the backup's cap in bytes a second.
const CASES: [(usize, Option<u64>); 3] = [(1, None), (8, None), (8, Some(200 << 20))];

pub fn measure(bench: &Bench) -> bool {
    let missed = CASES
        .iter()
        .filter(|&&(depth, rate)| !compare(bench, depth, rate));
    missed.count() == 0
}

fn compare(bench: &Bench, depth: usize, rate: Option<u64>) -> bool {
    let (boots, turns) = if bench.is_quick { (1, 1) } else { (7, 1) };
    let mut names = bench.names();
    // Each guest, and whether it is backed up.
    let mut field = Vec::from_iter((0..names.len()).map(|vmm| (vmm, true)));
    field.push((0, false));
    names.push(("stent, no backup".into(), Role::Host));
    let start = |&(vmm, backs_up)| (bench.start(vmm, DISK, depth), backs_up);
    let start = || Ok::<_, Infallible>(field.iter().map(start).collect());
    let take_turn = |(guest, backs_up): &mut (Contestant, bool)| {
        backs_up.then(|| guest.vmm.begin_backup(rate));
        let sample = bench.write(guest, DISK.places, TURN);
        backs_up.then(|| guest.vmm.end_backup());
        Ok(sample)
    };
    let Ok(results) = stent_bench::interleave(boots, turns, start, take_turn);

    let cap = rate.map_or("no cap".into(), |it| format!("{} MiB/s", it >> 20));
    println!("\n4 KiB writes during a backup, {depth} at a time, {cap}:");
    println!("{:<22}writes/s  median µs   p99 µs", "");
    let series = |((name, role), turns)| Series { name, role, turns };
    let all = Vec::from_iter(names.into_iter().zip(results).map(series));
    for Series { name, turns, .. } in &all {
        let (median, p99) = (
            turns.median(|it| it.median * 1e6),
            turns.median(|it| it.p99 * 1e6),
        );
        println!(
            "  {name:<20}{:>8.0}{median:>11.0}{p99:>9.0}",
            turns.median(|it| it.rate)
        );
    }
    let (roles, promptness) = ([Role::Stent, Role::Qemu], |it: &Sample| it.p99.recip());
    series::compare(&all, "QEMU's best p99 / p99", roles, promptness, Some(1.0))
}
