//! The tests that need to see within an image: its host writes, and its routes. The files are in
//! memory, where a sync costs nothing.

mod crashes;
mod parts;
mod routes;
mod spy;

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::{self, Command};

use rustix::fs::{MemfdFlags, SeekFrom, memfd_create, seek};
use stent_testkit::{output, require_program};
use tempfile::TempDir;

use crate::{Format, Image, OpenOptions};
pub(crate) use spy::Spy;

/// Marsaglia's xorshift64.
struct Random(u64);

impl Random {
    fn new(seed: u64) -> Self {
        Self((seed + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15))
    }

    fn below(&mut self, limit: u64) -> u64 {
        self.0 ^= self.0 << 13;
        self.0 ^= self.0 >> 7;
        self.0 ^= self.0 << 17;
        (self.0 >> 16) % limit
    }
}

/// An image that QEMU's tools made, in a directory with whatever else it needs.
struct Specimen {
    directory: TempDir,
    format: Format,
}

impl Specimen {
    /// `script` makes the file `image`.
    fn new(format: Format, script: &str) -> Option<Self> {
        require_program("qemu-img", "qemu-utils")?;
        let directory = TempDir::new().unwrap();
        output(
            Command::new("sh")
                .args(["-ec", script])
                .current_dir(&directory),
        );
        Some(Self { directory, format })
    }

    fn copy(&self) -> Copy {
        let from = File::open(self.directory.path().join("image")).unwrap();
        let file = File::from(memfd_create("image", MemfdFlags::CLOEXEC).unwrap());
        file.set_len(from.metadata().unwrap().len()).unwrap();
        let mut end = 0;
        while let Ok(start) = seek(&from, SeekFrom::Data(end)) {
            end = seek(&from, SeekFrom::Hole(start)).unwrap();
            let mut bytes = vec![0; (end - start) as usize];
            from.read_exact_at(&mut bytes, start).unwrap();
            for (offset, page) in (start..).step_by(4096).zip(bytes.chunks(4096)) {
                if !crate::host::is_zero(page) {
                    file.write_all_at(page, offset).unwrap();
                }
            }
        }
        let path = format!("/proc/{}/fd/{}", process::id(), file.as_raw_fd()).into();
        Copy {
            file,
            path,
            format: self.format,
        }
    }
}

struct Copy {
    file: File,
    path: PathBuf,
    format: Format,
}

impl Copy {
    fn open(&self, read_only: bool) -> Result<Image, crate::OpenError> {
        let options = OpenOptions {
            read_only,
            format: Some(self.format),
            backing: true,
            ..OpenOptions::default()
        };
        Image::open(&self.path, &options)
    }

    /// Runs `qemu-img check`, which VHD lacks, and returns its status and its report.
    fn check(&self, flags: &[&str]) -> (i32, String) {
        if self.format == Format::Vhd {
            return (0, String::new());
        }
        let mut command = Command::new("qemu-img");
        command.args(["check", "-f", self.format.key()]).args(flags);
        let output = command.arg::<&Path>(&self.path).output().unwrap();
        let report = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into();
        (output.status.code().unwrap(), report)
    }
}
