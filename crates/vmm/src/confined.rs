//! Reading untrusted files outside a VM.

use stent_sandbox::Rights;

use crate::spec::sandbox_policy;
use crate::{Error, ErrorKind, Sandbox};

/// Does `work` on a thread that can start no program, reach no network, and change only what
/// `rights` names.
pub fn confined<T: Send>(
    sandbox: Sandbox,
    rights: Rights<'_>,
    work: impl FnOnce() -> Result<T, Error> + Send,
) -> Result<T, Error> {
    let outcome = sandbox_policy(sandbox).run_on_files(rights, work);
    outcome.map_err(|error| {
        let remedy = "let this process use seccomp and Landlock, or turn the sandbox off";
        let message = format_args!("cannot start a confined thread: {error}; {remedy}");
        Error::new(ErrorKind::Host, message)
    })?
}
