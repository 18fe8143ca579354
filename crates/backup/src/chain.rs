//! Checking and reading a backup with all that it builds on.

use std::io::{self, Read};
use std::path::Path;

use crate::checked::{CheckedFile, Links};
use crate::folder::CHECKING;
use crate::layer::{Image, Layer, layers, plain_text, read_layers};
use crate::lock::Lock;
use crate::{
    CLUSTER, Disk, Error, ErrorKind, Fault, Identities, ListedFile, MANIFEST, Manifest, Meter,
    Stored, Tell,
};

/// Of any file but a disk.
const MAX_SMALL_FILE: u64 = 64 << 20;
/// A disk is handed on in pieces of up to this size.
const PIECE: usize = 2 << 20;

/// No prune changes any of its backups while this lasts.
pub struct Chain {
    /// From the one that was named, down.
    backups: Vec<Stored>,
    /// Why the last one's base is not among them.
    ending: Result<(), Error>,
    keys: Option<Identities>,
    _locks: Vec<Lock>,
}

/// What a check found of one file.
#[derive(Debug)]
pub struct Finding {
    /// Its path from the backup that was named.
    pub name: String,
    pub bytes: u64,
    pub fault: Option<String>,
}

impl Chain {
    /// It opens even if the chain is broken.
    pub fn open(directory: &Path, keys: Option<Identities>) -> Result<Self, Error> {
        // Whatever is no backup is refused for that, and not for its lock.
        Manifest::of(directory)?;
        let mut locks = vec![Lock::shared(directory)?];
        let (backups, ending) = Stored::open(directory)?.chain(|base| {
            locks.extend(
                (!base.is_symlink())
                    .then(|| Lock::shared(base))
                    .transpose()?,
            );
            Ok(())
        });
        match ending {
            Err(error) if error.kind != ErrorKind::Config => Err(error),
            ending => Ok(Self {
                backups,
                ending,
                keys,
                _locks: locks,
            }),
        }
    }

    pub fn manifest(&self) -> &Manifest {
        &self.backups[0].manifest
    }

    /// Those that it builds on, the nearest first.
    pub fn bases(&self) -> &[Stored] {
        &self.backups[1..]
    }

