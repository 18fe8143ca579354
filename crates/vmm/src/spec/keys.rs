//! Every setting, under its name in `vm.toml`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Deserialize;
use stent_cpu::{Cpu, Hyperv, Pmu, Topology, Wishes, Xsave};
use uuid::Uuid;

use super::DescriptorId;
use super::disk::{CdromSpec, DiskSpec};
use super::value::{parsed, some_parsed, switch, uuid};
use super::{
    Display, HaltPoll, HugePages, IdList, NetSpec, OnReboot, PmuEvents, Rtc, SerialSpec, Size,
    Timeout, UnknownMsrs, VhostUserSpec, Vnc,
};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub(crate) struct Spec {
    /// Checked before the rest is read.
    #[serde(rename = "version")]
    pub(super) _version: serde::de::IgnoredAny,
    #[serde(rename = "machine")]
    pub(super) _machine: serde::de::IgnoredAny,

    pub kernel: Option<PathBuf>,
    pub initrd: Option<PathBuf>,
    pub cmdline: Option<String>,
    /// `auto`, a descriptor or a code file. Without a kernel, the default is `auto`.
    pub firmware: Option<PathBuf>,
    #[serde(deserialize_with = "switch", alias = "secure_boot")]
    pub secure_boot: bool,
    /// The variable store. The default is `uefi-vars.fd` in the VM's directory, if it has one.
    #[serde(alias = "uefi_vars")]
    pub uefi_vars: Option<PathBuf>,
    /// What a new store starts as.
    #[serde(alias = "uefi_vars_template")]
    pub uefi_vars_template: Option<PathBuf>,

    #[serde(deserialize_with = "parsed")]
    pub cpus: Topology,
    #[serde(deserialize_with = "some_parsed")]
    pub memory: Option<Size>,
    #[serde(deserialize_with = "parsed")]
    pub cpu: Cpu,
    #[serde(deserialize_with = "parsed")]
    pub xsave: Xsave,
    #[serde(deserialize_with = "switch")]
    pub nested: bool,
    #[serde(deserialize_with = "parsed")]
    pub hyperv: Hyperv,
    #[serde(deserialize_with = "parsed", alias = "unknown_msrs")]
    pub unknown_msrs: UnknownMsrs,
    #[serde(deserialize_with = "switch")]
    pub compat: bool,

    #[serde(deserialize_with = "parsed", alias = "halt_poll")]
    pub halt_poll: HaltPoll,
    #[serde(deserialize_with = "switch", alias = "guest_haltpoll")]
    pub guest_haltpoll: bool,
    #[serde(deserialize_with = "some_parsed", alias = "pin_vcpus")]
    pub pin_vcpus: Option<IdList>,
    #[serde(deserialize_with = "some_parsed", alias = "pin_io")]
    pub pin_io: Option<IdList>,
    #[serde(deserialize_with = "parsed", alias = "io_threads")]
    pub io_threads: super::IoThreads,
    #[serde(deserialize_with = "parsed", alias = "io_poll")]
    pub io_poll: super::IoPoll,
    #[serde(deserialize_with = "switch", alias = "dedicated_cores")]
    pub dedicated_cores: bool,
    #[serde(deserialize_with = "some_parsed", alias = "numa_nodes")]
    pub numa_nodes: Option<IdList>,
    #[serde(deserialize_with = "parsed")]
    pub hugepages: HugePages,
    #[serde(deserialize_with = "switch")]
    pub balloon: bool,
    #[serde(deserialize_with = "switch")]
    pub ksm: bool,
    #[serde(deserialize_with = "parsed")]
    pub pmu: Pmu,
    #[serde(deserialize_with = "some_parsed", alias = "pmu_events")]
    pub pmu_events: Option<PmuEvents>,

    #[serde(deserialize_with = "some_parsed")]
    pub sandbox: Option<super::Sandbox>,
    #[serde(deserialize_with = "switch", alias = "force_ssbd")]
    pub force_ssbd: bool,
    #[serde(deserialize_with = "switch", alias = "force_stibp")]
    pub force_stibp: bool,

    #[serde(deserialize_with = "uuid")]
    pub uuid: Option<Uuid>,
    #[serde(deserialize_with = "uuid", alias = "generation_id")]
    pub generation_id: Option<Uuid>,
    #[serde(deserialize_with = "some_parsed", alias = "system_serial")]
    pub system_serial: Option<String>,

    #[serde(rename = "disk")]
    pub disks: Vec<DiskSpec>,
    #[serde(rename = "cdrom")]
    pub cdroms: Vec<CdromSpec>,
    #[serde(alias = "vhost_user_scsi")]
    pub vhost_user_scsi: Vec<VhostUserSpec>,
    #[serde(rename = "net")]
    pub nets: Vec<NetSpec>,
    #[serde(deserialize_with = "switch")]
    pub tpm: bool,
    #[serde(deserialize_with = "switch")]
    pub agent: bool,
    #[serde(deserialize_with = "parsed")]
    pub rtc: Rtc,
    #[serde(deserialize_with = "switch")]
    pub hpet: bool,

    #[serde(deserialize_with = "some_parsed")]
    pub display: Option<Display>,
    #[serde(deserialize_with = "some_parsed")]
    pub vnc: Option<Vnc>,
    #[serde(alias = "vnc_password_file")]
    pub vnc_password_file: Option<PathBuf>,
    #[serde(alias = "vnc_tls_certificate")]
    pub vnc_tls_certificate: Option<PathBuf>,
    #[serde(alias = "vnc_tls_key")]
    pub vnc_tls_key: Option<PathBuf>,
    #[serde(deserialize_with = "parsed")]
    pub serial: SerialSpec,
    #[serde(deserialize_with = "parsed", alias = "on_reboot")]
    pub on_reboot: OnReboot,
    #[serde(deserialize_with = "some_parsed", alias = "stop_timeout")]
    pub stop_timeout: Option<Timeout>,

    #[serde(skip)]
    pub kernel_file: Option<DescriptorId>,
    #[serde(skip)]
    pub initrd_file: Option<DescriptorId>,
}

