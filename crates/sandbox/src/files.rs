//! Landlock (Linux, `Documentation/userspace-api/landlock.rst`).
//!
//! A ruleset that handles every right and grants none leaves a thread its open descriptors, and
//! nothing that has a name. Signals are left to seccomp, as before Linux 6.15 their scope would also
//! part the threads of one process.

use std::io;

use landlock::{
    ABI, Access, AccessFs, AccessNet, CompatLevel, Compatible, PathBeneath, PathFd, Ruleset,
    RulesetAttr, RulesetCreatedAttr, RulesetError, Scope,
};

use crate::Role;

/// An older kernel enforces the part that it knows.
pub(crate) const NEWEST: ABI = ABI::V6;

/// A rule names an inode, and procfs makes a new one for a directory that nobody holds open.
pub(crate) type Readable = PathFd;

/// Whether this kernel has Landlock, and has it turned on.
pub fn has_landlock() -> bool {
    let required = Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
    required.handle_access(AccessFs::from_all(ABI::V1)).is_ok()
}

pub(crate) fn close_off(role: Role) -> io::Result<Option<Readable>> {
    let readable = match role {
        Role::Files | Role::Supervisor | Role::Launcher => return Ok(None),
        // Without procfs, it goes without the scheduler's figures.
        Role::Monitor => PathFd::new("/proc/self/task").ok(),
        _ => None,
    };
    restrict(readable.as_ref()).map_err(io::Error::other)?;
    Ok(readable)
}

fn restrict(readable: Option<&PathFd>) -> Result<(), RulesetError> {
    let mut ruleset = Ruleset::default()
        .handle_access(AccessFs::from_all(NEWEST))?
        .handle_access(AccessNet::from_all(NEWEST))?
        .scope(Scope::AbstractUnixSocket)?
        .create()?;
    if let Some(directory) = readable {
        ruleset = ruleset.add_rule(PathBeneath::new(directory, AccessFs::ReadFile))?;
    }
    ruleset.restrict_self().map(drop)
}

#[cfg(test)]
mod tests {
    use std::fs::{self, File};
    use std::io::{ErrorKind, Write};

    use super::*;

    #[test]
    fn landlock_alone_keeps_a_thread_from_every_name() {
        if !has_landlock() {
            return stent_testkit::skip("this kernel has no Landlock");
        }
        let directory = tempfile::tempdir().unwrap();
        let (old, new) = (directory.path().join("old"), directory.path().join("new"));
        let mut open = File::create(&old).unwrap();
        let confined = || {
            close_off(Role::Disk).unwrap();
            for outcome in [
                File::open(&old).map(drop),
                File::create(&new).map(drop),
                fs::read_dir(&directory).map(drop),
                fs::remove_file(&old),
            ] {
                assert_eq!(outcome.unwrap_err().kind(), ErrorKind::PermissionDenied);
            }
            open.write_all(b"kept").unwrap();
            open.set_len(2).unwrap();
        };
        std::thread::scope(|scope| scope.spawn(confined).join().unwrap());
        assert_eq!(fs::read(&old).unwrap(), b"ke");
    }
}
