//! What a VM boots. Nothing is written to disk.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::process;

use rustix::fs::{MemfdFlags, memfd_create};
use stent_guests::BENCH_INIT;
use stent_host::names_in;

/// The console must carry only the program's lines and a panic, which must end the VM.
pub(crate) const LINUX_CMDLINE: &str = "console=ttyS0 loglevel=1 panic=-1 cryptomgr.notests";

const DIRECTORY: u32 = 0o040_755;
const PROGRAM: u32 = 0o100_755;
const CHARACTER_DEVICE: u32 = 0o020_600;
const CONSOLE: [u32; 2] = [5, 1];

/// A file in memory.
pub(crate) struct Image(pub File);

impl Image {
    pub fn new(bytes: &[u8]) -> io::Result<Self> {
        let mut file = File::from(memfd_create("stent-bench", MemfdFlags::CLOEXEC)?);
        file.write_all(bytes)?;
        Ok(Self(file))
    }

    /// A child process can open it too.
    pub fn path(&self) -> PathBuf {
        format!("/proc/{}/fd/{}", process::id(), self.0.as_raw_fd()).into()
    }
}

/// A cpio archive (Linux, `Documentation/driver-api/early-userspace/buffer-format.rst`).
pub(crate) fn initramfs() -> Vec<u8> {
    let mut archive = Vec::new();
    let files: [(&str, u32, [u32; 2], &[u8]); 4] = [
        ("dev", DIRECTORY, [0; 2], &[]),
        ("dev/console", CHARACTER_DEVICE, CONSOLE, &[]),
        ("init", PROGRAM, [0; 2], BENCH_INIT),
        ("TRAILER!!!", 0, [0; 2], &[]),
    ];
    for (inode, (name, mode, [major, minor], data)) in (1..).zip(files) {
        let (size, name_size) = (data.len() as u32, name.len() as u32 + 1);
        let fields = [
            inode, mode, 0, 0, 1, 0, size, 0, 0, major, minor, name_size, 0,
        ];
        let fields = fields.map(|field| format!("{field:08x}")).concat();
        for part in [format!("070701{fields}{name}\0").as_bytes(), data] {
            archive.extend(part);
            archive.resize(archive.len().next_multiple_of(4), 0);
        }
    }
    archive
}

/// The running kernel's file, or else another that can be read. The error says what to do.
pub(crate) fn host_kernel(release: &str) -> Result<PathBuf, String> {
    let mut others: Vec<_> = names_in("/boot")
        .filter(|it| it.starts_with("vmlinuz"))
        .collect();
    others.sort();
    let running = [
        format!("/boot/vmlinuz-{release}"),
        format!("/usr/lib/modules/{release}/vmlinuz"),
    ];
    let others = others
        .iter()
        .rev()
        .map(|name| Path::new("/boot").join(name));
    let mut candidates = running.into_iter().map(PathBuf::from).chain(others);
    let found = candidates.find(|path| File::open(path).is_ok());
    found.ok_or_else(|| "/boot has no kernel that you can read; name one with --kernel".into())
}
