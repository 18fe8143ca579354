//! Merging, at a cost that follows the increments.
//!
//! A disk's increments become one file in the backup that stays, under the name that its own had, so
//! later increments find it as before. The full image is linked in below that. A raw one is then
//! *settled*: the increment is written into it where it hides it anyway, and an empty overlay takes
//! the increment's name. An encrypted file can't be changed in place, so a qcow2 one stays as it is,
//! until the increments are a large part of it and writing it anew costs little more.

use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::{fs, io, slice};

use stent_block::{Direct, Format, Image, OpenOptions, is_zero};

use super::Prune;
use super::plan::Merger;
use super::staging::Staging;
use crate::checked::{CheckedFile, Links};
use crate::checksum::Checksum;
use crate::layer::{Layer, layers, read_layers};
use crate::manifest::stem;
use crate::stored::{ClusterFile, sync_directory};
use crate::{CLUSTER, Disk, Error, ErrorKind, ListedFile, Meter, Recipients, Stored, Tell, qcow2};

const STEP: &str = "merging backups";
/// A full qcow2 image is written anew once it is no more than this many times its increments.
const REWRITE_RATIO: u64 = 4;

pub(super) fn merge(merger: &Merger<'_>, options: &Prune, tell: Tell<'_>) -> Result<(), Error> {
    // They may have been settled since the plan was made.
    let chain = [merger.into]
        .into_iter()
        .chain(merger.dropped.iter().copied());
    let chain = chain.map(|it| Stored::open(&it.directory));
    let chain = chain.collect::<Result<Vec<_>, _>>()?;
    let manifest = &chain[0].manifest;
    let recipients = manifest
        .is_encrypted()
        .then(|| Recipients::parse(&manifest.recipients));
    let increments = || {
        manifest
            .disks
            .iter()
            .enumerate()
            .filter(|it| it.1.increment)
    };
    let work = Work {
        options,
        recipients: recipients.transpose()?,
        floor: merger.floor,
        meter: Meter::new(tell, STEP, increments().map(|it| it.1.bytes)),
    };
    // The plan went by the manifests as they were before these were read.
    if let Some(why) = options.obstacle(manifest) {
        return Err(Error::config(format_args!("nothing was merged, as {why}")));
    }
    Staging::change(&chain[0], |staging| {
        for (index, disk) in increments() {
            staging.manifest.disks[index] = work.merge_disk(&layers(&chain, disk), staging)?;
        }
        let is_increment = staging.manifest.disks.iter().any(|it| it.increment);
        staging.manifest.base = merger.floor.filter(|_| is_increment).map(Stored::base_name);
        Ok(())
    })
}

struct Work<'a> {
    options: &'a Prune,
    recipients: Option<Recipients>,
    floor: Option<&'a Stored>,
    meter: Meter<'a>,
}

