//! Why a VM has no firmware.

use std::io;
use std::path::PathBuf;

use thiserror::Error;

use super::Certificate;

/// Why firmware or its variables can't be used. Each message gives the cause and the remedy.
#[derive(Debug, Error)]
#[non_exhaustive]
pub enum FirmwareError {
    #[error(
        "no UEFI firmware {kind} is installed: none of the descriptors in {directories} names one; \
         install Debian's `ovmf` package or your distribution's like, or set `firmware` to a file"
    )]
    NotInstalled {
        kind: &'static str,
        directories: String,
    },
    #[error(
        "{purpose} needs {file}, which is not installed; install Debian's `{package}` package or \
         your distribution's like"
    )]
    NoRom {
        file: &'static str,
        package: &'static str,
        purpose: &'static str,
    },
    #[error(
        "{} is damaged, or is another kind of ROM; reinstall Debian's `{package}` package or your \
         distribution's like",
        path.display()
    )]
    BadRom {
        path: PathBuf,
        package: &'static str,
    },
    #[error("can't read {}: {error}; check the path and its permissions", path.display())]
    Unreadable { path: PathBuf, error: io::Error },
    #[error(
        "{} is not a valid firmware descriptor: {reason}; mend it or remove it",
        path.display()
    )]
    BadDescriptor { path: PathBuf, reason: String },
    #[error(
        "{} does not describe UEFI firmware for an x86-64 q35 machine, in raw files of code and \
         variables; name another descriptor, or set `firmware` to `auto`",
        path.display()
    )]
    UnsuitableDescriptor { path: PathBuf },
    #[error(
        "{} is not usable as UEFI firmware: {reason}; name a whole OVMF_CODE file, or reinstall its \
         package",
        path.display()
    )]
    BadCode { path: PathBuf, reason: &'static str },
    #[error(
        "no variable template was found for {}; set `uefi-vars-template` to the OVMF_VARS file that \
         came with it",
        code.display()
    )]
    NoTemplate { code: PathBuf },
    #[error(
        "{} needs system management mode, which this host's KVM lacks; use a kernel built with \
         CONFIG_KVM_SMM on a host with VT-x or AMD-V, or turn `secure-boot` off and set `firmware` \
         to `auto`",
        code.display()
    )]
    NoSmm { code: PathBuf },
    #[error(
        "{} can't enforce Secure Boot, which takes a build that has both it and SMM; name a \
         `secboot` build, or set `firmware` to `auto`",
        code.display()
    )]
    NoSecureBoot { code: PathBuf },
    #[error("{} is not usable as UEFI variables: {reason}; {renew}", path.display())]
    DamagedVariables {
        path: PathBuf,
        reason: String,
        renew: &'static str,
    },
    #[error(
        "{} has {} KiB of UEFI variables, but {} takes {} KiB; set `firmware` to the build that the \
         variables were made for, or {renew}",
        path.display(), size >> 10, code.display(), expected >> 10
    )]
    Misfit {
        path: PathBuf,
        size: usize,
        code: PathBuf,
        expected: usize,
        renew: &'static str,
    },
    #[error(
        "Secure Boot would not be enforced, as {} {reason}; turn `secure-boot` off, or {renew}",
        path.display()
    )]
    NotEnforcing {
        path: PathBuf,
        reason: &'static str,
        renew: &'static str,
    },
    #[error(
        "Secure Boot needs certificates that this host lacks ({}): no installed firmware has \
         them, and `virt-fw-vars` {failure}; install `python3-virt-firmware` or, where the \
         distribution has none, as on Debian 12, run \
         `sudo PIPX_HOME=/opt/pipx PIPX_BIN_DIR=/usr/local/bin pipx install virt-firmware`",
        Certificate::list(certificates)
    )]
    NoCertificates {
        certificates: Vec<Certificate>,
        failure: String,
    },
    #[error(
        "{} has no keys enrolled, so Secure Boot is off and needs no certificates; to turn it \
         on, move the file away and set `secure-boot = true`",
        path.display()
    )]
    NoKeys { path: PathBuf },
    #[error(
        "{} trusts none of Microsoft's certificates, so it needs no newer ones; to add to keys \
         of your own, use `virt-fw-vars --add-kek` and `--add-db`",
        path.display()
    )]
    OwnKeys { path: PathBuf },
    #[error(
        "{} has no room for more variables or certificates; delete boot entries or other variables in the guest",
        path.display()
    )]
    StoreFull { path: PathBuf },
    #[error(
        "another VM is using the UEFI variables in {}; stop it, or give this VM its own `uefi-vars`",
        path.display()
    )]
    StoreInUse { path: PathBuf },
    #[error(
        "can't {action} the UEFI variable store {}: {error}; put it in a directory that exists, \
         that this user may write, and that has space and file locks",
        path.display()
    )]
    Store {
        path: PathBuf,
        action: &'static str,
        error: io::Error,
    },
}
