//! VHD, as Microsoft's Virtual Hard Disk Image Format Specification 1.0 describes it.
//!
//! A fixed one is the disk and then a footer. Its size is the footer's count of bytes, as for
//! Hyper-V and Azure, and not what its geometry multiplies out to.

mod differencing;
mod dynamic;
mod footer;

use std::fmt::Display;
use std::io;

use crate::error::check_whole;
use crate::host::Host;
use crate::mapped::{Access, Driver, Entry, Flat, Ids, Layout, Opened, check_size};
use crate::{Format, NewImage, OpenErrorKind, SECTOR_SIZE};
pub(crate) use footer::COOKIE;
use footer::{DIFFERENCING, DYNAMIC, FIXED, Footer};

const MAX_DISK_SIZE: u64 = 2040 << 30;
const TOO_LARGE: &str = "use VHDX or qcow2";

pub(crate) fn open(host: &Host, access: Access) -> Result<Opened, OpenErrorKind> {
    let last: Footer = host.read_value(host.length().saturating_sub(SECTOR_SIZE))?;
    let first: Footer = host.read_value(0)?;
    // A dynamic image starts with a copy, and a crash can leave it ending in the guest's data. A
    // fixed one starts with the guest's data.
    let ends_fixed_disk = last.size.get().checked_add(SECTOR_SIZE) == Some(host.length());
    let has_copy = first.is_valid() && first.kind != FIXED;
    let footer = if last.is_valid() && (!has_copy || first.id == last.id || ends_fixed_disk) {
        last
    } else if has_copy && !ends_fixed_disk {
        first
    } else if last.cookie == COOKIE {
        return Err(damaged("its footer fails its checksum"));
    } else {
        return Err(OpenErrorKind::NotOfFormat(Format::Vhd));
    };
    let size = footer.size.get();
    if !(1..=MAX_DISK_SIZE).contains(&size) || !size.is_multiple_of(SECTOR_SIZE) {
        return Err(damaged(format_args!("it claims a disk of {size} bytes")));
    }
    if access.writable && host.raw.is_device() {
        return Err(unsupported(
            "a block device for a file",
            "make the device raw with `stent disk convert`, or add `readonly=true`",
        ));
    }
    let (mut layout, driver) = match footer.kind.get() {
        FIXED => open_fixed(host, footer, access)?,
        DYNAMIC | DIFFERENCING => dynamic::open(host, footer, access)?,
        kind => return Err(damaged(format_args!("it is of the unknown type {kind}"))),
    };
    layout.logical_block_size = Some(SECTOR_SIZE as u32);
    layout.physical_block_size = layout.logical_block_size;
    layout.ids = Ids {
        disk: Some(footer.id),
        link: Some(u128::from_be_bytes(footer.id)),
    };
    Ok((layout, driver))
}

pub(crate) fn create(host: &Host, size: u64, new: &NewImage) -> io::Result<()> {
    check_size(size, MAX_DISK_SIZE, TOO_LARGE)?;
    if new.fixed {
        Footer::new(FIXED, size).write(host, size).map(drop)
    } else {
        dynamic::create(host, Footer::new(DYNAMIC, size))
    }
}

fn damaged(reason: impl Display) -> OpenErrorKind {
    OpenErrorKind::Damaged {
        format: Format::Vhd,
        reason: reason.to_string(),
    }
}

fn unsupported(feature: &str, remedy: &'static str) -> OpenErrorKind {
    OpenErrorKind::Unsupported {
        format: Format::Vhd,
        feature: feature.into(),
        remedy,
    }
}

#[derive(Debug)]
struct Fixed(Footer);

fn open_fixed(host: &Host, footer: Footer, access: Access) -> Result<Opened, OpenErrorKind> {
    let size = footer.size.get();
    host.require(size, SECTOR_SIZE)?;
    // Writing the last block would push zeros in after the footer.
    if access.writable && !size.is_multiple_of(host.raw.block_size()) {
        return Err(unsupported(
            "a size that direct I/O can't write on this storage",
            "remove `direct=true`, or grow the disk to whole megabytes",
        ));
    }
    let layout = Layout {
        variant: "fixed",
        ..Flat::layout(size)
    };
    Ok((layout, Box::new(Fixed(footer))))
}

impl Fixed {
    /// Durably ends the file with the footer, at `offset`.
    fn end_at(&self, host: &Host, offset: u64) -> io::Result<()> {
        self.0.write(host, offset)?;
        host.sync()?;
        host.set_length(offset + SECTOR_SIZE)?;
        host.sync()
    }
}

impl Driver for Fixed {
    fn load(&self, host: &Host, first: u64, entries: &mut [Entry]) -> Result<(), OpenErrorKind> {
        Flat(0).load(host, first, entries)
    }

    /// The footer moves with its old size, so that the guest never sees the old one.
    fn make_room(&mut self, host: &Host, size: u64) -> io::Result<u64> {
        check_size(size, MAX_DISK_SIZE, TOO_LARGE)?;
        check_whole(size, host.raw.block_size())?;
        self.end_at(host, size).map(|()| size)
    }

    fn set_size(&mut self, host: &Host, size: u64) -> io::Result<()> {
        let grown = Self(self.0.with_size(size));
        grown.end_at(host, size)?;
        *self = grown;
        Ok(())
    }
}
