//! Acting as the owner of a VM's directory. That user can make its files name or link to any other,
//! so root must not follow them with its own rights.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::process::{Gid, Uid, geteuid};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};

use crate::Error;
use crate::progress::beside;

/// The directory's user and group, if this is root and they are not.
pub(super) fn other_owner(directory: &Path) -> Option<(Uid, Gid)> {
    let found = directory.metadata().ok();
    let found = found.filter(|it| geteuid().is_root() && it.uid() != 0)?;
    Some((Uid::from_raw(found.uid()), Gid::from_raw(found.gid())))
}

/// The caller's thread stays as it is.
pub(super) fn as_owner<T: Send>(
    directory: Option<&Path>,
    work: impl FnOnce() -> Result<T, Error> + Send,
) -> Result<T, Error> {
    let Some((user, group)) = directory.and_then(other_owner) else {
        return work();
    };
    // It may reach a device through one of them.
    let groups = uzers::get_user_by_uid(user.as_raw()).and_then(|it| it.groups());
    let groups = Vec::from_iter(groups.iter().flatten().map(|it| Gid::from_raw(it.gid())));
    let work = || {
        set_thread_groups(&groups)
            .and_then(|()| set_thread_res_gid(group, group, group))
            .and_then(|()| set_thread_res_uid(user, user, user))
            .map_err(Error::host("act as the owner of the VM's directory"))?;
        work().map_err(|error| {
            let message = format_args!("{error} (done as user {}, who owns the VM)", user.as_raw());
            Error::new(error.kind(), message)
        })
    };
    beside("owner", work, || ())
}
