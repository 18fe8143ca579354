//! Reading structures that may be damaged: whatever lies past an end reads as zeros.

use stent_block::{Image, SECTOR_SIZE};

use crate::{Error, ErrorKind};

pub(crate) fn read(image: &Image, offset: u64, length: usize) -> Result<Vec<u8>, Error> {
    let skip = (offset % SECTOR_SIZE) as usize;
    let start = offset - skip as u64;
    let mut bytes = vec![0; (skip + length).next_multiple_of(SECTOR_SIZE as usize)];
    let present = image.size().saturating_sub(start).min(bytes.len() as u64);
    if present != 0 {
        let read = image.read_at(start, &mut bytes[..present as usize]);
        read.map_err(|error| Error::new(ErrorKind::Host, error))?;
    }
    bytes.drain(..skip);
    bytes.truncate(length);
    Ok(bytes)
}

/// The little-endian number of `width` bytes at `offset`.
pub(crate) fn number(bytes: &[u8], offset: usize, width: usize) -> u64 {
    slice(bytes, offset, width)
        .iter()
        .rfold(0, |number, &byte| (number << 8) | u64::from(byte))
}

/// As much of the range as there is.
pub(crate) fn slice(bytes: &[u8], offset: usize, length: usize) -> &[u8] {
    let rest = bytes.get(offset..).unwrap_or_default();
    &rest[..length.min(rest.len())]
}
