#!/bin/sh
# Runs in a lab. Takes steps, each a word and its argument, and goes on after one that fails.
set -u

complaints='BUG:|WARNING:|Oops|INFO: (task|rcu|trying)|DEBUG_LOCKS_WARN_ON|turning off the locking'
failed=0
fail() {
    echo "FAILED: $*"
    failed=1
}

# The other side's status is its judge, so a failure here is only reported.
selftest() {
    start=$(date +%s)
    timeout 900 "$1" >/tmp/selftest.log 2>&1
    status=$?
    echo "selftest ${1##*/} $status ($(($(date +%s) - start)) s)"
    [ $status = 0 ] || tail -n 12 /tmp/selftest.log | sed 's/^/    /'
}

check_the_log() {
    if dmesg | grep -E -A 40 "$complaints"; then
        fail "the kernel has complained"
    else
        echo "the kernel's log is silent"
    fi
}

# Silence means something only if lockdep is still on, and speaks when it has cause.
canary() {
    check_the_log
    grep -Eq 'debug_locks: +1' /proc/lockdep_stats || fail "lockdep has turned itself off"
    PATH=$PATH:/run/lab busybox insmod "$1"
    for complaint in 'sleeping function called from invalid context' 'suspicious RCU usage' \
        'possible circular locking dependency'; do
        dmesg | grep -E "$complaints" | grep "$complaint" || fail "the kernel did not report: $complaint"
    done
    exit $failed
}

while [ $# -gt 0 ]; do
    case $1 in
    selftest) selftest "$2" ;;
    shell) sh -c "$2" || fail "$2" ;;
    canary) canary "$2" ;;
    esac
    shift 2
done
check_the_log
exit $failed
