//! A differencing disk, for reading: a dynamic one whose bitmaps say which sectors it holds. So each
//! sector is a cluster here.

use std::io;
use std::ops::Range;
use std::path::PathBuf;

use encoding_rs::{UTF_16BE, UTF_16LE};

use super::dynamic::Dynamic;
use super::footer::DynamicHeader;
use crate::host::Host;
use crate::mapped::{Driver, Entry, Layout, Opened, Parent, enter_sectors};
use crate::{OpenErrorKind, SECTOR_SIZE};

/// Windows's relative path, and its absolute one.
const PLATFORMS: [[u8; 4]; 2] = [*b"W2ru", *b"W2ku"];
/// Of Windows's longest path.
const MAX_PATH_BYTES: u32 = 64 << 10;
const MAX_SLICE_LENGTH: u64 = 4096;

#[derive(Debug)]
struct Differencing(Dynamic);

pub(super) fn open(host: &Host, image: Dynamic, layout: Layout) -> io::Result<Opened> {
    let layout = Layout {
        cluster_size: SECTOR_SIZE,
        slice_length: MAX_SLICE_LENGTH.min(image.block_size() / SECTOR_SIZE),
        variant: "differencing",
        parent: Some(parent(host, &image.header)?),
        ..layout
    };
    Ok((layout, Box::new(Differencing(image))))
}

fn parent(host: &Host, header: &DynamicHeader) -> io::Result<Parent> {
    let mut names = Vec::new();
    for platform in PLATFORMS {
        if let Some(locator) = header.locators.iter().find(|it| it.platform == platform) {
            let length = locator.length.get().min(MAX_PATH_BYTES);
            let bytes = host.read_list(locator.offset.get(), length.into())?;
            names.push(UTF_16LE.decode(&bytes).0.into_owned());
        }
    }
    names.push(UTF_16BE.decode(&header.parent_name).0.into_owned());
    let names = names.iter().filter_map(|name| name.split('\0').next());
    Ok(Parent {
        names: (names.filter(|it| !it.is_empty()).map(PathBuf::from)).collect(),
        links: vec![u128::from_be_bytes(header.parent_id)],
    })
}

impl Driver for Differencing {
    fn load(&self, host: &Host, first: u64, entries: &mut [Entry]) -> Result<(), OpenErrorKind> {
        let per_block = self.0.block_size() / SECTOR_SIZE;
        let (mut block, within) = ([Entry::default()], first % per_block);
        self.0.load(host, first / per_block, &mut block)?;
        if let Some(start) = block[0].space() {
            let bitmap = start - self.0.bitmap_size() + within / 8;
            let bits: Vec<u8> = host.read_list(bitmap, entries.len() as u64 / 8)?;
            let is_present = |at: usize| bits[at / 8] << (at % 8) & 0x80 != 0;
            enter_sectors(
                entries,
                start + within * SECTOR_SIZE,
                SECTOR_SIZE,
                is_present,
            );
        }
        Ok(())
    }

    fn skip_absent(&self, host: &Host, sectors: Range<u64>) -> io::Result<u64> {
        let per_block = self.0.block_size() / SECTOR_SIZE;
        let blocks = sectors.start / per_block..sectors.end.div_ceil(per_block);
        Ok(self.0.skip_absent(host, blocks)? * per_block)
    }
}
