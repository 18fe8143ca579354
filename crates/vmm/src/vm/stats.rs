//! What a VM has counted.

use std::collections::BTreeMap;

use super::Vm;
use crate::vcpu::Tally;
use crate::{Crash, Error, Unclaimed};

/// Counts since a VM started, over all its vCPUs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Exits that KVM passed on to stent for an I/O port.
    pub port_exits: u64,
    /// Exits that KVM passed on to stent for a register in memory.
    pub mmio_exits: u64,
    /// How often the guest has rebooted.
    pub reboots: u64,
}

impl Vm {
    /// The latest crash that the guest has reported, in this boot or an earlier one.
    pub fn last_crash(&self) -> Option<Crash> {
        self.supervisor.events.last_crash()
    }

    /// What the guest has looked for and the machine lacks: the first few hundred of each kind.
    pub fn unclaimed(&self) -> Vec<Unclaimed> {
        let mut total = Tally::default();
        for counters in &self.overview().counters {
            total.add(&counters.unclaimed.lock());
        }
        total.into_list()
    }

    /// The counts so far.
    pub fn stats(&self) -> Stats {
        let mut stats = Stats {
            reboots: self.supervisor.events.reboots(),
            ..Stats::default()
        };
        for counters in &self.overview().counters {
            stats.port_exits += counters.port_exits.get();
            stats.mmio_exits += counters.mmio_exits.get();
        }
        stats
    }

    /// KVM's own counters for each vCPU, such as `exits`, under KVM's names. Reading them doesn't
    /// disturb the guest. There are none before Linux 5.14.
    pub fn kvm_counters(&self) -> Result<Vec<BTreeMap<String, u64>>, Error> {
        self.ask(|instance| Ok(instance.monitor.of_vcpus()))
    }
}