impl Work<'_> {
    fn merge_disk(&self, all: &[Layer<'_>], staging: &mut Staging<'_>) -> Result<Disk, Error> {
        let (mut disk, (bottom, upper)) = (
            all[0].disk.clone(),
            all.split_last().expect("a disk has a file"),
        );
        let upper_bytes = (upper.iter().map(|it| it.file.bytes)).fold(0, u64::saturating_add);
        disk.increment = bottom.disk.increment;
        let backing = if disk.increment {
            self.floor.and_then(|it| it.backing_name(&disk.serial))
        } else if bottom.is_raw() || bottom.file.bytes / REWRITE_RATIO > upper_bytes {
            let ending = if bottom.is_raw() { "raw" } else { "full.qcow2" };
            let name = format!("{}.{ending}", stem(&disk.file));
            disk.over = Some(staging.manifest.stored_name(&name));
            disk.under_bytes = (!bottom.is_raw()).then(|| bottom.size());
            Some(name)
        } else {
            None
        };

        let Some(over) = &disk.over else {
            let merged = self.write(all, backing, None, staging)?;
            return staging.add(merged).map(|()| disk);
        };
        let mut under = Under::new(bottom)?;
        let merged = self.write(upper, backing, under.as_mut(), staging)?;
        staging.add(merged.clone())?;
        self.link(bottom, staging)?;
        staging.add(ListedFile {
            file: over.clone(),
            checksum: (under.map(|it| it.checksum.to_string())).or(bottom.file.checksum.clone()),
            ..*bottom.file
        })?;
        // qemu-img must find the full image by the time that the increment has its name.
        staging.relist(merged);
        Ok(disk)
    }

    /// Makes one image of the layers.
    fn write(
        &self,
        layers: &[Layer<'_>],
        backing: Option<String>,
        mut under: Option<&mut Under<'_>>,
        staging: &Staging<'_>,
    ) -> Result<ListedFile, Error> {
        let (disk, unwritten) = (layers[0].disk, |error| staging.explain(&error));
        let file =
            (staging.create(0)).and_then(|it| ClusterFile::new(it, self.recipients.as_ref()));
        let mut image = qcow2::Writer::new(file.map_err(unwritten)?, disk.bytes, backing);
        let mut put = |cluster: u64, bytes: &[u8]| {
            let written = match bytes.is_empty() {
                true => image.zero(cluster..cluster + 1),
                false => image.write(cluster * CLUSTER, bytes),
            };
            written.map_err(unwritten)
        };
        // A short last block would change its checksum by growing, so the increment takes it over.
        let old_size = under.as_ref().map(|it| it.layer.size());
        let edge = old_size.filter(|&it| it < disk.bytes && !it.is_multiple_of(CLUSTER));
        let mut edge = edge.map(|it| it / CLUSTER);
        read_layers(
            layers,
            self.options.keys.as_ref(),
            &self.meter,
            |cluster, bytes| {
                edge.take_if(|it| *it == cluster);
                let hidden = under.as_mut().map(|it| it.hide(cluster)).transpose()?;
                // After a trim, an increment has zeros over all of the disk's holes.
                match bytes.is_empty() && hidden.is_some_and(is_zero) {
                    true => Ok(()),
                    false => put(cluster, bytes),
                }
            },
        )?;
        if let Some((under, cluster)) = under.zip(edge) {
            put(cluster, under.hide(cluster)?)?;
        }
        image.finish(&disk.file).map_err(unwritten)
    }

    fn link(&self, layer: &Layer<'_>, staging: &Staging<'_>) -> Result<(), Error> {
        use io::ErrorKind::{CrossesDevices, PermissionDenied, Unsupported};
        match fs::hard_link(layer.path(), staging.scratch()) {
            Err(error)
                if [CrossesDevices, PermissionDenied, Unsupported].contains(&error.kind()) =>
            {
                copy(layer, staging, &self.meter)
            }
            linked => linked.map_err(|error| staging.explain(&error)),
        }
    }
}

/// A raw image, and its checksum without the blocks that an increment hides.
struct Under<'a> {
    layer: &'a Layer<'a>,
    file: CheckedFile,
    /// Clusters that are known to be empty.
    hole: Range<u64>,
    checksum: Checksum,
    block: Vec<u8>,
}

impl<'a> Under<'a> {
    /// Nothing, unless the layer is raw.
    fn new(layer: &'a Layer<'a>) -> Result<Option<Self>, Error> {
        let file = layer.open_file(Links::Refuse);
        let file = file.map_err(|fault| fault.into_error(&layer.path()))?;
        Ok(layer.is_raw().then(|| Self {
            layer,
            file,
            hole: 0..0,
            checksum: listed_checksum(layer),
            block: Vec::new(),
        }))
    }

    /// Gives the block's bytes. Damage, here or elsewhere in the image, still shows in the checksum.
    fn hide(&mut self, cluster: u64) -> Result<&[u8], Error> {
        let unreadable = |error| Error::unreadable(&self.layer.path(), &error);
        if !self.hole.contains(&cluster) {
            let data = self.file.next_data(cluster).map_err(unreadable)?;
            self.hole = cluster..data.unwrap_or(u64::MAX);
        }
        if self.hole.contains(&cluster) {
            return Ok(&[]);
        }
        (self.file.read_block(cluster, &mut self.block)).map_err(unreadable)?;
        self.checksum.add(cluster * CLUSTER, &self.block);
        Ok(&self.block)
    }
}

fn listed_checksum(layer: &Layer<'_>) -> Checksum {
    let listed = layer.file.checksum.as_deref();
    listed.and_then(Checksum::parse).unwrap_or_default()
}

