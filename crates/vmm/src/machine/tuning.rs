//! Telling KVM which of its exits a processor does without.

use kvm_ioctls::VmFd;
use stent_cpu::Pmu;

use crate::Error;
use crate::plan::Processor;

/// The VM has no vCPU yet.
pub(super) fn apply(processor: &Processor, vm: &VmFd) -> Result<(), Error> {
    if let Some(nanoseconds) = processor.halt_poll {
        stent_host::set_halt_poll(vm, nanoseconds)
            .map_err(Error::host("set the VM's halt polling"))?;
    }
    if let Some(exits) = processor.idle_exits {
        (exits.disable(vm)).map_err(Error::host("turn the idle exits off"))?;
    }
    if processor.pmu == Pmu::Off {
        stent_host::disable_pmu(vm).map_err(Error::host("turn the virtual PMU off"))?;
    }
    if let Some(filter) = &processor.pmu_events {
        let (events, fixed_counters) = filter.codes(processor.model.is_amd());
        stent_host::filter_pmu_events(vm, filter.deny, &events, fixed_counters)
            .map_err(Error::host("filter the PMU's events"))?;
    }
    Ok(())
}
