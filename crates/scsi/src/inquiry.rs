//! INQUIRY: what a unit is, and the vital product data that names it (SPC-4, 6.6 and 7.8).

use crate::cdb::put;
use crate::{Action, Cdb, Outcome, Sense};

const VENDOR: &[u8; 8] = b"STENT   ";
const REVISION: &[u8; 4] = b"1.0 ";
/// Keeps the identification page well under the 256 bytes that vioscsi reads.
const MAX_SERIAL_LENGTH: usize = 128;

const ENABLE_VPD: u8 = 0x01;
const SUPPORTED_PAGES: u8 = 0x00;
const UNIT_SERIAL_NUMBER: u8 = 0x80;
const DEVICE_IDENTIFICATION: u8 = 0x83;

const REMOVABLE: u8 = 0x80;
const VERSION_SPC_3: u8 = 5;
const VERSION_SPC_4: u8 = 6;
const HIERARCHICAL_LUNS_FORMAT_2: u8 = 0x12;
const ATAPI_2_FORMAT_1: u8 = 0x21;
const COMMAND_QUEUEING: u8 = 0x02;
/// SAM-5, SPC-4 and SBC-3.
const DISK_STANDARDS: [u8; 6] = [0x00, 0xa0, 0x04, 0x60, 0x04, 0xc0];

/// Code set and designator type, both for the logical unit.
const BINARY_NAA: [u8; 2] = [1, 3];
const ASCII_T10_VENDOR_ID: [u8; 2] = [2, 1];
const NAA_LOCALLY_ASSIGNED: u64 = 3 << 60;

#[derive(Clone, Copy)]
pub(crate) enum Product {
    Disk,
    Cdrom,
    AtapiCdrom,
    /// A LUN that has no unit.
    Missing,
}

impl Product {
    /// The peripheral qualifier and device type.
    fn peripheral(self) -> u8 {
        match self {
            Self::Disk => 0x00,
            Self::Cdrom | Self::AtapiCdrom => 0x05,
            Self::Missing => 0x7f,
        }
    }

    fn standard_data(self) -> Vec<u8> {
        let (format, queueing) = (HIERARCHICAL_LUNS_FORMAT_2, COMMAND_QUEUEING);
        let (removable, version, format, queueing, name) = match self {
            Self::Disk => (0, VERSION_SPC_4, format, queueing, "Virtual Disk"),
            Self::Cdrom => (REMOVABLE, VERSION_SPC_3, format, queueing, "DVD-ROM"),
            Self::AtapiCdrom => (REMOVABLE, 0, ATAPI_2_FORMAT_1, 0, "DVD-ROM"),
            Self::Missing => (0, VERSION_SPC_4, format, queueing, ""),
        };
        let mut data = vec![self.peripheral(), removable, version, format];
        data.extend([0, 0, 0, queueing]);
        data.extend(VENDOR);
        data.extend(format!("{name:16}").bytes());
        data.extend(REVISION);
        if matches!(self, Self::Disk) {
            data.resize(96, 0);
            data[58..64].copy_from_slice(&DISK_STANDARDS);
        }
        data[4] = data.len() as u8 - 5;
        data
    }
}

/// What initiators know a unit by.
#[derive(Debug, Default)]
pub(crate) struct Names {
    pub serial: String,
    /// Of 8 or 16 bytes.
    pub naa: Vec<u8>,
}

impl Names {
    pub fn from_serial(serial: &str) -> Self {
        Self {
            serial: serial.into(),
            naa: naa_name(serial).to_be_bytes().into(),
        }
    }
}

/// `more_pages` are the command set's own, in ascending order and without their headers.
pub(crate) fn inquiry(
    cdb: &Cdb,
    product: Product,
    names: &Names,
    more_pages: Vec<(u8, Vec<u8>)>,
) -> Outcome {
    let (code, allocation_length) = (cdb.byte(2), cdb.length(3, 2));
    if !cdb.has(1, ENABLE_VPD) {
        return match code {
            0 => Ok(Action::reply(product.standard_data(), allocation_length)),
            _ => Err(Sense::INVALID_FIELD_IN_CDB),
        };
    }
    let mut pages = vec![(SUPPORTED_PAGES, Vec::new())];
    if !matches!(product, Product::Missing) {
        pages.push((UNIT_SERIAL_NUMBER, printable(&names.serial)));
        pages.push((DEVICE_IDENTIFICATION, designators(names)));
    }
    pages.extend(more_pages);
    pages[0].1 = pages.iter().map(|page| page.0).collect();

    let found = pages.into_iter().find(|page| page.0 == code);
    let (_, body) = found.ok_or(Sense::INVALID_FIELD_IN_CDB)?;
    let mut data = vec![product.peripheral(), code, 0, 0];
    put(&mut data[2..], body.len() as u64);
    data.extend(body);
    Ok(Action::reply(data, allocation_length))
}

fn printable(serial: &str) -> Vec<u8> {
    let replace = |byte| match byte {
        b' '..=b'~' => byte,
        _ => b'_',
    };
    serial
        .bytes()
        .map(replace)
        .take(MAX_SERIAL_LENGTH)
        .collect()
}

fn designators(Names { serial, naa }: &Names) -> Vec<u8> {
    let mut data = Vec::new();
    for (kind, name) in [
        (BINARY_NAA, naa.clone()),
        (ASCII_T10_VENDOR_ID, [VENDOR, &*printable(serial)].concat()),
    ] {
        data.extend([kind[0], kind[1], 0, name.len() as u8]);
        data.extend(name);
    }
    data
}

pub(crate) fn naa_name(text: &str) -> u64 {
    NAA_LOCALLY_ASSIGNED | (fnv1a(text) >> 4)
}

/// Guests remember a disk by this hash, so it must never change.
fn fnv1a(text: &str) -> u64 {
    text.bytes().fold(0xcbf2_9ce4_8422_2325, |hash, byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
    })
}
