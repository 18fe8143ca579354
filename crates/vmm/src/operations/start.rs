//! Starting a VM, which boots its guest or resumes it.

use std::ops::ControlFlow;

use super::snapshot::{self, Snapshot};
use super::{admit, backup, checkpoint};
use crate::{Config, Error, Progress, Vm};

impl Vm {
    /// Builds the machine and starts the guest. If the VM last ended by being saved, the guest
    /// resumes from [that snapshot](Snapshot::awaited_by). After an error, no file has changed.
    pub fn start(config: Config) -> Result<Self, Error> {
        Self::start_with_progress(config, |_| ControlFlow::Continue(()))
    }

    /// Like [`Vm::start`], which takes long if it resumes a guest, or is the first start of a backup
    /// and so [checks](crate::Backup::verify) it.
    pub fn start_with_progress(
        config: Config,
        mut progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<Self, Error> {
        Self::launch_with_progress(config, &mut progress, |mut config, context, relay| {
            checkpoint::finish_interrupted(&config)?;
            if let Some(snapshot) = Snapshot::awaited_by(&config)? {
                let path = snapshot.path().display();
                tracing::info!("the VM was saved, so it resumes from {path}");
                return snapshot::restore(config, &snapshot, context, relay);
            }
            backup::check_first_start(&mut config, &mut |now| relay.forward(now))?;
            admit::boot(&config, context).map_err(|error| config.locate(error))
        })
    }

    /// Goes on with a saved guest, in a VM with the settings and the disks that it had. It is
    /// told of a new generation id, unless its directory shows that it has not run since the save.
    ///
    /// The VM's UEFI variables and TPM become those of the snapshot. After an error, no file has
    /// changed.
    pub fn restore(
        config: Config,
        snapshot: &Snapshot,
        mut progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<Self, Error> {
        let snapshot = snapshot.clone();
        Self::launch_with_progress(config, &mut progress, move |config, context, relay| {
            checkpoint::finish_interrupted(&config)?;
            snapshot::restore(config, &snapshot, context, relay)
        })
    }
}
