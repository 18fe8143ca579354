//! A seeded run on each format, cut at every host write, and failed at every host write.

use std::ops::Range;

use super::spy::{Event, Fault, Kept, crash};
use super::{Copy, Random, Specimen};
use crate::{Format, Image, IoError};

const SECTOR: u64 = 512;
const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;
/// The status of `qemu-img check` for leaked clusters and nothing worse.
const ONLY_LEAKS: i32 = 3;

#[derive(Clone, Debug)]
enum Step {
    /// Fills the range with the byte.
    Write(Range<u64>, u8),
    Zero(Range<u64>),
    Flush,
    Grow(u64),
}

impl Step {
    fn run(&self, image: &Image) -> Result<(), IoError> {
        match self {
            Self::Write(range, byte) => image.write_at(
                range.start,
                &vec![*byte; (range.end - range.start) as usize],
            ),
            Self::Zero(range) => image.zero_at(range.clone()),
            Self::Flush => image.flush(),
            Self::Grow(size) => image.grow(*size).map(drop),
        }
    }
}

/// A run of steps within a few windows of the disk, of which the last lies where it grows.
struct Trial {
    specimen: Specimen,
    windows: Vec<Range<u64>>,
    steps: Vec<Step>,
    /// Before each step and after the last: the disk's size, and each watched sector's one byte.
    states: Vec<(u64, Vec<u8>)>,
}

impl Trial {
    fn new(specimen: Specimen, starts: &[u64], width: u64, grown: u64) -> Self {
        let copy = specimen.copy();
        let image = copy.open(true).unwrap();
        let mut size = image.size();
        let starts = starts
            .iter()
            .copied()
            .chain([size - width / 2, grown - width]);
        let mut trial = Self {
            specimen,
            windows: starts.map(|start| start..start + width).collect(),
            steps: Vec::new(),
            states: Vec::new(),
        };
        let mut bytes = trial.observe(&image);
        let mut random = Random::new(width);
        for number in 1..=24 {
            trial.states.push((size, bytes.clone()));
            let window = &trial.windows[number as usize % trial.windows.len()];
            let start = window.start + random.below(width / 2 / SECTOR) * SECTOR;
            let end = start + (1 + random.below(width / 2 / SECTOR)) * SECTOR;
            let range = Some(start..end.min(size)).filter(|it| !it.is_empty());
            let range = range.unwrap_or(0..SECTOR);
            let step = match number {
                13 => Step::Grow(grown),
                5 | 10 | 19 | 24 => Step::Flush,
                8 | 9 | 16 | 21 => Step::Zero(range),
                _ => Step::Write(range, number),
            };
            for (offset, byte) in trial.sectors().zip(&mut bytes) {
                match &step {
                    Step::Write(range, new) if range.contains(&offset) => *byte = *new,
                    Step::Zero(range) if range.contains(&offset) => *byte = 0,
                    Step::Grow(new) => size = *new,
                    _ => {}
                }
            }
            trial.steps.push(step);
        }
        trial.states.push((size, bytes));
        trial
    }

    fn sectors(&self) -> impl Iterator<Item = u64> {
        (self.windows.iter()).flat_map(|window| window.clone().step_by(SECTOR as usize))
    }

    /// The byte that fills each watched sector. What lies past the disk's end counts as zeros.
    fn observe(&self, image: &Image) -> Vec<u8> {
        let mut seen = Vec::new();
        for window in &self.windows {
            let mut bytes = vec![0; (window.end - window.start) as usize];
            let present = window.end.min(image.size()).saturating_sub(window.start);
            if present != 0 {
                (image.read_at(window.start, &mut bytes[..present as usize])).unwrap();
            }
            for sector in bytes.chunks(SECTOR as usize) {
                assert!(
                    sector[1..] == sector[..sector.len() - 1],
                    "a sector is mixed"
                );
                seen.push(sector[0]);
            }
        }
        seen
    }

    /// Runs the steps, repeating one that fails. Returns what the host saw, how much of that each
    /// step had ended by, and how many failed.
    fn run(&self, copy: &Copy, fault: Option<Fault>) -> (Vec<Event>, Vec<usize>, u32) {
        let image = copy.open(false).unwrap();
        let spy = &image.host().spy;
        spy.start(fault);
        let (mut ends, mut failures) = (Vec::new(), 0);
        for step in &self.steps {
            if let Err(error) = step.run(&image) {
                assert_eq!(
                    error.cause.raw_os_error(),
                    fault.map(|it| it.errno),
                    "{error}"
                );
                failures += 1;
                step.run(&image).unwrap();
            }
            ends.push(spy.count());
        }
        (spy.stop(), ends, failures)
    }

