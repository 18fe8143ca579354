//! Having the guest's agent freeze its file systems around an instant.

use std::time::{Duration, Instant};

use crate::{Consistency, Error, ErrorKind, Vm};

/// Whether a backup has the guest's agent freeze its file systems.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Freeze {
    /// If it can. [`Backup::consistency`](crate::Backup::consistency) tells.
    #[default]
    Auto,
    /// Without a freeze, the backup fails.
    Required,
    /// The guest is not asked.
    Off,
}

/// What came of a freeze.
pub(crate) struct Frozen {
    pub consistency: Consistency,
    pub file_systems: u32,
    /// From the end of the freezing to the end of the thawing.
    pub duration: Duration,
    /// Why there was none, and the agent's warnings.
    pub notes: Vec<String>,
}

impl Frozen {
    pub fn not(consistency: Consistency) -> Self {
        Self {
            consistency,
            file_systems: 0,
            duration: Duration::ZERO,
            notes: Vec::new(),
        }
    }
}

impl Vm {
    /// `work` must not take long. `noun` is as in "backup".
    pub(crate) fn while_frozen<T>(
        &self,
        freeze: Freeze,
        noun: &str,
        work: impl FnOnce() -> Result<T, Error>,
    ) -> Result<(T, Frozen), Error> {
        let not_frozen = |error: Error| {
            let message = format_args!("no {noun} was made without a freeze: {error}");
            Error::new(error.kind(), message)
        };
        let mut warning = None;
        let frozen = match freeze {
            Freeze::Off => None,
            Freeze::Auto => Some(self.freeze(&mut warning)),
            Freeze::Required => Some(Ok(self.freeze(&mut warning).map_err(not_frozen)?)),
        };
        let start = Instant::now();
        let value = work();
        // Windows' freeze runs out after ten seconds, and only the thaw says so.
        let held = frozen.map(|frozen| {
            let count = frozen?;
            check_held(self.agent()?.thaw_patiently()).map(|()| count)
        });
        let (value, mut frozen) = (value?, Frozen::not(Consistency::Crash));
        frozen.notes.extend(warning);
        match (held, freeze) {
            (Some(Ok(count)), _) => {
                frozen.consistency = Consistency::Frozen;
                (frozen.file_systems, frozen.duration) = (count, start.elapsed());
            }
            (Some(Err(error)), Freeze::Required) => return Err(not_frozen(error)),
            (Some(Err(error)), _) => frozen.notes.push(format!("It is not frozen: {error}.")),
            (None, _) => {}
        }
        Ok((value, frozen))
    }

    fn freeze(&self, warning: &mut Option<String>) -> Result<u32, Error> {
        let agent = self.agent()?;
        if self.paused().is_some() {
            let message = "the VM is paused, so its agent can't answer; resume it first";
            return Err(Error::new(ErrorKind::Busy, message));
        }
        match agent.freeze_and_warn(|text| *warning = Some(text))? {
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
        Ok(0) => "the freeze ended early, as the guest rebooted or something else thawed it; try \
                  again"
            .into(),
        Err(error) => format!(
            "{error}. The freeze may not have held; if the guest still can't write, run \
             `stent agent thaw`"
        ),
    };
    Err(Error::new(ErrorKind::Guest, message))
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
