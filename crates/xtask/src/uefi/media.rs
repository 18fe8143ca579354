//! Disks and CDs that UEFI firmware boots through Debian's shim and GRUB.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::debian::{self, Tree};
use crate::process;

/// What it takes to make the media.
pub const TOOLS: &[&str] = &["fdisk", "mtools", "xorriso"];

const MIB: u64 = 1 << 20;
/// Holds shim, GRUB, a kernel and a small initrd.
const SYSTEM_PARTITION_MIB: u64 = 48;
/// Holds shim and GRUB.
const EL_TORITO_MIB: u64 = 8;

/// The first two programs that boot.
#[derive(Hash)]
pub struct Loaders {
    shim: PathBuf,
    grub: PathBuf,
}

impl Loaders {
    /// As Microsoft and Debian signed them.
    pub fn signed() -> Result<Self> {
        Self::with_shim("shimx64.efi.signed")
    }

    /// The same, less Microsoft's signature on shim.
    pub fn unsigned() -> Result<Self> {
        Self::with_shim("shimx64.efi")
    }

    fn with_shim(name: &str) -> Result<Self> {
        let packages = ["shim-signed", "shim-unsigned", "grub-efi-amd64-signed"];
        let tree = Tree::unpack("loader-packages", "shim and GRUB", &packages)?;
        Ok(Self {
            shim: tree.path("usr/lib/shim").join(name),
            grub: tree.path("usr/lib/grub/x86_64-efi-signed/grubx64.efi.signed"),
        })
    }

    /// Puts into `directory` the loaders, a kernel, its initrd, and a script that boots them.
    pub fn install(
        &self,
        directory: &Path,
        kernel: &Path,
        initrd: &Path,
        cmdline: &str,
    ) -> Result<()> {
        fs::create_dir_all(directory.join("EFI/BOOT"))?;
        fs::create_dir_all(directory.join("EFI/debian"))?;
        fs::copy(&self.shim, directory.join("EFI/BOOT/BOOTX64.EFI"))?;
        fs::copy(&self.grub, directory.join("EFI/BOOT/grubx64.efi"))?;
        fs::copy(kernel, directory.join("vmlinuz"))?;
        fs::copy(initrd, directory.join("initrd"))?;
        let script = format!("linux /vmlinuz {cmdline}\ninitrd /initrd\nboot\n");
        Ok(fs::write(directory.join("EFI/debian/grub.cfg"), script)?)
    }
}

/// Makes a GPT disk. Its EFI system partition holds what [`Loaders::install`] put in `boot`, and its
/// second partition, if any, is a copy of the file system image `root`.
pub fn gpt_disk(image: &Path, boot: &Path, root: Option<&Path>) -> Result<()> {
    debian::install(TOOLS)?;
    let system = image.with_extension("fat");
    let files = ["EFI", "vmlinuz", "initrd"].map(|name| boot.join(name));
    fat(&system, SYSTEM_PARTITION_MIB, &files)?;
    let partitions = [("uefi", Some(system.as_path())), ("linux", root)];
    let partitions = partitions
        .into_iter()
        .filter_map(|(kind, it)| Some((kind, it?)));
    partitioned_disk(image, "gpt", &Vec::from_iter(partitions))?;
    Ok(fs::remove_file(system)?)
}

/// Makes a disk from each partition's type and contents. The label and the types are sfdisk's.
pub fn partitioned_disk(image: &Path, label: &str, partitions: &[(&str, &Path)]) -> Result<()> {
    let mut table = format!("label: {label}\n");
    let mut start = 1;
    for (kind, contents) in partitions {
        let size = fs::metadata(contents)?.len().div_ceil(MIB);
        table += &format!("start={start}MiB, size={size}MiB, type={kind}\n");
        process::output(
            Command::new("dd")
                .args(["bs=1M", "conv=sparse,notrunc", &format!("seek={start}")])
                .arg(format!("if={}", contents.display()))
                .arg(format!("of={}", image.display())),
        )?;
        start += size;
    }
    // The last MiB is for the second copy of the table.
    let disk = File::options().write(true).open(image)?;
    disk.set_len((start + 1) * MIB)?;
    process::output(
        process::system("sh")
            .args(["-c", r#"printf %s "$1" | sfdisk "$2""#, "sh", &table])
            .arg(image),
    )
    .map(drop)
}

/// Gives a TFTP server's directory `signed.efi` and `unsigned.efi`, which are shim, and the GRUB that
/// they load. That reads `grub/grub.cfg` there.
pub fn link_network_loaders(directory: &Path) -> Result<()> {
    let (signed, unsigned) = (Loaders::signed()?, Loaders::unsigned()?);
    let grub = signed.grub.with_file_name("grubnetx64.efi.signed");
    symlink(signed.shim, directory.join("signed.efi"))?;
    symlink(unsigned.shim, directory.join("unsigned.efi"))?;
    Ok(symlink(grub, directory.join("grubx64.efi"))?)
}

/// Makes a bootable ISO of `tree`, in which [`Loaders::install`] has put its files.
pub fn iso(image: &Path, tree: &Path, label: &str) -> Result<()> {
    debian::install(TOOLS)?;
    // Firmware reads only this FAT image. GRUB then reads the ISO's own file system.
    let el_torito = tree.join("efi.img");
    fat(&el_torito, EL_TORITO_MIB, &[tree.join("EFI")])?;
    process::output(
        Command::new("xorriso")
            .args(["-as", "mkisofs", "-quiet", "-r", "-V", label])
            .args(["-e", "efi.img", "-no-emul-boot", "-o"])
            .args([image, tree]),
    )?;
    Ok(fs::remove_file(el_torito)?)
}

fn fat(image: &Path, mib: u64, files: &[PathBuf]) -> Result<()> {
    File::create(image)?.set_len(mib * MIB)?;
    let mtools = |program| {
        let mut command = Command::new(program);
        command.arg("-i").arg(image);
        command
    };
    process::output(mtools("mformat").arg("::"))?;
    process::output(mtools("mcopy").arg("-s").args(files).arg("::")).map(drop)
}
