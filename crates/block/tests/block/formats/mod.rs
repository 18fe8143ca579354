//! qcow2, VHDX, VHD and VMDK, with QEMU's tools and libvhdi as judges.

mod chains;
mod damage;
mod field;
mod foreign;
mod handover;
mod hyperv;
mod stamps;
mod streams;
mod twin;
mod vast;

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Command;

use stent_block::{Image, OpenOptions};
use stent_testkit::{output, require_program};

use crate::{Scratch, WRITABLE};

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;
const TRUSTING: OpenOptions = OpenOptions {
    backing: true,
    ..WRITABLE
};

/// A [`Scratch`] in which a script has run, or a return from the test if QEMU's tools are missing.
macro_rules! scratch {
    ($($script:tt)*) => {
        match $crate::Scratch::after(&format!($($script)*)) {
            Some(scratch) => scratch,
            None => return,
        }
    };
}
use scratch;

impl Scratch {
    fn after(script: &str) -> Option<Self> {
        require_program("qemu-img", "qemu-utils")?;
        let scratch = Self::new();
        scratch.shell(script);
        Some(scratch)
    }

    #[track_caller]
    fn shell(&self, script: &str) -> String {
        output(
            Command::new("sh")
                .args(["-ec", script])
                .current_dir(&self.0),
        )
    }

    #[track_caller]
    fn open(&self, name: &str, options: &OpenOptions) -> Image {
        Image::open(self.path(name), options).unwrap()
    }

    /// Has `qemu-img` compare an image with `twin.raw`, and check it, which it can't for VHD.
    #[track_caller]
    fn expect_twin(&self, name: &str) {
        let report = match name.rsplit('.').next().unwrap() {
            "vhd" => self.shell(&format!("qemu-img compare -f vpc -F raw {name} twin.raw")),
            format => self.shell(&format!(
                "qemu-img compare -f {format} -F raw {name} twin.raw; qemu-img check {name}"
            )),
        };
        assert!(!report.contains("mismatch"), "{name}: {report}");
    }
}

fn patch(path: &Path, offset: u64, bytes: &[u8]) {
    let file = File::options().write(true).open(path).unwrap();
    file.write_all_at(bytes, offset).unwrap();
}

fn peek<const N: usize>(path: &Path, offset: u64) -> [u8; N] {
    let mut bytes = [0; N];
    let file = File::open(path).unwrap();
    file.read_exact_at(&mut bytes, offset).unwrap();
    bytes
}

#[track_caller]
fn read(image: &Image, offset: u64, length: u64) -> Vec<u8> {
    let mut bytes = vec![0x55; length as usize];
    image.read_at(offset, &mut bytes).unwrap();
    bytes
}

/// Fills in the checksum of a VHDX structure.
fn seal(bytes: &mut [u8]) {
    bytes[4..8].fill(0);
    let sum = crc32c::crc32c(bytes);
    bytes[4..8].copy_from_slice(&sum.to_le_bytes());
}

/// Where `qemu-img` puts the parts of a small VHDX image.
mod vhdx_at {
    use super::{KIB, MIB};

    pub const HEADERS: [u64; 2] = [64 * KIB, 128 * KIB];
    pub const LOG: u64 = MIB;
    pub const BAT: u64 = 2 * MIB;
    pub const BLOCK_SIZE: u64 = 3 * MIB + 64 * KIB;
    pub const FLAGS: u64 = BLOCK_SIZE + 4;
    pub const DISK_SIZE: u64 = BLOCK_SIZE + 8;
    pub const SECTOR_SIZES: u64 = BLOCK_SIZE + 32;
}
