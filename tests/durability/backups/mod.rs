//! Every backup restores to what the disk held, whatever has happened to the VM since the last.
//!
//! `STENT_BACKUP_RUNS` sets how many seeded runs each format gets.

mod doubts;
mod run;

use std::env;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use run::{Change, Run, Step};

const STEPS: usize = 24;

fn change() -> impl Strategy<Value = Change> {
    let count = prop_oneof![1..9u64, 120..140u64, 1..1024u64];
    let verb = prop::sample::select(&["write", "write", "fill", "zero", "discard"][..]);
    (verb, any::<u32>(), count).prop_map(|(verb, place, count)| Change { verb, place, count })
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        12 => prop::collection::vec(change(), 1..6).prop_map(Step::Guest),
        10 => Just(Step::Backup),
        4 => Just(Step::Stop),
        1 => Just(Step::Kill),
        1 => Just(Step::Save),
        3 => any::<bool>().prop_map(|to_other_directory| Step::Migrate { to_other_directory }),
        2 => (1..4usize).prop_map(Step::Prune),
        2 => (1..300u64).prop_map(Step::Grow),
        1 => any::<u32>().prop_map(Step::OutsideWrite),
    ]
}

fn seeded_runs(seed: u64, disk: &str) {
    let runs = env::var("STENT_BACKUP_RUNS").map_or(1, |runs| runs.parse().unwrap());
    let mut runner = TestRunner::new(Config {
        rng_seed: RngSeed::Fixed(seed),
        max_shrink_iters: 0,
        ..stent_testkit::seeded(runs)
    });
    let outcome = runner.run(&prop::collection::vec(step(), STEPS), |steps| {
        if let Some(mut run) = Run::new(disk) {
            let steps = [&[Step::Backup], &steps[..], &[Step::Backup]].concat();
            steps.iter().for_each(|step| run.take(step));
            run.compare_every_point();
        }
        Ok(())
    });
    outcome.unwrap();
}

#[test]
fn every_point_of_a_raw_disk_equals_its_twin() {
    seeded_runs(1, "raw");
}

#[test]
fn every_point_of_a_qcow2_disk_equals_its_twin() {
    seeded_runs(2, "qcow2");
}

#[test]
fn every_point_of_an_overlay_equals_its_twin() {
    seeded_runs(3, "overlay");
}

#[test]
fn every_point_of_a_vhdx_disk_equals_its_twin() {
    seeded_runs(4, "vhdx");
}

#[test]
fn every_point_of_a_vhd_disk_equals_its_twin() {
    seeded_runs(5, "vhd");
}

#[test]
fn every_point_of_a_device_equals_its_twin() {
    seeded_runs(6, "device");
}

/// Each granule is written once, so a mark that is lost at an instant or a handover stays lost.
#[test]
fn no_write_is_missed_while_the_guest_writes_through_backups_and_migrations() {
    let Some(mut run) = Run::sized("raw", 16 << 30, "iops = 200") else {
        return;
    };
    run.storm(|run| {
        for to_other_directory in [false, true] {
            run.back_up();
            run.back_up();
            run.take(&Step::Migrate { to_other_directory });
        }
        run.back_up();
    });
    run.take(&Step::Backup);
    run.compare_every_point();
}
