//! Spec from code.

use std::path::PathBuf;

use stent_cpu::{Cpu, Hyperv, Pmu, Topology, Xsave};
use uuid::Uuid;

use super::{
    Cdrom, Config, Disk, Display, HaltPoll, HugePages, IdList, Net, OnReboot, PmuEvents, Rtc,
    Serial, Size, UnknownMsrs, VhostUserScsi, Vnc,
};

/// Builds a [`Config`]. Each method has the name and meaning of a key in `vm.toml`.
#[derive(Clone, Debug)]
#[must_use]
pub struct ConfigBuilder(pub(super) Config);

impl ConfigBuilder {
    /// Boots this bzImage or PVH ELF file, without firmware.
    pub fn kernel(mut self, path: impl Into<PathBuf>) -> Self {
        (self.0.spec.kernel, self.0.spec.kernel_file) = (Some(path.into()), None);
        self
    }

    /// Gives the kernel an initial RAM disk.
    pub fn initrd(mut self, path: impl Into<PathBuf>) -> Self {
        (self.0.spec.initrd, self.0.spec.initrd_file) = (Some(path.into()), None);
        self
    }

    /// The kernel's command line. The default is `console=ttyS0`.
    pub fn cmdline(mut self, cmdline: impl Into<String>) -> Self {
        self.0.spec.cmdline = Some(cmdline.into());
        self
    }

    /// Boots this UEFI firmware: a descriptor, a code file, or `auto` for the distribution's OVMF.
    /// Without a kernel, the default is `auto`.
    pub fn firmware(mut self, path: impl Into<PathBuf>) -> Self {
        self.0.spec.firmware = Some(path.into());
        self
    }

    /// Makes the firmware boot only what its keys have signed.
    pub fn secure_boot(mut self, on: bool) -> Self {
        self.0.spec.secure_boot = on;
        self
    }

    /// Keeps the firmware's variables in this file. The default is `uefi-vars.fd` in the VM's
    /// directory; a VM without one keeps them in memory.
    pub fn uefi_vars(mut self, path: impl Into<PathBuf>) -> Self {
        self.0.spec.uefi_vars = Some(path.into());
        self
    }

    /// What a new variable store starts as, instead of the firmware's own template.
    pub fn uefi_vars_template(mut self, path: impl Into<PathBuf>) -> Self {
        self.0.spec.uefi_vars_template = Some(path.into());
        self
    }

    /// How many vCPUs there are, and how they are arranged.
    pub fn cpus(mut self, topology: Topology) -> Self {
        self.0.spec.cpus = topology;
        self
    }

    /// The guest's RAM.
    pub fn memory(mut self, size: Size) -> Self {
        self.0.spec.memory = Some(size);
        self
    }

    /// Which processor the guest sees: the host's by default, or a model that several hosts share.
    pub fn cpu(mut self, cpu: Cpu) -> Self {
        self.0.spec.cpu = cpu;
        self
    }

    /// Whether the VM may start with an XCR0 that differs from the host's.
    pub fn xsave(mut self, policy: Xsave) -> Self {
        self.0.spec.xsave = policy;
        self
    }

    /// Lets the guest run guests of its own, as Windows does for virtualisation-based security.
    pub fn nested(mut self, on: bool) -> Self {
        self.0.spec.nested = on;
        self
    }

    /// Which Hyper-V enlightenments the guest gets.
    pub fn hyperv(mut self, hyperv: Hyperv) -> Self {
        self.0.spec.hyperv = hyperv;
        self
    }

    /// What the guest gets from a model-specific register that KVM doesn't know.
    pub fn unknown_msrs(mut self, policy: UnknownMsrs) -> Self {
        self.0.spec.unknown_msrs = policy;
        self
    }

    /// Trades speed for the best chance to boot: everything on SATA, `minimal` enlightenments
    /// instead of `auto`, and unknown MSRs ignored.
    pub fn compat(mut self, on: bool) -> Self {
        self.0.spec.compat = on;
        self
    }

    /// How long a halted vCPU may poll for a wake-up on its host CPU.
    pub fn halt_poll(mut self, limit: HaltPoll) -> Self {
        self.0.spec.halt_poll = limit;
        self
    }

