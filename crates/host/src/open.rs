//! Opening KVM, and checking that it has what every VM needs.

use std::ffi::CStr;
use std::io;

use kvm_bindings::*;
use kvm_ioctls::Kvm;

use crate::HostError;

const REQUIRED: &[(u32, &str)] = &[
    (KVM_CAP_USER_MEMORY, "memory slots"),
    (KVM_CAP_SET_TSS_ADDR, "a settable TSS address"),
    (
        KVM_CAP_SET_IDENTITY_MAP_ADDR,
        "a settable identity map address",
    ),
    (KVM_CAP_EXT_CPUID, "settable CPUID"),
    (KVM_CAP_IRQCHIP, "an in-kernel interrupt controller"),
    (KVM_CAP_IRQ_ROUTING, "interrupt routing"),
    (KVM_CAP_SIGNAL_MSI, "MSI injection"),
    (KVM_CAP_IRQFD, "irqfd"),
    (KVM_CAP_IOEVENTFD, "ioeventfd"),
    (KVM_CAP_IOEVENTFD_ANY_LENGTH, "ioeventfd of any length"),
    (KVM_CAP_PIT2, "an in-kernel PIT"),
    (KVM_CAP_PIT_STATE2, "access to the PIT's state"),
    (KVM_CAP_REINJECT_CONTROL, "control of PIT reinjection"),
    (KVM_CAP_IMMEDIATE_EXIT, "immediate exit"),
    (KVM_CAP_MP_STATE, "access to a vCPU's run state"),
    (KVM_CAP_VCPU_EVENTS, "access to a vCPU's pending events"),
    (KVM_CAP_DEBUGREGS, "access to debug registers"),
    (KVM_CAP_XSAVE, "access to XSAVE state"),
    (KVM_CAP_XCRS, "access to XCR0"),
];

/// Opens `/dev/kvm`, if it has all that stent needs.
pub fn open_kvm() -> Result<Kvm, HostError> {
    open_at(c"/dev/kvm")
}

fn open_at(path: &CStr) -> Result<Kvm, HostError> {
    let kvm = Kvm::new_with_path(path).map_err(|error| explain_open(error.into()))?;
    match kvm.get_api_version() {
        ..0 => return Err(HostError::NotKvm(io::Error::last_os_error())),
        version if version.cast_unsigned() != KVM_API_VERSION => {
            return Err(HostError::ApiVersion(version));
        }
        _ => {}
    }
    check_capabilities(|capability| has_capability(&kvm, capability))?;
    Ok(kvm)
}

fn explain_open(error: io::Error) -> HostError {
    match error.raw_os_error() {
        // The last two are a device node with no driver behind it.
        Some(libc::ENOENT | libc::ENODEV | libc::ENXIO) => HostError::Missing(error),
        Some(libc::EACCES | libc::EPERM) => HostError::Denied(error),
        _ => HostError::Open(error),
    }
}

fn check_capabilities(has: impl Fn(u32) -> bool) -> Result<(), HostError> {
    let missing = REQUIRED.iter().filter(|(capability, _)| !has(*capability));
    match Vec::from_iter(missing.map(|(_, name)| *name)) {
        names if names.is_empty() => Ok(()),
        names => Err(HostError::Capabilities(names)),
    }
}

pub(crate) fn has_capability(kvm: &Kvm, capability: u32) -> bool {
    kvm.check_extension_raw(capability.into()) > 0
}

#[cfg(test)]
mod tests {
    use std::ffi::CString;
    use std::os::unix::ffi::OsStrExt;
    use std::path::Path;

    use super::*;

    fn refusal(path: &Path) -> String {
        let path = CString::new(path.as_os_str().as_bytes()).unwrap();
        open_at(&path).unwrap_err().to_string()
    }

    #[test]
    fn a_missing_device_names_the_modules_to_load() {
        let message = refusal(&tempfile::tempdir().unwrap().path().join("kvm"));
        assert!(
            message.contains("No such file") && message.contains("kvm_amd"),
            "{message}"
        );
    }

    #[test]
    fn a_plain_file_is_not_taken_for_kvm() {
        let message = refusal(tempfile::NamedTempFile::new().unwrap().path());
        assert!(message.contains("does not answer as KVM"), "{message}");
    }

    #[test]
    fn denied_access_names_the_group_to_join() {
        for errno in [libc::EACCES, libc::EPERM] {
            let message = explain_open(io::Error::from_raw_os_error(errno)).to_string();
            assert!(message.contains("usermod -aG kvm"), "{message}");
        }
    }

    #[test]
    fn one_message_names_every_missing_capability() {
        let lacking = [KVM_CAP_IRQFD, KVM_CAP_IMMEDIATE_EXIT];
        let error = check_capabilities(|capability| !lacking.contains(&capability)).unwrap_err();
        assert!(
            error.to_string().contains("lacks irqfd, immediate exit;"),
            "{error}"
        );
    }
}
