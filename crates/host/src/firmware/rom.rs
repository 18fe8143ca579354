//! SeaBIOS, and the ROMs of PCI devices, from the distribution's packages.

use std::path::{Path, PathBuf};

use super::{FirmwareError, read_file};

/// Debian's, Fedora's, and then QEMU's own, which SUSE, Arch and Red Hat use.
const DIRECTORIES: [&str; 6] = [
    "/usr/share/seabios",
    "/usr/lib/ipxe/qemu",
    "/usr/share/seavgabios",
    "/usr/share/ipxe/qemu",
    "/usr/share/qemu",
    "/usr/share/qemu-kvm",
];
const OPTION_ROM_SIGNATURE: [u8; 2] = [0x55, 0xAA];
/// The processor starts this far before the end of a BIOS, at a far jump.
const RESET_VECTOR: usize = 16;
const FAR_JUMP: u8 = 0xEA;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rom {
    Bios,
    Vga,
    /// iPXE, as a PXE stack for a BIOS and a driver for UEFI.
    VirtioNet,
    E1000e,
}

pub struct RomImage {
    pub path: PathBuf,
    /// Padded to a size that is the same on every host, so that a guest can bring its own.
    pub bytes: Vec<u8>,
}

impl Rom {
    pub fn read(self) -> Result<RomImage, FirmwareError> {
        self.read_from(&DIRECTORIES.map(Path::new))
    }

    /// Takes it from the first directory that has it.
    pub fn read_from(self, directories: &[&Path]) -> Result<RomImage, FirmwareError> {
        let (file, size, package, purpose) = match self {
            Self::Bios => ("bios-256k.bin", 256 << 10, "seabios", "a BIOS"),
            Self::Vga => ("vgabios-stdvga.bin", 64 << 10, "seabios", "a BIOS's screen"),
            Self::VirtioNet => ("efi-virtio.rom", 512 << 10, "ipxe-qemu", "network boot"),
            Self::E1000e => ("efi-e1000e.rom", 512 << 10, "ipxe-qemu", "network boot"),
        };
        let mut paths = directories.iter().map(|directory| directory.join(file));
        let path = paths.find(|path| path.exists());
        let path = path.ok_or(FirmwareError::NoRom {
            file,
            package,
            purpose,
        })?;
        let mut bytes = read_file(&path)?;
        let is_whole = match self {
            Self::Bios => bytes.len() == size && bytes[size - RESET_VECTOR] == FAR_JUMP,
            _ => bytes.len() <= size && has_first_image(&bytes),
        };
        if !is_whole {
            return Err(FirmwareError::BadRom { path, package });
        }
        bytes.resize(size, 0);
        Ok(RomImage { path, bytes })
    }
}

/// An option ROM's third byte is the length of its first image, in sectors.
fn has_first_image(rom: &[u8]) -> bool {
    let sectors = rom
        .strip_prefix(&OPTION_ROM_SIGNATURE)
        .and_then(<[u8]>::first);
    sectors.is_some_and(|&sectors| usize::from(sectors) * 512 <= rom.len())
}
