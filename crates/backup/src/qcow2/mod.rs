//! The qcow2 that backups use: version 3, with clusters of 64 KiB and no optional feature.
//!
//! The header is followed by the data in the order in which it came, and then by the tables. So a
//! file costs what it holds, whatever the size of its disk.

mod write;

use crate::CLUSTER;
pub(crate) use write::Writer;

const MAGIC: &[u8] = b"QFI\xfb";
const HEADER_LENGTH: usize = 104;
const BACKING_FORMAT_EXTENSION: u32 = 0xe279_2aca;
/// How many entries a cluster of any table holds.
const ENTRIES: u64 = CLUSTER / 8;
/// In an L1 or L2 entry: nothing else refers to its cluster.
const COPIED: u64 = 1 << 63;
/// The L2 entry of a cluster that reads as zeros, whatever the backing file has.
const ZERO: u64 = 1;

fn entries(bytes: &[u8]) -> Vec<u64> {
    Vec::from_iter(bytes.as_chunks().0.iter().map(|it| u64::from_be_bytes(*it)))
}

fn bytes(entries: &[u64]) -> Vec<u8> {
    Vec::from_iter(entries.iter().map(|it| it.to_be_bytes())).into_flattened()
}

/// As QEMU calls the format of a backup's file.
fn format_of(name: &str) -> &'static str {
    match name.ends_with(".raw") {
        true => "raw",
        false => "qcow2",
    }
}
