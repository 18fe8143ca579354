//! The Debian guest as a BIOS boots it, through Debian's GRUB, and what both firmwares boot by TFTP.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::debian::{self, Tree};
use crate::kernel::Kernel;
use crate::uefi::{self, media};
use crate::{cache, guest, process};

const PACKAGES: &[&str] = &["grub-pc-bin", "coreutils", "dash"];
const MAKE_GRUB: &str = include_str!("../../../resources/guest/make-grub.sh");
const PROMPT: &str = "echo Press-any-key\nread\necho Key-taken now\nsleep 999\n";
const SECTOR: u64 = 512;
/// The boot sector's code ends here, before the disk's signature and its partitions.
const BOOT_CODE_LENGTH: usize = 440;

/// Builds the images unless they are cached, and returns the directory that holds them.
///
/// `disk.img` has an MBR, and `debian.iso` an El Torito image. `prompt.iso` only waits for a key.
/// `tftp/` has GRUB for PXE as `grub.pxe`, and the signed and the unsigned shim with GRUB for UEFI. The
/// files are shared, so nothing may write to them.
pub fn build() -> Result<PathBuf> {
    let (kernel, packages, uefi) = (Kernel::stock()?, guest::packages()?, uefi::build()?);
    let grub = Tree::unpack("grub-packages", "GRUB for a BIOS", PACKAGES)?;
    let recipe = (&uefi, &grub, MAKE_GRUB, include_str!("bios.rs"));
    cache::entry("bios", recipe, "building the BIOS images", |entry| {
        debian::install(media::TOOLS)?;
        let root = entry.join("root");
        guest::assemble(&root, &packages, &kernel)?;
        fs::copy(kernel.vmlinuz(), root.join("vmlinuz"))?;
        fs::copy(uefi.join("initrd"), root.join("initrd"))?;
        fs::create_dir_all(root.join("boot/grub"))?;
        fs::create_dir(entry.join("tftp"))?;
        grub.run_script(MAKE_GRUB, entry)?;

        write_script(&root, "root")?;
        disk(entry, &root, &grub)?;
        write_script(&root, "CDROOT")?;
        iso(entry, &root, "debian.iso")?;
        fs::remove_dir_all(&root)?;

        fs::create_dir_all(root.join("boot/grub"))?;
        fs::write(root.join("boot/grub/grub.cfg"), PROMPT)?;
        iso(entry, &root, "prompt.iso")?;
        fs::remove_dir_all(root)?;
        fs::remove_file(entry.join("eltorito.img"))?;
        media::link_network_loaders(&entry.join("tftp"))
    })
}

/// It has no menu, which an emulated VGA is slow to draw.
fn write_script(root: &Path, label: &str) -> Result<()> {
    let cmdline = format!("{} root=LABEL={label}", uefi::CMDLINE);
    let script =
        format!("linux /vmlinuz {cmdline}\necho Loading the initrd\ninitrd /initrd\nboot\n");
    Ok(fs::write(root.join("boot/grub/grub.cfg"), script)?)
}

/// As `grub-install` leaves it: GRUB's core follows the boot sector, which looks there by default.
fn disk(entry: &Path, root: &Path, grub: &Tree) -> Result<()> {
    let (image, partition) = (entry.join("disk.img"), entry.join("root.img"));
    guest::make_ext4(root, &partition)?;
    media::partitioned_disk(&image, "dos", &[("linux, bootable", &partition)])?;
    let boot_sector = fs::read(grub.path("usr/lib/grub/i386-pc/boot.img"))?;
    let disk = File::options().write(true).open(image)?;
    disk.write_all_at(&boot_sector[..BOOT_CODE_LENGTH], 0)?;
    disk.write_all_at(&fs::read(entry.join("core.img"))?, SECTOR)?;
    fs::remove_file(entry.join("core.img"))?;
    Ok(fs::remove_file(partition)?)
}

fn iso(entry: &Path, root: &Path, name: &str) -> Result<()> {
    fs::copy(entry.join("eltorito.img"), root.join("eltorito.img"))?;
    process::output(
        Command::new("xorriso")
            .args(["-as", "mkisofs", "-quiet", "-r", "-V", "CDROOT"])
            .args(["-b", "eltorito.img", "-no-emul-boot", "-boot-info-table"])
            .args(["-boot-load-size", "4", "-o"])
            .args([&entry.join(name), root]),
    )
    .map(drop)
}
