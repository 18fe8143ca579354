//! Keeping a VM's Secure Boot certificates up to date.

use std::path::{Path, PathBuf};

use stent_host::{Certificate, Trusted};
use stent_sandbox::Rights;

use super::backup;
use crate::confined::confined;
use crate::directory::VmDirectory;
use crate::error::Explain;
use crate::resources::{store_path, template, used_store_path};
use crate::{Config, Error, Sandbox};

impl Config {
    /// Microsoft's certificates from 2023 that the VM's UEFI variables lack, although they trust
    /// the expired ones from 2011. The VM may be running. They are read in its sandbox, if it has one.
    pub fn lacking_certificates(&self) -> Result<Vec<Certificate>, Error> {
        let sandbox = self.sandbox().unwrap_or(Sandbox::Off);
        confined(sandbox, Rights::default(), || match trusted(self)? {
            Some((_, trusted)) => Ok(trusted.lacking()),
            None => lacking_in_template(self),
        })
    }
}

/// Adds [those certificates](Config::lacking_certificates) to a VM that is powered off. It keeps
/// every other variable, and the VM can't start until this is applied or dropped.
///
/// New certificates change what the TPM measures. Suspend BitLocker in the guest first, or it will
/// ask for its recovery key.
pub struct CertificateUpdate {
    update: stent_host::CertificateUpdate,
    _lock: Option<VmDirectory>,
}

impl CertificateUpdate {
    /// Changes no file, and gives `None` if there is nothing to add. The certificates come from
    /// the installed firmware, or else from `virt-fw-vars`. The variables are read in the VM's
    /// sandbox, if it has one.
    pub fn prepare(config: &Config) -> Result<Option<Self>, Error> {
        if config.spec.boots_bios() {
            return Err(Error::config(
                "the VM boots by BIOS, which has no Secure Boot and no certificates; update only \
                 VMs that boot by UEFI",
            ));
        }
        // Both are opened for writing, to be locked.
        let store = store_path(config);
        let writable = Vec::from_iter(store.as_deref().into_iter().chain(config.directory()));
        let rights = Rights {
            writable: &writable,
            launcher: true,
            ..Rights::default()
        };
        let sandbox = config.sandbox().unwrap_or(Sandbox::Off);
        confined(sandbox, rights, || Self::read(config))
    }

    fn read(config: &Config) -> Result<Option<Self>, Error> {
        let Some((store, trusted)) = trusted(config)? else {
            return match lacking_in_template(config)?.is_empty() {
                true => Ok(None),
                false => Err(Error::config(
                    "the VM has no variables yet, and its `uefi-vars-template` lacks the 2023 \
                     certificates; remove that setting, or start the VM once and then update it",
                )),
            };
        };
        // The update explains a store with none of Microsoft's.
        if !trusted.certificates().is_empty() && trusted.lacking().is_empty() {
            return Ok(None);
        }
        let lock = config.directory().map(|name| lock(name, config));
        let lock = lock.transpose()?;
        let directories = stent_host::descriptor_directories();
        let update = stent_host::CertificateUpdate::prepare(&store, &directories);
        Ok(Some(Self {
            update: update.map_err(Explain::explain)?,
            _lock: lock,
        }))
    }

    /// What [`CertificateUpdate::apply`] adds.
    pub fn certificates(&self) -> &[Certificate] {
        self.update.added()
    }

    /// Replaces the variables' file in one step.
    pub fn apply(self) -> Result<(), Error> {
        self.update.apply().map_err(Explain::explain)
    }
}

/// Gives nothing for a VM that has no store, as before its first start.
fn trusted(config: &Config) -> Result<Option<(PathBuf, Trusted)>, Error> {
    let store = used_store_path(config);
    let Some(store) = store.filter(|path| !matches!(path.try_exists(), Ok(false))) else {
        return Ok(None);
    };
    let trusted = Trusted::read(&store).map_err(Explain::explain)?;
    Ok(Some((store, trusted)))
}

/// A VM's first start copies a template of the user's as it is.
fn lacking_in_template(config: &Config) -> Result<Vec<Certificate>, Error> {
    match template(&config.spec).filter(|_| config.spec.boots_uefi()) {
        Some(template) => Ok(Trusted::read(template).map_err(Explain::explain)?.lacking()),
        None => Ok(Vec::new()),
    }
}

/// Refuses a directory whose store is not the one that its guest will next boot with.
fn lock(name: &Path, config: &Config) -> Result<VmDirectory, Error> {
    let directory = VmDirectory::open(name, false)?;
    let may_start = |is_restoring| directory.check_start(&config.start, is_restoring).is_ok();
    let reason = if !may_start(true) {
        "has migrated away; update it where it last ran"
    } else if !may_start(false) {
        "is saved, and its snapshot would put the old certificates back; resume it, and shut it \
         down"
    } else if backup::is_unstarted(name) {
        "is a backup, which would no longer match its checksums; update it after its first start"
    } else {
        return Ok(directory);
    };
    let name = name.display();
    Err(Error::config(format_args!("the VM in {name} {reason}")))
}
