//! How soon a halted vCPU wakes, and how it reads the time.

use super::write_to;
use crate::doctor::facts::{has_word, path};
use crate::doctor::finding::{Known, Unreadable};
use crate::doctor::{Facts, Finding, Observation};

/// Fewer polls than this say nothing of a rate, and cost nothing worth saying.
const ENOUGH_POLLS: u64 = 100;
/// The share of its time on a run queue from which a vCPU counts as crowded.
const CROWDED: f64 = 0.05;

fn number(facts: &Facts, name: &str) -> Known<u64> {
    let text = facts.parameter("kvm", name)?;
    let number = text.parse();
    number.map_err(|_| Unreadable(format!("kvm.{name} reads `{text}`.")))
}

/// `kvm_vcpu_max_halt_poll_ns` and `grow_halt_poll_ns`.
pub(super) fn halt_polling(facts: &Facts) -> Known<Finding> {
    let vm = facts.vm.as_ref().map(|vm| &vm.later.description);
    let cost = "Each halt gives up the CPU, so each wake-up waits for the host's scheduler.";
    let restore = |name, default| {
        let file = format!("{}/{name}", path::parameters("kvm"));
        Finding::warn(format!("kvm.{name} is 0."), cost, write_to(default, &file))
    };
    let limit = match vm.and_then(|vm| vm.halt_poll_ns) {
        Some(0) => {
            let remedy = "Remove that setting, unless the CPU time matters more.";
            return Ok(Finding::note("The VM has `halt-poll` off.", cost, remedy));
        }
        Some(own) => own.into(),
        None => number(facts, "halt_poll_ns")?,
    };
    Ok(if limit == 0 {
        restore("halt_poll_ns", "200000")
    } else if number(facts, "halt_poll_ns_grow")? == 0 {
        restore("halt_poll_ns_grow", "2")
    } else {
        let microseconds = limit as f64 / 1e3;
        Finding::ok(format!("A halted vCPU polls for up to {microseconds} us."))
    })
}

pub(super) fn poll_success(_: &Facts, vm: &Observation) -> Known<Finding> {
    let (polls, seconds) = (vm.growth("halt_attempted_poll")?, vm.seconds());
    if polls == 0 && vm.later.description.dedicated_cores {
        return Ok(Finding::not_applicable("The vCPUs halt in the guest."));
    }
    if polls < ENOUGH_POLLS {
        return Ok(Finding::unknown(format!(
            "{polls} polls in {seconds:.1} s are too few to judge; ask again while the guest works."
        )));
    }
    let success = vm.growth("halt_successful_poll")? as f64 / polls as f64;
    let seen = format!(
        "{:.0}% of {polls} polls ended in a wake-up.",
        100.0 * success
    );
    if success >= 0.5 {
        return Ok(Finding::ok(seen));
    }
    let wasted = vm.growth("halt_poll_fail_ns")? as f64 / 1e9 / seconds;
    let cost = format!(
        "The others waited for the host's scheduler, after spinning for {:.1}% of a CPU.",
        100.0 * wasted
    );
    // `kvm_vcpu_can_poll` gives up as soon as another task wants the CPU.
    let waiting = vm.later.vcpu_scheduling_since(&vm.earlier);
    let vcpu_seconds = seconds * f64::from(vm.later.description.vcpus.max(1));
    let waiting = waiting.map_or(0.0, |it| it.waiting_ns as f64 / 1e9 / vcpu_seconds);
    let remedy = if waiting >= CROWDED {
        format!(
            "Other tasks keep the vCPUs waiting {:.0}% of the time. Give them CPUs of their own \
             with `pin-vcpus`, or run less on this host.",
            100.0 * waiting
        )
    } else {
        "Raise the VM's `halt-poll`, as to \"500us\", to catch later wake-ups, or set it to \
         \"off\" to save the CPU time."
            .into()
    };
    Ok(Finding::warn(seen, cost, remedy))
}

pub(super) fn open_vswitch(facts: &Facts) -> Known<Finding> {
    let datapaths = match &facts.probes.open_vswitch {
        None => return Ok(Finding::not_applicable("The kernel runs no Open vSwitch.")),
        Some(Err(why)) => return Err(Unreadable(format!("Its datapaths can't be listed: {why}."))),
        Some(Ok(datapaths)) => datapaths,
    };
    Ok(match datapaths.iter().find(|it| !it.per_cpu_upcalls) {
        Some(datapath) => Finding::warn(
            format!(
                "The datapath {} dispatches upcalls per port.",
                datapath.name
            ),
            "One upcall can wake many handler threads, and each ends the halt polling on its CPU.",
            "Use Open vSwitch 2.16 or later on Linux 5.15 or later, and restart ovs-vswitchd.",
        ),
        None if datapaths.is_empty() => {
            Finding::not_applicable("Open vSwitch has no datapath in this network namespace.")
        }
        None => Finding::ok("Open vSwitch dispatches upcalls per CPU."),
    })
}

/// `gtod_is_based_on_tsc` and `compute_tsc_page_parameters`.
pub(super) fn clock_source(facts: &Facts) -> Known<Finding> {
    let clock = facts.file(path::CLOCK)?;
    let seen = format!("The host's clock source is {clock}.");
    if matches!(clock, "tsc" | "hyperv_clocksource_tsc_page") {
        return Ok(Finding::ok(seen));
    }
    let cost = "KVM then withholds Hyper-V's TSC page, so Windows exits whenever it reads the \
        time, and Linux can't read kvm-clock without a system call.";
    let remedy = match has_word(facts.file(path::CLOCKS)?, "tsc") {
        true => write_to("tsc", path::CLOCK),
        false => "The kernel has given up on the TSC. `sudo dmesg | grep -i tsc` says why; a \
                  firmware update is the usual cure."
            .into(),
    };
    Ok(Finding::warn(seen, cost, remedy))
}
