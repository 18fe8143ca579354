//! Opening what an image is made of: its parts, and the images below it.

mod checkpoint;

use std::path::{Path, PathBuf};

use super::lookup::{Location, spellings};
use super::open::{Opener, Purpose};
use crate::host::Host;
use crate::mapped::Parent;
use crate::{BackingFile, Format, Image, OpenErrorKind, OpenOptions};

/// The most images in a chain.
pub(crate) const MAX_CHAIN: usize = 64;

impl Opener<'_> {
    fn find(
        &mut self,
        by: &Path,
        name: &Path,
        options: &OpenOptions,
    ) -> Result<Location, OpenErrorKind> {
        Location::find(self.lookup.as_deref_mut(), by, name, options.backing)
    }

    /// Opens a file of a VMDK by the first of its names that leads anywhere.
    pub(crate) fn open_part(
        &mut self,
        by: &Path,
        names: &[PathBuf],
        options: &OpenOptions,
    ) -> Result<(Host, PathBuf), OpenErrorKind> {
        let mut missing = None;
        for name in spellings(names, false) {
            let (path, opened) = match self.find(by, &name, options) {
                Err(kind @ OpenErrorKind::BackingNotAllowed(_)) => return Err(kind),
                Err(kind) => (name, Err(kind)),
                Ok(location) => (location.path.clone(), location.open(options)),
            };
            match opened {
                Err(kind @ OpenErrorKind::Missing) => {
                    missing.get_or_insert(kind.within("part", &path));
                }
                opened => return opened.map_err(|kind| kind.within("part", &path)),
            }
        }
        Err(missing.unwrap_or(OpenErrorKind::MissingPart))
    }

    /// Opens the disk that a snapshot was taken of.
    pub(crate) fn open_parent(
        &mut self,
        child: &Path,
        parent: &Parent,
        format: Format,
        options: &OpenOptions,
    ) -> Result<Image, OpenErrorKind> {
        use OpenErrorKind::*;
        if self.purpose == Purpose::Guest {
            return Err(Differencing(format));
        } else if self.chain.len() == MAX_CHAIN {
            return Err(TooManySnapshots);
        }
        let options = OpenOptions {
            format: Some(format),
            ..*options
        };
        let (depth, mut wrong, mut refusal) = (self.chain.len(), None, None);
        for name in spellings(&parent.names, true) {
            self.chain.truncate(depth);
            let (path, opened) = match self.find(child, &name, &options) {
                Err(kind) => (name, Err(kind)),
                Ok(it) => (it.path.clone(), self.open_at(it, &options, Some(parent))),
            };
            // Any other failure ends the search, or each level would multiply the tries.
            match opened {
                Err(Missing) => {}
                Err(kind @ (BackingNotAllowed(_) | Refused(_))) => {
                    refusal.get_or_insert(Box::new(kind));
                }
                Err(WrongParent | BackingLoop) => {
                    wrong.get_or_insert(WrongParent.within("parent", &path));
                }
                opened => return opened.map_err(|kind| kind.within("parent", &path)),
            }
        }
        // A namesake beside the child says little while the real one is out of bounds.
        Err(match (wrong, parent.names.first()) {
            (Some(wrong), _) if refusal.is_none() => wrong,
            (wrong, Some(name)) => MissingParent {
                name: name.clone(),
                is_replaced: wrong.is_some(),
                refusal,
            },
            (_, None) => Damaged {
                format,
                reason: "it holds only the changes to a parent, and names none".into(),
            },
        })
    }

    pub(super) fn open_backing(
        &mut self,
        overlay: &Path,
        backing: &BackingFile,
        options: &OpenOptions,
    ) -> Result<Image, OpenErrorKind> {
        if !options.backing {
            return Err(OpenErrorKind::BackingNotAllowed(backing.name.clone()));
        }
        if backing.has_protocol() {
            return Err(OpenErrorKind::Unsupported {
                format: Format::Qcow2,
                feature: "a backing file that is reached by a protocol".into(),
                remedy: "merge them with `qemu-img convert -O qcow2 IMAGE NEW.qcow2`",
            });
        }
        if backing.format.is_none() {
            return Err(OpenErrorKind::UnknownBackingFormat(backing.name.clone()));
        }
        if self.chain.len() == MAX_CHAIN {
            return Err(OpenErrorKind::ChainTooLong);
        }
        let options = OpenOptions {
            read_only: options.read_only || !Image::is_checkpoint_overlay(overlay),
            format: backing.format,
            ..*options
        };
        let location = (self.find(overlay, &backing.name, &options))
            .map_err(|kind| kind.within("backing file", &backing.name))?;
        let path = location.path.clone();
        (self.open_at(location, &options, None)).map_err(|kind| kind.within("backing file", &path))
    }
}
