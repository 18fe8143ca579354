#!/bin/sh
# Starts an iSCSI target or an NFS server in the lab, and connects the hosts `a` and `b` to it. They
# last as long as the lab. `link HOST down` cuts an NFS client off, in its own namespace. Any other
# first word is a program of the tools' tree, which it runs.
#
#   /run/storage/LUN.img          what the target keeps a LUN in
#   /run/storage/HOST/LUN, LUN-2  a host's two paths to it
#   /run/storage/export           what the NFS server exports
#   /run/storage/HOST/nfs         a host's mount of that, and nolock a mount that keeps locks local
set -eu
[ -n "${STENT_LAB:-}" ] || { echo "this changes the kernel's settings, so it runs only in the lab" >&2; exit 1; }

top=/run/storage
tools=$STENT_STORAGE_TOOLS
export PATH=/usr/sbin:/usr/bin:/sbin:/bin DM_DISABLE_UDEV=1
luns="whole multipath parts handover"

tool() {
    chroot "$tools" "$@"
}

prepare() {
    modules=$tools/usr/lib/modules/$(uname -r)
    mkdir -p $top/a $top/b /run/lvm /run/lock/lvm "$modules" "$tools/var/lib/nfs" /var/target/pr
    mount --bind "$STENT_KERNEL_MODULES" "$modules"
    mount --make-rshared /proc
    mount --make-rshared /run
    for directory in dev proc run sys; do
        mkdir -p "$tools/$directory"
        mount --rbind /$directory "$tools/$directory"
    done
    printf '%s:x:%s:0::/:/bin/sh\n' root 0 _rpc 100 >"$tools/etc/passwd"
}

iscsi() {
    tool modprobe -a crc32c_generic sd_mod iscsi_tcp iscsi_target_mod target_core_file \
        dm_multipath dm_round_robin
    mount -t configfs configfs /sys/kernel/config
    name=iqn.2026-01.test.stent
    core=/sys/kernel/config/target/core/fileio_0
    target=/sys/kernel/config/target/iscsi/$name:array
    number=0
    for lun in $luns; do
        truncate -s 64M "$top/$lun.img"
        mkdir -p "$core/$lun"
        echo "fd_dev_name=$top/$lun.img,fd_dev_size=$((64 << 20))" >"$core/$lun/control"
        echo "5e1f$number" >"$core/$lun/wwn/vpd_unit_serial"
        echo 1 >"$core/$lun/enable"
        # LIO tells a host's paths apart only by their portal groups.
        for group in $target/tpgt_1 $target/tpgt_2; do
            mkdir -p "$group/lun/lun_$number" "$group/acls/$name:a/lun_$number" "$group/acls/$name:b/lun_$number"
            ln -s "$core/$lun" "$group/lun/lun_$number/store"
            for host in a b; do
                ln -s "$group/lun/lun_$number" "$group/acls/$name:$host/lun_$number/lun"
            done
        done
        number=$((number + 1))
    done
    for path in 1 2; do
        group=$target/tpgt_$path
        # open-iscsi makes one session to a portal, whatever the initiator's name.
        mkdir $group/np/127.0.0.$path:3260 $group/np/127.0.0.$((path + 2)):3260
        echo 0 >$group/attrib/authentication
        echo 1 >$group/enable
    done

    session=0
    for host in a b; do
        for path in 1 2; do
            session=$((session + 1))
            # A busy lab must not pass for a dead target.
            tool iscsistart -i $name:$host -t $name:array -g $path -a 127.0.0.$session \
                -P 'node.conn[0].timeo.noop_out_interval=0' -P 'node.conn[0].timeo.noop_out_timeout=0'
            number=0
            for lun in $luns; do
                until disk=$(ls /sys/class/iscsi_session/session$session/device/target*/*:$number/block 2>/dev/null) &&
                    [ -b "/dev/$disk" ]; do
                    sleep 0.1
                done
                [ $path = 1 ] || lun=$lun-$path
                ln -s "/dev/$disk" "$top/$host/$lun"
                number=$((number + 1))
            done
        done
    done
}

nfs() {
    tool modprobe -a nfsd nfsv4 nfsv3 veth
    mkdir -p $top/export
    mount -t tmpfs export $top/export
    mount -t nfsd nfsd /proc/fs/nfsd
    touch "$tools/var/lib/nfs/etab"
    mkdir -p /var/lib/nfs/v4recovery /run/rpcbind
    tool rpcbind </dev/null >/dev/null 2>&1
    tool exportfs -i -o rw,fsid=0,no_root_squash,no_subtree_check "192.0.2.0/24:$top/export"
    tool rpc.mountd </dev/null >/dev/null 2>&1
    echo 10 >/proc/fs/nfsd/nfsv4leasetime
    echo 10 >/proc/fs/nfsd/nfsv4gracetime
    echo tcp 2049 >/proc/fs/nfsd/portlist
    echo 4 >/proc/fs/nfsd/threads
    echo Y >/proc/fs/lockd/nlm_end_grace
    echo Y >/proc/fs/nfsd/v4_end_grace

    subnet=0
    for host in a b; do
        server=192.0.2.$((subnet + 1)) client=192.0.2.$((subnet + 2))
        ip netns add $host
        ip link add to-$host type veth peer name to-server netns $host
        ip address add $server/30 dev to-$host
        ip link set to-$host up
        ip -n $host address add $client/30 dev to-server
        ip -n $host link set to-server up
        # The server knows a client by its host's name.
        mkdir $top/$host/nfs $top/$host/nolock
        common=addr=$server,nosharecache
        nsenter --net=/run/netns/$host unshare --uts sh -ec "hostname $host
            mount -i -t nfs4 -o vers=4.2,clientaddr=$client,$common $server:/ $top/$host/nfs
            mount -i -t nfs -o vers=3,tcp,port=2049,nolock,$common $server:$top/export $top/$host/nolock"
        subnet=$((subnet + 4))
    done
}

case $1 in
    prepare | iscsi | nfs) "$1" ;;
    link) ip -n "$2" link set to-server "$3" ;;
    *) exec chroot "$tools" "$@" ;;
esac
