//! What Hyper-V's own files have and `qemu-img`'s don't, and libvhdi as a second reader.

use std::fs;
use std::path::Path;
use std::process::Command;

use stent_block::{Description, NewImage};
use stent_testkit::{output, require_program, wait_until};

use super::{GIB, KIB, MIB, patch, peek, read, scratch, seal, vhdx_at};
use crate::{READ_ONLY, Scratch, WRITABLE, pattern};

const LOG: [u8; 16] = [0x4c; 16];
const SECTOR: usize = 4096;

/// Reads a range as libvhdi sees it, through FUSE. `depth` counts the image and its parents.
pub(super) fn read_by_libvhdi(
    scratch: &Scratch,
    name: &str,
    depth: u32,
    offsets: &[u64],
) -> Vec<[u8; SECTOR]> {
    let mount = scratch.path("mount");
    fs::create_dir_all(&mount).unwrap();
    output(
        Command::new("vhdimount")
            .arg(scratch.path(name))
            .arg(&mount),
    );
    let disk = mount.join(format!("vhdi{depth}"));
    wait_until(|| disk.exists());
    let found = std::panic::catch_unwind(|| offsets.iter().map(|&it| peek(&disk, it)).collect());
    output(Command::new("umount").arg("--lazy").arg(&mount));
    found.unwrap()
}

#[test]
fn libvhdi_reads_what_stent_made_wrote_and_grew() {
    if require_program("vhdimount", "libvhdi-utils").is_none() {
        return;
    }
    for (name, fixed, sector_size, size) in [
        ("512e.vhdx", false, None, 200 * GIB),
        ("4kn.vhdx", false, Some(4096), 200 * GIB),
        ("fixed.vhdx", true, None, 9 * MIB),
        ("dynamic.vhd", false, None, 5 * GIB),
        ("fixed.vhd", true, None, 9 * MIB),
    ] {
        let scratch = Scratch::new();
        let new = NewImage {
            fixed,
            sector_size,
            cluster_size: name.ends_with('x').then_some(MIB),
            ..NewImage::default()
        };
        new.create(&scratch.path(name), Some(4 * MIB)).unwrap();
        let image = scratch.open(name, &WRITABLE);
        image.write_at(MIB, &pattern(SECTOR, 0)).unwrap();
        image.grow(size).unwrap();
        // A 4Kn disk's chunks are eight times as long.
        let offsets = [MIB, (32 * GIB).min(size - 2 * MIB), size - 4 * KIB, 3 * MIB];
        for (seed, &offset) in (1..).zip(&offsets[1..3]) {
            image.write_at(offset, &pattern(SECTOR, seed)).unwrap();
        }
        drop(image);

        let info = scratch.shell(&format!("vhdiinfo {name}"));
        assert!(info.contains(&format!("({size} bytes)")), "{info}");
        assert!(
            info.contains(&format!(": {} bytes", sector_size.unwrap_or(512))),
            "{info}"
        );
        let expected = [0, 1, 2].map(|seed| pattern(SECTOR, seed)).concat();
        let found = read_by_libvhdi(&scratch, name, 1, &offsets).concat();
        assert!(found == [&expected[..], &[0; SECTOR]].concat(), "{name}");
    }
}

/// An entry that zeroes the BAT's second sector, and gives its first these entries.
fn log_entry(sequence: u64, tail: u32, guid: [u8; 16], bat: &[u64]) -> Vec<u8> {
    let mut sector: Vec<_> = bat.iter().flat_map(|entry| entry.to_le_bytes()).collect();
    sector.resize(SECTOR, 0);
    let number = sequence.to_le_bytes();
    let lengths = [8 * MIB, 12 * MIB].map(u64::to_le_bytes).concat();
    let mut entry = [
        &b"loge\0\0\0\0"[..],
        &(2 * SECTOR as u32).to_le_bytes(),
        &tail.to_le_bytes(),
        &number,
        &2u64.to_le_bytes(),
        &guid,
        &lengths,
        b"zero\0\0\0\0",
        &(SECTOR as u64).to_le_bytes(),
        &(vhdx_at::BAT + SECTOR as u64).to_le_bytes(),
        &number,
        b"desc",
        &sector[SECTOR - 4..],
        &sector[..8],
        &vhdx_at::BAT.to_le_bytes(),
        &number,
    ]
    .concat();
    entry.resize(SECTOR, 0);
    entry.extend([b"data", &number[4..], &sector[8..SECTOR - 4], &number[..4]].concat());
    seal(&mut entry);
    entry
}

fn name_log(path: &Path) {
    for offset in vhdx_at::HEADERS {
        let mut header: [u8; SECTOR] = peek(path, offset);
        header[48..64].copy_from_slice(&LOG);
        seal(&mut header);
        patch(path, offset, &header);
    }
}

