//! The files that make up a disk, and reading them as one.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::io::{self, Read, Seek};
use std::path::PathBuf;

use crate::checked::{CheckedFile, Links};
use crate::error::invalid;
use crate::manifest::{plain_name, stem};
use crate::{CLUSTER, Disk, Error, Fault, Identities, ListedFile, Meter, Stored, qcow2};

/// One file of a disk. Which lies below which is the manifests' word, and never an image's.
#[derive(Clone, Copy)]
pub(crate) struct Layer<'a> {
    pub backup: &'a Stored,
    pub disk: &'a Disk,
    pub file: &'a ListedFile,
    base: Option<&'a Stored>,
}

/// Those of a disk of the chain's first backup, from the top down. They stop where the chain does.
pub(crate) fn layers<'a>(chain: &'a [Stored], top: &'a Disk) -> Vec<Layer<'a>> {
    let (mut layers, mut next) = (Vec::new(), Some(top));
    for (index, backup) in chain.iter().enumerate() {
        let (Some(disk), base) = (next, chain.get(index + 1)) else {
            break;
        };
        let names = [&disk.file].into_iter().chain(&disk.over);
        layers.extend(names.map(|name| Layer {
            backup,
            disk,
            file: backup.manifest.listed(name),
            base,
        }));
        next = (base.filter(|_| disk.increment)).and_then(|it| it.manifest.disk(&disk.serial));
    }
    layers
}

impl Layer<'_> {
    pub fn path(&self) -> PathBuf {
        self.backup.path(self.file)
    }

    pub fn is_raw(&self) -> bool {
        self.file.file.ends_with(".raw")
    }

    /// Of the disk in it.
    pub fn size(&self) -> u64 {
        match self.disk.under_bytes.filter(|_| self.is_under()) {
            _ if self.is_raw() => self.file.bytes,
            size => size.unwrap_or(self.disk.bytes),
        }
    }

    fn is_under(&self) -> bool {
        self.file.file != self.disk.file
    }

    /// A prune is writing the layer above into this one, which may grow to the disk's size.
    pub fn is_unsettled(&self) -> bool {
        self.is_under() && self.is_raw()
    }

    /// By its length alone.
    pub fn is_there(&self) -> bool {
        let longest = match self.is_unsettled() {
            true => self.disk.bytes,
            false => self.file.bytes,
        };
        let found = self.path().symlink_metadata();
        found.is_ok_and(|it| it.is_file() && (self.file.bytes..=longest).contains(&it.len()))
    }

    /// Whether qemu-img would go from this file to the same layer as stent does.
    fn is_right_backing(&self, name: Option<&str>) -> bool {
        if self.is_under() || !self.disk.increment {
            let over = self.disk.over.as_deref().filter(|_| !self.is_under());
            return name == over.map(plain_name);
        }
        let base = self.backup.manifest.base.as_ref();
        let file = name.zip(base).and_then(|(name, base)| {
            let within = name.strip_prefix("../")?.strip_prefix(&*base.directory)?;
            within.strip_prefix('/')
        });
        // Besides a disk's own file, a base may have the empty overlay that a merge left in its place.
        let is_disk = |file: &str, Stored { manifest, .. }: &Stored| {
            let name = manifest.stored_name(file);
            manifest.files().iter().any(|it| it.file == name)
                && (manifest.disk(&self.disk.serial))
                    .is_some_and(|it| stem(&it.file) == stem(file) && it.over != Some(name))
        };
        file.is_some_and(|file| self.base.is_none_or(|base| is_disk(file, base)))
    }

    pub fn open_file(&self, links: Links) -> Result<CheckedFile, Fault> {
        CheckedFile::open(&self.path(), self.file, links)
    }

    /// `file` is its own.
    pub fn read(&self, file: &CheckedFile, keys: Option<&Identities>) -> Result<Image, Fault> {
        if self.is_raw() {
            return Ok(Image::Raw(file.clone()));
        }
        let input = plain_text(self.backup, file, keys)?;
        let image = qcow2::Reader::new(input, self.size())?;
        match self.is_right_backing(image.backing()) {
            true => Ok(Image::Qcow2(image)),
            false => Err(invalid("its backing file is not the one in its chain").into()),
        }
    }

    /// Reads the rest of its `file`, and compares the checksum.
    pub fn finish(
        &self,
        file: &CheckedFile,
        reach: impl Fn(u64) -> Result<(), Error>,
    ) -> Result<(), Fault> {
        match file.finish(reach) {
            Err(Fault::Longer(..)) if self.is_there() => Ok(()),
            checked => checked,
        }
    }

    /// Has its `file` leave out the blocks that its checksum does, if it is unsettled.
    pub fn leave_out_hidden(&self, file: &CheckedFile, meter: &Meter<'_>) -> Result<(), Fault> {
        if !self.is_unsettled() {
            return Ok(());
        }
        let above = Self {
            file: self.backup.manifest.listed(&self.disk.file),
            ..*self
        };
        let (mut image, mut from) = (above.read(&above.open_file(Links::Refuse)?, None)?, 0);
        while let Some(cluster) = image.next(from)? {
            meter.reach(0)?;
            file.leave_out(cluster);
            from = cluster + 1;
        }
        Ok(())
    }
}

