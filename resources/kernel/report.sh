#!/bin/sh
# SPDX-License-Identifier: GPL-2.0
# Measures this host's exits, and what the patches do to them if they are loaded.
set -eu

usage() {
    cat <<END
Usage: $0 DIRECTORY [OPTION OF stent bench]...

Writes to a new DIRECTORY what stent doctor finds and what stent bench measures. If KVM has
stent's patches it measures twice, with all of them off and on, and compares the two. That takes
root and affects every VM on the host. Each parameter gets its value back afterwards.

STENT names the program, if it is not the stent on PATH.
END
}

fail() {
    printf 'report.sh: error: %s\n' "$*" >&2
    exit 1
}

case ${1:-} in
-h | --help) usage && exit ;;
'' | -*) usage >&2 && exit 2 ;;
esac
report=$1
shift
: "${STENT:=stent}"
command -v "$STENT" >/dev/null || fail "there is no $STENT; put it on PATH, or name it in STENT"
[ -z "$(ls -A "$report" 2>/dev/null)" ] || fail "$report is not empty; name a new directory"

# Lines of FILE:VALUE.
parameters=$(grep -sH . /sys/module/kvm*/parameters/stent_* || true)
for parameter in $parameters; do
    [ -w "${parameter%:*}" ] || fail "switching the patches off and on takes root"
done
restore() {
    for parameter in $parameters; do
        echo "${parameter#*:}" >"${parameter%:*}"
    done
}
trap restore EXIT
trap 'exit 1' HUP INT TERM

# Takes a name for the files, and then options. A case that fails is in the report, and in the status.
status=0
measure() {
    name=$report/$1
    shift
    "$STENT" bench --json "$@" >"$name.json" || status=$?
    [ -s "$name.json" ] || { rm "$name.json" && exit "$status"; }
    "$STENT" bench show "$name.json" --plot "$name.svg" >"$name.txt"
}

mkdir -p "$report"
if [ -z "$parameters" ]; then
    echo "This KVM has none of stent's patches, so there is one run." >&2
    measure stock "$@"
    cat "$report/stock.txt"
else
    echo "Measuring with the patches on, then off." >&2
    measure on "$@"
    for parameter in $parameters; do
        echo 0 >"${parameter%:*}"
    done
    measure off "$@"
    restore
    "$STENT" bench compare "$report/off.json" "$report/on.json" --plot "$report/compare.svg" \
        >"$report/compare.txt"
    cat "$report/compare.txt"
fi
"$STENT" doctor >"$report/doctor.txt" || true # its findings say why
echo "The report is in $report." >&2
exit "$status"
