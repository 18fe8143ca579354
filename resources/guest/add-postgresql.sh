#!/bin/sh
# Does what the maintainer scripts of PostgreSQL's packages would, inside the guest's tree.
set -eu

cp /usr/share/base-passwd/passwd.master /etc/passwd
cp /usr/share/base-passwd/group.master /etc/group
ln -s /usr/lib/postgresql/*/bin /usr/lib/stent/postgresql
# Only its JIT needs these, and they would fill the disk.
rm -rf /usr/lib/*/libLLVM* /usr/lib/*/libz3* /usr/lib/postgresql/*/lib/bitcode
