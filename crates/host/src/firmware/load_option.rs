//! The contents of a `Boot####` variable, an `EFI_LOAD_OPTION` (UEFI 2.10, sections 3.1.3 and 10.3).

use super::volume::field;

const ACTIVE: u32 = 1;
const PATH_LENGTH: usize = 4;
/// The device path follows it.
const DESCRIPTION: usize = 6;

// The type and subtype of a device path's node.
const PCI: [u8; 2] = [1, 1];
const ACPI: [u8; 2] = [2, 1];
const MAC: [u8; 2] = [3, 11];
const IPV4: [u8; 2] = [3, 12];
const HARD_DRIVE: [u8; 2] = [4, 1];
const FILE: [u8; 2] = [4, 4];
const END: [u8; 2] = [0x7F, 0xFF];
const NODE_HEADER_LENGTH: usize = 4;

/// PNP0A03, and the first of those.
const PCI_ROOT: [u8; 8] = [0xD0, 0x41, 0x03, 0x0A, 0, 0, 0, 0];
const MAC_PADDING: [u8; 26] = [0; 26];
const ETHERNET: u8 = 1;
const BY_DHCP: [u8; 23] = [0; 23];
const GPT_WITH_GUID: [u8; 2] = [2, 2];

const PXE_DESCRIPTION: &str = "stent PXEv4";

/// One of a GPT's partitions.
pub struct GptPartition {
    /// From 1.
    pub number: u32,
    pub first_sector: u64,
    pub sectors: u64,
    pub guid: Vec<u8>,
}

/// A card on the root bus.
#[derive(Clone, Copy, Debug)]
pub struct BootCard {
    pub slot: u8,
    pub mac: [u8; 6],
}

impl GptPartition {
    /// For the file at `path` on it, whichever controller its disk is on.
    pub fn load_option(&self, description: &str, path: &str) -> Vec<u8> {
        let drive = [
            &self.number.to_le_bytes()[..],
            &self.first_sector.to_le_bytes(),
            &self.sectors.to_le_bytes(),
            &self.guid,
            &GPT_WITH_GUID,
        ];
        build(
            description,
            &[(HARD_DRIVE, &drive.concat()), (FILE, &utf16(path))],
        )
    }
}

impl BootCard {
    /// For the firmware's own PXE client.
    pub(super) fn load_option(self) -> Vec<u8> {
        let address = [&self.mac[..], &MAC_PADDING, &[ETHERNET]].concat();
        build(
            PXE_DESCRIPTION,
            &[
                (ACPI, &PCI_ROOT),
                (PCI, &[0, self.slot]),
                (MAC, &address),
                (IPV4, &BY_DHCP),
            ],
        )
    }
}

fn build(description: &str, nodes: &[([u8; 2], &[u8])]) -> Vec<u8> {
    let mut path = Vec::new();
    for &(kind, body) in nodes.iter().chain(&[(END, &[][..])]) {
        let length = (NODE_HEADER_LENGTH + body.len()) as u16;
        path.extend([&kind, &length.to_le_bytes(), body].concat());
    }
    let length = (path.len() as u16).to_le_bytes();
    [
        &ACTIVE.to_le_bytes()[..],
        &length,
        &utf16(description),
        &path,
    ]
    .concat()
}

/// With a terminator.
fn utf16(text: &str) -> Vec<u8> {
    text.encode_utf16()
        .chain([0])
        .flat_map(u16::to_le_bytes)
        .collect()
}

/// Whether a [`BootCard`] made it.
pub(super) fn is_for_a_card(entry: &[u8]) -> bool {
    entry
        .get(DESCRIPTION..)
        .is_some_and(|it| it.starts_with(&utf16(PXE_DESCRIPTION)))
}

/// The entries that firmware makes, and makes again, name only a device.
pub(super) fn names_a_file(entry: &[u8]) -> bool {
    let search = || {
        let length = usize::from(u16::from_le_bytes(field(entry, PATH_LENGTH)?));
        let (characters, _) = entry.get(DESCRIPTION..)?.as_chunks();
        let end = characters.iter().position(|&it| it == [0, 0])?;
        let mut path = entry.get(DESCRIPTION + 2 * (end + 1)..)?.get(..length)?;
        while field(path, 0)? != FILE {
            let length = usize::from(u16::from_le_bytes(field(path, 2)?));
            path = path.get(length.max(1)..)?;
        }
        Some(())
    };
    search().is_some()
}
