//! The overlays of checkpoints.
//!
//! Any other overlay shares its backing file with whoever reads it. A checkpoint's, which is known
//! by its name, keeps the image below it as the disk itself was kept: locked for writing, fenced and
//! direct. So taking a checkpoint and merging it reopen no file, and let go of no lock.

use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, fchown};
use std::path::{self, Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::MAX_CHAIN;
use crate::error::invalid;
use crate::fencing::Fence;
use crate::host::Host;
use crate::image::open::open_tables;
use crate::image::{Body, file};
use crate::mapped::{Access, CACHE_BYTES, Mapped};
use crate::raw::RawFile;
use crate::{
    BackingFile, Format, Image, IoError, NewImage, OpenError, OpenErrorKind, OpenOptions,
    SECTOR_SIZE, qcow2,
};

const INFIX: &str = ".checkpoint-";
const SUFFIX: &str = ".qcow2";
const ID_LENGTH: usize = 8;
/// Of the base's name, so that the overlay's is not too long for its file system.
const LONGEST_STEM: usize = 200;

const HURRIED: Access = Access {
    writable: true,
    locked: true,
    hurried: true,
};

fn stem_for(base: &Path) -> String {
    let name = base.file_name().unwrap_or_default().to_string_lossy();
    name[..name.floor_char_boundary(LONGEST_STEM)].into()
}

fn stem_of(overlay: &Path) -> Option<&str> {
    let name = overlay.file_name()?.to_str()?;
    let (stem, id) = name.strip_suffix(SUFFIX)?.rsplit_once(INFIX)?;
    (id.len() == ID_LENGTH && id.bytes().all(|it| it.is_ascii_hexdigit())).then_some(stem)
}

impl Image {
    /// The file's name for one of the overlays of the disk at `base`.
    pub fn checkpoint_overlay_name(base: &Path, id: u32) -> String {
        format!("{}{INFIX}{id:0ID_LENGTH$x}{SUFFIX}", stem_for(base))
    }

    pub fn is_checkpoint_overlay(path: &Path) -> bool {
        stem_of(path).is_some()
    }

    /// An overlay that lies beside the file at `base`, and so has data that is newer.
    pub fn checkpoint_overlay_beside(base: &Path) -> Option<PathBuf> {
        // One with a long name has the same stem as its siblings.
        if Self::is_checkpoint_overlay(base) {
            return None;
        }
        let (stem, base) = (stem_for(base), path::absolute(base).ok()?);
        let mut siblings = fs::read_dir(base.parent()?).ok()?.flatten();
        siblings.find_map(|it| Some(it.path()).filter(|it| stem_of(it) == Some(&stem)))
    }

    pub fn has_checkpoints(&self) -> bool {
        self.backing().is_some() && Self::is_checkpoint_overlay(self.path())
    }

    /// The image that the disk had before its checkpoints, which may be this one.
    pub fn checkpoint_base(&self) -> &Self {
        match self.backing().filter(|_| self.has_checkpoints()) {
            Some(below) => below.checkpoint_base(),
            None => self,
        }
    }

    /// Makes an empty overlay on this image, durably. After a failure, a part of it may be left.
    pub fn create_overlay(&self, path: &Path, size: u64) -> io::Result<()> {
        if self.layers_below().count() + 2 > MAX_CHAIN {
            return Err(invalid(format!(
                "a chain holds up to {MAX_CHAIN} images; delete a checkpoint"
            )));
        }
        let mut options = File::options();
        options.read(true).write(true).create_new(true).mode(0o600);
        let (file, directory) = (options.open(path)?, path.with_file_name("."));
        // Root may take a checkpoint of a VM that its owner starts next.
        let model = match self.is_device() {
            true => directory.metadata()?,
            false => self.raw().file().metadata()?,
        };
        _ = fchown(&file, None, Some(model.gid()));
        _ = fchown(&file, Some(model.uid()), None);
        if model.is_file() {
            file.set_permissions(model.permissions())?;
        }
        let new = NewImage {
            backing: Some(self.as_backing_of(path)?),
            ..NewImage::default()
        };
        let host = Host::new(RawFile::new(file, 0, false, None));
        qcow2::create(&host, size, &new)?;
        host.raw.file().sync_all()?;
        File::open(directory)?.sync_all()
    }

    fn as_backing_of(&self, overlay: &Path) -> io::Result<BackingFile> {
        let (own, overlay) = (path::absolute(self.path())?, path::absolute(overlay)?);
        let name = own.file_name().filter(|_| own.parent() == overlay.parent());
        let mut backing = BackingFile::new(name.unwrap_or(own.as_ref()), Some(self.format()));
        if backing.has_protocol() {
            backing.name = Path::new(".").join(&backing.name);
        }
        Ok(backing)
    }

    /// Opens an overlay on this very image, whichever file it names.
    pub fn open_overlay(&self, path: &Path) -> Result<Self, OpenError> {
        let options = OpenOptions {
            format: Some(Format::Qcow2),
            backing: true,
            dormant: false,
            ..self.0.options
        };
        let host = file::open(path, &options).map(|raw| Arc::new(Host::new(raw)));
        let overlay = host.and_then(|host| self.beneath(host, path, &options));
        let path = path.into();
        overlay.map_err(|kind| OpenError { path, kind })
    }

    fn beneath(
        &self,
        host: Arc<Host>,
        path: &Path,
        options: &OpenOptions,
    ) -> Result<Self, OpenErrorKind> {
        let (fence, tables) = (Fence::new(&host, options)?, qcow2::open(&host, HURRIED)?);
        let mapped = Mapped::new(host.clone(), tables, Some(self.clone()), CACHE_BYTES);
        let body = Body::Mapped(mapped.into());
        Self::assemble(path, options, Format::Qcow2, host, body, fence)
    }

    /// Makes everything durable, and leaves the file as if it had been closed and opened again, so
    /// that only another write changes it. No write may be in flight.
    pub fn settle(&self) -> Result<(), IoError> {
        if let Body::Mapped(mapped) = &self.0.body {
            let close = || {
                mapped.close()?;
                mapped.reload(open_tables(self.format(), self.host(), HURRIED)?)
            };
            close().map_err(|kind| self.failure("flush", kind.into_io()))?;
        }
        self.flush()
    }

    /// Gives this overlay again, as one that lies on `below` and names it. That must read as the
    /// present backing file does. No request may be in flight, and once it has succeeded, only the
    /// new image may be written to.
    pub fn rebase(&self, below: &Self) -> Result<Self, IoError> {
        let failed = |cause| self.failure("rebase", cause);
        self.settle()?;
        let host = &self.0.host;
        let old: [u8; SECTOR_SIZE as usize] = host.read_value(0).map_err(failed)?;
        let rebase = || {
            let backing = below.as_backing_of(self.path())?;
            if self.layout().and_then(|it| it.backing.as_ref()) != Some(&backing) {
                rename_backing(host, &old, &backing)?;
            }
            (below.beneath(host.clone(), self.path(), &self.0.options))
                .map_err(OpenErrorKind::into_io)
        };
        rebase().map_err(|error| {
            // This image's next change of the header would otherwise mix the two.
            if host.write(0, &old[..]).and_then(|()| host.sync()).is_err() {
                self.0.dormant.store(true, Ordering::Release);
            }
            failed(error)
        })
    }

    /// Whether an overlay has ever been written to.
    pub fn holds_data(&self) -> Result<bool, OpenError> {
        qcow2::stamp::holds_data(self.host()).map_err(|kind| self.refusal(kind))
    }
}

/// The new name goes where the old one is not, and one write of the first `sector` then gives its
/// place and its format. The offsets are from QEMU's `docs/interop/qcow2.txt`.
fn rename_backing(host: &Host, sector: &[u8], backing: &BackingFile) -> io::Result<()> {
    const NAME_OFFSET: usize = 8;
    const NAME_LENGTH: usize = 16;
    const HEADER_LENGTH: usize = 100;
    const CLUSTER_BITS: usize = 20;
    const PLACES: [u64; 2] = [2048, 3072];
    let word = |at: usize| Some(u32::from_be_bytes(*sector.get(at..)?.first_chunk()?));
    let (name, format) = (backing.name.as_os_str().as_bytes(), backing.format);
    let format = match format.unwrap_or(Format::Raw) {
        Format::Vhd => "vpc",
        format => format.key(),
    };
    // Both stent and QEMU put the format first, and each of its names takes eight bytes.
    let extension = word(HEADER_LENGTH).unwrap_or(0) as usize;
    let has_room = word(extension) == Some(crate::qcow2::BACKING_FORMAT_EXTENSION)
        && word(extension + 4).is_some_and(|length| (1..=8).contains(&length))
        && word(extension + 12).is_some()
        && word(CLUSTER_BITS) >= Some(12)
        && name.len() < 1024;
    if !has_room {
        return Err(invalid(
            "its header has no room for another backing file; use `qemu-img rebase -u`",
        ));
    }
    let place = PLACES[usize::from(word(NAME_OFFSET + 4) == Some(PLACES[0] as u32))];
    host.write(place, name)?;
    host.sync()?;
    let mut sector = sector.to_vec();
    let mut put = |at: usize, bytes: &[u8]| sector[at..][..bytes.len()].copy_from_slice(bytes);
    put(NAME_OFFSET, &place.to_be_bytes());
    put(NAME_LENGTH, &(name.len() as u32).to_be_bytes());
    put(extension + 4, &(format.len() as u32).to_be_bytes());
    put(extension + 8, &[0; 8]);
    put(extension + 8, format.as_bytes());
    host.write(0, &sector[..])?;
    host.sync()
}
