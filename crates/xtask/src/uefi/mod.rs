//! The Debian guest as UEFI firmware boots it, and the firmware to boot it with.

pub mod media;
pub mod virt_firmware;

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use self::media::Loaders;
use crate::debian::{self, Tree};
use crate::kernel::Kernel;
use crate::{cache, guest, initramfs, process};

/// The root file system may be on any of these too.
const MORE_BOOT_MODULES: &[&str] = &["ahci", "sr_mod", "isofs"];
/// Printing, self-tests and zeroing memory are what an emulated boot would spend its time on.
pub const CMDLINE: &str =
    "console=ttyS0 ro run=serve quiet panic=-1 cryptomgr.notests init_on_alloc=0";
/// The Debian releases whose OVMF is tested.
const SUITES: [&str; 2] = ["bookworm", "trixie"];

const INIT: &str = include_str!("../../../../resources/guest/initramfs-init.sh");
const MODULE: &str = include_str!("../../../../resources/guest/physical.c");
const BUILD_MODULE: &str = include_str!("../../../../resources/guest/build-physical.sh");
const ENROL_OWNER: &str = include_str!("../../../../resources/guest/enrol-owner.sh");

/// Builds the images unless they are cached, and returns the directory that holds them.
///
/// `disk.img` and `debian.iso` have the signed shim, GRUB and kernel, and `unsigned.img` lacks shim's
/// signature. `bookworm/` and `trixie/` have OVMF 2022.11 and 2025.02, each with a store that adds a
/// machine owner's key. The files are shared, so nothing may write to them.
pub fn build() -> Result<PathBuf> {
    let kernel = Kernel::stock()?;
    let packages = guest::packages()?;
    let modules = kernel.load_order(&[guest::BOOT_MODULES, MORE_BOOT_MODULES].concat())?;
    let initrd = initramfs::build("uefi-initramfs", &kernel, INIT, &modules)?;
    let (signed, unsigned) = (Loaders::signed()?, Loaders::unsigned()?);
    let owner = owners_module(&kernel)?;
    let firmware = firmware(&owner)?;

    // These stand for the steps below.
    let steps = (
        guest::build()?,
        include_str!("mod.rs"),
        include_str!("media.rs"),
    );
    let recipe = (&initrd, &signed, &owner, &firmware, steps);
    cache::entry("uefi", recipe, "building the UEFI images", |entry| {
        let (root, root_image) = (entry.join("root"), entry.join("root.img"));
        guest::assemble(&root, &packages, &kernel)?;
        fs::copy(owner.join("physical.ko"), root.join("physical.ko"))?;
        guest::make_ext4(&root, &root_image)?;

        let install = |loaders: &Loaders, label: &str| {
            let cmdline = format!("{CMDLINE} root=LABEL={label}");
            loaders.install(&root, &kernel.vmlinuz(), &initrd, &cmdline)
        };
        install(&signed, "root")?;
        media::gpt_disk(&entry.join("disk.img"), &root, Some(&root_image))?;
        install(&unsigned, "root")?;
        media::gpt_disk(&entry.join("unsigned.img"), &root, None)?;
        install(&signed, "CDROOT")?;
        media::iso(&entry.join("debian.iso"), &root, "CDROOT")?;
        fs::remove_dir_all(root)?;
        fs::remove_file(root_image)?;

        for suite in SUITES {
            symlink(firmware.join(suite), entry.join(suite))?;
        }
        Ok(symlink(&initrd, entry.join("initrd"))?)
    })
}

/// `physical.ko`, and the certificate `owner.pem` of the new key that signed it.
fn owners_module(kernel: &Kernel) -> Result<PathBuf> {
    let recipe = (kernel, MODULE, BUILD_MODULE);
    cache::entry("physical", recipe, "building a guest module", |entry| {
        debian::install(&["openssl"])?;
        fs::write(entry.join("physical.c"), MODULE)?;
        process::output(
            Command::new("openssl")
                .args(["req", "-x509", "-newkey", "rsa:2048", "-nodes"])
                .args(["-subj", "/CN=stent tests", "-days", "36500"])
                .args(["-keyout", "owner.key", "-out", "owner.pem"])
                .current_dir(entry),
        )?;
        kernel.run_script(BUILD_MODULE, entry)
    })
}

/// Each suite's OVMF files, and a store that has the owner's certificate beside Microsoft's.
fn firmware(owner: &Path) -> Result<PathBuf> {
    let trees = SUITES.map(|suite| Tree::unpack_from(suite, "ovmf-packages", "OVMF", &["ovmf"]));
    let trees = trees.into_iter().collect::<Result<Vec<_>>>()?;
    let editor = virt_firmware::tree()?;
    let recipe = (&trees, &editor, owner, ENROL_OWNER);
    cache::entry("ovmf", recipe, "enrolling a key in OVMF", |entry| {
        for (suite, tree) in SUITES.iter().zip(&trees) {
            process::run(
                Command::new("cp")
                    .arg("-a")
                    .args([tree.path("usr/share/OVMF"), entry.join(suite)]),
            )?;
        }
        fs::copy(owner.join("owner.pem"), entry.join("owner.pem"))?;
        editor.run_script(ENROL_OWNER, entry)
    })
}
