//! Doing one piece of work on a confined thread, while the caller's waits and stays as it is.

use std::path::Path;
use std::{io, panic, thread};

use landlock::{AccessFs, Ruleset, RulesetAttr, RulesetCreatedAttr, RulesetError, Scope};

use crate::files::NEWEST;
use crate::{Launcher, Policy, Role, filter, role};

/// What work on files may do besides reading them. Its reading has no limit, as an image names its
/// own backing files.
#[derive(Clone, Copy, Debug, Default)]
pub struct Rights<'a> {
    /// The files, devices and directories that it may change. Any that is missing is passed over.
    pub writable: &'a [&'a Path],
    /// Reserve a LUN, and ask lvmlockd over a Unix socket.
    pub fencing: bool,
    /// Talk to the clients of a socket that listens already.
    pub serving: bool,
    /// Have an unconfined thread to [`launch`](crate::launch) programs on.
    pub launcher: bool,
}

impl Policy {
    /// Does `work` only if its thread could be confined. Without a sandbox, that is the caller's.
    pub fn run<T: Send>(self, role: Role, work: impl FnOnce() -> T + Send) -> io::Result<T> {
        self.run_after(|| self.confine(role), work)
    }

    /// Like [`Self::run`], as [`Role::Files`] with these `rights`.
    pub fn run_on_files<T: Send>(
        self,
        rights: Rights<'_>,
        work: impl FnOnce() -> T + Send,
    ) -> io::Result<T> {
        let confine = || {
            let launcher = rights.launcher.then(|| Launcher::start(self)).transpose()?;
            rustix::thread::set_no_new_privs(true)?;
            write_only_to(rights.writable).map_err(io::Error::other)?;
            let mut list = Role::Files.allow_list();
            if rights.fencing {
                role::fence(&mut list);
            }
            if rights.serving {
                role::serve_clients(&mut list);
            }
            filter::install(&list, self).map(|()| launcher)
        };
        self.run_after(confine, work)
    }

    fn run_after<T: Send, Guard>(
        self,
        confine: impl FnOnce() -> io::Result<Guard> + Send,
        work: impl FnOnce() -> T + Send,
    ) -> io::Result<T> {
        if self == Self::Allow {
            return Ok(work());
        }
        thread::scope(|scope| {
            let thread = thread::Builder::new().name("confined".into());
            let thread = thread.spawn_scoped(scope, || confine().map(|_guard| work()))?;
            thread.join().unwrap_or_else(|it| panic::resume_unwind(it))
        })
    }
}

fn write_only_to(paths: &[&Path]) -> Result<(), RulesetError> {
    // A device that is only read is still asked for its sector size. seccomp lists the requests.
    let changes = AccessFs::from_write(NEWEST) & !AccessFs::IoctlDev;
    let ruleset = Ruleset::default().handle_access(changes)?;
    let ruleset = ruleset.scope(Scope::AbstractUnixSocket)?.create()?;
    let ruleset = ruleset.add_rules(landlock::path_beneath_rules(paths, changes))?;
    ruleset.restrict_self().map(drop)
}
