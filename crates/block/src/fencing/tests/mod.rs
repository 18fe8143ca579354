mod reservation;
mod topology;

use super::mounts::local_locks;

#[test]
fn a_shared_mount_is_known_by_its_options_to_keep_its_locks() {
    for (superblock, expected) in [
        ("nfs4 nas:/vms rw,vers=4.2,local_lock=none", None),
        ("nfs nas:/vms rw,vers=3,local_lock=flock", None),
        (
            "nfs nas:/vms rw,nolock,local_lock=all",
            Some("nfs with `nolock`"),
        ),
        (
            "nfs nas:/vms rw,local_lock=posix",
            Some("nfs with `local_lock=posix`"),
        ),
        ("cifs //nas/vms rw,nobrl", Some("cifs with `nobrl`")),
        (
            "gfs2 /dev/dm-1 rw,localflocks",
            Some("gfs2 with `localflocks`"),
        ),
        ("gfs2 /dev/dm-1 rw,lockproto=lock_nolock,localflocks", None),
        ("ocfs2 /dev/sdb rw,heartbeat=local", Some("ocfs2 on o2cb")),
        ("ocfs2 /dev/sdb rw,heartbeat=none,cluster_stack=pcmk", None),
        ("ocfs2 /dev/sdb rw,heartbeat=none", None),
        ("fuse.sshfs nas:/vms rw", Some("fuse.sshfs")),
        ("ext4 /dev/sda1 rw,nolock", None),
    ] {
        let table = format!(
            "1 0 0:6 / /other rw - nfs nas:/ rw,nolock\ncut\n\
             60 34 0:61 / /srv/my\\040vms rw shared:5 - {superblock}\n"
        );
        assert_eq!(local_locks(&table, "0:61").as_deref(), expected);
    }
}
