//! Adding Microsoft's certificates to variables, from the copies that this host has.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::fs::{MemfdFlags, memfd_create};
use stent_sandbox::launch;

use super::descriptor::Descriptor;
use super::variables::Variables;
use super::{Certificate, FirmwareError, Trusted, VariableStore};

/// A store that is locked, and what it would be with the certificates from 2023.
pub struct CertificateUpdate {
    store: VariableStore,
    updated: Variables,
    added: Vec<Certificate>,
}

impl CertificateUpdate {
    /// Changes nothing on disk. `directories` are those of the firmware's descriptors.
    pub fn prepare(path: &Path, directories: &[PathBuf]) -> Result<Self, FirmwareError> {
        let store = VariableStore::open(path)?;
        let mut updated = Variables::read_store(path)?;
        let trusted = Trusted::by(&updated);
        if !updated.has_platform_key() {
            return Err(FirmwareError::NoKeys { path: path.into() });
        }
        if trusted.certificates().is_empty() {
            return Err(FirmwareError::OwnKeys { path: path.into() });
        }
        let added = enrol(&mut updated, trusted.absent_successors(), directories)?;
        Ok(Self {
            store,
            updated,
            added,
        })
    }

    /// Empty if the store is up to date.
    pub fn added(&self) -> &[Certificate] {
        &self.added
    }

    /// Replaces the store in one step.
    pub fn apply(self) -> Result<(), FirmwareError> {
        if self.added.is_empty() {
            return Ok(());
        }
        (self.store.replace(&self.updated.path, self.updated.bytes())).map(drop)
    }
}

/// Adds all that are needed of `wanted` or none, and returns what it added.
pub(super) fn enrol(
    variables: &mut Variables,
    wanted: Vec<Certificate>,
    directories: &[PathBuf],
) -> Result<Vec<Certificate>, FirmwareError> {
    if !wanted.iter().any(|certificate| certificate.is_needed()) {
        return Ok(Vec::new());
    }
    let find = |sources: &[Variables], certificate: Certificate| {
        sources.iter().find_map(|it| certificate.find_in(it))
    };
    let unavailable = |sources: &[Variables]| -> Vec<_> {
        let is_unavailable = |it: &Certificate| it.is_needed() && find(sources, *it).is_none();
        wanted.iter().copied().filter(is_unavailable).collect()
    };

    let descriptors = Descriptor::installed(directories).flatten();
    let templates = descriptors.flat_map(|it| Variables::read_template(&it.template));
    let mut sources: Vec<_> = templates.collect();
    if !unavailable(&sources).is_empty() {
        let failure = match from_virt_firmware(variables) {
            Ok(source) => {
                sources.push(source);
                "is too old to have them".into()
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => "is not in the PATH".into(),
            Err(error) => format!("failed ({error})"),
        };
        let certificates = unavailable(&sources);
        if !certificates.is_empty() {
            return Err(FirmwareError::NoCertificates {
                certificates,
                failure,
            });
        }
    }

    let (mut enrolled, mut added) = (variables.clone(), Vec::new());
    for certificate in wanted {
        if let Some(der) = find(&sources, certificate) {
            certificate.add_to(&mut enrolled, &der)?;
            added.push(certificate);
        }
    }
    *variables = enrolled;
    Ok(added)
}

/// An empty store like `model`, in which `virt-fw-vars` has enrolled what it has.
///
/// It never gets a VM's own store, as it keeps only one of the variables that share a name, and
/// none that was being replaced.
fn from_virt_firmware(model: &Variables) -> io::Result<Variables> {
    // A service may have no directory for temporary files.
    const SCRATCH: &str = "/proc/self/fd/0";
    let mut scratch = File::from(launch(|| memfd_create("uefi-vars", MemfdFlags::CLOEXEC))?);
    scratch.write_all(&model.emptied())?;
    let mut command = Command::new("virt-fw-vars");
    // Old versions have no other option that enrols Microsoft's certificates. Red Hat's stay here.
    command.args(["--enroll-redhat", "--input", SCRATCH, "--output", SCRATCH]);
    command.stdin(scratch.try_clone()?);
    let output = launch(|| command.output())?;
    if !output.status.success() {
        let log = String::from_utf8_lossy(&output.stderr);
        let last_line = log.lines().last().unwrap_or_default();
        return Err(io::Error::other(format!("{}: {last_line}", output.status)));
    }
    let mut enrolled = Vec::new();
    scratch.rewind()?;
    scratch.read_to_end(&mut enrolled)?;
    Variables::template(SCRATCH.as_ref(), enrolled).map_err(|_| io::Error::other("no store came"))
}
