//! The backup that a new one builds on.

use std::path::Path;

use crate::layer::layers;
use crate::lock::Lock;
use crate::{Error, MAX_CHAIN, Manifest, Recipients, Stored};

/// No prune drops or changes the backup while this lasts. One may still merge those below it.
#[derive(Debug)]
pub struct Base {
    stored: Stored,
    stored_length: usize,
    _lock: Lock,
}

impl Base {
    /// It fails if the directory is no backup, or is being pruned. It reads no disk.
    pub fn open(directory: &Path) -> Result<Self, Error> {
        let _lock = Lock::shared(directory)?;
        let stored = Stored::open(directory)?;
        Ok(Self {
            stored_length: stored.clone().chain(|_| Ok(())).0.len(),
            stored,
            _lock,
        })
    }

    pub fn stored(&self) -> &Stored {
        &self.stored
    }

    pub fn manifest(&self) -> &Manifest {
        &self.stored.manifest
    }

    /// With itself, the full backup, and those that prunes have merged away. Otherwise a series that
    /// is pruned would never be read whole again.
    pub fn chain_length(&self) -> usize {
        (self.stored_length).max(self.manifest().increments_since_full as usize + 1)
    }

    /// Why a disk of this serial and size can't be an increment on this, as a clause that can follow
    /// "because". It looks at the length of every file that the disk needs.
    pub fn obstacle(
        &self,
        serial: &str,
        size: u64,
        recipients: Option<&Recipients>,
    ) -> Option<String> {
        let (manifest, name) = (self.manifest(), self.stored.name());
        let why = match manifest.disk(serial) {
            _ if manifest.id.is_none() => "was made before stent tracked changes",
            _ if manifest.recipients != recipients.map(Recipients::keys).unwrap_or_default() => {
                match manifest.is_encrypted() {
                    true if recipients.is_some() => "is encrypted to other recipients",
                    true => "is encrypted",
                    false => "is not encrypted",
                }
            }
            _ if self.stored_length >= MAX_CHAIN => "ends a chain that is as long as one can be",
            _ if !self.stored.directory.ends_with(&name) => "has a name that is not UTF-8",
            None => "lacks this disk",
            Some(disk) if disk.bytes > size => "has a larger disk of this serial",
            // A prune may have removed a file just as it was looked for.
            Some(_) => return self.damage(serial).and_then(|_| self.damage(serial)),
        };
        Some(format!("the backup {name} {why}"))
    }

    /// As the chain is now.
    fn damage(&self, serial: &str) -> Option<String> {
        let (chain, ending) = self.stored.clone().chain(|_| Ok(()));
        if ending.is_err() || Stored::open(&self.stored.directory).as_ref() != Ok(&self.stored) {
            let name = self.stored.name();
            return Some(format!(
                "the backup {name} has a broken chain, as `stent verify` shows"
            ));
        }
        let mut layers = layers(&chain, self.manifest().disk(serial)?).into_iter();
        let lacking = layers.find(|it| !it.is_there())?;
        Some(format!(
            "{} is missing or damaged",
            lacking.path().display()
        ))
    }
}
