#!/bin/sh
set -e

# Without its unit, a VM would later be stopped without time for its guest to shut down.
if [ "$1" = remove ] && [ -d /run/systemd/system ]; then
    deb-systemd-invoke stop 'stent-backup@*' 'stent@*.service' stent-metrics.service || true
fi
