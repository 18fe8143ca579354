//! Which settings travel with a running guest, and which are its host's own.

use super::{HugePages, OnReboot, Spec};
use stent_cpu::Pmu;

impl Spec {
    /// These settings, with the hardware that a guest `was` given. It takes nothing from `was` that
    /// names a thing of the host, so files, drives and cards are left to the caller.
    pub fn with_hardware_of(mut self, was: &Self) -> Self {
        // In full, so that each new key is put on one side or the other.
        let Self {
            secure_boot,
            cpus,
            memory,
            cpu,
            nested,
            hyperv,
            unknown_msrs,
            compat,
            guest_haltpoll,
            balloon,
            pmu,
            system_serial,
            tpm,
            agent,
            rtc,
            hpet,
            display,

            // These count where the host has no word of its own.
            pmu_events,
            on_reboot,
            stop_timeout,

            // The host's own.
            xsave: _,
            halt_poll: _,
            pin_vcpus: _,
            pin_io: _,
            io_threads: _,
            io_poll: _,
            dedicated_cores: _,
            numa_nodes: _,
            hugepages: _,
            ksm: _,
            sandbox: _,
            force_ssbd: _,
            force_stibp: _,
            vnc: _,
            vnc_password_file: _,
            vnc_tls_certificate: _,
            vnc_tls_key: _,
            serial: _,

            // The caller's.
            kernel: _,
            kernel_file: _,
            initrd: _,
            initrd_file: _,
            cmdline: _,
            firmware: _,
            uefi_vars: _,
            uefi_vars_template: _,
            disks: _,
            cdroms: _,
            nets: _,

            // A blueprint has these.
            uuid: _,
            generation_id: _,
            // No guest leaves a VM that has one.
            vhost_user_scsi: _,
            _version: _,
            _machine: _,
        } = was.clone();
        if self.on_reboot == OnReboot::default() {
            self.on_reboot = on_reboot;
        }
        // What the host has for the next start may not suit this machine.
        if balloon {
            self.hugepages = HugePages::default();
        }
        let pinned = self.pin_vcpus.as_ref().map(|list| list.0.len());
        if cpus != self.cpus && pinned != Some(cpus.vcpus() as usize) {
            self.dedicated_cores = false;
        }
        Self {
            secure_boot,
            cpus,
            memory,
            cpu,
            nested,
            hyperv,
            unknown_msrs,
            compat,
            guest_haltpoll,
            balloon,
            pmu,
            system_serial,
            tpm,
            agent,
            rtc,
            hpet,
            display,
            pmu_events: self.pmu_events.or(pmu_events).filter(|_| pmu != Pmu::Off),
            stop_timeout: self.stop_timeout.or(stop_timeout),
            vhost_user_scsi: Vec::new(),
            ..self
        }
    }
}
