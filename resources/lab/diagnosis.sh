#!/bin/sh
# In the patched Intel lab: `stent top` and `stent doctor` must show what the patches publish.
# Takes the stent to run.
set -eu

stent=$1
fail() {
    echo "diagnosis: $*" >&2
    exit 1
}
[ -n "${STENT_LAB:-}" ] || fail "this runs only in a lab"

# Starts a case of the benchmark that would run for long, and waits until its row in `top` ends in
# a pattern.
start() {
    "$stent" bench --no-qemu --boots 1 --samples 200000 --case "$1" >/dev/null &
    renice -n 19 -p $!
    for _ in $(seq 100); do
        table=$("$stent" top --once --interval 0.1)
        echo "$table" | grep -Eq " $2$" && echo "$table" && return
    done
    fail "top never showed '$2' for $1; its last table was: $table"
}

stop() {
    kill -KILL $!
    wait $! 2>/dev/null || true
}

some='[1-9][0-9.]*[kM]?'
start ipi-xapic "$some +$some +on"
stop

start windows-mix+no-apicv auto-eoi
# Listing the kernel's symbols, for a finding that is not wanted here, takes Bochs very long.
mount --bind /dev/null /proc/kallsyms
findings=$("$stent" doctor $!) || true
umount /proc/kallsyms
stop
for finding in 'warn +vm-apicv +KVM inhibits APICv: auto-eoi' 'ok +vm-fastpath +Of [1-9]' \
    'ok +kvm-patches +Loaded: kvm.stent_' 'ok +spec-ctrl +KVM reads SPEC_CTRL on exits only'; do
    echo "$findings" | grep -E "^$finding" || fail "doctor did not find '$finding': $findings"
done
