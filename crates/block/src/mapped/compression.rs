//! Unpacking compressed clusters. Nothing here packs one: a write gives it plain space.

use std::io::{self, Read};
use std::ops::Range;

use flate2::{Decompress, FlushDecompress, Status};
use ruzstd::decoding::StreamingDecoder;
use zerocopy::little_endian::U32;

use crate::SECTOR_SIZE;
use crate::host::Host;

/// Four times the largest cluster.
const MAX_ZSTD_WINDOW: u64 = 8 << 20;
/// A VMDK grain follows its sector number and its packed length.
const GRAIN_LENGTH_AT: u64 = 8;
const GRAIN_DATA_AT: u64 = 12;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Compression {
    /// qcow2's `zlib`, which has no zlib header.
    Deflate,
    Zstd,
    /// A stream-optimised VMDK's.
    Grain,
}

/// The bytes of a qcow2 file that a compressed cluster lies within.
pub(crate) fn packed_range(descriptor: u64, cluster_size: u64) -> Range<u64> {
    let offset_bits = 62 - (cluster_size.ilog2() - 8);
    let start = descriptor & ((1 << offset_bits) - 1);
    let sectors = (descriptor >> offset_bits) + 1;
    start..start - start % SECTOR_SIZE + sectors * SECTOR_SIZE
}

impl Compression {
    /// `needed` is how much of the cluster lies within the disk.
    pub(super) fn unpack(
        self,
        host: &Host,
        descriptor: u64,
        cluster_size: u64,
        needed: u64,
    ) -> io::Result<Vec<u8>> {
        let range = if self == Self::Grain {
            let length: U32 = host.read_value(descriptor + GRAIN_LENGTH_AT)?;
            let start = descriptor + GRAIN_DATA_AT;
            start..start + u64::from(length.get()).min(2 * cluster_size)
        } else {
            packed_range(descriptor, cluster_size)
        };
        let packed = host.read_list(range.start, range.end - range.start)?;
        let mut cluster = vec![0; cluster_size as usize];
        let unpacked = match self {
            Self::Deflate | Self::Grain => {
                let has_checksum = self == Self::Grain;
                inflate(
                    &mut Decompress::new(has_checksum),
                    &packed,
                    &mut cluster,
                    has_checksum,
                )
            }
            Self::Zstd => unzstd(&packed, &mut cluster),
        };
        if unpacked.is_none_or(|count| count < needed) {
            return Err(io::Error::new(
                io::ErrorKind::InvalidData,
                format!(
                    "the compressed data at byte {} of the file is damaged or cut off; copy the \
                     image again, or restore it from a backup",
                    range.start
                ),
            ));
        }
        Ok(cluster)
    }
}

/// Returns how much of the cluster it filled.
pub(crate) fn inflate(
    stream: &mut Decompress,
    packed: &[u8],
    cluster: &mut [u8],
    has_checksum: bool,
) -> Option<u64> {
    stream.reset(has_checksum);
    let status = (stream.decompress(packed, cluster, FlushDecompress::Finish)).ok()?;
    (status == Status::StreamEnd || !has_checksum).then_some(stream.total_out())
}

/// A cluster may be several frames, and is followed by whatever shares its last sector.
fn unzstd(mut packed: &[u8], cluster: &mut [u8]) -> Option<u64> {
    let mut done = 0;
    while done < cluster.len() {
        let mut frame =
            StreamingDecoder::new_with_max_window_size(&mut packed, MAX_ZSTD_WINDOW).ok()?;
        while done < cluster.len() {
            match frame.read(&mut cluster[done..]).ok()? {
                0 => break,
                count => done += count,
            }
        }
    }
    Some(done as u64)
}
