#!/bin/sh
set -e

# Even a purge keeps the VMs and their backups, and so the user who owns them.
if [ "$1" = purge ]; then
    rmdir /var/lib/stent /var/backups/stent 2>/dev/null || true
    rm -f /etc/systemd/system/*.wants/stent@*.service /etc/systemd/system/*.wants/stent-metrics.service \
        /etc/systemd/system/*.wants/stent-backup@*.timer
fi
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload || true
fi
