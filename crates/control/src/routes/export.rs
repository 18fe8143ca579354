//! Serving a backup over NBD.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::api::{Consistency, timestamp};

/// An instant that is being served over NBD.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Exported {
    /// The id of this point, which a later export can name as its `base`.
    pub id: String,
    /// The id of the point that the bitmaps count from, if there is a bitmap.
    pub base: Option<String>,
    /// The instant that it shows, in RFC 3339 and UTC.
    pub taken_at: String,
    /// What state the guest's data is in.
    pub consistency: Consistency,
    /// The Unix socket.
    pub socket: PathBuf,
    /// The disks, and then the settings, the UEFI variables and the TPM's state.
    pub exports: Vec<ExportedFile>,
    /// Why it is not frozen, and what it leaves out, a sentence each.
    pub notes: Vec<String>,
}

/// One of the things that are served.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct ExportedFile {
    /// What an NBD client asks for. For a disk it is the serial.
    pub name: String,
    /// Where a copy of it belongs in a VM's directory.
    pub file: String,
    /// Its size.
    pub bytes: u64,
    /// Whether it is a disk.
    pub disk: bool,
    /// The NAME in the context `qemu:dirty-bitmap:NAME`, if its changes since the base are known.
    pub bitmap: Option<String>,
    /// Why a disk has no bitmap.
    pub no_bitmap_because: Option<String>,
}

impl From<stent_vmm::Export> for Exported {
    fn from(export: stent_vmm::Export) -> Self {
        let exports = export.exports.into_iter().map(|it| ExportedFile {
            name: it.name,
            file: it.file,
            bytes: it.bytes,
            disk: it.is_disk,
            bitmap: it.bitmap,
            no_bitmap_because: it.no_bitmap_because,
        });
        Self {
            id: export.id,
            base: export.base,
            taken_at: timestamp(export.time, 3),
            consistency: export.consistency.into(),
            socket: export.socket,
            exports: exports.collect(),
            notes: export.notes,
        }
    }
}
