//! Writing a plan's files.

use std::io;
use std::ops::ControlFlow;

use stent_sandbox::Rights;
use stent_vmm::{FIRST_BOOT_MARKER, Relay, confined, relay};

use super::plan::Plan;
use super::{disc, settings};
use crate::new_vm::{Directory, Draft, UEFI_VARS};
use crate::{Error, ErrorKind, Progress, Sandbox};

/// The extension settles the format, whatever the guest writes.
pub(super) const SYSTEM_DISK: &str = "system.raw";
pub(super) const SETUP_DISC: &str = "setup.iso";
pub(crate) const SETUP_LABEL: &str = "STENT_SETUP";

pub(super) fn fill(
    directory: &Directory,
    plan: &Plan,
    sandbox: Sandbox,
    mut progress: impl FnMut(Progress) -> ControlFlow<()>,
) -> Result<(), Error> {
    let settings = settings::write(plan)?;
    let mut draft = directory.begin()?;
    let rights = Rights {
        writable: &[&directory.path],
        ..Rights::default()
    };
    relay(&mut progress, |relay| {
        confined(sandbox, rights, || write(plan, &mut draft, &relay))
    })?;
    draft.finish(&settings)
}

fn write(plan: &Plan, draft: &mut Draft, relay: &Relay) -> Result<(), Error> {
    if let Some(size) = plan.new_disk {
        draft.file(SYSTEM_DISK, |file| file.set_len(size.bytes()))?;
    }
    if !plan.setup_files.is_empty() {
        let mut go_on = |done, total| {
            relay.tell("writing setup.iso", done, total).map_err(|_| {
                let message = "it was called off, and no VM was made";
                io::Error::other(Error::new(ErrorKind::Cancelled, message))
            })
        };
        draft.file(SETUP_DISC, |file| {
            disc::write(SETUP_LABEL, &plan.setup_files, file, &mut go_on)
        })?;
    }
    if let Some((seed, files)) = &plan.seed {
        seed.write(files, draft)?;
    }
    if let Some(store) = &plan.uefi_vars {
        draft.write(UEFI_VARS, store)?;
    }
    if plan.answers_any_key {
        draft.write(FIRST_BOOT_MARKER, &[])?;
    }
    Ok(())
}
