//! Keeping each VM's last backups in a folder.

use std::num::NonZero;
use std::ops::ControlFlow;
use std::path::PathBuf;

pub use stent_backup::Fate;
use stent_sandbox::Rights;
use stent_vmm::{confined, relay};

use super::{Identities, Recipients};
use crate::{Error, Progress, Sandbox};

/// Removes all but each VM's last backups from a folder, after merging into those what they need of
/// the others. If it fails or is killed, every backup that stays is whole, and the next run finishes.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Prune {
    /// The directory that the backups are in.
    pub folder: PathBuf,
    /// How many of each VM's stay.
    pub keep: NonZero<usize>,
    /// Only tell what would be done.
    pub dry_run: bool,
    /// Without them, an encrypted backup stays as long as a kept one builds on it.
    pub keys: Option<Identities>,
    /// A merge encrypts to a backup's recipients only if each is one of these, or has its key in `keys`.
    pub trusted: Option<Recipients>,
    /// What confines the work. It is off by default.
    pub sandbox: Sandbox,
}

/// What a [`Prune`] did with one backup.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Verdict {
    /// Its name in the folder.
    pub name: String,
    /// Its VM's UUID, unless stent 0.1.0 made it.
    pub vm: Option<String>,
    /// The instant that it shows, in RFC 3339 and UTC.
    pub taken_at: String,
    /// Whether it stays.
    pub fate: Fate,
}

impl Prune {
    /// One with no keys and no sandbox.
    pub fn new(folder: impl Into<PathBuf>, keep: NonZero<usize>) -> Self {
        Self {
            folder: folder.into(),
            keep,
            dry_run: false,
            keys: None,
            trusted: None,
            sandbox: Sandbox::Off,
        }
    }

    /// Tells of each backup, the oldest first. If one VM's backups are damaged or in use, it prunes
    /// those of the others and then fails.
    pub fn run(
        &self,
        mut progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<Vec<Verdict>, Error> {
        let prune = stent_backup::Prune {
            keep: self.keep,
            dry_run: self.dry_run,
            keys: self.keys.clone(),
            trusted: self.trusted.clone(),
        };
        let writable = Vec::from_iter((!self.dry_run).then_some(&*self.folder));
        let verdicts = relay(&mut progress, |relay| {
            let rights = Rights {
                writable: &writable,
                ..Rights::default()
            };
            let tell = |step, done, total| relay.tell(step, done, total).is_ok();
            confined(self.sandbox, rights, || Ok(prune.run(&self.folder, &tell)?))
        })?;
        Ok(Vec::from_iter(verdicts.into_iter().map(|it| Verdict {
            name: it.backup.name(),
            vm: it.backup.manifest.vm.map(|it| it.to_string()),
            taken_at: it.backup.manifest.taken_at,
            fate: it.fate,
        })))
    }
}
