#!/bin/sh
set -e

if [ "$1" = configure ]; then
    systemd-sysusers stent.conf
    [ -e /var/lib/stent ] || install -d -o stent -g stent -m 700 /var/lib/stent
    [ -e /var/backups/stent ] || install -d /var/backups/stent
    # An upgrade restarts no VM: each takes the new stent at its next start.
    if [ -d /run/systemd/system ]; then
        systemctl daemon-reload || true
        /usr/lib/systemd/systemd-sysctl --prefix=fs.inotify || true
        deb-systemd-invoke try-restart stent-metrics.service || true
    fi
fi