/// To the scratch file, with its holes.
fn copy(layer: &Layer<'_>, staging: &Staging<'_>, meter: &Meter<'_>) -> Result<(), Error> {
    let (path, unwritten) = (layer.path(), |error| staging.explain(&error));
    let unreadable = |error| Error::unreadable(&path, &error);
    let source = (layer.open_file(Links::Refuse)).map_err(|fault| fault.into_error(&path))?;
    let mut target = staging.create(source.size()).map_err(unwritten)?;
    let (mut block, mut from) = (Vec::new(), 0);
    while let Some(index) = source.next_data(from).map_err(unreadable)? {
        meter.reach(0)?;
        source.read_block(index, &mut block).map_err(unreadable)?;
        target.write(index * CLUSTER, &block).map_err(unwritten)?;
        from = index + 1;
    }
    let finished = target.finish("", source.size());
    finished.map(drop).map_err(unwritten)
}

/// Writes each of the backup's increments into the raw image that it lies over.
pub(super) fn settle(directory: &Path, tell: Tell<'_>) -> Result<(), Error> {
    let backup = Stored::open(directory)?;
    let disks = backup.manifest.disks.iter();
    let disks = disks.map(|disk| layers(slice::from_ref(&backup), disk));
    let unsettled =
        (disks.enumerate()).filter(|(_, layers)| layers.iter().any(Layer::is_unsettled));
    let unsettled = Vec::from_iter(unsettled);
    if unsettled.is_empty() {
        return Ok(());
    }
    let meter = Meter::new(tell, STEP, unsettled.iter().map(|it| it.1[0].disk.bytes));
    Staging::change(&backup, |staging| {
        for (index, layers) in &unsettled {
            let (above, raw) = (&layers[0], &layers[1]);
            let checksum = write_through(above, raw, staging, &meter)?;
            let (mut disk, name) = (raw.disk.clone(), &raw.file.file);
            let empty = staging.create(0).and_then(|file| {
                let file = ClusterFile::new(file, None)?;
                qcow2::Writer::new(file, disk.bytes, Some(name.clone())).finish(&disk.file)
            });
            staging.relist(ListedFile::new(name, disk.bytes, checksum));
            staging.add(empty.map_err(|error| staging.explain(&error))?)?;
            disk.restores_to = Some(disk.name().into()).filter(|it| it != name);
            (disk.file, disk.over) = (name.clone(), None);
            staging.manifest.disks[*index] = disk;
        }
        Ok(())
    })
}

/// Returns the raw image's new checksum.
fn write_through(
    above: &Layer<'_>,
    raw: &Layer<'_>,
    staging: &Staging<'_>,
    meter: &Meter<'_>,
) -> Result<Checksum, Error> {
    let (path, size) = (raw.path(), raw.disk.bytes);
    let unwritten = |error: io::Error| staging.explain(&error);
    (raw.open_file(Links::Refuse)).map_err(|fault| fault.into_error(&path))?;
    // Another name for the file, as `cp -al` gives it, must keep what it has.
    if path.metadata().map_err(unwritten)?.nlink() > 1 {
        copy(raw, staging, meter)?;
        let replaced = fs::rename(staging.scratch(), &path);
        (replaced.and_then(|()| sync_directory(&raw.backup.directory))).map_err(unwritten)?;
    }
    let options = OpenOptions {
        format: Some(Format::Raw),
        direct: Direct::Off,
        ..OpenOptions::default()
    };
    let image = Image::open(&path, &options).map_err(|error| {
        let kind = if error.kind.is_busy() {
            ErrorKind::Busy
        } else {
            ErrorKind::Host
        };
        Error::new(kind, error)
    })?;
    let failed = |error: stent_block::IoError| unwritten(error.cause);
    image.grow(size).map_err(failed)?;
    let mut checksum = listed_checksum(raw);
    read_layers(slice::from_ref(above), None, meter, |cluster, bytes| {
        let offset = cluster * CLUSTER;
        checksum.add(offset, bytes);
        let written = match bytes.is_empty() {
            true => image.zero_at(offset..size.min(offset + CLUSTER)),
            false => image.write_at(offset, bytes),
        };
        written.map_err(failed)
    })?;
    image.flush().map_err(failed).map(|()| checksum)
}
