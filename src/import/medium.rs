//! The disks and discs that a definition names, and their copies.

use std::collections::HashSet;
use std::fmt::Display;
use std::io::{self, Read};
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use stent_block::{Format, Image, MakeError, NewImage, OpenOptions, SECTOR_SIZE, Sectors};
use stent_import::{Boot, Definition, FileName, Source, Stream, Tpm, Window};
use stent_vmm::{Explain, Relay};

use super::ImageReport;
use crate::new_vm::Draft;
use crate::{Error, ErrorKind};

/// What VHDX and VMDK allow.
const MAX_SIZE: u64 = 64 << 40;
const CHECK_BUFFER: usize = 1 << 20;

#[derive(Default)]
pub(super) struct Media {
    pub disks: Vec<Medium>,
    /// One for each CD drive.
    pub discs: Vec<Option<Medium>>,
    pub obstacles: Vec<Error>,
}

#[derive(Default)]
pub(super) struct Medium {
    /// In the new directory. The extension settles the format, whatever the guest writes.
    pub name: String,
    /// Without one, it is blank.
    file: Option<FileName>,
    /// The definition's, which may be more than the image has.
    capacity: u64,
    sources: Vec<PathBuf>,
    /// In all the pieces of its own file.
    stored_bytes: u64,
    /// The source's, or else the copy's once that is made.
    pub image: Option<Image>,
    /// It is read once, from its start to its end.
    is_streamed: bool,
    pub format: Option<Format>,
    pub sectors: Option<Sectors>,
    pub id: Option<[u8; 16]>,
}

impl Media {
    pub fn open(source: &Source, vm: &mut Definition) -> Self {
        let tpm = match &vm.tpm {
            Some(Tpm::State(file)) => Some(file),
            _ => None,
        };
        let state = vm.uefi_vars.iter().chain(tpm);
        let state = state.filter_map(|it| Some(source.find(None, &it.name).ok()?.path));
        let (mut this, mut taken) = (Self::default(), HashSet::from_iter(state));
        for (index, disk) in vm.disks.iter().enumerate() {
            let mut medium = Medium::new(format!("disk{index}.raw"), disk.file.clone());
            medium.capacity = disk.capacity.unwrap_or(0);
            this.obstacles.extend(medium.open(source, &mut taken).err());
            this.disks.push(medium);
        }
        for (index, disc) in vm.cdroms.clone().into_iter().enumerate() {
            let mut medium = Medium::new(format!("cdrom{index}.iso"), disc.clone());
            let opened = medium.open(source, &mut HashSet::new());
            if let (Some(disc), Err(_)) = (&disc, &opened) {
                vm.omit(
                    format_args!("the disc {}, which can't be read", disc.name),
                    "the drive is empty; give it a `path` in vm.toml if the guest needs it",
                );
            }
            this.discs.push(disc.and(opened.ok()).map(|()| medium));
        }
        let all = Vec::from_iter(this.all().flat_map(|it| it.sources.clone()));
        for path in all.iter().filter(|it| source.is_unlisted(it)) {
            vm.omit_check(path);
        }
        this
    }

    fn all(&self) -> impl Iterator<Item = &Medium> {
        self.disks.iter().chain(self.discs.iter().flatten())
    }

    /// Whether copying would tell nothing more of them.
    pub fn is_known(&self) -> bool {
        self.all().all(|it| it.file.is_none() || it.image.is_some())
    }

    pub fn first_to_boot(&self, vm: &Definition) -> Option<&Image> {
        let disk = vm.boot.iter().find_map(|entry| match entry {
            Boot::Disk(index) => Some(index.unwrap_or(0)),
            _ => None,
        });
        self.disks.get(disk.unwrap_or(0))?.image.as_ref()
    }

    pub fn reports(&self) -> Vec<ImageReport> {
        let report = |medium: &Medium| ImageReport {
            file: medium.name.clone(),
            size_bytes: Some(medium.size()).filter(|&it| it != 0),
            sources: Vec::from_iter(medium.sources.iter().map(|it| it.display().to_string())),
        };
        self.all().map(report).collect()
    }

    pub fn copy(
        &mut self,
        source: &mut Source,
        draft: &mut Draft,
        relay: &Relay,
    ) -> Result<(), Error> {
        let total = self.all().map(Medium::work).sum();
        let mut done = 0;
        for medium in self.disks.iter_mut().chain(self.discs.iter_mut().flatten()) {
            let work = medium.work();
            let tell = |part: u64| match relay.tell("copying the disks", done + part, total) {
                Ok(()) => ControlFlow::Continue(()),
                Err(_) => ControlFlow::Break(()),
            };
            draft.made_by(&medium.name.clone(), |path| medium.copy(source, path, tell))?;
            done += work;
        }
        source
            .unchecked()
            .iter()
            .try_for_each(|file| check(source, file, relay))
    }
}

impl Medium {
    fn new(name: String, file: Option<FileName>) -> Self {
        Self {
            name,
            file,
            ..Self::default()
        }
    }

