//! A file of UEFI variables, as edk2 lays it out (`VariableFormat.h`, `VarStore.fdf.inc`).
//!
//! It is one firmware volume. A store header follows the volume's, and then a log of records, each
//! with a state that says whether it still counts. Firmware compacts the log through a
//! [journal](super::journal).

use std::collections::HashSet;
use std::ops::Range;
use std::path::{Path, PathBuf};

use encoding_rs::UTF_16LE;

use super::journal::as_firmware_sees;
use super::volume::{Guid, Volume, field, guid, size_at};
use super::{FirmwareError, container};

const AUTHENTICATED_STORE: Guid = guid(0xAAF32C78_947B_439A_A180_2E144EC37792);
const STORE_SIZE: usize = 16;
const STORE_STATE: usize = 20;
const FORMATTED_AND_HEALTHY: [u8; 2] = [0x5A, 0xFE];
const STORE_HEADER_LENGTH: usize = 28;

const RECORD_START: [u8; 2] = [0xAA, 0x55];
const STATE: usize = 2;
const ATTRIBUTES: usize = 4;
const UNFINISHED: u8 = 0xFF;
const ADDED: u8 = 0x3F;
/// It counts until its successor is added.
const BEING_REPLACED: u8 = 0x3E;
const NAME_SIZE: usize = 36;
const DATA_SIZE: usize = 40;
const VENDOR: usize = 44;
const RECORD_HEADER_LENGTH: usize = 60;
const RECORD_ALIGNMENT: usize = 4;

const ERASED: u8 = 0xFF;

/// A variable's name and vendor.
pub(super) type Name<'a> = (&'a str, Guid);

pub(super) const GLOBAL: Guid = guid(0x8BE4DF61_93CA_11D2_AA0D_00E098032B8C);
const PLATFORM_KEY: Name = ("PK", GLOBAL);
/// The switch in the firmware's setup menu.
const SECURE_BOOT_SWITCH: Name = (
    "SecureBootEnable",
    guid(0xF0A30BC7_AF08_4556_99C4_001009C93A44),
);

const RENEW_STORE: &str = "restore the file from a backup, or move it away to start again from the \
    template, without the guest's boot entries and keys";
const RENEW_TEMPLATE: &str = "set `uefi-vars-template` to a suitable OVMF_VARS file";
const RENEW_FOREIGN: &str = "go without the guest's boot entries and keys";

#[derive(Clone)]
pub(super) struct Variables {
    pub path: PathBuf,
    /// How the user gets other variables.
    pub renew: &'static str,
    bytes: Vec<u8>,
}

impl Variables {
    pub fn read_store(path: &Path) -> Result<Self, FirmwareError> {
        Self::parse(path, container::read(path)?, RENEW_STORE)
    }

    pub fn read_template(path: &Path) -> Result<Self, FirmwareError> {
        Self::template(path, container::read(path)?)
    }

    /// Those of another hypervisor's VM.
    pub fn foreign(name: &Path, bytes: Vec<u8>) -> Result<Self, FirmwareError> {
        Self::parse(name, bytes, RENEW_FOREIGN)
    }

    pub fn template(path: &Path, bytes: Vec<u8>) -> Result<Self, FirmwareError> {
        Self::parse(path, bytes, RENEW_TEMPLATE)
    }

    /// OVMF would wipe a file with a bad header, or hang on it.
    fn parse(path: &Path, bytes: Vec<u8>, renew: &'static str) -> Result<Self, FirmwareError> {
        let (path, bytes) = (path.to_owned(), container::without_padding(bytes));
        let seen = as_firmware_sees(&bytes);
        let reason = match Volume::at(&seen).filter(|volume| volume.holds_variables) {
            None if bytes.is_empty() => "it is empty".into(),
            None => "its header is damaged, or it is another kind of file".into(),
            Some(Volume { length, .. }) if length != bytes.len() => {
                format!("it has {} bytes, and should have {length}", bytes.len())
            }
            Some(_) if records(&seen).is_none() => "its list of variables is damaged".into(),
            Some(_) => return Ok(Self { path, renew, bytes }),
        };
        Err(FirmwareError::DamagedVariables {
            path,
            reason,
            renew,
        })
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub fn value(&self, name: Name<'_>) -> Option<Vec<u8>> {
        let seen = as_firmware_sees(&self.bytes);
        let live = live_records(&seen);
        Some(live.iter().find(|record| record.is(name))?.data.into())
    }

    pub fn has_platform_key(&self) -> bool {
        self.value(PLATFORM_KEY).is_some()
    }

    /// The variables that count.
    pub fn list(&self) -> Vec<Variable> {
        let seen = as_firmware_sees(&self.bytes);
        let own = |record: Record<'_>| Variable {
            header: record.header.into(),
            name: record.name.into(),
            data: record.data.into(),
        };
        live_records(&seen).into_iter().map(own).collect()
    }

    /// Makes these its only variables, in a log that is compact.
    pub fn fill(&mut self, variables: Vec<Variable>) -> Result<(), FirmwareError> {
        let mut log = Vec::new();
        for mut it in variables {
            it.header[STATE] = ADDED;
            let sizes = [&it.name, &it.data].map(|part| (part.len() as u32).to_le_bytes());
            it.header[NAME_SIZE..VENDOR].copy_from_slice(sizes.as_flattened());
            log.resize(log.len().next_multiple_of(RECORD_ALIGNMENT), ERASED);
            log.extend([it.header, it.name, it.data].concat());
        }
        let full = || FirmwareError::StoreFull {
            path: self.path.clone(),
        };
        self.bytes = with_log(&as_firmware_sees(&self.bytes), &log).ok_or_else(full)?;
        Ok(())
    }

