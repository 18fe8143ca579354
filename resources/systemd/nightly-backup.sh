#!/bin/sh
# Usage: nightly-backup share|take NAME [FLAG]...
#
# The steps of stent-backup@NAME.service.
set -eu
step=$1 name=$2
shift 2
folder=/var/backups/stent/$name

case $step in
share)
    [ "$(stat --format=%U "$folder" 2>/dev/null)" = stent ] || install -d -o stent -g stent -m 700 "$folder"
    # A running VM writes its own backup, and sees only the folder that was there when it started.
    pid=$(systemctl show --property=MainPID --value "stent@$name.service")
    seen=$(stat --format=%d:%i "/proc/$pid/root$folder" 2>/dev/null) || true
    if [ "$pid" != 0 ] && [ "$seen" != "$(stat --format=%d:%i "$folder")" ]; then
        systemctl bind --mkdir "stent@$name.service" "$folder"
    fi
    ;;
take)
    exec stent backup "/var/lib/stent/$name" "$folder/$(date --utc +%Y-%m-%dT%H%M%SZ)" \
        --base "$folder" "$@"
    ;;
*)
    echo "nightly-backup: no step is called $step; use share or take" >&2
    exit 2
    ;;
esac