pub(crate) trait Input: Read + Seek {}

impl<T: Read + Seek> Input for T {}

pub(crate) fn plain_text(
    backup: &Stored,
    file: &CheckedFile,
    keys: Option<&Identities>,
) -> Result<Box<dyn Input>, Fault> {
    match keys {
        _ if !backup.manifest.is_encrypted() => Ok(Box::new(file.clone())),
        Some(keys) => Ok(Box::new(keys.decrypt(file.clone())?)),
        None => Err(Fault::Stopped(Error::config(format_args!(
            "{} is encrypted; pass its key file with `--identity`",
            backup.directory.display()
        )))),
    }
}

/// A layer's clusters, to be read forwards.
pub(crate) enum Image {
    Raw(CheckedFile),
    Qcow2(qcow2::Reader<Box<dyn Input>>),
}

impl Image {
    pub fn next(&mut self, cluster: u64) -> io::Result<Option<u64>> {
        match self {
            Self::Raw(file) => file.next_data(cluster),
            Self::Qcow2(image) => image.next(cluster),
        }
    }

    /// The cluster that was just found. It is zeros from where `bytes` ends.
    pub fn read(&mut self, cluster: u64, bytes: &mut Vec<u8>) -> io::Result<()> {
        match self {
            Self::Raw(file) => file.read_block(cluster, bytes),
            Self::Qcow2(image) => image.read(cluster, bytes),
        }
    }
}

/// Gives `take` each cluster that any of the layers holds, in order and from the highest that does.
/// A cluster is zeros from where its bytes end. Every checksum has been compared once this succeeds.
pub(crate) fn read_layers<E: From<Error>>(
    layers: &[Layer<'_>],
    keys: Option<&Identities>,
    meter: &Meter<'_>,
    mut take: impl FnMut(u64, &mut Vec<u8>) -> Result<(), E>,
) -> Result<(), E> {
    let failed = |depth: usize, fault: Fault| fault.into_error(&layers[depth].path());
    let (mut files, mut images, mut ahead) = (Vec::new(), Vec::new(), BinaryHeap::new());
    for (depth, layer) in layers.iter().enumerate() {
        let mut open = || {
            let file = layer.open_file(Links::Refuse)?;
            layer.leave_out_hidden(&file, meter)?;
            let mut image = layer.read(&file, keys)?;
            ahead.extend(image.next(0)?.map(|it| Reverse((it, depth))));
            files.push(file);
            images.push(image);
            Ok(meter.reach(0)?)
        };
        open().map_err(|fault| failed(depth, fault))?;
    }
    let (mut bytes, mut taken) = (Vec::new(), None);
    while let Some(Reverse((cluster, depth))) = ahead.pop() {
        let (image, unreadable) = (&mut images[depth], |it: io::Error| failed(depth, it.into()));
        if taken.replace(cluster) != Some(cluster) {
            meter.reach(cluster * CLUSTER)?;
            image.read(cluster, &mut bytes).map_err(unreadable)?;
            take(cluster, &mut bytes)?;
        }
        let next = image.next(cluster + 1).map_err(unreadable)?;
        ahead.extend(next.map(|it| Reverse((it, depth))));
    }
    for (depth, (layer, file)) in layers.iter().zip(&files).enumerate() {
        (layer.finish(file, |_| meter.reach(0))).map_err(|fault| failed(depth, fault))?;
    }
    Ok(meter.end_part(layers[0].disk.bytes)?)
}
