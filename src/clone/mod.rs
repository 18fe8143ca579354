//! Copying a stopped VM, once or by the hundred, as `stent clone` does.
//!
//! Each clone has its own UUID, serials, MAC addresses, ports and TPM. A full one has copies of the
//! disks. A linked one has overlays on them, and nothing in stent then writes to those disks until
//! it is deleted. The remedy in a message names the command's flag for a field of [`Request`].
//!
//! ```no_run
//! use std::ops::ControlFlow;
//!
//! let mut request = stent::clone::Request::new("golden", "desk");
//! (request.linked, request.count) = (true, Some(320));
//! request.sysprepped = true;
//! let report = request.make(|_| ControlFlow::Continue(()))?;
//! assert!(report.clones[0].directory.ends_with("desk-001"));
//! assert_eq!(stent::clone::linked_to("golden")?.len(), 320);
//! # Ok::<(), stent::Error>(())
//! ```

mod copy;
mod fill;
mod plan;
mod settings;
mod targets;

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use stent_block::LinkedClone;
use stent_sandbox::Rights;
use stent_vmm::{Original, confined, relay};

use crate::{Config, Error, Progress, Sandbox};
use plan::Plan;

/// The most clones that one request makes.
pub const MAX_COUNT: u32 = 5000;

/// Clones to make.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Request {
    /// The directory of the VM to copy, or of a backup.
    pub original: PathBuf,
    /// The clone's directory, or with `count` the start of each one's name.
    pub directory: PathBuf,
    /// Make overlays on the original's disks, instead of copies.
    pub linked: bool,
    /// Make this many, numbered from `-001`, or from after the highest number that is there.
    pub count: Option<u32>,
    /// User data for cloud-init, which also names each Linux after its directory.
    pub cloud_init: Option<PathBuf>,
    /// Sysprep has prepared the Windows, and each is to be named after its directory.
    pub sysprepped: bool,
    /// An answer file for that Windows, which implies `sysprepped`.
    pub unattend: Option<PathBuf>,
    /// What confines the threads that parse disks and discs. It is off by default.
    pub sandbox: Sandbox,
}

/// What was made.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Report {
    /// In the order of their numbers.
    pub clones: Vec<Cloned>,
    /// What was changed or left out, and why.
    pub notes: Vec<String>,
    /// What may keep a clone from working, each with its remedy.
    pub warnings: Vec<String>,
}

/// One new VM.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Cloned {
    /// As the request spelled it, with any number.
    pub directory: PathBuf,
    /// Its settings.
    pub config: Config,
    /// What cloud-init or the answer file calls the guest.
    pub guest_name: Option<String>,
}

impl Request {
    /// For one full clone.
    pub fn new(original: impl Into<PathBuf>, directory: impl Into<PathBuf>) -> Self {
        Self {
            original: original.into(),
            directory: directory.into(),
            linked: false,
            count: None,
            cloud_init: None,
            sysprepped: false,
            unattend: None,
            sandbox: Sandbox::Off,
        }
    }

    /// Makes all the clones, durably. After a failure, or if `progress` calls the work off, there are
    /// none.
    pub fn make(
        &self,
        mut progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<Report, Error> {
        let directories = targets::check(&self.directory, self.count)?;
        let original = Original::load(&self.original, &mut progress)?;
        let mut report = crate::new_vm::Report::default();
        let rights = Rights {
            fencing: true,
            ..Rights::default()
        };
        let plan = confined(self.sandbox, rights, || {
            Plan::new(self, &original, &mut report)
        })?;
        let members = settings::write_all(&plan, &directories, &mut report)?;
        relay(&mut progress, |relay| fill::fill(&plan, &members, &relay))?;
        Ok(Report {
            clones: members.into_iter().map(|it| it.cloned).collect(),
            notes: report.notes,
            warnings: report.warnings,
        })
    }
}

/// The directories of the linked clones that read a VM's disks, which must not change or move while
/// there are any. One that has since moved far, or is out of this host's sight, is given as it was
/// last seen, and one whose record can't be read is given as that record.
pub fn linked_to(vm: impl AsRef<Path>) -> Result<Vec<PathBuf>, Error> {
    let config = Config::load(vm)?;
    let mut directories = Vec::new();
    for disk in config.files().iter().filter(|path| path.is_file()) {
        let clones = LinkedClone::all(disk).map_err(|error| {
            let disk = disk.display();
            Error::config(format_args!(
                "cannot list the clones of {disk}: {error}; let this user read {disk}.clones"
            ))
        })?;
        directories.extend(clones.into_iter().map(|clone| {
            let directory = clone.overlay.and_then(|it| it.parent().map(PathBuf::from));
            directory.unwrap_or(clone.record)
        }));
    }
    directories.sort();
    directories.dedup();
    Ok(directories)
}
