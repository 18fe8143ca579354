//! Which metrics there are. Their names and labels are a promise.

use std::collections::HashSet;

use stent_registry::{Card, Disk, LATENCY_BUCKETS, Requests, Running, Snapshot, Survey, Work};

use super::exposition::{Exposition, Labels};
use Family::*;

/// A family of samples. Each one's comment is its help, and a counter's name ends in `_total`.
#[derive(Clone, Copy, strum::EnumMessage, strum::IntoStaticStr)]
#[strum(prefix = "stent_", serialize_all = "snake_case")]
pub enum Family {
    /// VMs that answered.
    Vms,
    /// VMs that did not answer, and are left out.
    VmsSilent,
    /// Always 1. Its labels describe the VM's process.
    VmInfo,
    /// Time since the VM started or arrived.
    VmUptimeSeconds,
    /// How many vCPUs the guest has.
    VmVcpus,
    /// The guest's RAM.
    VmMemoryBytes,
    /// 1 while the VM is paused for this reason.
    VmPaused,
    /// The longest that a disk or a job has not moved, once that is 10 s or more.
    VmStuckSeconds,
    /// Reboots of the guest.
    VmRebootsTotal,
    /// Crashes that the guest reported.
    VmCrashesTotal,
    /// KVM's mask of reasons for APICv to be off. It needs the patches.
    VmApicvInhibits,
    /// The instant that the last good backup shows, or 0 if there is none.
    VmLastBackupTimestampSeconds,
    /// How long that backup took.
    VmLastBackupDurationSeconds,
    /// What it copied.
    VmLastBackupBytes,
    /// Backups, migrations and other jobs that are under way.
    VmJobsRunning,
    /// Jobs that failed.
    VmJobFailuresTotal,
    /// How long the job has run.
    JobElapsedSeconds,
    /// What it has done.
    JobDoneBytes,
    /// What it has to do in all, as far as is known.
    JobExpectedBytes,
    /// Host CPU time of the vCPUs' or the queues' threads.
    CpuSecondsTotal,
    /// Time that those threads were ready and had no CPU.
    RunQueueSecondsTotal,
    /// VM exits of all kinds.
    ExitsTotal,
    /// The VM exits that KVM counts by their reason.
    CountedExitsTotal,
    /// Exits that re-entered the guest at once. It needs the patches.
    FastExitsTotal,
    /// Halts in which KVM polled.
    HaltPollsTotal,
    /// Polls that a wake-up ended.
    HaltPollSuccessesTotal,
    /// Bytes that the guest read or wrote.
    DiskBytesTotal,
    /// Requests that the host failed.
    DiskFailuresTotal,
    /// The time that the host took over each request.
    DiskRequestDurationSeconds,
    /// Requests that the host has now.
    DiskRequestsInFlight,
    /// Requests that waited for the disk's limits.
    DiskThrottledRequestsTotal,
    /// Bytes that the guest sent or received.
    NetworkBytesTotal,
    /// Packets that the guest sent or received.
    NetworkPacketsTotal,
}

/// Always there, so that an alert can compare with 0.
const PAUSE_REASONS: [&str; 3] = ["requested", "disk_error", "other"];
const EXIT_REASONS: [(&str, &str); 8] = [
    ("halt", "halt_exits"),
    ("interrupt", "irq_exits"),
    ("interrupt_window", "irq_window_exits"),
    ("port", "io_exits"),
    ("mmio", "mmio_exits"),
    ("hypercall", "hypercalls"),
    ("page_fault", "pf_taken"),
    ("signal", "signal_exits"),
];
/// The first bound is 2^4 microseconds, and each is twice the last, up to eight seconds.
const BOUNDS: std::ops::Range<usize> = 4..LATENCY_BUCKETS - 2;

/// The metrics of a survey, as text.
pub fn render(survey: &Survey) -> String {
    let (mut metrics, mut ids) = (Exposition::default(), HashSet::new());
    metrics.add(Vms, &Labels::default(), survey.running.len());
    metrics.add(VmsSilent, &Labels::default(), survey.silent.len());
    for vm in &survey.running {
        // Two samples with the same labels would spoil the whole scrape.
        let directory = vm.snapshot.description.directory.clone();
        let id = directory.filter(|directory| ids.insert(directory.clone()));
        let id = id.unwrap_or_else(|| vm.entry.to_string_lossy().into());
        let labels = Labels::default()
            .with("vm", &vm.snapshot.description.name)
            .with("id", id);
        add_machine(&mut metrics, &labels, vm);
        add_work(&mut metrics, &labels, &vm.snapshot.work);
        add_processors(&mut metrics, &labels, &vm.snapshot);
        for disk in &vm.snapshot.disks {
            add_disk(&mut metrics, &labels.with("disk", &disk.serial), disk);
        }
        for (index, card) in vm.snapshot.cards.iter().enumerate() {
            add_card(
                &mut metrics,
                &labels.with("card", index).with("mac", &card.mac),
                card,
            );
        }
    }
    metrics.finish()
}

fn seconds(nanoseconds: u64) -> f64 {
    nanoseconds as f64 / 1e9
}

