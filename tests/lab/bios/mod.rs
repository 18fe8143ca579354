//! Debian booted by Debian's SeaBIOS and GRUB, and both firmwares booted by dnsmasq.

mod disk;
mod network;

use std::env;
use std::path::{Path, PathBuf};

use stent_testkit::in_private_network;

use crate::uefi::side_by_side;
use crate::uefi::vm::Release;
use network::Server;

/// One of `disk.img`, `debian.iso`, `prompt.iso` and `tftp`, from `cargo xtask bios`. They must not
/// be changed.
pub fn image(name: &str) -> PathBuf {
    let directory = env::var_os("STENT_BIOS").expect("run this with `cargo xtask lab-test`");
    Path::new(&directory).join(name)
}

#[test]
#[ignore = "needs a KVM that can run a stock kernel; run `cargo xtask lab-test`"]
fn a_bios_guest_boots_travels_and_reboots() {
    side_by_side(disk::travels_and_reboots, disk::an_installer_gets_its_key);
}

#[test]
#[ignore = "needs a KVM that can run a stock kernel; run `cargo xtask lab-test`"]
fn both_firmwares_boot_from_dnsmasq_on_both_cards() {
    const MODELS: [&str; 2] = ["e1000e", "virtio"];
    in_private_network(|| {
        let server = Server::start();
        side_by_side(
            || MODELS.iter().for_each(|model| server.boots_a_bios(model)),
            || server.reorders_ovmf(Release::Of2025, MODELS),
        );
    });
}

/// `cargo xtask test` has no time for these.
mod long {
    use super::*;

    #[test]
    #[ignore = "slow; run `cargo xtask lab-test bios::long::`"]
    fn a_bios_boots_linux_from_virtio_scsi_and_from_cds() {
        side_by_side(
            || disk::boots_from("--disk", "disk.img", "readonly=on", "/0000:00:02.0/"),
            || {
                disk::boots_from("--cdrom", "debian.iso", "bus=sata", "/0000:00:1f.2/");
                disk::boots_from("--cdrom", "debian.iso", "bus=scsi", "/0000:00:02.0/");
            },
        );
    }

    #[test]
    #[ignore = "slow; run `cargo xtask lab-test bios::long::`"]
    fn secure_boot_checks_what_comes_from_the_network() {
        in_private_network(|| {
            let server = Server::start();
            side_by_side(
                || server.boots_only_what_is_signed(Release::Of2025, "e1000e"),
                || server.boots_only_what_is_signed(Release::Of2022, "virtio"),
            );
        });
    }
}