    /// Checks the file that a crash after `cut` events left: each sector is as the last flush had
    /// it, or as a later step made it. Returns what they are.
    fn judge(&self, copy: &Copy, ends: &[usize], cut: usize, context: &str) -> Vec<u8> {
        let done = ends.partition_point(|&end| end <= cut);
        let is_barrier = |step: &Step| matches!(step, Step::Flush | Step::Grow(_));
        let flushed = self.steps[..done].iter().rposition(is_barrier);
        let allowed = &self.states[flushed.map_or(0, |it| it + 1)..=self.steps.len().min(done + 1)];

        let image = copy
            .open(true)
            .unwrap_or_else(|it| panic!("{context}: {it}"));
        assert!(
            allowed.iter().any(|it| it.0 == image.size()),
            "{context}: the size"
        );
        let seen = self.observe(&image);
        for (index, (offset, byte)) in self.sectors().zip(&seen).enumerate() {
            let is_allowed = allowed.iter().any(|it| it.1[index] == *byte);
            assert!(is_allowed, "{context}: byte {offset} is {byte}");
        }
        seen
    }

    fn cut_everywhere(&self) {
        let (events, ends, _) = self.run(&self.specimen.copy(), None);
        assert!(events.len() > self.steps.len());
        for cut in 0..=events.len() {
            let choices = [Kept::None, Kept::All, Kept::Last, Kept::Some(cut as u64)];
            for (index, kept) in choices.into_iter().enumerate() {
                // Between syncs, dropping everything leaves the same file.
                let is_synced = cut == 0 || matches!(events[cut - 1], Event::Sync);
                if is_synced != (index == 0) {
                    continue;
                }
                let context = format!("cut at {cut}, keeping {kept:?}");
                let copy = self.specimen.copy();
                crash(&copy.file, &events[..cut], kept);
                let mut seen = self.judge(&copy, &ends, cut, &context);

                let is_sampled = (cut + index) % sampling() == 0;
                if is_sampled && self.specimen.format == Format::Qcow2 {
                    let (status, report) = copy.check(&[]);
                    assert!([0, ONLY_LEAKS].contains(&status), "{context}: {report}");
                }
                if is_sampled && self.specimen.format == Format::Vhdx {
                    // QEMU replays the log to the same effect.
                    let theirs = self.specimen.copy();
                    crash(&theirs.file, &events[..cut], kept);
                    assert_eq!(theirs.check(&["-r", "all"]).0, 0, "{context}");
                    assert!(
                        self.judge(&theirs, &ends, cut, &context) == seen,
                        "{context}"
                    );
                }

                // Life goes on, and brings nothing back from before the crash.
                let image = copy.open(false).unwrap();
                let offset = self.windows[1].start;
                image.write_at(offset, &[0xee; SECTOR as usize]).unwrap();
                seen[self.sectors().position(|it| it == offset).unwrap()] = 0xee;
                drop(image);
                assert!(self.observe(&copy.open(true).unwrap()) == seen, "{context}");
            }
        }
    }

    fn fail_everywhere(&self) {
        let count = self.run(&self.specimen.copy(), None).0.len();
        let mut reported = 0;
        for after in 0..count {
            for (errno, takes_effect) in [(libc::ENOSPC, false), (libc::EIO, true)] {
                let fault = Fault {
                    after,
                    errno,
                    takes_effect,
                };
                let context = format!("{fault:?}");
                let copy = self.specimen.copy();
                let (events, ends, failures) = self.run(&copy, Some(fault));
                reported += failures as usize;
                let seen = self.observe(&copy.open(true).unwrap());
                assert!(seen == self.states[self.steps.len()].1, "{context}");
                if (after + usize::from(takes_effect)) % sampling() == 0 {
                    let (status, report) = copy.check(&[]);
                    assert_eq!(status, 0, "{context}: {report}");
                }

                // The host may well crash soon after it has failed.
                let cut = events.len().min(after + 1 + after % 5);
                let copy = self.specimen.copy();
                crash(&copy.file, &events[..cut], Kept::Some(after as u64));
                self.judge(&copy, &ends, cut, &context);
            }
        }
        // Only tidying up fails in silence.
        assert!(reported > count * 3 / 2, "{reported} of {count}, twice");
    }

