#!/bin/sh
# Runs in the tree of GRUB's packages. Makes GRUB for a BIOS three times: for a disk, a CD and PXE.
set -eu

image() {
    grub-mkimage --directory /usr/lib/grub/i386-pc "$@" normal linux echo halt reboot sleep ls read
}

image --format i386-pc --output core.img --prefix '(,msdos1)/boot/grub' biosdisk part_msdos ext2
image --format i386-pc-eltorito --output eltorito.img --prefix /boot/grub biosdisk iso9660
image --format i386-pc-pxe --output tftp/grub.pxe --prefix '(tftp)/grub' pxe tftp
