//! Microsoft's Secure Boot certificates, and which of them a store trusts.
//!
//! Each of the three from 2011 expired in 2026, and has a successor from 2023. What was signed
//! before still needs the old one, and what is signed now needs the new.

use std::path::Path;

use ring::digest::{SHA256, digest};

use super::FirmwareError;
use super::variables::{GLOBAL, Name, Variables};
use super::volume::{Guid, guid, size_at};

const KEK: Name = ("KEK", GLOBAL);
const DB: Name = ("db", guid(0xD719B2CB_3D3A_4596_A3BC_DAD00E67656F));

// `EFI_SIGNATURE_LIST`, from the UEFI Specification.
const X509: Guid = guid(0xA5C059A1_94E4_4AA7_87B5_AB155C2BF072);
const LIST_SIZE: usize = 16;
const TYPE_HEADER_SIZE: usize = 20;
const SIGNATURE_SIZE: usize = 24;
const LIST_HEADER_LENGTH: usize = 28;
/// The owner that Microsoft asks for.
const MICROSOFT: Guid = guid(0x77FA9ABD_0359_4D32_BD60_28F4E78F784B);

/// One of Microsoft's certificates. It shows as its common name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, VariantArray)]
#[non_exhaustive]
pub enum Certificate {
    /// Signed updates to the lists of what is allowed and forbidden.
    #[strum(to_string = "Microsoft Corporation KEK CA 2011")]
    Kek2011,
    /// Its successor.
    #[strum(to_string = "Microsoft Corporation KEK 2K CA 2023")]
    Kek2023,
    /// Signed Windows' boot loader.
    #[strum(to_string = "Microsoft Windows Production PCA 2011")]
    Windows2011,
    /// Its successor.
    #[strum(to_string = "Windows UEFI CA 2023")]
    Windows2023,
    /// Signed others' boot loaders, such as shim, and option ROMs.
    #[strum(to_string = "Microsoft Corporation UEFI CA 2011")]
    Uefi2011,
    /// Its successor for boot loaders.
    #[strum(to_string = "Microsoft UEFI CA 2023")]
    Uefi2023,
    /// Its successor for option ROMs.
    #[strum(to_string = "Microsoft Option ROM UEFI CA 2023")]
    OptionRom2023,
}

use Certificate::*;
use strum::{Display, VariantArray};

impl Certificate {
    /// Each old one comes before its successors.
    pub const ALL: &[Self] = Self::VARIANTS;

    /// No device here has an option ROM, and Debian 13's `virt-fw-vars` lacks their certificate.
    pub(super) fn is_needed(self) -> bool {
        self != OptionRom2023
    }

    /// The one from 2011 whose work it does.
    fn predecessor(self) -> Self {
        match self {
            Kek2011 | Kek2023 => Kek2011,
            Windows2011 | Windows2023 => Windows2011,
            Uefi2011 | Uefi2023 | OptionRom2023 => Uefi2011,
        }
    }