    /// Asks a Linux guest to poll before it halts, which spares it the exit. It needs Hyper-V off.
    pub fn guest_haltpoll(mut self, on: bool) -> Self {
        self.0.spec.guest_haltpoll = on;
        self
    }

    /// The host CPUs for the vCPUs: one each, in order, if there are as many; otherwise shared.
    pub fn pin_vcpus(mut self, cpus: IdList) -> Self {
        self.0.spec.pin_vcpus = Some(cpus);
        self
    }

    /// The host CPUs for the VM's other threads, and for swtpm and passt.
    pub fn pin_io(mut self, cpus: IdList) -> Self {
        self.0.spec.pin_io = Some(cpus);
        self
    }

    /// How many threads share virtio-scsi's queues.
    pub fn io_threads(mut self, count: super::IoThreads) -> Self {
        self.0.spec.io_threads = count;
        self
    }

    /// How long each of them may poll for more work before it sleeps.
    pub fn io_poll(mut self, limit: super::IoPoll) -> Self {
        self.0.spec.io_poll = limit;
        self
    }

    /// Promises that nothing else needs the vCPUs' host CPUs, so that HLT, PAUSE and MWAIT need
    /// not exit.
    pub fn dedicated_cores(mut self, on: bool) -> Self {
        self.0.spec.dedicated_cores = on;
        self
    }

    /// Takes the guest's RAM from these NUMA nodes, and keeps unpinned threads on their CPUs.
    pub fn numa_nodes(mut self, nodes: IdList) -> Self {
        self.0.spec.numa_nodes = Some(nodes);
        self
    }

    /// The pages under the guest's RAM.
    pub fn hugepages(mut self, pages: HugePages) -> Self {
        self.0.spec.hugepages = pages;
        self
    }

    /// Adds a balloon, through which the guest gives back its free memory. See
    /// [`Vm::balloon`](crate::Vm::balloon).
    pub fn balloon(mut self, on: bool) -> Self {
        self.0.spec.balloon = on;
        self
    }

    /// Lets the host merge the guest's pages with equal ones. Guests that share pages can learn of
    /// each other's contents by timing.
    pub fn ksm(mut self, on: bool) -> Self {
        self.0.spec.ksm = on;
        self
    }

    /// Whether the guest has performance counters.
    pub fn pmu(mut self, pmu: Pmu) -> Self {
        self.0.spec.pmu = pmu;
        self
    }

    /// Which events those counters may count. The default is all.
    pub fn pmu_events(mut self, events: PmuEvents) -> Self {
        self.0.spec.pmu_events = Some(events);
        self
    }

    /// What the guest knows the machine by, as in `0x1234_5678_9abc_...`. The default serials, MAC
    /// addresses and generation id follow from it.
    pub fn uuid(mut self, uuid: u128) -> Self {
        self.0.spec.uuid = Some(Uuid::from_u128(uuid));
        self
    }

    /// Change this after going back to an older copy of the disks, so that a guest such as a
    /// domain controller knows.
    pub fn generation_id(mut self, id: u128) -> Self {
        self.0.spec.generation_id = Some(Uuid::from_u128(id));
        self
    }

    /// The machine's serial number in SMBIOS. The default is its UUID.
    pub fn system_serial(mut self, serial: impl Into<String>) -> Self {
        self.0.spec.system_serial = Some(serial.into());
        self
    }

    /// Adds a disk after those that the VM already has.
    pub fn disk(mut self, disk: Disk) -> Self {
        self.0.spec.disks.push(disk.0);
        self.0.descriptors.merge(disk.1);
        self
    }

    /// Adds a CD drive. Firmware tries the disks first, then the drives.
    pub fn cdrom(mut self, cdrom: Cdrom) -> Self {
        self.0.spec.cdroms.push(cdrom.0);
        self.0.descriptors.merge(cdrom.1);
        self
    }

    /// Adds a SCSI adapter whose disks another process serves.
    pub fn vhost_user_scsi(mut self, adapter: VhostUserScsi) -> Self {
        self.0.spec.vhost_user_scsi.push(adapter.0);
        self
    }

    /// Adds a network card.
    pub fn net(mut self, net: Net) -> Self {
        self.0.spec.nets.push(net.0);
        self.0.descriptors.merge(net.1);
        self
    }