    fn is_whole(layers: &[Layer<'_>]) -> bool {
        layers.last().is_some_and(|it| !it.disk.increment)
    }

    /// Reads each file of the backup, and each that its disks need of the others. It follows the
    /// tables of every image that it has the key to.
    pub fn verify(&self, tell: Tell<'_>) -> Result<Vec<Finding>, Error> {
        let own = &self.backups[0];
        let disks = Vec::from_iter((own.manifest.disks.iter()).map(|it| layers(&self.backups, it)));
        let all = || disks.iter().flatten();
        let tops = || disks.iter().flat_map(|it| it.iter().take(2));
        let layer_of = |file| tops().find(|it| std::ptr::eq(it.file, file));
        let files = (own.manifest.files().iter()).map(|file| (own, file, layer_of(file)));
        let below = all().filter(|it| !std::ptr::eq(it.backup, own));
        let files = Vec::from_iter(files.chain(below.map(|it| (it.backup, it.file, Some(it)))));

        let meter = Meter::new(tell, CHECKING, files.iter().map(|it| it.1.bytes));
        let mut findings = Vec::new();
        for (backup, file, layer) in files {
            let fault = self.check(backup, file, layer, &meter).err();
            let fault = fault.map(|it| it.sort(&backup.path(file))).transpose()?;
            meter.end_part(file.bytes)?;
            findings.push(Finding {
                name: match std::ptr::eq(backup, own) {
                    true => file.file.clone(),
                    false => format!("../{}/{}", backup.name(), file.file),
                },
                bytes: file.bytes,
                fault: fault.map(|it| it.to_string()),
            });
        }
        let last = &self.backups[self.backups.len() - 1].manifest;
        if let (Err(error), Some(base)) = (&self.ending, &last.base)
            && !disks.iter().all(|it| Self::is_whole(it))
        {
            findings.push(Finding {
                name: format!("../{}/{MANIFEST}", base.directory),
                bytes: 0,
                fault: Some(format!("is needed: {error}")),
            });
        }
        Ok(findings)
    }

    fn check(
        &self,
        backup: &Stored,
        listed: &ListedFile,
        layer: Option<&Layer<'_>>,
        meter: &Meter<'_>,
    ) -> Result<(), Fault> {
        let links = match backup.manifest.version {
            ..3 => Links::Follow,
            _ => Links::Refuse,
        };
        let (file, keys) = (
            CheckedFile::open(&backup.path(listed), listed, links)?,
            self.keys.as_ref(),
        );
        let is_legible = keys.is_some() || !backup.manifest.is_encrypted();
        let mut read = Ok(());
        if let Some(layer) = layer.filter(|_| is_legible) {
            read = (layer.leave_out_hidden(&file, meter))
                .and_then(|()| self.follow_tables(layer, &file, meter));
        }
        // That includes the tables that only qemu-img reads.
        if is_legible && backup.manifest.is_encrypted() && read.is_ok() {
            read = authenticate(backup, &file, keys, meter);
        }
        let checked = match layer {
            _ if matches!(read, Err(Fault::Stopped(_))) => Ok(()),
            Some(layer) => layer.finish(&file, |at| meter.reach(at)),
            None => file.finish(|at| meter.reach(at)),
        };
        checked.and(read)
    }

    fn follow_tables(
        &self,
        layer: &Layer<'_>,
        file: &CheckedFile,
        meter: &Meter<'_>,
    ) -> Result<(), Fault> {
        let Image::Qcow2(mut image) = layer.read(file, self.keys.as_ref())? else {
            return Ok(());
        };
        let mut from = 0;
        while let Some(cluster) = image.next(from)? {
            meter.reach(0)?;
            image.check(cluster)?;
            from = cluster + 1;
        }
        Ok(())
    }

    /// The plain text of a file that is no disk, if the backup has it.
    pub fn read_file(&self, name: &str) -> Result<Option<Vec<u8>>, Error> {
        let backup = &self.backups[0];
        let (manifest, name) = (&backup.manifest, backup.manifest.stored_name(name));
        let unlisted = || {
            let found = backup.directory.join(&name).metadata().ok()?;
            (!manifest.has_checksums()).then(|| ListedFile {
                file: name.clone(),
                bytes: found.len(),
                checksum: None,
            })
        };
        let listed = manifest.files().iter().find(|it| it.file == name);
        let Some(listed) = listed.cloned().or_else(unlisted) else {
            return Ok(None);
        };
        let (path, mut bytes) = (backup.path(&listed), Vec::new());
        let mut read = || {
            if listed.bytes > MAX_SMALL_FILE {
                return Err(io::Error::other("it is larger than 64 MiB").into());
            }
            let file = CheckedFile::open(&path, &listed, Links::Refuse)?;
            file.finish(|_| Ok(()))?;
            Ok(plain_text(backup, &file, self.keys.as_ref())?.read_to_end(&mut bytes)?)
        };
        read().map_err(|fault: Fault| fault.into_error(&path))?;
        Ok(Some(bytes))
    }

    /// Gives `write` the disk's data in order, with offsets. The rest is zeros. Nothing that it was
    /// given may be trusted unless this succeeds. The disk is one part of the `meter`.
    pub fn read_disk<E: From<Error>>(
        &self,
        disk: &Disk,
        meter: &Meter<'_>,
        mut write: impl FnMut(u64, &[u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let layers = layers(&self.backups, disk);
        if !Self::is_whole(&layers) {
            self.ending.clone()?;
        }
        let (mut start, mut piece) = (0, Vec::new());
        read_layers(&layers, self.keys.as_ref(), meter, |cluster, bytes| {
            let offset = cluster * CLUSTER;
            if offset != start + piece.len() as u64 || piece.len() >= PIECE {
                write(std::mem::replace(&mut start, offset), &piece)?;
                piece.clear();
            }
            piece.extend_from_slice(bytes);
            Ok::<_, E>(())
        })?;
        write(start, &piece)
    }
}

/// Decrypts all of a file.
fn authenticate(
    backup: &Stored,
    file: &CheckedFile,
    keys: Option<&Identities>,
    meter: &Meter<'_>,
) -> Result<(), Fault> {
    let mut input = plain_text(backup, file, keys)?;
    let (mut buffer, mut done) = (vec![0; CLUSTER as usize], 0);
    while let count @ 1.. = input.read(&mut buffer)? {
        done += count as u64;
        meter.reach(done)?;
    }
    Ok(())
}