    fn variable(self) -> Name<'static> {
        match self {
            Kek2011 | Kek2023 => KEK,
            _ => DB,
        }
    }

    /// The SHA-256 of its DER.
    fn fingerprint(self) -> &'static str {
        match self {
            Kek2011 => "a1117f516a32cefcba3f2d1ace10a87972fd6bbe8fe0d0b996e09e65d802a503",
            Kek2023 => "3cd3f0309edae228767a976dd40d9f4affc4fbd5218f2e8cc3c9dd97e8ac6f9d",
            Windows2011 => "e8e95f0733a55e8bad7be0a1413ee23c51fcea64b3c8fa6a786935fddcc71961",
            Windows2023 => "076f1fea90ac29155ebf77c17682f75f1fdd1be196da302dc8461e350a9ae330",
            Uefi2011 => "48e99b991f57fc52f76149599bff0a58c47154229b9f8d603ac40d3500248507",
            Uefi2023 => "f6124e34125bee3fe6d79a574eaa7b91c0e7bd9d929c1a321178efd611dad901",
            OptionRom2023 => "e5be3e64c6e66a281457ecdece0d6d0787577aad2a3a0144262c10c14ba8d8f1",
        }
    }

    /// Its DER, if these variables trust it.
    pub(super) fn find_in(self, variables: &Variables) -> Option<Vec<u8>> {
        let has_fingerprint = |der: &&[u8]| {
            let hash = digest(&SHA256, der);
            let digits = hash.as_ref().iter().map(|byte| format!("{byte:02x}"));
            digits.collect::<String>() == self.fingerprint()
        };
        let lists = variables.value(self.variable())?;
        let found = certificates_in(&lists)?.into_iter().find(has_fingerprint);
        found.map(<[u8]>::to_vec)
    }

    pub(super) fn add_to(self, variables: &mut Variables, der: &[u8]) -> Result<(), FirmwareError> {
        let lists = variables.value(self.variable()).unwrap_or_default();
        if certificates_in(&lists).is_none() {
            return Err(variables.damaged("its list of certificates is damaged"));
        }
        let signature_size = MICROSOFT.len() + der.len();
        let sizes = [LIST_HEADER_LENGTH + signature_size, 0, signature_size];
        let sizes = sizes.map(|size| (size as u32).to_le_bytes());
        let list = [&X509, sizes.as_flattened(), &MICROSOFT, der].concat();
        variables.append(self.variable(), &list)
    }

    /// The names of several, for a sentence.
    pub fn list(certificates: &[Self]) -> String {
        let names: Vec<_> = certificates.iter().map(Self::to_string).collect();
        names.join(", ")
    }
}

/// Those of Microsoft's certificates that a store trusts.
///
/// An owner may have left out a kind on purpose, such as the one that signs others' boot loaders,
/// so only the kinds that a store already trusts can be lacking.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Trusted(Vec<Certificate>);

impl Trusted {
    /// Takes no lock, so the store's VM may be running.
    pub fn read(store: &Path) -> Result<Self, FirmwareError> {
        Ok(Self::by(&Variables::read_store(store)?))
    }

    pub(super) fn by(variables: &Variables) -> Self {
        let is_there = |certificate: &Certificate| certificate.find_in(variables).is_some();
        Self(Certificate::ALL.iter().copied().filter(is_there).collect())
    }

    pub fn certificates(&self) -> &[Certificate] {
        &self.0
    }

    /// The certificates from 2023 that it needs, as it trusts their predecessors.
    pub fn lacking(&self) -> Vec<Certificate> {
        let mut lacking = self.absent_successors();
        lacking.retain(|certificate| certificate.is_needed());
        lacking
    }

    pub(super) fn absent_successors(&self) -> Vec<Certificate> {
        self.absent(|other, trusted| other.predecessor() == trusted)
    }

    /// Of either generation: a new VM may have to boot old media.
    pub(super) fn absent_relatives(&self) -> Vec<Certificate> {
        self.absent(|other, trusted| other.predecessor() == trusted.predecessor())
    }

    fn absent(&self, goes_with: fn(Certificate, Certificate) -> bool) -> Vec<Certificate> {
        let is_wanted = |other: &Certificate| {
            !self.0.contains(other) && self.0.iter().any(|&trusted| goes_with(*other, trusted))
        };
        Certificate::ALL.iter().copied().filter(is_wanted).collect()
    }
}

/// The DER of each certificate in a run of signature lists, unless that is malformed.
fn certificates_in(mut lists: &[u8]) -> Option<Vec<&[u8]>> {
    let mut certificates = Vec::new();
    while !lists.is_empty() {
        let size = |offset| size_at(lists, offset);
        let (list, rest) = lists.split_at_checked(size(LIST_SIZE)?)?;
        let signatures = list.get(LIST_HEADER_LENGTH + size(TYPE_HEADER_SIZE)?..)?;
        let each = size(SIGNATURE_SIZE).filter(|&each| each >= size_of::<Guid>())?;
        if list.starts_with(&X509) {
            let signatures = signatures.chunks_exact(each);
            certificates.extend(signatures.map(|signature| &signature[size_of::<Guid>()..]));
        }
        lists = rest;
    }
    Some(certificates)
}