    /// Gives the VM a TPM 2.0, on swtpm. Its state is in the VM's directory, or else temporary.
    pub fn tpm(mut self, on: bool) -> Self {
        self.0.spec.tpm = on;
        self
    }

    /// Adds the channel for qemu-guest-agent, which [`Vm::agent`](crate::Vm::agent) talks to.
    pub fn agent(mut self, on: bool) -> Self {
        self.0.spec.agent = on;
        self
    }

    /// What time the real-time clock starts at.
    pub fn rtc(mut self, rtc: Rtc) -> Self {
        self.0.spec.rtc = rtc;
        self
    }

    /// Whether the VM has an HPET, as it does by default. Without one, the real-time clock makes up
    /// for the ticks that its guest misses.
    pub fn hpet(mut self, on: bool) -> Self {
        self.0.spec.hpet = on;
        self
    }

    /// The screen, which comes with a pointer. By default a VM has one if it boots firmware or
    /// has a VNC address.
    pub fn display(mut self, display: Display) -> Self {
        self.0.spec.display = Some(display);
        self
    }

    /// Where the VNC server listens. The default is `vnc.sock` in the VM's directory, if it has
    /// one and a screen.
    pub fn vnc(mut self, vnc: Vnc) -> Self {
        self.0.spec.vnc = Some(vnc);
        self
    }

    /// Asks VNC viewers for the password in this file.
    pub fn vnc_password_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.0.spec.vnc_password_file = Some(path.into());
        self
    }

    /// Makes VNC viewers use TLS, with the certificate chain in this PEM file.
    pub fn vnc_tls_certificate(mut self, path: impl Into<PathBuf>) -> Self {
        self.0.spec.vnc_tls_certificate = Some(path.into());
        self
    }

    /// The certificate's private key, unless it is in the same file.
    pub fn vnc_tls_key(mut self, path: impl Into<PathBuf>) -> Self {
        self.0.spec.vnc_tls_key = Some(path.into());
        self
    }

    /// What the first serial port is connected to.
    pub fn serial(mut self, serial: Serial) -> Self {
        self.0.spec.serial = serial.0;
        self.0.descriptors.merge(serial.1);
        self
    }

    /// What a guest's reboot does.
    pub fn on_reboot(mut self, action: OnReboot) -> Self {
        self.0.spec.on_reboot = action;
        self
    }

    /// How long the guest should get to shut down: two minutes by default. See
    /// [`Vm::stop_timeout`](crate::Vm::stop_timeout).
    pub fn stop_timeout(mut self, timeout: impl Into<super::Timeout>) -> Self {
        self.0.spec.stop_timeout = Some(timeout.into());
        self
    }

    /// The real-time signal that gets a vCPU's thread out of the guest: `SIGRTMIN` by default.
    /// Starting the VM gives it a handler that does nothing, for good. `vm.toml` has no such key.
    pub fn kick_signal(mut self, number: i32) -> Self {
        self.0.start.kick_signal = Some(number);
        self
    }

    /// Whether `stent top`, `doctor` and `profile` find the VM, as they do by default. That takes
    /// a sleeping thread, a descriptor for each vCPU, and a socket in the user's runtime directory.
    /// `vm.toml` has no such key.
    pub fn registered(mut self, on: bool) -> Self {
        self.0.start.unregistered = !on;
        self
    }

    /// States that the host which last had this VM is down for good, or no longer runs it. The start
    /// then takes its disks' reservations, and goes ahead in a directory that the guest has left.
    /// `vm.toml` has no such key.
    pub fn take_over(mut self, on: bool) -> Self {
        self.0.start.take_over = on;
        self
    }

    /// Boots a VM that was saved, instead of resuming it. To its guest, that is a power cut.
    /// `vm.toml` has no such key.
    pub fn discard_save(mut self, on: bool) -> Self {
        self.0.start.discard_save = on;
        self
    }

    /// Takes a backing file that seems to have changed beneath its overlay, as a copy does that has
    /// lost its time, to be the right one from now on. It also implies
    /// [`Snapshot::trust_disks`](crate::Snapshot::trust_disks). `vm.toml` has no such key.
    pub fn trust_disks(mut self, on: bool) -> Self {
        self.0.start.trust_disks = on;
        self
    }

    /// The finished settings.
    pub fn build(mut self) -> Config {
        self.0.close_unused();
        self.0
    }
}