impl Default for Spec {
    fn default() -> Self {
        Self {
            _version: Default::default(),
            _machine: Default::default(),
            kernel: Default::default(),
            initrd: Default::default(),
            cmdline: Default::default(),
            firmware: Default::default(),
            secure_boot: Default::default(),
            uefi_vars: Default::default(),
            uefi_vars_template: Default::default(),
            cpus: Default::default(),
            memory: Default::default(),
            cpu: Default::default(),
            xsave: Default::default(),
            nested: Default::default(),
            hyperv: Default::default(),
            compat: Default::default(),
            halt_poll: Default::default(),
            guest_haltpoll: Default::default(),
            pin_vcpus: Default::default(),
            pin_io: Default::default(),
            io_threads: Default::default(),
            io_poll: Default::default(),
            dedicated_cores: Default::default(),
            numa_nodes: Default::default(),
            hugepages: Default::default(),
            balloon: Default::default(),
            ksm: Default::default(),
            pmu: Default::default(),
            pmu_events: Default::default(),
            sandbox: Default::default(),
            force_ssbd: Default::default(),
            force_stibp: Default::default(),
            uuid: Default::default(),
            generation_id: Default::default(),
            system_serial: Default::default(),
            disks: Default::default(),
            cdroms: Default::default(),
            vhost_user_scsi: Default::default(),
            nets: Default::default(),
            tpm: Default::default(),
            agent: Default::default(),
            rtc: Default::default(),
            display: Default::default(),
            vnc: Default::default(),
            vnc_password_file: Default::default(),
            vnc_tls_certificate: Default::default(),
            vnc_tls_key: Default::default(),
            serial: Default::default(),
            on_reboot: Default::default(),
            kernel_file: Default::default(),
            initrd_file: Default::default(),
            unknown_msrs: Default::default(),
            stop_timeout: Default::default(),
            hpet: true,
        }
    }
}