    /// Lengthens a variable that exists.
    ///
    /// The variable keeps its time, so that the guest's next signed update is still the newer.
    pub fn append(&mut self, name: Name<'_>, more: &[u8]) -> Result<(), FirmwareError> {
        let mut all = self.list();
        for variable in all.iter_mut().filter(|it| it.is(name)) {
            variable.data.extend(more);
        }
        self.fill(all)
    }

    /// The file with no variables.
    pub fn emptied(&self) -> Vec<u8> {
        with_log(&as_firmware_sees(&self.bytes), &[]).unwrap_or_default()
    }

    pub fn damaged(&self, reason: &str) -> FirmwareError {
        FirmwareError::DamagedVariables {
            path: self.path.clone(),
            reason: reason.into(),
            renew: self.renew,
        }
    }

    /// Fails unless firmware that starts with these variables checks signatures.
    pub fn check_secure_boot(&self) -> Result<(), FirmwareError> {
        let reason = if !self.has_platform_key() {
            "has no keys enrolled"
        } else if self.value(SECURE_BOOT_SWITCH).as_deref() == Some(&[0]) {
            "has it switched off in the firmware's setup"
        } else {
            return Ok(());
        };
        Err(FirmwareError::NotEnforcing {
            path: self.path.clone(),
            reason,
            renew: self.renew,
        })
    }
}

struct Record<'a> {
    header: &'a [u8],
    state: u8,
    vendor: Guid,
    /// UTF-16, with a terminator.
    name: &'a [u8],
    data: &'a [u8],
}

impl Record<'_> {
    fn is(&self, (name, vendor): Name<'_>) -> bool {
        self.vendor == vendor && self.name == encode(name)
    }
}

/// A record, apart from its store.
pub(super) struct Variable {
    header: Vec<u8>,
    name: Vec<u8>,
    pub data: Vec<u8>,
}

impl Variable {
    pub fn new((name, vendor): Name<'_>, attributes: u32, data: Vec<u8>) -> Self {
        let mut header = RECORD_START.to_vec();
        header.resize(ATTRIBUTES, 0);
        header.extend(attributes.to_le_bytes());
        header.resize(VENDOR, 0);
        header.extend(vendor);
        let name = encode(name);
        Self { header, name, data }
    }

    pub fn is_of(&self, vendor: Guid) -> bool {
        self.header[VENDOR..] == vendor
    }

    /// Its name, if it is that vendor's.
    pub fn name_within(&self, vendor: Guid) -> Option<String> {
        let name = UTF_16LE.decode_without_bom_handling(&self.name).0;
        (self.is_of(vendor)).then(|| name.trim_end_matches('\0').into())
    }

    pub fn is(&self, (name, vendor): Name<'_>) -> bool {
        self.is_of(vendor) && self.name == encode(name)
    }
}

fn encode(name: &str) -> Vec<u8> {
    Vec::from_iter(name.encode_utf16().chain([0]).flat_map(u16::to_le_bytes))
}

/// Where the records may be.
fn log_area(volume: &[u8]) -> Option<Range<usize>> {
    let start = Volume::at(volume)?.header_length;
    let store = &volume[start..];
    if field(store, 0)? != AUTHENTICATED_STORE
        || field(store, STORE_STATE)? != FORMATTED_AND_HEALTHY
    {
        return None;
    }
    Some(start + STORE_HEADER_LENGTH..start + size_at(store, STORE_SIZE)?)
}

/// The volume with other records, if they fit.
fn with_log(volume: &[u8], log: &[u8]) -> Option<Vec<u8>> {
    let mut bytes = volume.to_vec();
    let area = bytes.get_mut(log_area(volume)?)?;
    area.fill(ERASED);
    area.get_mut(..log.len())?.copy_from_slice(log);
    Some(bytes)
}

fn records(volume: &[u8]) -> Option<Vec<Record<'_>>> {
    let mut rest = volume.get(log_area(volume)?)?;
    let mut records = Vec::new();
    while rest.starts_with(&RECORD_START) {
        let (header, body) = rest.split_at_checked(RECORD_HEADER_LENGTH)?;
        let (name_size, data_size) = match header[STATE] {
            UNFINISHED => (0, 0),
            _ => (size_at(header, NAME_SIZE)?, size_at(header, DATA_SIZE)?),
        };
        let (name, data) = body.get(..name_size + data_size)?.split_at(name_size);
        records.push(Record {
            header,
            state: header[STATE],
            vendor: field(header, VENDOR)?,
            name,
            data,
        });
        let padded = (name_size + data_size).next_multiple_of(RECORD_ALIGNMENT);
        rest = body.get(padded..).unwrap_or_default();
    }
    Some(records)
}

/// The records that count.
fn live_records(volume: &[u8]) -> Vec<Record<'_>> {
    let mut records = records(volume).unwrap_or_default();
    let added = records.iter().filter(|record| record.state == ADDED);
    let added: HashSet<_> = added.map(|record| (record.vendor, record.name)).collect();
    records.retain(|record| match record.state {
        BEING_REPLACED => !added.contains(&(record.vendor, record.name)),
        state => state == ADDED,
    });
    records
}
