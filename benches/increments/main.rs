//! Changed-block tracking, backups and checkpoints of a working guest, beside QEMU's bitmaps and fleecing.
//!
//!     cargo bench --bench increments [-- [--quick] [tracking] [increment] [latency] [checkpoint]]
//!
//! `docs/performance.md` gives the method. The run fails if stent clearly misses a target.

extern crate alloc;

#[path = "../support/arguments.rs"]
#[expect(dead_code, reason = "this benchmark passes stent no flags")]
mod arguments;
mod checkpoint;
#[path = "../support/cpus.rs"]
#[expect(dead_code, reason = "the host has no turn here")]
mod cpus;
#[path = "../support/driver.rs"]
mod driver;
mod increment;
mod latency;
#[path = "../../crates/guests/bench/src/disk/load.rs"]
#[expect(dead_code, reason = "only the guest runs the load")]
mod load;
mod ours;
mod qemu;
#[path = "../support/qemus.rs"]
mod qemus;
#[path = "../support/qmp.rs"]
mod qmp;
mod scene;
#[path = "../support/series.rs"]
#[expect(dead_code, reason = "only rates and latencies count here")]
mod series;
mod tracking;

use std::process::ExitCode;

use arguments::Arguments;
use scene::Bench;

type Part = (&'static str, fn(&Bench) -> bool);

const PARTS: [Part; 4] = [
    ("tracking", tracking::measure),
    ("increment", increment::measure),
    ("latency", latency::measure),
    ("checkpoint", checkpoint::measure),
];

fn main() -> ExitCode {
    let arguments = match Arguments::read(&PARTS.map(|(name, _)| name)) {
        Ok(arguments) => arguments,
        Err(status) => return status,
    };
    let bench = Bench::new(arguments.has("--quick"));
    let wanted = PARTS.iter().filter(|(name, _)| arguments.wants(name));
    let missed = wanted.filter(|(_, measure)| !measure(&bench)).count();
    ExitCode::from(u8::from(missed > 0))
}
