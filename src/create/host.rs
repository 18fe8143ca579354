//! What this host can give a new VM. A default that it can't give is left out, with a warning.

use std::fmt::Display;

use stent_cpu::{Plan, PlanError, Wishes};
use stent_host::{
    Certificate, CompanionCommand, Firmware, FirmwareError, FirmwareRequest, Trusted,
};
use stent_sandbox::{Rights, launch};
use stent_vmm::confined;

use super::{Os, Report, Request};
use crate::{Error, ErrorKind, Size};

pub(super) fn check_memory(memory: Size) -> Result<(), Error> {
    match stent_host::memory_bytes().filter(|&host| memory.bytes() > host) {
        Some(host) => Err(Error::config(format_args!(
            "{memory} of memory is more than this host's {} MiB of RAM and swap; give `--memory` \
             less",
            host >> 20
        ))),
        None => Ok(()),
    }
}

pub(super) fn check_nesting() -> Result<(), Error> {
    let refuse = |why: &dyn Display| {
        let message = format!("`--vbs` can't work here: {why}");
        Error::new(ErrorKind::Host, message)
    };
    let facts = stent_host::open_kvm().and_then(|kvm| stent_host::cpu_facts(&kvm));
    let facts = facts.map_err(|error| refuse(&error))?;
    let wishes = Wishes {
        nested: true,
        ..Wishes::default()
    };
    match Plan::new(&facts, &wishes) {
        Ok(_) => Ok(()),
        Err(PlanError::NoNesting) => Err(refuse(
            &"this host's KVM offers no nested virtualisation; load kvm_intel or kvm_amd with \
             nested=1, or leave out `--vbs`",
        )),
        Err(error) => Err(refuse(&error)),
    }
}

/// Returns the variable store if the VM can have Secure Boot, and fails if it can't have UEFI at all.
pub(super) fn choose_firmware(
    request: &Request,
    report: &mut Report,
) -> Result<Option<Vec<u8>>, Error> {
    let kvm = stent_host::open_kvm()
        .inspect_err(|error| report.warn(format!("the VM can't run yet: {error}")))
        .ok();
    let check_kvm = |firmware: &Firmware| kvm.iter().try_for_each(|kvm| firmware.check_kvm(kvm));
    let rights = Rights {
        launcher: true,
        ..Rights::default()
    };
    confined(request.sandbox, rights, || {
        find_firmware(request, report, |firmware| launch(|| check_kvm(firmware)))
    })
}

/// The template may come from anyone.
fn find_firmware(
    request: &Request,
    report: &mut Report,
    check_kvm: impl Fn(&Firmware) -> Result<(), FirmwareError>,
) -> Result<Option<Vec<u8>>, Error> {
    let template = request.uefi_vars_template.as_deref();
    let directories = stent_host::descriptor_directories();
    let check = |secure_boot| {
        let firmware = Firmware::find(&FirmwareRequest {
            directories: &directories,
            secure_boot,
            template,
            ..FirmwareRequest::default()
        })?;
        check_kvm(&firmware).map(|()| firmware)
    };
    if request.os == Os::Windows || template.is_some() {
        let reason = match check(true) {
            Ok(firmware) => return new_store(firmware, request, report).map(Some),
            Err(FirmwareError::NoSmm { .. }) => "this host's KVM lacks system management mode \
                (SMM); use a kernel built with CONFIG_KVM_SMM on a host with VT-x or AMD-V"
                .into(),
            Err(error) => error.to_string(),
        };
        if request.vbs {
            let message = format_args!("`--vbs` needs Secure Boot: {reason}");
            return Err(Error::new(ErrorKind::Host, message));
        }
        report.warn(format!(
            "Secure Boot is off: {reason}. Then set `secure-boot = true` in vm.toml, before the \
             VM's first start"
        ));
    }
    check(false).map(|_| None).map_err(|error| match error {
        FirmwareError::NotInstalled { .. } => Error::new(
            ErrorKind::Host,
            "no UEFI firmware is installed; install Debian's `ovmf` package or your distribution's \
             like",
        ),
        _ => Error::config(error),
    })
}

/// It is made now, as whoever starts the VM may not find `virt-fw-vars`.
fn new_store(
    mut firmware: Firmware,
    request: &Request,
    report: &mut Report,
) -> Result<Vec<u8>, Error> {
    let completed = firmware.complete_certificates();
    completed.map_err(|error| Error::new(ErrorKind::Host, error))?;
    if let Some(template) = &request.uefi_vars_template
        && let Ok(lacking) = Trusted::read(template).map(|it| it.lacking())
        && !lacking.is_empty()
    {
        report.warn(format!(
            "{} lacks {}, without which newer boot loaders don't start; run `stent \
             update-certificates` on the VM",
            template.display(),
            Certificate::list(&lacking)
        ));
    }
    Ok(firmware.variables().into())
}

pub(super) fn has_tpm(report: &mut Report) -> bool {
    CompanionCommand::find("swtpm", "swtpm")
        .inspect_err(|error| {
            report.warn(format!(
                "the VM has no TPM: {error}. Then set `tpm = true` in vm.toml"
            ));
        })
        .is_ok()
}
