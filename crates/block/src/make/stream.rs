//! Making an image of a disk that can be read only once, from its start to its end.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::ops::ControlFlow;
use std::os::unix::fs::FileExt;
use std::path::Path;

use super::{Draft, NewImage, failed, inflate};
use crate::host::data_runs;
use crate::mapped::Layout;
use crate::vmdk::{self, GrainStream};
use crate::{
    Format, Image, IoError, MakeError, OpenError, OpenErrorKind, SECTOR_SIZE, Sectors, Window,
    format,
};

const CHUNK_SIZE: usize = 1 << 20;
/// What a small disk's file may hold beyond twice the disk: VHDX's largest block and its tables.
const SLACK: u64 = 320 << 20;

/// A disk's only file, as a plain reader.
pub struct Stream<'a> {
    pub reader: &'a mut dyn Read,
    /// What to call it. It is never opened.
    pub path: &'a Path,
    /// Without one, the extension decides.
    pub format: Option<Format>,
    /// A larger disk is refused.
    pub max_size: u64,
}

/// What a [`Stream`] held.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Converted {
    pub size: u64,
    /// As [`Image::sectors`].
    pub sectors: Option<Sectors>,
    /// As [`Image::disk_id`].
    pub disk_id: Option<[u8; 16]>,
}

impl Converted {
    fn new(size: u64, layout: Option<&Layout>) -> Self {
        Self {
            size,
            sectors: layout.and_then(Layout::sectors),
            disk_id: layout.and_then(|it| it.ids.disk),
        }
    }
}

/// Counts and bounds what is read, and keeps the true cause of a failure from those above it.
struct Meter<'a, P> {
    stream: Stream<'a>,
    done: u64,
    limit: u64,
    progress: P,
    failure: Option<MakeError>,
}

impl<P: FnMut(u64) -> ControlFlow<()>> Meter<'_, P> {
    fn try_read(&mut self, buffer: &mut [u8]) -> Result<usize, MakeError> {
        let count = loop {
            match self.stream.reader.read(buffer) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                outcome => break outcome,
            }
        };
        let count = count.map_err(|cause| IoError {
            path: self.stream.path.into(),
            operation: "read",
            offset: None,
            cause,
        })?;
        let before = self.done;
        self.done += count as u64;
        let is_news = count == 0 || before / CHUNK_SIZE as u64 != self.done / CHUNK_SIZE as u64;
        if self.done > self.limit {
            let kind = OpenErrorKind::TooLarge(self.stream.max_size);
            return Err(OpenError::new(self.stream.path, kind).into());
        } else if is_news && (self.progress)(self.done).is_break() {
            return Err(MakeError::Cancelled);
        }
        Ok(count)
    }
}

impl<P: FnMut(u64) -> ControlFlow<()>> Read for Meter<'_, P> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.try_read(buffer).map_err(|failure| {
            self.failure = Some(failure);
            io::ErrorKind::Other.into()
        })
    }
}

impl NewImage {
    /// Like [`Self::convert`], but `progress` is told how much of the stream has been read.
    ///
    /// That is read on this thread, and to its end before the image gets its name. A raw disk and a
    /// stream-optimised VMDK take one pass. Any other goes through a scratch file beside `path`.
    pub fn convert_stream(
        &self,
        stream: Stream<'_>,
        path: &Path,
        progress: impl FnMut(u64) -> ControlFlow<()>,
    ) -> Result<Converted, MakeError> {
        let limit = stream.max_size.saturating_mul(2).saturating_add(SLACK);
        let mut meter = Meter {
            stream,
            done: 0,
            limit,
            progress,
            failure: None,
        };
        let outcome = self.convert_metered(&mut meter, path);
        outcome.map_err(|error| meter.failure.unwrap_or(error))
    }

    fn convert_metered(
        &self,
        meter: &mut Meter<'_, impl FnMut(u64) -> ControlFlow<()>>,
        path: &Path,
    ) -> Result<Converted, MakeError> {
        let format = self.check_copy(path)?;
        let (source, given, max_size) = (
            meter.stream.path,
            meter.stream.format,
            meter.stream.max_size,
        );
        let unusable = |kind| MakeError::Open(OpenError::new(source, kind));
        let named = given.map_or_else(|| format::from_extension(source), |it| Ok(Some(it)));
        let named = named.map_err(unusable)?;
        if matches!(named, None | Some(Format::Raw)) {
            meter.limit = max_size;
        }
        let mut start = Vec::new();
        let read = meter.take(SECTOR_SIZE).read_to_end(&mut start);
        read.map_err(|cause| unusable(cause.into()))?;
        let is_stream = named == Some(Format::Vmdk) && vmdk::is_stream(&start);
        let reader = start.as_slice().chain(&mut *meter);
        if is_stream {
            let reader = BufReader::with_capacity(CHUNK_SIZE, reader);
            let grains = GrainStream::open(reader, max_size).map_err(unusable)?;
            let made = Converted::new(grains.layout.size, Some(&grains.layout));
            let new = self.keeping(format, made.sectors);
            new.make_copy(path, format, made.size, None, |target| {
                inflate::copy(grains, source, target)
            })?;
            return Ok(made);
        }

        let failed = |cause| failed(path, cause);
        let (target, old) = self.claim(path, None)?;
        let scratch = Draft::beside(&target).map_err(failed)?;
        write_sparsely(reader, &scratch.file).map_err(failed)?;
        let window = Window {
            file: scratch.file.try_clone().map_err(failed)?,
            range: None,
            path: source.into(),
        };
        let mut alone = |_: &Path, _: &Path| Err(io::Error::other(OpenErrorKind::NotAlone));
        let image = Image::open_foreign(window, given, &mut alone)?;
        let made = Converted::new(image.size(), image.layout());
        if made.size > max_size {
            return Err(unusable(OpenErrorKind::TooLarge(max_size)));
        }
        if (image.format(), format) == (Format::Raw, Format::Raw) {
            drop(image);
            scratch.file.set_len(made.size).map_err(failed)?;
            let replaced = old.as_ref().and_then(|_| target.metadata().ok());
            scratch.publish(&target, replaced).map_err(failed)?;
        } else {
            drop(old);
            self.convert(&image, path, |_| (meter.progress)(meter.done))?;
        }
        Ok(made)
    }
}

fn write_sparsely(mut reader: impl Read, file: &File) -> io::Result<()> {
    let (mut chunk, mut offset) = (Vec::with_capacity(CHUNK_SIZE), 0);
    while (reader.by_ref().take(CHUNK_SIZE as u64)).read_to_end(&mut chunk)? != 0 {
        for data in data_runs(&chunk) {
            file.write_all_at(&chunk[data.clone()], offset + data.start as u64)?;
        }
        offset += chunk.len() as u64;
        chunk.clear();
    }
    file.set_len(offset)
}
