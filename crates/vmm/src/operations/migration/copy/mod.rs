//! Copying the disks to a host that doesn't reach them.
//!
//! The source lists its writable disks in its `Offer`, and the destination's `Accept` asks for those
//! that it lacks. From then on `Blocks` and `Zeros` come among the pages, and are applied in order.
//! Each has a `CopyPlace`, and the contents of `Blocks` follow the message.

mod ends;
mod landing;
mod receive;
mod send;

use stent_block::{Image, IoError};

pub(super) use receive::Copies;
pub(super) use send::{Mirrors, take_stock};

/// The most that one `Blocks` brings.
const LARGEST_WRITE: usize = 1 << 20;
/// Partition tables, file systems, LVM, RAID and ZFS all leave a mark this near to an end.
const END: u64 = 1 << 20;

fn is_blank(image: &Image) -> Result<bool, IoError> {
    let length = END.min(image.size());
    let mut bytes = vec![0; length as usize];
    for offset in [0, image.size() - length] {
        image.read_at(offset, &mut bytes)?;
        if !stent_block::is_zero(&bytes) {
            return Ok(false);
        }
    }
    Ok(true)
}