fn add_machine(metrics: &mut Exposition, labels: &Labels, vm: &Running) {
    let Snapshot {
        description, life, ..
    } = &vm.snapshot;
    let process = labels.with("pid", vm.snapshot.pid).with("uid", vm.user);
    metrics.add(
        VmInfo,
        &process.with("version", &description.stent_version),
        1,
    );
    metrics.add(VmUptimeSeconds, labels, seconds(vm.snapshot.uptime_ns));
    metrics.add(VmVcpus, labels, description.vcpus);
    metrics.add(VmMemoryBytes, labels, description.memory_bytes);
    metrics.add(VmStuckSeconds, labels, seconds(life.stuck_ns));
    metrics.add(VmRebootsTotal, labels, life.reboots);
    metrics.add(VmCrashesTotal, labels, life.crashes);
    let known = |reason: &str| PAUSE_REASONS.into_iter().find(|&it| it == reason);
    let paused = life
        .pause
        .as_deref()
        .map(|reason| known(reason).unwrap_or("other"));
    for reason in PAUSE_REASONS {
        metrics.add(
            VmPaused,
            &labels.with("reason", reason),
            u8::from(paused == Some(reason)),
        );
    }
    if let Some(mask) = vm.snapshot.vm.get("apicv_inhibits") {
        metrics.add(VmApicvInhibits, labels, mask);
    }
}

fn add_work(metrics: &mut Exposition, labels: &Labels, work: &Work) {
    let last = work.last_backup;
    metrics.add(VmLastBackupTimestampSeconds, labels, seconds(last.taken_ns));
    metrics.add(
        VmLastBackupDurationSeconds,
        labels,
        seconds(last.duration_ns),
    );
    metrics.add(VmLastBackupBytes, labels, last.bytes);
    metrics.add(VmJobsRunning, labels, u8::from(work.running.is_some()));
    metrics.add(VmJobFailuresTotal, labels, work.failed_jobs);
    if let Some(job) = &work.running {
        let labels = &labels.with("kind", &job.kind);
        metrics.add(JobElapsedSeconds, labels, seconds(job.elapsed_ns));
        metrics.add(JobDoneBytes, labels, job.done_bytes);
        metrics.add(JobExpectedBytes, labels, job.total_bytes);
    }
}

fn add_processors(metrics: &mut Exposition, labels: &Labels, snapshot: &Snapshot) {
    for (role, is_vcpu) in [("vcpu", true), ("io", false)] {
        let threads = snapshot
            .threads
            .iter()
            .filter(|it| it.role.starts_with("vcpu") == is_vcpu);
        let times = threads.filter_map(|thread| thread.scheduling);
        let times = times.map(|it| (seconds(it.running_ns), seconds(it.waiting_ns)));
        if let Some((running, waiting)) = times.reduce(|a, b| (a.0 + b.0, a.1 + b.1)) {
            metrics.add(CpuSecondsTotal, &labels.with("threads", role), running);
            metrics.add(RunQueueSecondsTotal, &labels.with("threads", role), waiting);
        }
    }
    let plain = [
        (ExitsTotal, "exits"),
        (FastExitsTotal, "fastpath_exits"),
        (HaltPollsTotal, "halt_attempted_poll"),
        (HaltPollSuccessesTotal, "halt_successful_poll"),
    ];
    let plain = plain.map(|(family, counter)| (family, labels.clone(), counter));
    let by_reason = EXIT_REASONS
        .map(|(reason, counter)| (CountedExitsTotal, labels.with("reason", reason), counter));
    for (family, labels, counter) in plain.into_iter().chain(by_reason) {
        if let Some(count) = snapshot.total(counter) {
            metrics.add(family, &labels, count);
        }
    }
}

fn add_disk(metrics: &mut Exposition, labels: &Labels, disk: &Disk) {
    metrics.add(DiskRequestsInFlight, labels, disk.in_flight);
    metrics.add(DiskThrottledRequestsTotal, labels, disk.throttled);
    let kinds = [
        ("read", &disk.reads, true),
        ("write", &disk.writes, true),
        ("flush", &disk.flushes, false),
        ("other", &disk.others, false),
    ];
    for (operation, requests, moves_data) in kinds {
        let labels = labels.with("operation", operation);
        if moves_data {
            metrics.add(DiskBytesTotal, &labels, requests.bytes);
        }
        metrics.add(DiskFailuresTotal, &labels, requests.failures);
        add_latencies(metrics, &labels, requests);
    }
}

fn add_latencies(metrics: &mut Exposition, labels: &Labels, requests: &Requests) {
    let up_to = |bucket: usize| {
        let counts = requests.latencies.iter().take(bucket.saturating_add(1));
        counts.copied().fold(0, u64::saturating_add)
    };
    let buckets = BOUNDS.map(|bucket| ((1u64 << bucket) as f64 / 1e6, up_to(bucket)));
    let totals = (up_to(usize::MAX), seconds(requests.latency_ns));
    metrics.add_histogram(DiskRequestDurationSeconds, labels, buckets, totals);
}

fn add_card(metrics: &mut Exposition, labels: &Labels, card: &Card) {
    for (direction, packets, bytes) in [
        ("received", card.received_packets, card.received_bytes),
        ("sent", card.sent_packets, card.sent_bytes),
    ] {
        metrics.add(
            NetworkPacketsTotal,
            &labels.with("direction", direction),
            packets,
        );
        metrics.add(
            NetworkBytesTotal,
            &labels.with("direction", direction),
            bytes,
        );
    }
}
