#!/bin/sh
# Usage: host.sh LUGGAGE CHECKOUT
#
# Boots systemd on a throwaway copy of this machine's root, in namespaces of its own, and runs
# LUGGAGE/check.sh there. The copy lacks the checkout. It takes root.
#
# This machine's root may have any name, so what the check adds goes in the copy's own /run, with
# LUGGAGE as /run/luggage.
set -eu
luggage=$1 checkout=$2

# The second half, as process 1 of the new namespaces.
if [ "${3:-}" = inside ]; then
    layers=$luggage/layers root=$luggage/layers/root
    mount -t tmpfs -o mode=755 none "$layers"
    mkdir "$layers/upper" "$layers/work" "$root"
    mount -t overlay -o "lowerdir=/,upperdir=$layers/upper,workdir=$layers/work" none "$root"
    cd "$root"
    mount -t tmpfs none tmp
    mount -t tmpfs -o mode=755 none run
    mkdir run/luggage run/old-root
    mount --bind -o ro "$luggage" run/luggage
    [ ! -d "./$checkout" ] || mount -t tmpfs none "./$checkout"
    mount -t proc none proc
    mount --bind -o ro proc/sys proc/sys
    mount -t sysfs -o ro none sys
    mount -t cgroup2 none sys/fs/cgroup
    mount -t tmpfs -o mode=755 none dev
    mkdir dev/net dev/shm dev/pts
    for device in null zero full random urandom tty kvm net/tun; do
        cp -a "/dev/$device" "dev/$device"
    done
    mount -t devpts -o newinstance,ptmxmode=666 none dev/pts
    ln -s pts/ptmx dev/ptmx
    pivot_root . run/old-root
    umount --lazy /run/old-root
    # As systemd has it on a real host. No mount here has a peer outside.
    mount --make-rshared /
    cd /

    # None of this machine's own services may start, and there is no journal.
    for units in /etc/systemd/system /usr/lib/systemd/system/*.wants; do
        mount -t tmpfs -o mode=755 none "$units"
    done
    mount -t tmpfs none /usr/lib/systemd/system-generators
    mkdir /etc/systemd/system/service.d
    printf '[Service]\nStandardError=append:/run/services.log\n' >/etc/systemd/system/service.d/log.conf
    ln -s /dev/null /etc/systemd/system/systemd-journald.socket
    ln -s /dev/null /etc/systemd/system/systemd-journald.service
    exec setpriv --bounding-set=-sys_module,-sys_time,-sys_rawio \
        env -i container=other /usr/lib/systemd/systemd --unit=basic.target --log-target=null
fi

hierarchy=$(findmnt --noheadings --first-only --types cgroup2 --output TARGET) ||
    { echo 'systemd needs cgroup2, which is not mounted' >&2 && exit 1; }
group=$hierarchy$(sed -n 's/^0:://p' /proc/self/cgroup)/stent-check-$$
mkdir "$group"
clean_up() {
    # unshare takes process 1 with it, and that takes the rest.
    kill -s KILL "$unshare" 2>/dev/null || true
    until grep -q 'populated 0' "$group/cgroup.events"; do
        sleep 0.1
    done
    find "$group" -depth -type d -delete
}
# shellcheck disable=SC2016 # the inner shell expands these
sh -c 'echo $$ >"$0/cgroup.procs" && exec "$@"' "$group" \
    unshare --mount --pid --net --ipc --uts --cgroup --kill-child \
    sh "$0" "$luggage" "$checkout" inside </dev/null &
unshare=$!
trap clean_up EXIT
trap 'exit 1' HUP INT TERM

tries=600
until init=$(pgrep --parent "$unshare") && [ -S "/proc/$init/root/run/systemd/private" ] &&
    [ "$(cat "/proc/$init/comm")" = systemd ]; do
    if ! kill -s 0 "$unshare" 2>/dev/null || [ $((tries -= 1)) -eq 0 ]; then
        echo 'systemd did not start' >&2
        exit 1
    fi
    sleep 0.1
done
nsenter --all --target "$init" env -i PATH=/usr/sbin:/usr/bin LANG=C.UTF-8 \
    timeout 600 sh /run/luggage/check.sh </dev/null