impl Spec {
    pub fn memory(&self) -> Size {
        self.memory.unwrap_or(Size::from_bytes(1 << 30))
    }

    pub fn policy(&self) -> stent_sandbox::Policy {
        self.sandbox
            .map_or_else(Default::default, super::sandbox_policy)
    }

    pub fn stop_timeout(&self) -> Duration {
        self.stop_timeout
            .map_or(Duration::from_secs(120), Into::into)
    }

    /// What the settings alone ask of the processor. Placement on the host may add to it.
    pub fn wishes(&self) -> Wishes {
        Wishes {
            topology: self.cpus,
            cpu: self.cpu.clone(),
            xsave: self.xsave,
            nested: self.nested,
            hyperv: self.hyperv(),
            pmu: self.pmu,
            dedicated_cores: self.dedicated_cores || self.guest_haltpoll,
            ..Wishes::default()
        }
    }

    fn hyperv(&self) -> Hyperv {
        match self.compat && self.hyperv == Hyperv::default() {
            true => Hyperv::minimal(),
            false => self.hyperv.clone(),
        }
    }

    pub fn unknown_msrs(&self) -> UnknownMsrs {
        match self.compat {
            true => UnknownMsrs::Ignore,
            false => self.unknown_msrs,
        }
    }

    /// Every file that it names.
    pub fn files(&self) -> Vec<PathBuf> {
        let mut copy = self.clone();
        copy.paths_mut().map(|(_, path)| path.clone()).collect()
    }

    pub(super) fn descriptor_ids(&self) -> impl Iterator<Item = Option<DescriptorId>> {
        let streams = match self.serial {
            SerialSpec::Streams(id) => Some(id),
            _ => None,
        };
        [self.kernel_file, self.initrd_file, streams]
            .into_iter()
            .chain(self.disks.iter().map(|disk| disk.file))
            .chain(self.cdroms.iter().map(|cdrom| cdrom.file))
            .chain(self.nets.iter().map(|net| net.open_tap))
    }

    /// Replaces each path. `map` is also given its key or, within a table such as `disk`, the table's.
    pub fn map_paths(&mut self, mut map: impl FnMut(&'static str, PathBuf) -> PathBuf) {
        for (key, path) in self.paths_mut() {
            *path = map(key, std::mem::take(path));
        }
    }

    fn paths_mut(&mut self) -> impl Iterator<Item = (&'static str, &mut PathBuf)> {
        let firmware = self.firmware.as_mut();
        let optional = [
            ("kernel", self.kernel.as_mut()),
            ("initrd", self.initrd.as_mut()),
            (
                "firmware",
                firmware.filter(|path| *path != Path::new("auto")),
            ),
            ("uefi-vars", self.uefi_vars.as_mut()),
            ("uefi-vars-template", self.uefi_vars_template.as_mut()),
            ("serial", self.serial.path_mut()),
            ("vnc", self.vnc.as_mut().and_then(Vnc::path_mut)),
            ("vnc-password-file", self.vnc_password_file.as_mut()),
            ("vnc-tls-certificate", self.vnc_tls_certificate.as_mut()),
            ("vnc-tls-key", self.vnc_tls_key.as_mut()),
        ];
        let disks = self.disks.iter_mut().flat_map(DiskSpec::paths_mut);
        let cdroms = self.cdroms.iter_mut().flat_map(|cdrom| &mut cdrom.path);
        let sockets = self.vhost_user_scsi.iter_mut().map(|one| &mut one.path);
        optional
            .into_iter()
            .filter_map(|(key, path)| Some((key, path?)))
            .chain(disks.map(|path| ("disk", path)))
            .chain(cdroms.map(|path| ("cdrom", path)))
            .chain(sockets.map(|path| ("vhost-user-scsi", path)))
    }
}
