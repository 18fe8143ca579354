//! Putting a machine's threads, and then its supervisor, in the sandbox.

use std::io;

use stent_sandbox::{Mitigation, Policy, Role};

use super::Machine;
use crate::spec::Spec;
use crate::{Error, ErrorKind};

/// Sets what the threads that the calling one starts are under.
pub(super) fn adopt(settings: &Spec) -> Result<Policy, Error> {
    let mitigations = [
        (
            settings.force_ssbd,
            Mitigation::Ssbd,
            "ssbd",
            "spec_store_bypass_disable",
        ),
        (
            settings.force_stibp,
            Mitigation::Stibp,
            "stibp",
            "spectre_v2_user",
        ),
    ];
    for (_, mitigation, name, option) in mitigations.into_iter().filter(|it| it.0) {
        mitigation.force().map_err(|error| {
            let remedy = format!("boot it with `{option}=prctl`, or drop `force-{name}`");
            let name = name.to_uppercase();
            let message = format_args!("this host won't force {name}: {error}; {remedy}");
            Error::new(ErrorKind::Host, message)
        })?;
    }
    let policy = settings.policy();
    policy.adopt();
    Ok(policy)
}

pub(super) fn note(policy: Policy) -> Option<String> {
    (policy != Policy::Allow && !stent_sandbox::has_landlock()).then(|| {
        "This kernel has no Landlock, so the sandbox is seccomp alone; it takes Linux 5.13, with \
         `landlock` in its `lsm=` list."
            .into()
    })
}

/// Words a failure to confine a thread.
pub fn unconfined(error: io::Error) -> Error {
    if matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::ENOMEM)) {
        return Error::host("start a thread")(error);
    }
    Error::new(
        ErrorKind::Host,
        format_args!(
            "cannot confine the VM's threads: {error}; let this process use seccomp and Landlock, \
             or set `sandbox` to `off`"
        ),
    )
}

impl Machine {
    /// Does so once the supervisor has no program left to start, as that would inherit the filter.
    pub fn confine_supervisor(&mut self) -> Result<(), Error> {
        if self.heir.is_some() || self.backends.end_runs_a_program() {
            return Ok(());
        }
        let confined = std::mem::take(&mut self.policy).confine(Role::Supervisor);
        confined.map(drop).map_err(unconfined)
    }
}
