//! A new, empty image of version 3: the header, the refcount table, its blocks and the L1 table.

use std::io;
use std::os::unix::ffi::OsStrExt;

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromZeros, IntoBytes};

use super::header::{
    BACKING_FORMAT_EXTENSION, CLUSTER_BITS, FORMAT_NAMES, MAGIC, MAX_BACKING_NAME,
    USUAL_REFCOUNT_ORDER,
};
use super::{ENTRY_SIZE, Header, SMALL_CLUSTERS};
use crate::error::invalid;
use crate::host::Host;
use crate::mapped::check_size;
use crate::{BackingFile, NewImage};

const DEFAULT_CLUSTER_SIZE: u64 = 64 << 10;

pub(crate) fn create(host: &Host, size: u64, new: &NewImage) -> io::Result<()> {
    let cluster_size = new.cluster_size.unwrap_or(DEFAULT_CLUSTER_SIZE);
    if !cluster_size.is_power_of_two() || !CLUSTER_BITS.contains(&cluster_size.ilog2()) {
        return Err(invalid(
            "qcow2 has no such clusters; use a power of two from 512 bytes to 2M",
        ));
    }
    let mut header = Header {
        magic: MAGIC,
        version: 3.into(),
        cluster_bits: cluster_size.ilog2().into(),
        size: size.into(),
        refcount_table_offset: cluster_size.into(),
        refcount_order: USUAL_REFCOUNT_ORDER.into(),
        length: (size_of::<Header>() as u32).into(),
        ..Header::new_zeroed()
    };
    check_size(size, header.max_size(), SMALL_CLUSTERS)?;
    header.l1_entries = (header.l2_tables(size) as u32).into();

    let l1_clusters = header.l1_bytes().div_ceil(cluster_size);
    let table_clusters = |blocks: u64| (blocks * ENTRY_SIZE).div_ceil(cluster_size);
    let total = |blocks| 1 + table_clusters(blocks) + blocks + l1_clusters;
    let mut blocks = 1;
    while blocks * header.counts_per_block() < total(blocks) {
        blocks += 1;
    }
    let first_block = 1 + table_clusters(blocks);
    header.refcount_table_clusters = (table_clusters(blocks) as u32).into();
    header.l1_offset = ((first_block + blocks) * cluster_size).into();

    let mut after_header = Vec::new();
    if let Some(backing) = &new.backing {
        after_header = extensions(backing);
        let name = backing.name.as_os_str().as_bytes();
        let offset = size_of::<Header>() + after_header.len();
        if name.len() > MAX_BACKING_NAME as usize || (offset + name.len()) as u64 > cluster_size {
            return Err(invalid(
                "the backing file's name doesn't fit in the header; use a shorter path",
            ));
        }
        header.backing_name_offset = (offset as u64).into();
        header.backing_name_length = (name.len() as u32).into();
        after_header.extend(name);
    }

    host.set_length(total(blocks) * cluster_size)?;
    host.write(0, &[header.as_bytes(), &after_header].concat()[..])?;
    let table: Vec<_> = (first_block..first_block + blocks)
        .map(|cluster| U64::new(cluster * cluster_size))
        .collect();
    host.write(cluster_size, table.as_bytes())?;
    let counts = vec![U16::new(1); total(blocks) as usize];
    host.write(first_block * cluster_size, counts.as_bytes())
}

fn extensions(backing: &BackingFile) -> Vec<u8> {
    let mut bytes = Vec::new();
    if let Some((_, name)) = FORMAT_NAMES.iter().find(|it| Some(it.0) == backing.format) {
        let heading = [BACKING_FORMAT_EXTENSION, name.len() as u32].map(U32::new);
        bytes = [heading.as_bytes(), name.as_bytes()].concat();
    }
    // Padding, and the extension of type 0 that ends the list.
    bytes.resize(bytes.len().next_multiple_of(8) + 8, 0);
    bytes
}
