#!/bin/sh
# Does what the maintainer scripts of cloud-init and its dependencies would, inside the guest's tree.
set -eu

cp /usr/share/base-passwd/passwd.master /etc/passwd
cp /usr/share/base-passwd/group.master /etc/group
pwconv
grpconv
mkdir -p /home /etc/ssh /etc/ssl/certs
# Python's requests loads these at once, and one is quicker than all.
set -- /usr/share/ca-certificates/mozilla/*
cp "$1" /etc/ssl/certs/ca-certificates.crt
# An emulated guest would take minutes over this.
python3 -m compileall -q /usr/lib/python3*

# The test's guest must ask no metadata server.
cat >/etc/cloud/cloud.cfg.d/90-lab.cfg <<END
datasource_list: [NoCloud]
network: {config: disabled}
ssh_genkeytypes: [ed25519]
growpart: {mode: "off"}
resize_rootfs: false
END