#[test]
fn the_newest_whole_sequence_of_a_wrapped_log_is_replayed() {
    let scratch = scratch!(
        "qemu-img create -f vhdx -o block_size=1M a.vhdx 1G
        qemu-io -c 'write -P 1 0 1M' -c 'write -P 2 1M 1M' -c 'write -P 3 512M 1M' a.vhdx"
    );
    let path = scratch.path("a.vhdx");
    let [one, two] = [0, 8].map(|at| u64::from_le_bytes(peek(&path, vhdx_at::BAT + at)));
    let beyond_the_end = (11 * MIB) | 6;
    let tail = MIB as u32 - 3 * SECTOR as u32;
    let mut torn = log_entry(9, tail, LOG, &[0]);
    torn[5000] ^= 1;
    let entries = [
        log_entry(7, tail, LOG, &[one]),
        log_entry(8, tail, LOG, &[two, one, beyond_the_end]),
        torn,
        log_entry(3, 3 * SECTOR as u32, LOG, &[0]),
        log_entry(20, 5 * SECTOR as u32, [1; 16], &[0]),
        log_entry(30, tail, LOG, &[0]),
    ]
    .concat();
    let (last, first) = entries.split_at(3 * SECTOR);
    patch(&path, vhdx_at::LOG + u64::from(tail), last);
    patch(&path, vhdx_at::LOG, first);
    name_log(&path);

    let before = fs::read(&path).unwrap();
    assert!(Description::of(&path, None).unwrap().is_unclean);
    let image = scratch.open("a.vhdx", &READ_ONLY);
    let found = [0, 1, 2, 512].map(|block| read(&image, block * MIB, 1)[0]);
    assert_eq!(found, [2, 1, 0, 0]);
    drop(image);
    assert!(fs::read(&path).unwrap() == before);

    (scratch
        .open("a.vhdx", &WRITABLE)
        .write_at(2 * MIB, &[4; 512]))
    .unwrap();
    scratch.shell(
        "qemu-img check a.vhdx; qemu-io -r -c 'read -P 2 0 1M' -c 'read -P 1 1M 1M' \
         -c 'read -P 4 2M 512' -c 'read -P 0 2049K 1023K' -c 'read -P 0 512M 1M' a.vhdx",
    );
}

#[test]
fn a_log_that_qemu_could_not_apply_is_replayed() {
    let sector = vhdx_at::BAT / 512;
    let scratch = scratch!(
        "qemu-img create -f vhdx -o block_size=1M a.vhdx 8M
        ! qemu-io -c 'write -P 5 1M 4K' --image-opts driver=vhdx,file.driver=blkdebug,\
file.image.filename=a.vhdx,file.inject-error.0.event=none,file.inject-error.0.iotype=write,\
file.inject-error.0.sector={sector}"
    );
    let path = scratch.path("a.vhdx");
    assert_ne!(
        peek::<1>(&path, vhdx_at::BAT + 8),
        [6],
        "QEMU applied its log"
    );
    assert_eq!(
        read(&scratch.open("a.vhdx", &READ_ONLY), MIB, 4096),
        [5; 4096]
    );
}

#[test]
fn either_copy_of_a_header_a_region_table_or_a_footer_will_do() {
    let scratch = scratch!(
        "qemu-img create -f vhdx good.vhdx 8M; qemu-io -c 'write -P 6 0 4K' good.vhdx
        qemu-img create -f vpc good.vhd 8M; qemu-io -c 'write -P 6 0 4K' good.vhd"
    );
    let end = fs::metadata(scratch.path("good.vhd")).unwrap().len();
    let vhdx = [64, 128, 192, 256].map(|offset| ("vhdx", offset * KIB));
    for (format, offset) in vhdx.into_iter().chain([("vhd", 0), ("vhd", end - 512)]) {
        let name = format!("a.{format}");
        scratch.shell(&format!("cp good.{format} {name}"));
        patch(&scratch.path(&name), offset + 100, &[0xff]);
        (scratch.open(&name, &WRITABLE).write_at(4 * MIB, &[7; 512])).unwrap();
        scratch.shell(&format!(
            "qemu-io -r -c 'read -P 6 0 4K' -c 'read -P 7 4M 512' {name}"
        ));
    }
}

#[test]
fn a_write_sets_the_bits_that_windows_left_clear_in_a_vhd() {
    let scratch = scratch!("qemu-img create -f vpc a.vhd 8M; qemu-io -c 'write -P 6 0 4K' a.vhd");
    let path = scratch.path("a.vhd");
    let bitmap = u64::from(u32::from_be_bytes(peek(&path, 1536))) * 512;
    patch(&path, bitmap + 1, &[0; 511]);
    let image = scratch.open("a.vhd", &WRITABLE);
    image.write_at(8 * KIB, &[7; 512]).unwrap();
    assert_eq!(peek::<1>(&path, bitmap + 2), [0xff]);
    assert_eq!(read(&image, 0, 4096), [6; 4096]);
}
