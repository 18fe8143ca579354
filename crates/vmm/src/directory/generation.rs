//! The generation id, which tells a guest that it may have gone back in time.
//!
//! Each change sends a domain controller through recovery. So an id that a restore has issued is
//! kept in the VM's directory, and stands in for the settings' one until that changes.

use std::path::Path;
use std::{fs, io};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::files::write_whole;
use crate::plan::{Blueprint, identity};
use crate::spec::Config;

const NAME: &str = "generation.json";
const VERSION: u32 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Generation {
    pub id: Uuid,
    /// The settings' id, if this is another.
    pub replaces: Option<Uuid>,
}

#[derive(Serialize, Deserialize)]
struct File {
    version: u32,
    id: String,
    replaces: String,
}

impl Generation {
    pub fn new(config: &Config, blueprint: Option<&Blueprint>) -> Self {
        let configured = identity::generation_id(&config.spec);
        if let Some(blueprint) = blueprint {
            let id = Uuid::from_bytes_le(blueprint.generation_id);
            // The guest's own settings count, so that an edit since its boot is not lost.
            let was = blueprint.configured_generation_id.map(Uuid::from_bytes_le);
            let replaces = was.or(configured).filter(|&it| it != id);
            return Self { id, replaces };
        }
        let kept = config.directory.as_deref().and_then(Self::read);
        kept.filter(|kept| kept.replaces == configured)
            .unwrap_or_else(|| Self {
                // Without one, nothing says that this is the VM that last had these disks.
                id: configured.unwrap_or_else(Uuid::new_v4),
                replaces: None,
            })
    }

    pub fn configured(self) -> Uuid {
        self.replaces.unwrap_or(self.id)
    }

    /// A file that is lost costs one more change of the id, which is the safe way to err.
    fn read(directory: &Path) -> Option<Self> {
        let text = crate::files::read_text("generation", &directory.join(NAME)).ok()?;
        let file: File = serde_json::from_str(&text).ok()?;
        (file.version == VERSION).then_some(Self {
            id: file.id.parse().ok()?,
            replaces: Some(file.replaces.parse().ok()?),
        })
    }

    /// For the boots to come.
    pub fn keep(self, directory: &Path) {
        let write = || match self.replaces {
            _ if Self::read(directory) == self.replaces.and(Some(self)) => Ok(()),
            None => fs::remove_file(directory.join(NAME)),
            Some(replaces) => {
                let file = File {
                    version: VERSION,
                    id: self.id.to_string(),
                    replaces: replaces.to_string(),
                };
                let text = serde_json::to_string_pretty(&file)?;
                write_whole(directory, NAME, &(text + "\n"))
            }
        };
        if let io::Result::Err(error) = write() {
            tracing::warn!(
                "cannot write {NAME} in the VM's directory: {error}; set `generation-id` to {}, or \
                 the next boot changes it again",
                self.id
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Config;

    #[test]
    fn version_1_stands_in_for_the_one_id_that_it_names() {
        let directory = tempfile::tempdir().unwrap();
        fs::write(directory.path().join("vm.toml"), "").unwrap();
        let fixture = include_str!("generation-v1.json");
        fs::write(directory.path().join(NAME), fixture).unwrap();
        let id_for = |byte| {
            let config = Config::load(directory.path()).unwrap().into_builder();
            let config = config.generation_id(u128::from_ne_bytes([byte; 16]));
            Generation::new(&config.build(), None).id.into_bytes()
        };
        assert_eq!([id_for(0x11), id_for(0x33)], [[0x22; 16], [0x33; 16]]);
    }
}
