//! Bringing a VM over from another hypervisor, as `stent import` does.
//!
//! The source is never changed, and after a failure nothing is left. Its definition is not trusted:
//! it gets the disks that lie beside it, and what is in [`Request::search`].
//!
//! ```no_run
//! use std::ops::ControlFlow;
//!
//! use stent::import::Request;
//!
//! let mut request = Request::new("ehr1.ova", "ehr1");
//! request.bridges.push("br0".parse()?);
//! let report = request.import(|_| ControlFlow::Continue(()))?;
//! for omission in &report.omissions {
//!     println!("{}: {}", omission.setting, omission.remedy);
//! }
//! # Ok::<(), stent::Error>(())
//! ```

mod cards;
mod drives;
mod firmware;
mod medium;
mod settings;
mod system_disk;
mod tpm;

use std::ops::ControlFlow;
use std::path::PathBuf;

use serde::Serialize;
use stent_import::{Definition, Firmware, Guest, Source};
use stent_sandbox::Rights;
use stent_vmm::{confined, relay};

pub use cards::Bridge;
pub use stent_import::Omission;

use crate::create::Os;
use crate::new_vm::{Directory, UEFI_VARS, host};
use crate::{Error, Progress, Sandbox};
use medium::Media;

/// A VM to bring over.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Request {
    /// An `.ova`, an `.ovf`, a `.vmx`, libvirt's `.xml`, Proxmox's `.conf`, or the `.json` that
    /// `describe-vm.ps1` wrote of a Hyper-V VM.
    pub source: PathBuf,
    /// Where the new VM will keep its settings, disks and state.
    pub directory: PathBuf,
    /// Where its cards go. One that none of these takes uses passt.
    pub bridges: Vec<Bridge>,
    /// Folders in which the definition may name any file or device.
    pub search: Vec<PathBuf>,
    /// The name of one of the VMs in an OVF that has several.
    pub system: Option<String>,
    /// The guest, in place of what the definition or the first disk says.
    pub os: Option<Os>,
    /// What confines the threads that read the source. It is off by default, and is no setting of
    /// the new VM.
    pub sandbox: Sandbox,
}

/// What came over, or would.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// The VM's name on its old hypervisor.
    pub name: Option<String>,
    /// The text of its `vm.toml`.
    pub settings: String,
    /// Its disks, and then its CDs.
    pub images: Vec<ImageReport>,
    /// Each setting that could not be carried.
    pub omissions: Vec<Omission>,
    /// Why the import would fail, each with its remedy. Only a dry run has any.
    pub obstacles: Vec<String>,
}

/// A disk or a CD.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ImageReport {
    /// Its name in the new directory.
    pub file: String,
    /// As the guest sees it. A dry run may not know.
    pub size_bytes: Option<u64>,
    /// The files that it is made from: the newest of a chain first, and none if it is blank.
    pub sources: Vec<String>,
}

/// The new VM, but for its disks.
struct Outcome {
    report: Report,
    uefi_vars: Option<Vec<u8>>,
    tpm_state: Option<Vec<u8>>,
}

impl Request {
    /// One with every default.
    pub fn new(source: impl Into<PathBuf>, directory: impl Into<PathBuf>) -> Self {
        Self {
            source: source.into(),
            directory: directory.into(),
            bridges: Vec::new(),
            search: Vec::new(),
            system: None,
            os: None,
            sandbox: Sandbox::Off,
        }
    }

    /// Says what [`Self::import`] would do, and writes nothing. It reads little of the disks, and so
    /// does not check them against a manifest.
    pub fn dry_run(&self) -> Result<Report, Error> {
        Directory::check(&self.directory)?;
        let (_, _, media, mut outcome) = self.survey()?;
        outcome.report.obstacles = media.obstacles.iter().map(Error::to_string).collect();
        Ok(outcome.report)
    }

    /// Makes the VM. After a failure, or if `progress` calls it off, nothing has changed.
    pub fn import(
        &self,
        mut progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<Report, Error> {
        let directory = Directory::check(&self.directory)?;
        let (mut source, definition, mut media, mut outcome) = self.survey()?;
        if let Some(obstacle) = media.obstacles.first() {
            return Err(obstacle.clone());
        }
        let mut draft = directory.begin()?;
        let rights = Rights {
            writable: &[&directory.path],
            launcher: true,
            ..Rights::default()
        };
        relay(&mut progress, |relay| {
            confined(self.sandbox, rights, || {
                let was_known = media.is_known();
                media.copy(&mut source, &mut draft, &relay)?;
                if !was_known {
                    outcome = self.decide(&source, definition, &media)?;
                }
                Ok(())
            })
        })?;
        if let Some(store) = &outcome.uefi_vars {
            draft.write(UEFI_VARS, store)?;
        }
        if let Some(state) = &outcome.tpm_state {
            tpm::write(state, &mut draft)?;
        }
        draft.finish(&outcome.report.settings)?;
        Ok(outcome.report)
    }

    /// Finds all that can be wrong without copying anything.
    fn survey(&self) -> Result<(Source, Definition, Media, Outcome), Error> {
        let rights = Rights {
            launcher: true,
            ..Rights::default()
        };
        confined(self.sandbox, rights, || {
            let opened = Source::open(&self.source, &self.search, self.system.as_deref());
            let (source, mut definition) = opened.map_err(|refusal| {
                Error::config(format_args!("{} {refusal}", self.source.display()))
            })?;
            let media = Media::open(&source, &mut definition);
            let outcome = self.decide(&source, definition.clone(), &media)?;
            Ok((source, definition, media, outcome))
        })
    }

    fn decide(&self, source: &Source, mut vm: Definition, media: &Media) -> Result<Outcome, Error> {
        let system = media.first_to_boot(&vm).map(system_disk::examine);
        let system = system.transpose()?.unwrap_or_default();
        let named = match vm.guest {
            Guest::Windows => Some(Os::Windows),
            Guest::Linux => Some(Os::Linux),
            Guest::Unknown => None,
        };
        let os = self.os.or(named).or(system.os);
        let firmware = *vm
            .firmware
            .get_or_insert(system.firmware.unwrap_or(Firmware::Bios));
        let uefi_vars = match firmware {
            Firmware::Uefi => Some(firmware::variables(
                source,
                &mut vm,
                system.boot_entry.as_deref(),
            )?),
            Firmware::Bios => {
                host::check_bios()?;
                vm.secure_boot = false;
                None
            }
        };
        let tpm_state = tpm::state(source, &mut vm);
        let settings = settings::write(&mut vm, os, media, &self.bridges)?;
        let report = Report {
            name: vm.name,
            settings,
            images: media.reports(),
            omissions: vm.omissions,
            obstacles: Vec::new(),
        };
        Ok(Outcome {
            report,
            uefi_vars,
            tpm_state,
        })
    }
}
