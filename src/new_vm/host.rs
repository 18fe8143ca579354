//! What this host can give a new VM. A default that it can't give is left out, with a warning.

use std::path::Path;

use stent_host::{
    Certificate, CompanionCommand, Firmware, FirmwareError, FirmwareRequest, Rom, Trusted,
};
use stent_sandbox::{Rights, launch};
use stent_vmm::{Explain, confined};

use super::Report;
use crate::{Error, ErrorKind, Sandbox};

/// The UEFI firmware that a new VM is to have.
pub(crate) struct Uefi<'a> {
    pub secure_boot: bool,
    /// Then it is an error if there can be no Secure Boot.
    pub vbs: bool,
    /// A variable store with the keys to start from, which implies Secure Boot.
    pub template: Option<&'a Path>,
    pub sandbox: Sandbox,
}

/// Returns the variable store if the VM can have Secure Boot, and fails if it can't have UEFI at all.
pub(crate) fn choose_firmware(
    request: &Uefi,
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
    request: &Uefi,
    report: &mut Report,
    check_kvm: impl Fn(&Firmware) -> Result<(), FirmwareError>,
) -> Result<Option<Vec<u8>>, Error> {
    let template = request.template;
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
    if request.secure_boot || template.is_some() {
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
    request: &Uefi,
    report: &mut Report,
) -> Result<Vec<u8>, Error> {
    let completed = firmware.complete_certificates();
    completed.map_err(|error| Error::new(ErrorKind::Host, error))?;
    if let Some(template) = request.template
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

pub(crate) fn check_bios() -> Result<(), Error> {
    Rom::Bios.read().map(drop).map_err(Explain::explain)
}

pub(crate) fn has_tpm(report: &mut Report) -> bool {
    CompanionCommand::find("swtpm", "swtpm")
        .inspect_err(|error| {
            report.warn(format!(
                "the VM has no TPM: {error}. Then set `tpm = true` in vm.toml"
            ));
        })
        .is_ok()
}