    /// Nothing makes an operator try again, and the guest goes on writing.
    fn fail_growth_everywhere(&self) {
        let growth = Step::Grow(self.states[self.steps.len()].0);
        let offset = self.windows[1].start;
        for after in 0.. {
            for takes_effect in [false, true] {
                let fault = Fault {
                    after,
                    errno: libc::EIO,
                    takes_effect,
                };
                let image = self.specimen.copy().open(false).unwrap();
                let spy = &image.host().spy;
                spy.start(Some(fault));
                if growth.run(&image).is_ok() {
                    if spy.count() <= after {
                        return assert_ne!(after, 0);
                    }
                    continue;
                }
                image.write_at(offset, &[0xee; SECTOR as usize]).unwrap();
                image.flush().unwrap();

                let copy = self.specimen.copy();
                crash(&copy.file, &spy.stop(), Kept::None);
                let mut expected = self.states[0].1.clone();
                expected[self.sectors().position(|it| it == offset).unwrap()] = 0xee;
                let seen = self.observe(&copy.open(true).unwrap());
                assert!(seen == expected, "{fault:?}");
            }
        }
    }
}

/// One in how many files `qemu-img check` judges too, as starting it takes longer than the rest.
fn sampling() -> usize {
    match std::env::var_os("STENT_CHECK_EVERY_CRASH") {
        Some(_) => 1,
        None => 23,
    }
}

macro_rules! trials {
    ($($name:ident: $format:ident, $script:expr, $starts:expr, $width:expr, $grown:expr;)*) => {$(
        mod $name {
            use super::*;

            fn trial() -> Option<Trial> {
                let specimen = Specimen::new(Format::$format, $script)?;
                Some(Trial::new(specimen, &$starts, $width, $grown))
            }

            #[test]
            fn a_crash_at_any_write_loses_no_flushed_data() {
                trial().inspect(Trial::cut_everywhere);
            }

            #[test]
            fn a_failure_of_any_write_is_mended_by_a_retry() {
                trial().inspect(Trial::fail_everywhere);
            }

            #[test]
            fn a_growth_that_fails_loses_no_later_write() {
                trial().inspect(Trial::fail_growth_everywhere);
            }
        }
    )*};
}

trials! {
    // The file is padded to just short of where its refcount table must move.
    qcow2_with_small_tables: Qcow2,
        "qemu-img create -f qcow2 -o cluster_size=512,refcount_bits=64 image 1M
        truncate -s 2030K image",
        [0, 60 * KIB], 16 * KIB, 3 * MIB;
    qcow2_over_a_longer_backing_file: Qcow2,
        "qemu-img create -f raw base 2M; qemu-io -f raw -c 'write -P 170 0 2M' base
        qemu-img create -f qcow2 -o cluster_size=4096 -b $PWD/base -F raw image 1022K",
        [0, 60 * KIB], 24 * KIB, 3 * MIB;
    qcow2_version_2_compressed_with_a_backing_file: Qcow2,
        "qemu-img create -f raw base 1M; qemu-io -f raw -c 'write -P 170 0 1M' base
        qemu-img create -f qcow2 -o compat=0.10,cluster_size=4096 -b $PWD/base -F raw image
        qemu-io -c 'write -c -P 171 0 16K' image",
        [0, 60 * KIB], 24 * KIB, 3 * MIB;
    qcow2_with_a_snapshot: Qcow2,
        "qemu-img create -f qcow2 -o cluster_size=4096 image 1M
        qemu-io -c 'write -P 171 0 72K' image; qemu-img snapshot -c before image",
        [0, 60 * KIB], 24 * KIB, 3 * MIB;
    // Growing it moves the BAT.
    vhdx: Vhdx,
        "qemu-img create -f vhdx -o block_size=1M image 5G",
        [0, 4096 * MIB - 8 * KIB], 16 * KIB, 200 << 30;
    vhdx_fixed: Vhdx,
        "qemu-img create -f vhdx -o block_size=1M,subformat=fixed,block_state_zero=off image 3M",
        [0, MIB - 8 * KIB], 16 * KIB, 5 * MIB;
    vhd: Vhd,
        "qemu-img create -f vpc -o force_size=on image 7M",
        [0, 2 * MIB - 8 * KIB], 16 * KIB, 1 << 30;
    vhd_fixed: Vhd,
        "qemu-img create -f vpc -o subformat=fixed,force_size=on image 1M",
        [0, 60 * KIB], 16 * KIB, 3 * MIB;
}
