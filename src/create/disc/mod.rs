//! Reading files from a CD or DVD image, and making one.
//!
//! Microsoft's media keep their files in UDF, and have only a note in ISO 9660. virtio-win's have
//! ISO 9660 alone.

mod files;
mod iso9660;
#[cfg(test)]
mod tests;
mod udf;
mod write;

use std::ops::Range;
use std::path::Path;

use stent_block::Image;
use stent_vmm::Explain;

pub(crate) use files::{Contents, Files, check_name};
pub(super) use write::write;

use crate::Error;
use crate::new_vm::bytes;

const BLOCK_SIZE: usize = 2048;
/// Far more than a real directory takes.
const DIRECTORY_LIMIT: usize = 1 << 20;

pub(crate) struct Disc {
    image: Image,
    udf: Option<udf::Volume>,
    root: Node,
}

/// A file or a directory.
#[derive(Clone, Debug, Default)]
pub(crate) struct Node {
    pub name: String,
    pub is_directory: bool,
    /// Where its contents are in the image.
    extents: Vec<Range<u64>>,
}

impl Node {
    pub fn size(&self) -> u64 {
        self.extents.iter().map(|run| run.end - run.start).sum()
    }
}

impl Disc {
    /// Refuses an image that is incomplete.
    pub fn open(path: &Path) -> Result<Self, Error> {
        let image = Image::open_disc(path).map_err(Explain::explain)?;
        let (udf, root) = match udf::Volume::find(&image)? {
            Some((volume, root)) => (Some(volume), root),
            None => (None, iso9660::root(&image)?),
        };
        Ok(Self { image, udf, root })
    }

    pub fn path(&self) -> &Path {
        self.image.path()
    }

    pub fn label(&self) -> Result<String, Error> {
        iso9660::label(&self.image)
    }

    pub fn boot_support(&self) -> Result<BootSupport, Error> {
        iso9660::boot_support(&self.image)
    }

    /// Follows a path with `/` between its names, in any case.
    pub fn find(&self, path: &str) -> Result<Option<Node>, Error> {
        let mut node = self.root.clone();
        for name in path.split('/') {
            let mut children = self.list(&node)?.into_iter();
            // Plain ISO 9660 has no hyphen.
            let spellings = [name, &name.replace('-', "_")];
            let is_it = |child: &Node| {
                spellings
                    .iter()
                    .any(|it| child.name.eq_ignore_ascii_case(it))
            };
            match children.find(is_it) {
                Some(child) => node = child,
                None => return Ok(None),
            }
        }
        Ok(Some(node))
    }

    pub fn list(&self, directory: &Node) -> Result<Vec<Node>, Error> {
        if !directory.is_directory {
            return Ok(Vec::new());
        }
        let records = self.read(directory, 0, DIRECTORY_LIMIT)?;
        match &self.udf {
            Some(volume) => volume.children(&self.image, &records),
            None => Ok(iso9660::children(&self.root, &records)),
        }
    }

    /// Reads up to `length` bytes of a file.
    pub fn read(&self, file: &Node, mut offset: u64, length: usize) -> Result<Vec<u8>, Error> {
        let mut contents = Vec::new();
        for run in &file.extents {
            let skipped = offset.min(run.end - run.start);
            offset -= skipped;
            let start = run.start + skipped;
            let count = (run.end - start).min((length - contents.len()) as u64);
            contents.extend(bytes::read(&self.image, start, count as usize)?);
        }
        Ok(contents)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct BootSupport {
    pub bios: bool,
    pub uefi: bool,
    /// It has an image for UEFI, without a loader for x64.
    pub other_uefi: bool,
}

fn block(image: &Image, number: u64) -> Result<Vec<u8>, Error> {
    bytes::read(image, number * BLOCK_SIZE as u64, BLOCK_SIZE)
}

fn extent(block: u64, length: u64) -> Range<u64> {
    let start = block * BLOCK_SIZE as u64;
    start..start + length
}

fn from_utf16_be(bytes: &[u8]) -> String {
    let (text, _) = encoding_rs::UTF_16BE.decode_without_bom_handling(bytes);
    text.into()
}
