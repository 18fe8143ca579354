//! A header extension of stent's own, which holds the stamp of an overlay's backing files. Other
//! programs ignore an extension that they don't know, and QEMU keeps it.

use zerocopy::big_endian::U32;
use zerocopy::{FromBytes, IntoBytes};

use super::Header;
use crate::OpenErrorKind;
use crate::host::{Host, is_zero};
use crate::mapped::Access;

const KIND: u32 = u32::from_be_bytes(*b"stnt");
const HEADING: u64 = 8;
const LENGTH: u64 = 16;

type Stamp = [u8; LENGTH as usize];

/// With the offset of an extension's heading.
enum StampPlace {
    Stamp(u64),
    EndOfList(u64),
    Nowhere,
}

fn header(host: &Host) -> Result<Header, OpenErrorKind> {
    let access = Access {
        writable: false,
        locked: false,
        hurried: true,
    };
    Header::read(host, access)
}

/// The list ends at the backing file's name at the latest.
fn find(host: &Host, header: &Header) -> Result<StampPlace, OpenErrorKind> {
    let end = header.backing_name_offset.get().min(header.cluster_size());
    let bytes: Vec<u8> = host.read_list(0, end)?;
    let mut at = u64::from(header.length.get());
    while let Some(rest) = bytes.get(at as usize..)
        && let Ok(([kind, length], _)) = <[U32; 2]>::read_from_prefix(rest)
    {
        let next = at + HEADING + u64::from(length.get()).next_multiple_of(8);
        match kind.get() {
            0 => return Ok(StampPlace::EndOfList(at)),
            KIND if next == at + HEADING + LENGTH && next <= end => {
                return Ok(StampPlace::Stamp(at));
            }
            _ => at = next,
        }
    }
    Ok(StampPlace::Nowhere)
}

pub(crate) fn read(host: &Host) -> Result<Option<Stamp>, OpenErrorKind> {
    Ok(match find(host, &header(host)?)? {
        StampPlace::Stamp(at) => Some(host.read_value(at + HEADING)?),
        _ => None,
    })
}

/// Gives whether the header has changed. One without room stays as it is. The image is valid after
/// each step.
pub(crate) fn write(host: &Host, stamp: Stamp) -> Result<bool, OpenErrorKind> {
    let durably = |at, bytes: &[u8]| host.write(at, bytes).and_then(|()| host.sync());
    let mut header = header(host)?;
    let at = match find(host, &header)? {
        StampPlace::EndOfList(at) => at,
        StampPlace::Stamp(at) if host.read_value::<Stamp>(at + HEADING)? != stamp => {
            return Ok(durably(at + HEADING, &stamp).map(|()| false)?);
        }
        _ => return Ok(false),
    };
    let (old, length) = (
        header.backing_name_offset.get(),
        header.backing_name_length.get().into(),
    );
    let new = (at + HEADING + LENGTH + HEADING).max(old.saturating_add(length));
    if new.saturating_add(length) > header.cluster_size() || !at.is_multiple_of(8) {
        return Ok(false);
    }
    durably(new, &host.read_list::<u8>(old, length)?)?;
    header.update(host, |header| header.backing_name_offset = new.into())?;
    durably(at + HEADING, &[&stamp[..], &[0; HEADING as usize]].concat())?;
    durably(at, [KIND, LENGTH as u32].map(U32::new).as_bytes())?;
    Ok(true)
}

/// Whether anything has ever been written to the overlay.
pub(crate) fn holds_data(host: &Host) -> Result<bool, OpenErrorKind> {
    let header = header(host)?;
    Ok(!is_zero(&host.read_list::<u8>(
        header.l1_offset.get(),
        header.l1_bytes(),
    )?))
}
