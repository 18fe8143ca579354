//! The p99 of a request, as more vCPUs share each core.
//!
//! A timer on one vCPU wakes the other by IPI, which reads 4 KiB and wakes the first again. Guests pause
//! for 0.1 to 2 ms between requests. A turn is 500 in each guest, and counts the median of their p99s.

use std::cell::Cell;
use std::convert::Infallible;
use std::path::Path;
use std::{fs, thread};

use kvm_ioctls::Kvm;
use stent_bench::{Verdict, interleave, median};

use crate::judge;
use crate::plot::{self, Line};
use crate::site::{Guest, MOST_VMS, Site, VCPUS, Vmm};

const STEPS: [usize; 4] = [1, 2, 3, 4];
/// The guest reads at random among so many.
const PAGES: u32 = 1024;
const REQUESTS: usize = 500;

/// The median over a turn's guests, in microseconds.
struct Sample {
    p50: f64,
    p99: f64,
}

pub fn measure(site: &Site) -> Vec<Verdict> {
    let vmms = site.vmms(&[Vmm::Qemu, Vmm::TunedQemu]);
    let cores = thread::available_parallelism().unwrap().get();
    let vcpu = Kvm::new().and_then(|kvm| kvm.create_vm()?.create_vcpu(0));
    let khz = vcpu.unwrap().get_tsc_khz().unwrap();
    let mut lines = Vec::from_iter(vmms.iter().map(|&vmm| Line {
        vmm,
        points: Vec::new(),
    }));
    let (mut verdicts, seed) = (Vec::new(), Cell::new(0));
    for step in STEPS {
        let count = (step * cores).div_ceil(VCPUS);
        if count * vmms.len() > MOST_VMS {
            println!(
                "\nThere are too many cores for {step} vCPUs on each; choose some with taskset."
            );
            break;
        }
        let boot = || {
            let fleet = |(index, &vmm): (usize, &Vmm)| {
                let vms = index * count..(index + 1) * count;
                let mut guests = Vec::from_iter(vms.map(|vm| start(site, vmm, vm, khz)));
                take_turn(&mut guests, REQUESTS / 10, &seed, khz);
                guests
            };
            Ok::<_, Infallible>(vmms.iter().enumerate().map(fleet).collect())
        };
        let turn = |guests: &mut Vec<Guest>| Ok(take_turn(guests, REQUESTS, &seed, khz));
        let Ok(results) = interleave(if site.is_quick { 2 } else { 9 }, 2, boot, turn);

        println!("\n{step} vCPUs for each core    p50 µs   p99 µs");
        for (line, turns) in lines.iter_mut().zip(&results) {
            let (p50, p99) = (turns.median(|it| it.p50), turns.median(|it| it.p99));
            println!("  {:<21}{p50:>9.0}{p99:>9.0}", line.vmm);
            line.points.push(p99);
        }
        for (vmm, turns) in vmms.iter().zip(&results).skip(1) {
            let ratio = results[0].ratio_to(turns, |sample| sample.p99);
            verdicts.push(judge(&format!("p99 / that of {vmm}"), ratio, 1.0));
        }
    }
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join("density.svg");
    fs::write(&path, plot::draw(&lines)).unwrap();
    println!("\nThe plot is {}", path.display());
    verdicts
}

fn start(site: &Site, vmm: Vmm, vm: usize, khz: u32) -> Guest {
    site.prepare(vm, PAGES);
    let mut guest = site.boot(vmm, vm);
    guest.console.send(&format!("requests {khz}"));
    guest.console.until("ready");
    guest
}

fn take_turn(guests: &mut [Guest], requests: usize, seed: &Cell<u64>, khz: u32) -> Sample {
    for guest in guests.iter_mut() {
        let seed = seed.replace(seed.get() + 1);
        guest.console.send(&format!("{requests} {seed}"));
    }
    let answer = |guest: &mut Guest| {
        let line = guest.console.line();
        let time = |cycles: &str| cycles.parse::<f64>().expect(&line) * 1e3 / f64::from(khz);
        let (p50, p99) = line.split_once(' ').expect(&line);
        (time(p50), time(p99))
    };
    let (p50, p99): (Vec<_>, Vec<_>) = guests.iter_mut().map(answer).unzip();
    Sample {
        p50: median(&p50),
        p99: median(&p99),
    }
}
