//! Planning the guest's processor, and telling KVM which of its exits the plan does without.

use kvm_ioctls::{Kvm, VmFd};
use stent_cpu::{CarriedPlan, Plan, Pmu, Wishes};
use stent_host::IdleExits;

use super::blueprint::unfit;
use crate::error::Explain;
use crate::placement::{self, Placement, ThisHost};
use crate::spec::Spec;
use crate::{Config, Error};

/// The processor that a VM would get on this host, and the notes about it. Nothing is started.
pub fn cpu_plan(config: &Config) -> Result<(Plan, Vec<String>), Error> {
    let placement = Placement::choose(&config.spec, &ThisHost, placement::affinity())?;
    let kvm = stent_host::open_kvm().map_err(Explain::explain)?;
    plan(&config.spec, &kvm, placement.as_ref(), None)
}

pub(super) fn plan(
    settings: &Spec,
    kvm: &Kvm,
    placement: Option<&Placement>,
    carried: Option<&CarriedPlan>,
) -> Result<(Plan, Vec<String>), Error> {
    if settings.pmu_events.is_some() && settings.pmu == Pmu::Off {
        return Err(Error::config(
            "`pmu-events` filters counters that the VM lacks; set `pmu` too, or remove it",
        ));
    }
    let idle_exits = settings.dedicated_cores.then(|| IdleExits::available(kvm));
    let wishes = Wishes {
        mwait: idle_exits.is_some_and(IdleExits::has_mwait),
        exclusive_cores: placement.is_some_and(|placement| placement.exclusive_cores),
        ..settings.wishes()
    };
    let facts = stent_host::cpu_facts(kvm).map_err(Explain::explain)?;
    let plan = match carried {
        Some(carried) => stent_host::adopt_cpu(&facts, &wishes, carried).map_err(unfit)?,
        None => stent_host::plan_cpu(&facts, &wishes).map_err(Error::config)?,
    };
    if settings.guest_haltpoll && !plan.enlightenments().is_empty() {
        return Err(Error::config(
            "`guest-haltpoll` is one of KVM's own hints, which Hyper-V's hide; set `hyperv` to `off`",
        ));
    }

    let mut notes = plan.notes().to_vec();
    if let Some(missing) = idle_exits
        .map(IdleExits::missing)
        .filter(|missing| !missing.is_empty())
    {
        notes.push(format!(
            "This host's KVM keeps its exits for {}, even on dedicated cores.",
            missing.join(" and ")
        ));
    }
    Ok((plan, notes))
}

/// The VM has no vCPU yet.
pub(super) fn tune(settings: &Spec, kvm: &Kvm, vm: &VmFd, plan: &Plan) -> Result<(), Error> {
    if let Some(nanoseconds) = settings.halt_poll.0 {
        stent_host::set_halt_poll(vm, nanoseconds)
            .map_err(Error::host("set the VM's halt polling"))?;
    }
    if settings.dedicated_cores {
        IdleExits::available(kvm)
            .disable(vm)
            .map_err(Error::host("turn the idle exits off"))?;
    }
    if settings.pmu == Pmu::Off {
        stent_host::disable_pmu(vm).map_err(Error::host("turn the virtual PMU off"))?;
    }
    if let Some(filter) = &settings.pmu_events {
        let (events, fixed_counters) = filter.codes(plan.is_amd());
        stent_host::filter_pmu_events(vm, filter.deny, &events, fixed_counters)
            .map_err(Error::host("filter the PMU's events"))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use stent_guests::TEST_GUEST;

    use super::*;
    use crate::machine::Arrival;
    use crate::{Serial, Vm};

    #[test]
    #[ignore = "needs a KVM that can nest; run it in either lab"]
    fn vmx_that_a_host_lacks_is_refused_before_any_memory_moves() {
        const SECONDARY_CONTROLS: u32 = 0x48B;
        let kernel = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&kernel, TEST_GUEST).unwrap();
        let config = Config::builder().kernel(kernel.path()).cmdline("echo");
        let config = config.memory("64M".parse().unwrap()).nested(true);
        let config = config.serial(Serial::file("/dev/null")).build();
        let vm = Vm::start(config.clone()).unwrap();
        let mut blueprint = vm.ask(|machine| Ok(machine.blueprint())).unwrap();
        drop(vm);
        let refusal = |blueprint| {
            let fill = Box::new(|_: &mut _| Err(Error::config("its memory has moved")));
            let arrival = Arrival { blueprint, fill };
            Vm::arrive(config.clone(), arrival).unwrap_err().to_string()
        };
        assert!(refusal(blueprint.clone()).contains("its memory has moved"));

        let mut carried = blueprint.vmx_capabilities.iter().map(|&(msr, _)| msr);
        let is_intel = !cpu_plan(&config).unwrap().0.is_amd();
        assert_eq!(carried.any(|msr| msr == SECONDARY_CONTROLS), is_intel);
        (blueprint.vmx_capabilities).push((SECONDARY_CONTROLS, u64::MAX << 32));
        let refusal = refusal(blueprint);
        assert!(refusal.contains("VMX lacks"), "{refusal}");
    }
}
