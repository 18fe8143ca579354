//! The backup that a new one builds on.

use std::path::Path;

use crate::layer::layers;
use crate::lock::Lock;
use crate::{Error, MAX_CHAIN, Manifest, Recipients, Stored};

/// No prune drops or changes the backup while this lasts.
#[derive(Debug)]
pub struct Base {
    chain: Vec<Stored>,
    ending: Result<(), Error>,
    _lock: Lock,
}

impl Base {
    /// It fails if the directory is no backup, or is being pruned. It reads no disk.
    pub fn open(directory: &Path) -> Result<Self, Error> {
        let lock = Lock::shared(directory)?;
        let walk = || Stored::open(directory).map(|it| it.chain(|_| Ok(())));
        let (mut chain, mut ending) = walk()?;
        // A prune may have merged its older backups just then.
        if ending.is_err() {
            (chain, ending) = walk()?;
        }
        Ok(Self {
            chain,
            ending,
            _lock: lock,
        })
    }

    pub fn stored(&self) -> &Stored {
        &self.chain[0]
    }

    pub fn manifest(&self) -> &Manifest {
        &self.stored().manifest
    }

    /// With itself and the full backup.
    pub fn chain_length(&self) -> usize {
        self.chain.len()
    }

    /// Why a disk of this serial and size can't be an increment on this, as a clause that can follow
    /// "because". It looks at the length of every file that the disk needs.
    pub fn obstacle(
        &self,
        serial: &str,
        size: u64,
        recipients: Option<&Recipients>,
    ) -> Option<String> {
        let (manifest, name) = (self.manifest(), self.stored().name());
        let why = match manifest.disk(serial) {
            _ if manifest.id.is_none() => "was made before stent tracked changes",
            _ if manifest.recipients != recipients.map(Recipients::keys).unwrap_or_default() => {
                match manifest.is_encrypted() {
                    true if recipients.is_some() => "is encrypted to other recipients",
                    true => "is encrypted",
                    false => "is not encrypted",
                }
            }
            _ if self.ending.is_err() => "has a broken chain, as `stent verify` shows",
            _ if self.chain.len() >= MAX_CHAIN => "ends a chain that is as long as one can be",
            _ if !self.stored().directory.ends_with(&name) => "has a name that is not UTF-8",
            None => "lacks this disk",
            Some(disk) if disk.bytes > size => "has a larger disk of this serial",
            Some(disk) => {
                let lacking = layers(&self.chain, disk)
                    .into_iter()
                    .find(|it| !it.is_there());
                return lacking.map(|it| format!("{} is missing or damaged", it.path().display()));
            }
        };
        Some(format!("the backup {name} {why}"))
    }
}
