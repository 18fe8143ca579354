//! Finding the boot loader on an EFI system partition.

use std::io::{self, Read, Seek, SeekFrom, Write};

use fatfs::{FileSystem, FsOptions};

/// A shim comes first, as only it starts under Secure Boot.
const LOADERS: [&str; 4] = [
    "shimx64.efi",
    "shim.efi",
    "grubx64.efi",
    "systemd-bootx64.efi",
];
const DEFAULT: &str = "BOOT/BOOTX64.EFI";
const WINDOWS: &str = "Microsoft/Boot/bootmgfw.efi";
const MAX_VENDORS: usize = 64;
/// A damaged file system's chains may be circles.
const MAX_READS: u32 = 1 << 17;

/// The loader's path, such as `\EFI\debian\shimx64.efi`.
pub fn find_loader(partition: impl Read + Seek) -> Option<String> {
    let volume = open(partition)?;
    let efi = volume.root_dir().open_dir("EFI").ok()?;
    let vendors = efi.iter().map_while(Result::ok).take(MAX_VENDORS);
    let vendors = vendors.filter(|it| it.is_dir()).map(|it| it.file_name());
    let is_vendor = |name: &String| !name.starts_with('.') && !name.eq_ignore_ascii_case("BOOT");
    let vendors = Vec::from_iter(vendors.filter(is_vendor));
    let paths = LOADERS
        .iter()
        .flat_map(|file| vendors.iter().map(move |it| format!("{it}/{file}")));
    let mut paths = [DEFAULT.into()]
        .into_iter()
        .chain(paths)
        .chain([WINDOWS.into()]);
    let path = paths.find(|it| efi.open_file(it).is_ok())?;
    Some(format!("/EFI/{path}").replace('/', "\\"))
}

/// Whether it has what x64 firmware starts when no variable names a loader, if it is FAT at all.
pub fn has_default_loader(partition: impl Read + Seek) -> Option<bool> {
    let volume = open(partition)?;
    let found = volume
        .root_dir()
        .open_file(&format!("EFI/{DEFAULT}"))
        .is_ok();
    Some(found)
}

fn open<T: Read + Seek>(partition: T) -> Option<FileSystem<Bounded<T>>> {
    FileSystem::new(Bounded(partition, MAX_READS), FsOptions::new()).ok()
}

/// It reads only so often, and never writes.
struct Bounded<T>(T, u32);

impl<T: Read> Read for Bounded<T> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.1 = self.1.checked_sub(1).ok_or(io::ErrorKind::InvalidData)?;
        self.0.read(buffer)
    }
}

impl<T: Seek> Seek for Bounded<T> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.0.seek(to)
    }
}

impl<T> Write for Bounded<T> {
    fn write(&mut self, _: &[u8]) -> io::Result<usize> {
        Err(io::ErrorKind::ReadOnlyFilesystem.into())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