    /// `taken` has the files of the disks before it.
    fn open(&mut self, source: &Source, taken: &mut HashSet<PathBuf>) -> Result<(), Error> {
        let Some(file) = &self.file else {
            return match self.capacity {
                1..=MAX_SIZE => Ok(()),
                size => Err(Error::config(format_args!(
                    "a blank disk can't have {size} bytes; mend its capacity in the definition"
                ))),
            };
        };
        self.format = format(file)?;
        let pieces = source
            .pieces(file)
            .map_err(|error| unreadable(&file.name, error))?;
        self.stored_bytes = pieces.iter().map(|(_, length)| length).sum();
        self.sources = pieces.into_iter().map(|(path, _)| path).collect();
        if !taken.insert(self.sources[0].clone()) {
            return Err(unreadable(
                &file.name,
                format_args!(
                    "{} is another of the VM's disks; keep each disk in a folder named as its old \
                 one, and add `--search` for the folder above those",
                    self.sources[0].display()
                ),
            ));
        }
        self.is_streamed = file.is_gzipped || file.is_chunked;
        if self.is_streamed {
            return Ok(());
        }
        let image = open(source, file)?;
        self.is_streamed = file.is_stream_optimized && image.files().len() == 1;
        (self.format, self.sources) = (Some(image.format()), image.files());
        (self.sectors, self.id) = (image.sectors(), image.disk_id());
        self.image = Some(image);
        Ok(())
    }

    fn size(&self) -> u64 {
        let capacity = self.capacity.min(MAX_SIZE).next_multiple_of(SECTOR_SIZE);
        self.image.as_ref().map_or(0, Image::size).max(capacity)
    }

    /// The bytes that its progress counts.
    fn work(&self) -> u64 {
        match self.is_streamed {
            true => self.stored_bytes,
            false => self.image.as_ref().map_or(0, Image::size),
        }
    }

    /// It makes `path` whole, or not at all.
    fn copy(
        &mut self,
        source: &mut Source,
        path: &Path,
        mut tell: impl FnMut(u64) -> ControlFlow<()>,
    ) -> Result<(), Error> {
        let new = NewImage::default();
        match (&self.file, &self.image) {
            (None, _) => _ = new.create(path, Some(self.size())).map_err(explain)?,
            (_, Some(image)) if !self.is_streamed => {
                new.convert(image, path, tell).map_err(explain)?;
            }
            (Some(file), _) => {
                let stream = source
                    .stream(file)
                    .map_err(|error| unreadable(&file.name, error))?;
                let Stream {
                    mut reader,
                    path: shown,
                    stored: (_, read),
                } = stream;
                let stream = stent_block::Stream {
                    reader: &mut reader,
                    path: &shown,
                    format: self.format,
                    max_size: MAX_SIZE,
                };
                let made = new
                    .convert_stream(stream, path, |_| tell(read.get()))
                    .map_err(explain)?;
                (self.sectors, self.id) = (made.sectors, made.disk_id);
            }
        }
        self.adopt(path)
            .inspect_err(|_| _ = std::fs::remove_file(path))
    }

    /// Gives the copy the definition's capacity, and looks at it from now on.
    fn adopt(&mut self, path: &Path) -> Result<(), Error> {
        let options = OpenOptions {
            format: Some(Format::Raw),
            ..OpenOptions::default()
        };
        let copy = Image::open(path, &options).map_err(Explain::explain)?;
        if copy.size() < self.size() {
            let grown = copy.grow(self.size());
            grown.map_err(|error| Error::new(ErrorKind::Host, error))?;
        }
        self.image = Some(copy);
        Ok(())
    }
}

fn format(file: &FileName) -> Result<Option<Format>, Error> {
    let format = file.format.as_deref().map(str::parse).transpose();
    format.map_err(|error| unreadable(&file.name, error))
}

/// Opens an image with its whole chain.
pub(super) fn open(source: &Source, file: &FileName) -> Result<Image, Error> {
    let adapt = |Window { file, range, path }| stent_block::Window { file, range, path };
    let top = source
        .find(None, &file.name)
        .map_err(|error| unreadable(&file.name, error))?;
    let mut missing = None;
    let mut lookup = |by: &Path, name: &Path| {
        let found = source.find(Some(by), &name.to_string_lossy());
        let error = found.as_ref().err();
        missing = error
            .filter(|it| it.kind() == io::ErrorKind::NotFound)
            .map(io::Error::to_string);
        found.map(adapt)
    };
    let image = Image::open_foreign(adapt(top), format(file)?, &mut lookup);
    let image = image.map_err(|error| match missing {
        // The file may well exist, out of the definition's reach.
        Some(reach) => Error::config(format_args!("{error} ({reach})")),
        None => error.explain(),
    })?;
    image.check_backing().map_err(Explain::explain)?;
    Ok(image)
}

/// Reads a file to its end, where its digest is compared.
fn check(source: &mut Source, file: &FileName, relay: &Relay) -> Result<(), Error> {
    let failed = |error: io::Error| unreadable(&file.name, error);
    let Stream {
        mut reader,
        stored: (total, done),
        ..
    } = source.stream(file).map_err(failed)?;
    let mut buffer = vec![0; CHECK_BUFFER];
    while reader.read(&mut buffer).map_err(failed)? != 0 {
        relay.tell("checking the manifest", done.get(), total)?;
    }
    Ok(())
}

fn unreadable(name: &str, cause: impl Display) -> Error {
    let name = stent_host::text::shorten(name, 400);
    Error::config(format_args!("cannot import {name}: {cause}"))
}

fn explain(error: MakeError) -> Error {
    match error {
        MakeError::Io(error) if error.cause.raw_os_error().is_none() => {
            unreadable(&error.path.to_string_lossy(), error.cause)
        }
        MakeError::Open(error) => error.explain(),
        other => crate::image::cannot_make(other, ""),
    }
}
