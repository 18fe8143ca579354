//! The qcow2 that backups use: version 3, with clusters of 64 KiB and no optional feature.
//!
//! The header is followed by the data in the order in which it came, and then by the tables. So a
//! file costs what it holds, whatever the size of its disk.

mod read;
mod write;

use crate::CLUSTER;
pub(crate) use read::Reader;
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

/// All that differs between headers. Places are in clusters.
struct Header {
    size: u64,
    backing: Option<String>,
    l1_at: u64,
    refcount_table_at: u64,
    refcount_table_clusters: u32,
}

impl Header {
    fn bytes(&self) -> Vec<u8> {
        let mut extensions = Vec::new();
        if let Some(format) = self.backing.as_deref().map(format_of) {
            extensions.extend(BACKING_FORMAT_EXTENSION.to_be_bytes());
            extensions.extend((format.len() as u32).to_be_bytes());
            extensions.extend(format.bytes());
        }
        // Padding, and the extension of type 0 that ends the list.
        extensions.resize(extensions.len().next_multiple_of(8) + 8, 0);
        let name = self.backing.as_deref().unwrap_or_default();
        let name_at = (self.backing.as_ref()).map_or(0, |_| HEADER_LENGTH + extensions.len());
        let (version, cipher, refcount_order) = (3u32, 0u32, 4u32);
        let no_snapshots_or_features = [0; 36];
        [
            MAGIC,
            &version.to_be_bytes(),
            &(name_at as u64).to_be_bytes(),
            &(name.len() as u32).to_be_bytes(),
            &CLUSTER.ilog2().to_be_bytes(),
            &self.size.to_be_bytes(),
            &cipher.to_be_bytes(),
            &(l1_entries(self.size) as u32).to_be_bytes(),
            &(self.l1_at * CLUSTER).to_be_bytes(),
            &(self.refcount_table_at * CLUSTER).to_be_bytes(),
            &self.refcount_table_clusters.to_be_bytes(),
            &no_snapshots_or_features,
            &refcount_order.to_be_bytes(),
            &(HEADER_LENGTH as u32).to_be_bytes(),
            &extensions,
            name.as_bytes(),
        ]
        .concat()
    }
}

fn l1_entries(size: u64) -> u64 {
    size.div_ceil(CLUSTER * ENTRIES).max(1)
}

/// As QEMU calls the format of a backup's file.
pub(crate) fn format_of(name: &str) -> &'static str {
    match name.ends_with(".raw") {
        true => "raw",
        false => "qcow2",
    }
}
