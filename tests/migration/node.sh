#!/bin/sh
# One Pacemaker node, as process 1 of its own namespaces. It takes its number, and runs in the
# directory that the test has filled.
set -eu
number=$1

# The mounts below must never reach the machine's own namespace.
[ $$ = 1 ]
hostname "node$number"
for directory in /run /dev/shm /var/log /var/lib/corosync /var/lib/pacemaker /etc/corosync \
    /usr/lib/ocf/resource.d; do
    mount -t tmpfs tmpfs "$directory"
done
# A Pacemaker that panics writes here, which would reset the whole machine.
[ ! -e /proc/sysrq-trigger ] || mount --bind /dev/null /proc/sysrq-trigger
mount --bind hosts /etc/hosts
cp corosync.conf /etc/corosync
install -D agent /usr/lib/ocf/resource.d/stent/vm
install -d -o hacluster -g haclient /var/lib/pacemaker/cib /var/lib/pacemaker/pengine /var/log/pacemaker
install -o hacluster -g haclient -m 600 cib.xml /var/lib/pacemaker/cib
# Both nodes can reach one control socket here, so their processes must not share an id.
echo $((number * 10000)) >/proc/sys/kernel/ns_last_pid

echo ready
until ip link set "veth$number" up 2>/dev/null; do sleep 0.1; done
ip link set lo up
ip address add "192.0.2.$number/24" dev "veth$number"

corosync -f &
until corosync-cfgtool -s >/dev/null 2>&1; do sleep 0.1; done
PCMK_logfile=$PWD/logs/pacemaker$number PCMK_logfacility=none pacemakerd &
wait
