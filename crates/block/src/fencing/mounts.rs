//! Shared file systems that are mounted so that their locks stay on this host.

use std::fs;
use std::path::Path;

use super::FencingError;

const SHARED: [&str; 11] = [
    "nfs",
    "nfs4",
    "cifs",
    "smb3",
    "gfs2",
    "ocfs2",
    "lustre",
    "ceph",
    "fuse.ceph-fuse",
    "fuse.glusterfs",
    "fuse.sshfs",
];
/// NFS has three, and then come those of SMB, GFS2 and Lustre.
const LOCAL_LOCKS: [&str; 6] = [
    "nolock",
    "local_lock=all",
    "local_lock=posix",
    "nobrl",
    "localflocks",
    "localflock",
];

/// A line of `mountinfo` (`proc_pid_mountinfo(5)`).
struct Mount<'a> {
    device: &'a str,
    point: &'a str,
    file_system: &'a str,
    options: Vec<&'a str>,
}

fn parse(table: &str) -> impl Iterator<Item = Mount<'_>> {
    table.lines().filter_map(|line| {
        let (mount, superblock) = line.split_once(" - ")?;
        let (mut mount, mut superblock) = (mount.split(' '), superblock.split(' '));
        Some(Mount {
            device: mount.nth(2)?,
            point: mount.nth(1)?,
            file_system: superblock.next()?,
            options: superblock.nth(1)?.split(',').collect(),
        })
    })
}

fn table() -> String {
    let bytes = fs::read("/proc/thread-self/mountinfo").unwrap_or_default();
    String::from_utf8_lossy(&bytes).into()
}

/// `device` is a file's `st_dev`.
pub(super) fn check_locks(device: u64) -> Result<(), FencingError> {
    let device = format!(
        "{}:{}",
        rustix::fs::major(device),
        rustix::fs::minor(device)
    );
    local_locks(&table(), &device).map_or(Ok(()), |what| Err(FencingError::LocalLocks(what)))
}

pub(super) fn local_locks(table: &str, device: &str) -> Option<String> {
    let mount = parse(table).find(|mount| mount.device == device)?;
    let (name, has) = (mount.file_system, |option| mount.options.contains(&option));
    // These two say that the file system is for one host.
    if !SHARED.contains(&name)
        || has("heartbeat=none") && !has("cluster_stack=pcmk")
        || has("lockproto=lock_nolock")
    {
        return None;
    }
    match LOCAL_LOCKS.into_iter().find(|option| has(option)) {
        Some(option) => Some(format!("{name} with `{option}`")),
        None if name == "fuse.sshfs" => Some(name.into()),
        None if name == "ocfs2" && !has("cluster_stack=pcmk") => Some("ocfs2 on o2cb".into()),
        None => None,
    }
}

/// For a file that can't be opened, so that only its path can tell.
pub(super) fn is_on_shared_storage(path: &Path) -> bool {
    let table = table();
    let holds = |mount: &Mount| path.starts_with(mount.point.replace("\\040", " "));
    let mount = parse(&table).filter(holds).max_by_key(|it| it.point.len());
    mount.is_some_and(|mount| SHARED.contains(&mount.file_system))
}
