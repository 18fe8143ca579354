//! Backing up a running VM: freeze, take everything at one instant, thaw, and copy.

mod capture;
mod files;
mod manifest;
mod settings;

use std::ops::ControlFlow;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

pub(crate) use capture::Sources;
pub use manifest::{Backup, Consistency};

use crate::{Error, ErrorKind, Progress, Vm};
use capture::Capture;
use files::Draft;

/// Whether a backup has the guest's agent freeze its file systems.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Freeze {
    /// If it can. [`Backup::consistency`] tells.
    #[default]
    Auto,
    /// Without a freeze, the backup fails.
    Required,
    /// The guest is not asked.
    Off,
}

impl Vm {
    /// Copies the disks, the UEFI variables and the TPM's state, as they were at one instant, while
    /// the guest runs on. `directory` must be new, and appears whole or not at all. It is a VM's
    /// directory, with raw disks. A guest that this freezes is thawed before the copying starts.
    ///
    /// ```no_run
    /// use std::ops::ControlFlow;
    /// use stent::{Consistency, Freeze};
    ///
    /// # let vm = stent::Vm::start(stent::Config::load("ehr1")?)?;
    /// let backup = vm.backup("/backups/monday", Freeze::Auto, |_| ControlFlow::Continue(()))?;
    /// if backup.consistency != Consistency::Frozen {
    ///     eprintln!("{}", backup.notes.join("\n"));
    /// }
    /// # Ok::<(), stent::Error>(())
    /// ```
    pub fn backup(
        &self,
        directory: impl AsRef<Path>,
        freeze: Freeze,
        mut progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<Backup, Error> {
        self.refuse_vhost_user("backed up")?;
        let _turn = self.long_work.begin("a backup")?;
        let draft = Draft::create(directory.as_ref())?;
        Progress::tell(&mut progress, "freezing", 0, 0)?;
        let (capture, mut backup) = self.capture_frozen(&draft, freeze)?;
        capture.copy(&draft, &mut progress)?;
        settings::write(&draft, &capture, &mut backup.notes)?;
        backup.write(&draft, &capture)?;
        draft.publish()?;
        Ok(backup)
    }

    fn capture_frozen(&self, draft: &Draft, freeze: Freeze) -> Result<(Capture, Backup), Error> {
        let frozen = match freeze {
            Freeze::Off => None,
            Freeze::Auto => Some(self.freeze()),
            Freeze::Required => Some(Ok(self.freeze().map_err(not_frozen)?)),
        };
        let (start, place) = (Instant::now(), Arc::from(draft.path()));
        let capture =
            self.ask(move |machine| machine.while_still(|it| Capture::take(it, &place))?);
        // Windows' freeze runs out after ten seconds, and only the thaw says so.
        let held = frozen.map(|frozen| {
            let count = frozen?;
            check_held(self.agent()?.thaw_patiently()).map(|()| count)
        });
        let capture = capture?;
        let mut backup = Backup::of(&capture);
        match (held, freeze) {
            (Some(Ok(count)), _) => backup.was_frozen(count, start.elapsed()),
            (Some(Err(error)), Freeze::Required) => return Err(not_frozen(error)),
            (Some(Err(error)), _) => backup.notes.push(format!("It is not frozen: {error}.")),
            (None, _) => {}
        }
        Ok((capture, backup))
    }

    fn freeze(&self) -> Result<u32, Error> {
        let agent = self.agent()?;
        if self.paused().is_some() {
            let message = "the VM is paused, so its agent can't answer; resume it first";
            return Err(Error::new(ErrorKind::Busy, message));
        }
        match agent.freeze()? {
            0 => {
                _ = agent.thaw();
                let message = "the guest agent found no file system to freeze; check its mounts";
                Err(Error::new(ErrorKind::Guest, message))
            }
            count => Ok(count),
        }
    }
}

/// Tells from the thaw's answer whether the freeze lasted until then.
fn check_held(thawed: Result<u32, Error>) -> Result<(), Error> {
    let message = match thawed {
        Ok(1..) => return Ok(()),
        Ok(0) => "the freeze ended early, as the guest rebooted or something else thawed it; back \
                  it up again"
            .into(),
        Err(error) => format!(
            "{error}. The freeze may not have held; if the guest still can't write, run \
             `stent agent thaw`"
        ),
    };
    Err(Error::new(ErrorKind::Guest, message))
}

fn not_frozen(error: Error) -> Error {
    Error::new(
        error.kind(),
        format_args!("no backup was made without a freeze: {error}"),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_freeze_has_held_only_if_the_thaw_found_something_frozen() {
        assert_eq!(check_held(Ok(2)), Ok(()));
        let says = |thawed| check_held(thawed).unwrap_err().to_string();
        assert!(says(Ok(0)).contains("ended early"));
        assert!(says(Err(Error::ended())).contains("stent agent thaw"));
    }
}
