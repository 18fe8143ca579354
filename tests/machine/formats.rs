//! A guest's requests, through virtio-scsi, into each image format.

use std::fs;
use std::process::Command;

use stent::{Disk, DiskFormat};
use stent_testkit::{output, require_program};
use tempfile::TempDir;

use crate::harness::{assert_same_bytes, noise, scenario};

const LENGTH: usize = 512 * 4096;

/// The guest reads 2 MiB in Windows' largest request, and writes its complement after it.
#[test]
fn a_guest_reads_and_writes_each_format() {
    if require_program("qemu-img", "qemu-utils").is_none() {
        return;
    }
    let convert = "qemu-img convert -f raw source -O";
    let overlay = "qemu-img create -f qcow2 -b source -F raw image";
    for (format, name, script) in [
        (DiskFormat::Qcow2, "qcow2", format!("{convert} qcow2 image")),
        (DiskFormat::Qcow2, "qcow2", overlay.into()),
        (
            DiskFormat::Vhdx,
            "vhdx",
            format!("{convert} vhdx -o block_size=1M image"),
        ),
        (
            DiskFormat::Vhd,
            "vpc",
            format!("{convert} vpc -o force_size=on image"),
        ),
        (
            DiskFormat::Vhd,
            "vpc",
            format!("{convert} vpc -o force_size=on,subformat=fixed image"),
        ),
    ] {
        let files = TempDir::new().unwrap();
        let shell =
            |script: &str| output(Command::new("sh").args(["-ec", script]).current_dir(&files));
        let data = noise(1, LENGTH);
        fs::write(files.path().join("source"), &data).unwrap();
        shell(&format!("truncate -s 5M source; {script}"));
        let disk = Disk::new(files.path().join("image"))
            .format(format)
            .backing(true);
        scenario!("large-requests segments=513 offset=3584")
            .initrd(&data)
            .configure(|config| config.disk(disk))
            .pass();

        shell(&format!("qemu-img convert -f {name} image result"));
        let mut expected: Vec<_> = data
            .iter()
            .copied()
            .chain(data.iter().map(|it| !it))
            .collect();
        expected.resize(5 << 20, 0);
        assert_same_bytes(&fs::read(files.path().join("result")).unwrap(), &expected);
    }
}
