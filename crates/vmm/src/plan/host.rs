//! The facts about a host that a plan depends on. Each is asked for only if the spec needs it.

use stent_cpu::{CarriedPlan, Wishes};
use stent_host::IdleExits;

use crate::Error;

pub(crate) trait Host {
    /// The CPUs that the VM's owner runs on.
    fn affinity(&self) -> Vec<usize>;

    /// The CPUs that the process may use.
    fn allowed_cpus(&self) -> Vec<usize>;

    /// `None` if there is no such node.
    fn cpus_of_node(&self, node: usize) -> Option<Vec<usize>>;

    /// The threads of a CPU's core, itself among them.
    fn siblings(&self, cpu: usize) -> Option<Vec<usize>>;

    /// The processor that it can offer, which must be the `carried` one if there is one.
    fn processor(
        &self,
        wishes: &Wishes,
        carried: Option<&CarriedPlan>,
    ) -> Result<stent_cpu::Plan, Error>;

    fn idle_exits(&self) -> Result<IdleExits, Error>;

    /// With its swap.
    fn memory_bytes(&self) -> Option<u64>;

    /// Whether it has transparent ones, for private or for shared memory.
    fn has_huge_pages(&self, is_shared: bool) -> bool;

    /// Whether KSM runs, if the kernel has it.
    fn merges_pages(&self) -> Option<bool>;

    /// About the firmware that the spec chooses.
    fn firmware_needs_smm(&self) -> Result<bool, Error>;
}
