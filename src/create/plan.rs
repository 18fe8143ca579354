//! From a request to everything that will be written.

use std::path::Path;

use stent_block::SECTOR_SIZE;
use stent_sandbox::Rights;
use stent_vmm::confined;
use toml::Table;
use uuid::Uuid;

use super::adopt::{Adopted, adopt};
use super::boot::{self, Holds};
use super::disc::Files;
use super::doubts::Machine;
use super::fill::{SETUP_DISC, SYSTEM_DISK};
use super::installer::{self, Windows};
use super::network::{self, Card};
use super::release::{Needs, WINDOWS_11};
use super::seed::Seed;
use super::setup::Setup;
use super::{Firmware, Os, Report, Request, host};
use crate::new_vm::Directory;
use crate::new_vm::host::{Uefi, check_bios, choose_firmware, has_tpm};
use crate::{Error, Size, Topology};

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;
const DEFAULT_CORES: u32 = 2;
/// What the firmware and the smallest installers take.
const LINUX_NEEDS: Needs = Needs {
    vcpus: 1,
    memory: Size::from_bytes(256 * MIB),
    disk: Size::from_bytes(GIB),
};

pub(super) struct Plan {
    pub os: Os,
    pub uuid: Uuid,
    pub firmware: Firmware,
    pub cpus: Topology,
    pub memory: Size,
    pub vbs: bool,
    /// With none, Secure Boot is off.
    pub uefi_vars: Option<Vec<u8>>,
    pub uefi_vars_template: Option<String>,
    pub tpm: bool,
    pub disks: Vec<PlannedDisk>,
    pub new_disk: Option<Size>,
    /// Each with what it is for.
    pub discs: Vec<(String, &'static str)>,
    /// With none, there is no disc for Setup.
    pub setup_files: Files,
    pub seed: Option<(Seed, Files)>,
    pub keeps_utc: bool,
    pub answers_any_key: bool,
    pub cards: Vec<Card>,
}

pub(super) struct PlannedDisk {
    pub path: String,
    /// More of its table.
    pub keys: Table,
    /// Unless its keys name a bus.
    pub needs_sata: bool,
}

impl PlannedDisk {
    pub fn is_on_sata(&self) -> bool {
        (self.keys.get("bus")).map_or(self.needs_sata, |bus| bus.as_str() == Some("sata"))
    }
}

impl Plan {
    pub fn new(
        request: &Request,
        directory: &Directory,
        report: &mut Report,
    ) -> Result<Self, Error> {
        check_combination(request)?;
        let is_windows = request.os == Os::Windows;
        let uuid = request.uuid.map_or_else(Uuid::new_v4, Uuid::from_u128);
        let adopted = adopt(request, directory, report)?;
        let system = adopted.first();
        let (firmware, holds, windows, setup, seed) =
            confined(request.sandbox, Rights::default(), || {
                let installer =
                    (request.iso.as_deref()).map(|it| installer::check(it, request.os, report));
                let installer = installer.transpose()?;
                let firmware = boot::choose(request, system, installer.as_ref(), report)?;
                let holds = system.map(|disk| boot::check_disk(disk, request, firmware, report));
                let (holds, windows) = (holds.transpose()?, installer.and_then(|it| it.windows));
                let machine = Machine {
                    is_bios: firmware == Firmware::Bios,
                    disks: adopted.len().max(1),
                };
                let setup = Setup::new(request, holds, windows, machine, report)?;
                Ok((
                    firmware,
                    holds,
                    windows,
                    setup,
                    seed(request, directory, uuid, report)?,
                ))
            })?;
        let is_bios = firmware == Firmware::Bios;
        let is_installed = holds.is_some_and(|holds| holds != Holds::Nothing);
        let lacks_drivers = is_windows && (is_installed || request.drivers.is_none());

        let (default_memory, default_disk) = if is_windows { (4, 80) } else { (2, 20) };
        let default_cpus = Topology::new(1, DEFAULT_CORES, 1).map_err(Error::config)?;
        let cpus = request.cpus.unwrap_or(default_cpus);
        let memory = (request.memory).unwrap_or(Size::from_bytes(default_memory * GIB));
        let disk_size = match system {
            Some(disk) => Size::from_bytes(disk.size),
            None => (request.disk_size).unwrap_or(Size::from_bytes(default_disk * GIB)),
        };
        check_sizes(request, windows, cpus, memory, disk_size)?;
        host::check_memory(memory)?;

        let disks = disks(request, adopted, directory)?;
        explain_choices(
            request,
            disks[0].needs_sata && disks[0].is_on_sata(),
            report,
        );
        if is_windows {
            explain_windows(request, setup.keeps_utc, report);
        }

        let refer_to = |path: Option<&Path>| path.map(|path| directory.refer_to(path)).transpose();
        let discs = [
            (refer_to(request.iso.as_deref())?, "The installer."),
            (refer_to(request.drivers.as_deref())?, "The virtio drivers."),
            (
                (!setup.files.is_empty()).then(|| SETUP_DISC.into()),
                "What Setup finds by itself: its answer file, drivers and scripts.",
            ),
        ];

        let template = request.uefi_vars_template.as_deref();
        if request.vbs {
            host::check_nesting()?;
        }
        let uefi = Uefi {
            secure_boot: is_windows,
            vbs: request.vbs,
            template,
            sandbox: request.sandbox,
        };
        let uefi_vars = match is_bios {
            true => check_bios().map(|()| None)?,
            false => choose_firmware(&uefi, report)?,
        };
        let secure_boot = uefi_vars.is_some();
        // Windows finds a TPM 2.0 only through UEFI.
        let tpm = is_windows && !is_bios && has_tpm(report);
        if windows.is_some_and(|windows| *windows.release == WINDOWS_11) && !(secure_boot && tpm) {
            report.warn(
                "Windows 11's Setup refuses a machine without Secure Boot and a TPM; mend that \
                 before the first start",
            );
        }
        Ok(Self {
            os: request.os,
            uuid,
            firmware,
            seed,
            cpus,
            memory,
            vbs: request.vbs,
            uefi_vars,
            uefi_vars_template: refer_to(template)?,
            tpm,
            disks,
            new_disk: request.disk.is_none().then_some(disk_size),
            discs: (discs.into_iter())
                .filter_map(|(path, purpose)| Some((path?, purpose)))
                .collect(),
            setup_files: setup.files,
            keeps_utc: setup.keeps_utc,
            answers_any_key: is_windows && request.iso.is_some(),
            cards: network::choose(
                &request.networks,
                request.os,
                lacks_drivers,
                &directory.path,
                report,
            )?,
        })
    }
}

/// The disc that names a system which is installed already, with its files.
fn seed(
    request: &Request,
    directory: &Directory,
    uuid: Uuid,
    report: &mut Report,
) -> Result<Option<(Seed, Files)>, Error> {
    let answers = request
        .unattend
        .as_deref()
        .filter(|_| request.iso.is_none());
    let seed = match &request.cloud_init {
        Some(user_data) => Seed::cloud_init(user_data, false)?,
        None if request.sysprepped || answers.is_some() => Seed::windows(answers, report)?,
        None => return Ok(None),
    };
    let name = seed.name(directory);
    report.note(format!(
        "{} offers the guest the name {name}",
        seed.file_name()
    ));
    seed.files(&name, uuid).map(|files| Some((seed, files)))
}

fn disks(
    request: &Request,
    adopted: Vec<Adopted>,
    directory: &Directory,
) -> Result<Vec<PlannedDisk>, Error> {
    let is_windows = request.os == Os::Windows;
    if adopted.is_empty() {
        return Ok(vec![PlannedDisk {
            path: SYSTEM_DISK.into(),
            keys: Table::new(),
            needs_sata: is_windows && request.drivers.is_none(),
        }]);
    }
    let plan = |disk: Adopted| {
        Ok(PlannedDisk {
            path: directory.refer_to(&disk.path)?,
            needs_sata: is_windows && !disk.needs_scsi(),
            keys: disk.keys,
        })
    };
    adopted.into_iter().map(plan).collect()
}

fn check_combination(request: &Request) -> Result<(), Error> {
    let for_windows = request.drivers.is_some() || request.unattend.is_some();
    Err(Error::config(if request.os == Os::Linux && for_windows {
        "`--drivers` and `--unattend` are for Windows; remove them, or use `--os windows`"
    } else if request.os == Os::Linux && (request.vbs || request.add_files.is_some()) {
        "`--vbs` and `--add-files` are for Windows; remove them, or use `--os windows`"
    } else if request.os == Os::Windows && request.cloud_init.is_some() {
        "`--cloud-init` is for Linux; for a Windows that Sysprep has prepared, use `--sysprepped`"
    } else if request.sysprepped
        && (request.os == Os::Linux || request.disk.is_none() || request.iso.is_some())
    {
        "`--sysprepped` is for a disk that has Windows already; give `--os windows` and `--disk`, \
         and no `--iso`"
    } else if request.unattend.is_some() && request.iso.is_none() && request.disk.is_none() {
        "an answer file is for an installer or a sysprepped disk; add `--iso` or `--disk`, or remove \
         `--unattend`"
    } else if request.disk.is_none() && !request.more_disks.is_empty() {
        "`more_disks` follow an adopted system disk; set `disk`"
    } else if request.disk.is_some() && request.disk_size.is_some() {
        "`--disk` adopts a disk at the size that it has; remove `--disk-size`"
    } else {
        return Ok(());
    }))
}

fn check_sizes(
    request: &Request,
    windows: Option<Windows>,
    cpus: Topology,
    memory: Size,
    disk: Size,
) -> Result<(), Error> {
    let release = windows.map(|windows| windows.release);
    let (name, needs) = match request.os {
        Os::Windows => (
            release.map_or("Windows", |release| release.name),
            Needs::of(release),
        ),
        Os::Linux => ("Linux", LINUX_NEEDS),
    };
    let installs = request.disk.is_none() || request.iso.is_some();
    Err(Error::config(if installs && disk < needs.disk {
        let flag = if request.disk.is_some() {
            "--disk"
        } else {
            "--disk-size"
        };
        format!(
            "a disk of {disk} is too small for {name}; give `{flag}` at least {}",
            needs.disk
        )
    } else if !disk.bytes().is_multiple_of(SECTOR_SIZE) {
        format!("a disk of {disk} is not whole sectors; give `--disk-size` whole megabytes")
    } else if memory < needs.memory {
        format!(
            "{memory} of memory is too little for {name}; give `--memory` at least {}",
            needs.memory
        )
    } else if !memory.bytes().is_multiple_of(MIB) {
        format!("{memory} of memory is not whole megabytes; round `--memory`")
    } else if cpus.vcpus() < needs.vcpus {
        format!(
            "{name} needs {0} processors; give `--cpus` at least {0}",
            needs.vcpus
        )
    } else {
        return Ok(());
    }))
}

fn explain_choices(request: &Request, disk_on_sata: bool, report: &mut Report) {
    if disk_on_sata {
        report.note(match request.disk {
            Some(_) => {
                "the disk is on SATA, as Windows can't boot from virtio-scsi until it has \
                seen that controller; vm.toml says how to move it"
            }
            None => {
                "the disk is on SATA, as Setup has no driver for the faster virtio-scsi, and \
                `--drivers virtio-win.iso` would give it one"
            }
        });
    }
    match (&request.iso, &request.disk) {
        (None, None) => report.warn(
            "the disk is empty and there is no `--iso`, so the VM has nothing to boot; start it \
             with `--cdrom INSTALLER`",
        ),
        (Some(_), Some(disk)) if request.unattend.is_some() => report.warn(format!(
            "if {} doesn't boot, Setup starts and the answer file may erase it; keep a copy",
            disk.display()
        )),
        _ => {}
    }
}

fn explain_windows(request: &Request, keeps_utc: bool, report: &mut Report) {
    report.note(match request.vbs {
        true => {
            "Windows can run virtualisation-based security (VBS), once its policy turns on \
            Credential Guard or HVCI; `stent doctor` says whether this host makes that fast"
        }
        false => {
            "virtualisation-based security (VBS) will be off, and with it Credential Guard \
            and HVCI; `--vbs` allows it, at a cost in speed"
        }
    });
    if !keeps_utc {
        report.note(
            "the VM's clock is in this host's time zone, which Windows must share; vm.toml says \
             how to free it of that",
        );
    }
}
