//! The VM's entry in the registry, where `stent top`, `doctor` and `profile` find it.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use kvm_ioctls::VmFd;
use stent_cpu::Plan;
use stent_devices::virtio::net::Traffic;
use stent_devices::{Activity, Platform};
use stent_host::KvmStats;
use stent_registry::{Description, Life, Registration, Snapshot, VERSION};

use crate::event::Events;
use crate::spec::Config;
use crate::vcpu::Vcpu;
use crate::{Error, Pause, Vm};

/// All that a snapshot is read from.
pub(crate) struct Gauges {
    start: Instant,
    activity: Arc<Activity>,
    vm: Option<KvmStats>,
    vcpus: Vec<Option<KvmStats>>,
    events: Arc<Events>,
    cards: Vec<Traffic>,
}

impl Gauges {
    /// Call it before any vCPU runs.
    pub fn new(
        platform: &Platform,
        vm: &VmFd,
        vcpus: &[Vcpu],
        events: &Arc<Events>,
        cards: Vec<Traffic>,
    ) -> Self {
        Self {
            start: Instant::now(),
            activity: platform.activity.clone(),
            vm: KvmStats::of_vm(vm).ok(),
            vcpus: vcpus.iter().map(|vcpu| vcpu.stats().ok()).collect(),
            events: events.clone(),
            cards,
        }
    }

    fn read(&self, description: &Description) -> Snapshot {
        let pause = self.events.pause().map(|pause| match pause {
            Pause::Requested => "requested",
            Pause::Disk { .. } => "disk_error",
            _ => "other",
        });
        let stuck = self.events.pulses.stuck(&self.activity);
        let stuck = stuck.iter().map(|it| it.time.as_nanos() as u64);
        Snapshot {
            version: VERSION,
            pid: std::process::id(),
            uptime_ns: self.start.elapsed().as_nanos() as u64,
            description: description.clone(),
            life: Life {
                pause: pause.map(Into::into),
                stuck_ns: stuck.max().unwrap_or_default(),
                reboots: self.events.reboots(),
                crashes: self.events.crashes(),
            },
            vm: read(&self.vm),
            vcpus: self.vcpus.iter().map(read).collect(),
            threads: self.activity.threads(),
            disks: self.activity.disks(),
            disk_queues: self.activity.disk_queues(),
            cards: self.cards.iter().map(Traffic::read).collect(),
        }
    }
}

fn read(stats: &Option<KvmStats>) -> BTreeMap<String, u64> {
    let counters = stats.as_ref().and_then(|stats| stats.read().ok());
    counters.unwrap_or_default()
}

impl Vm {
    /// KVM's own counters for each vCPU, such as `exits`, under KVM's names. Reading them doesn't
    /// disturb the guest. There are none before Linux 5.14.
    pub fn kvm_counters(&self) -> Result<Vec<BTreeMap<String, u64>>, Error> {
        self.ask(|machine| Ok(machine.gauges.vcpus.iter().map(read).collect()))
    }
}

/// A failure is only a note, as the VM does well without.
pub(crate) fn register(
    settings: &Config,
    plan: &Plan,
    gauges: Arc<Gauges>,
    notes: &mut Vec<String>,
) -> Option<Registration> {
    if settings.start.unregistered {
        return None;
    }
    let description = describe(settings, plan);
    let snapshot = move || gauges.read(&description);
    let directory = stent_registry::own_directory();
    let explain = |error: &_| {
        notes.push(format!(
            "`stent top` won't see this VM, as it can't register in {}: {error}; set \
             STENT_RUNTIME_DIR to a short path that only you can write to.",
            directory.display()
        ));
    };
    Registration::new(&directory, snapshot)
        .inspect_err(explain)
        .ok()
}

fn describe(settings: &Config, plan: &Plan) -> Description {
    let text = |path: &Path| path.to_string_lossy().into_owned();
    let directory = settings.directory.as_deref();
    let directory = directory.and_then(|directory| directory.canonicalize().ok());
    Description {
        name: crate::description::name(settings),
        directory: directory.as_deref().map(text),
        stent_version: env!("CARGO_PKG_VERSION").into(),
        vcpus: settings.spec.cpus.vcpus(),
        memory_bytes: settings.spec.memory().bytes(),
        hugetlbfs: settings.spec.hugepages.0.is_some(),
        xcr0: plan.xcr0(),
        xss: plan.xss(),
        xsaves: plan.features().contains(&"xsaves"),
        enlightenments: plan.enlightenments().into_iter().map(Into::into).collect(),
        pmu: settings.spec.pmu.to_string(),
        halt_poll_ns: settings.spec.halt_poll.0,
        dedicated_cores: settings.spec.dedicated_cores,
    }
}
