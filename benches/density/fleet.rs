//! Hundreds of VMs start, do verified I/O and stop.

use std::fs;
use std::time::{Duration, Instant};

use stent::{Config, Exit, Sandbox, Serial, Vm};
use stent_bench::{Estimate, Verdict, median};
use stent_guests::Console;

use crate::site::{Guest, MOST_VMS, PAGE, Site, Vmm};
use crate::{judge, judge_count, usage};

const FEW: usize = 32;
const STARTS: usize = 41;
const TARGET: f64 = 1.2;

trait Member {
    fn console(&mut self) -> &mut Console;
    fn process(&self) -> u32;
    fn has_powered_off(self) -> bool;
}

impl Member for Guest {
    fn console(&mut self) -> &mut Console {
        &mut self.console
    }

    fn process(&self) -> u32 {
        self.process.id()
    }

    fn has_powered_off(mut self) -> bool {
        self.process.wait() == Some(0)
    }
}

impl Member for (Vm, Console) {
    fn console(&mut self) -> &mut Console {
        &mut self.1
    }

    fn process(&self) -> u32 {
        std::process::id()
    }

    fn has_powered_off(self) -> bool {
        self.0.wait_timeout(Duration::from_secs(600)) == Ok(Some(Exit::PoweredOff))
    }
}

/// With so many VMs running. Memory is for each.
struct Stage {
    /// Of the last VM, over and over, until its guest's first line.
    starts_ms: Vec<f64>,
    private_mib: f64,
    host_mib: f64,
}

pub fn measure(site: &Site) -> Vec<Verdict> {
    let count = if site.is_quick { 2 * FEW } else { MOST_VMS };
    let mut verdicts = Vec::new();
    let judge_memory = |[few, many]: &[Stage; 2]| {
        [
            judge_count(
                "growth of private memory",
                many.private_mib / few.private_mib,
                TARGET,
            ),
            judge_count(
                "growth of the host's memory",
                many.host_mib / few.host_mib,
                TARGET,
            ),
        ]
    };
    for vmm in site.vmms(&[Vmm::Qemu]) {
        let stages = run(site, &format!("{vmm}, a process each"), count, |vm| {
            site.boot(vmm, vm)
        });
        if vmm == Vmm::Stent {
            verdicts.extend(judge_memory(&stages));
            let growth = Estimate::of_ratio(&stages[0].starts_ms, &stages[1].starts_ms);
            verdicts.push(judge("growth of the start", growth, TARGET));
        }
    }
    let embed = |vm: usize| {
        let (mut console, port) = Console::pair();
        let config = Config::load(site.path(vm.to_string()))
            .unwrap()
            .into_builder();
        let config = config.kernel(site.kernel()).sandbox(Sandbox::On);
        let vm = Vm::start(config.serial(Serial::stream(port)).build()).unwrap();
        console.line();
        (vm, console)
    };
    verdicts.extend(judge_memory(&run(
        site,
        "stent, in one process",
        count,
        embed,
    )));
    verdicts
}

fn run<M: Member>(
    site: &Site,
    title: &str,
    count: usize,
    start: impl Fn(usize) -> M,
) -> [Stage; 2] {
    println!("\n{title:<24}start ms  private MiB  host's MiB");
    (0..count).for_each(|vm| site.prepare(vm, 1));
    let (host_before, own_before) = (usage::host_mib(), usage::private_mib(std::process::id()));
    let join = |vm| {
        let mut member = start(vm);
        visit(site, vm, member.console());
        member
    };
    let mut members = Vec::new();
    let stages = [FEW, count].map(|size| {
        let last = size - 1;
        members.extend((members.len()..last).map(&join));
        let starts_ms = Vec::from_iter((0..STARTS).map(|_| time_start(|| start(last))));
        members.push(join(last));
        let private = match members[0].process() == std::process::id() {
            true => usage::private_mib(std::process::id()) - own_before,
            false => members
                .iter()
                .map(|it| usage::private_mib(it.process()))
                .sum(),
        };
        let stage = Stage {
            starts_ms,
            private_mib: private / size as f64,
            host_mib: (usage::host_mib() - host_before) / size as f64,
        };
        let (start, private, host) = (median(&stage.starts_ms), stage.private_mib, stage.host_mib);
        println!("  {size:>3} VMs{start:>23.1}{private:>13.2}{host:>12.1}");
        stage
    });
    let began = Instant::now();
    members.iter_mut().for_each(|it| it.console().send("off"));
    assert!(members.into_iter().all(M::has_powered_off));
    println!(
        "  all were verified, and stopped in {:.1?}",
        began.elapsed()
    );
    // The kernel frees a VM's memory some time after its process has gone.
    std::thread::sleep(Duration::from_secs(3));
    stages
}

fn time_start<M>(start: impl Fn() -> M) -> f64 {
    std::thread::sleep(crate::start::REST);
    let began = Instant::now();
    let _member = start();
    began.elapsed().as_secs_f64() * 1e3
}

/// Has the guest use its disk and its network, and finds its page in its own image.
pub fn visit(site: &Site, vm: usize, console: &mut Console) {
    let number = vm as u16 + 1;
    console.send(&format!("visit {number}"));
    assert_eq!(console.line(), "verified");
    assert!(fs::read(site.disk(vm)).unwrap() == number.to_le_bytes().repeat(PAGE / 2));
}
