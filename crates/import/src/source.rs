//! A definition together with its files.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use flate2::read::MultiGzDecoder;

use crate::archive::Archive;
use crate::folders::Folders;
use crate::manifest::{self, Checked, Digest};
use crate::{Definition, FileName, MAX_LENGTH, Refusal, Syntax, Window, extension, value};

/// 2 TiB in the usual pieces of 2 GiB is a thousand.
const MAX_PIECES: u32 = 100_000;

pub struct Source {
    /// The definition's own file.
    path: PathBuf,
    place: Arc<Place>,
    /// With a manifest, each file that it lists.
    listed: Option<BTreeMap<PathBuf, Listed>>,
}

struct Listed {
    name: String,
    /// Until it has been checked.
    digest: Option<Digest>,
}

enum Place {
    Archive(Archive),
    Folders(Folders),
}

/// A file's contents, joined and unzipped. It fails at its end if they don't match the manifest.
pub struct Stream {
    pub reader: Box<dyn Read>,
    /// Without a `.gz`.
    pub path: PathBuf,
    /// The bytes that are stored, and how many of those have been read.
    pub stored: (u64, Rc<Cell<u64>>),
}

impl Place {
    fn find(&self, by: &Path, name: &str) -> io::Result<Window> {
        let find = |name: &str| match self {
            Self::Archive(archive) => archive.find(by, name),
            Self::Folders(folders) => folders.find(by, name),
        };
        // An OVF's names are addresses, which some exporters escape.
        find(name).or_else(|error| find(&value::unescape(name, '%')).map_err(|_| error))
    }

    /// For a path that was found before, or that the user named.
    fn open(&self, path: &Path) -> io::Result<Window> {
        match self {
            Self::Archive(archive) => archive.open(path),
            Self::Folders(_) => Window::open(path),
        }
    }
}

impl Source {
    /// Reads a definition, and checks it against its manifest. It may name files in the `searched`
    /// folders too, unless it is in an OVA. `system` chooses among the VMs of an OVF.
    pub fn open(
        path: &Path,
        searched: &[PathBuf],
        system: Option<&str>,
    ) -> Result<(Self, Definition), Refusal> {
        let unreadable = |error: io::Error| {
            Refusal::new(format_args!(
                "can't be read: {error}; name a VM's definition, or an OVA"
            ))
        };
        let window = Window::open(path).map_err(unreadable)?;
        let (path, place) = if ["ova", "tar"].contains(&&*extension(path)) {
            let archive = Archive::index(window)?;
            (archive.descriptor()?, Place::Archive(archive))
        } else {
            let home =
                std::path::absolute(path).and_then(|it| it.with_file_name("").canonicalize());
            let home = home.map_err(unreadable)?;
            let folders = Folders::new(&home, searched)?;
            (
                home.join(path.file_name().unwrap_or_default()),
                Place::Folders(folders),
            )
        };
        let syntax = Syntax::of(&path)?;
        let read = |path: &Path| place.open(path)?.read_at_most(MAX_LENGTH + 1);
        let bytes = read(&path).map_err(unreadable)?;
        let is_ovf = extension(&path) == "ovf";
        let mut manifest = path.with_extension("mf");
        if let Place::Archive(archive) = &place
            && archive.open(&manifest).is_err()
        {
            manifest = archive.manifest().unwrap_or(manifest);
        }
        let manifest = match is_ovf.then(|| read(&manifest)) {
            Some(Ok(bytes)) => Some(manifest::parse(&bytes)?),
            Some(Err(error)) if error.kind() != io::ErrorKind::NotFound => {
                let remedy = "download it again";
                return Err(Refusal::new(format_args!(
                    "has a manifest that can't be read: {error}; {remedy}"
                )));
            }
            _ => None,
        };
        let is_signed = is_ovf && place.open(&path.with_extension("cert")).is_ok();
        let locate = |(name, digest): (String, _)| {
            let own = match extension(name.as_ref()).as_str() {
                "ovf" => path.clone(),
                _ => path.with_file_name(value::unescape(&name, '%')),
            };
            // The definition itself is no disk, and a file in pieces is not there under its own name.
            let found = place.find(&path, &name).map_or(own, |it| it.path);
            (
                found,
                Listed {
                    name,
                    digest: Some(digest),
                },
            )
        };
        let listed = manifest.map(|it| it.into_iter().map(locate).collect());
        let place = Arc::new(place);
        let mut this = Self {
            path,
            place,
            listed,
        };

        let digest = this.take_digest(&this.path.clone());
        io::copy(&mut Checked::new(&*bytes, digest), &mut io::sink()).map_err(|error| {
            Refusal::new(format_args!("has an OVF that can't be trusted: {error}"))
        })?;
        let mut definition = Definition::read(syntax, &bytes, system)?;
        if this.is_unlisted(&this.path) {
            definition.omit_check(&this.path);
        }
        if is_signed {
            definition.omit("its signature, which is not checked", "check it with `ovftool --verifyOnly`, or compare the download's digest with its publisher's");
        }
        Ok((this, definition))
    }

    /// Opens what the file `by` names, or else what the definition names.
    pub fn find(&self, by: Option<&Path>, name: &str) -> io::Result<Window> {
        self.place.find(by.unwrap_or(&self.path), name)
    }

    /// Whether there is a manifest, and it leaves this file out.
    pub fn is_unlisted(&self, path: &Path) -> bool {
        self.listed
            .as_ref()
            .is_some_and(|it| !it.contains_key(path))
    }

    /// The paths of a file's pieces, of which most have one.
    pub fn pieces(&self, file: &FileName) -> io::Result<Vec<(PathBuf, u64)>> {
        let measure = |window: Window| Ok((window.path.clone(), window.reader()?.limit()));
        let piece = |number| self.find(None, &format!("{}.{number:09}", file.name));
        let pieces: io::Result<Vec<_>> = match file.is_chunked {
            true => {
                let rest = (1..MAX_PIECES).map_while(|number| piece(number).ok());
                [piece(0)?].into_iter().chain(rest).map(measure).collect()
            }
            false => Ok(vec![measure(self.find(None, &file.name)?)?]),
        };
        let pieces = pieces?;
        let length: u64 = pieces.iter().map(|(_, length)| length).sum();
        // A VMDK says itself where it ends, and is often replaced without a change to the OVF.
        let is_vmdk = file.format.as_deref() == Some("vmdk") && !file.is_chunked;
        match file.length.filter(|_| !is_vmdk) {
            Some(expected) if length < expected => Err(io::Error::other(format!(
                "it has {length} bytes, and should have {expected}; download or copy it again"
            ))),
            _ => Ok(pieces),
        }
    }

    pub fn stream(&mut self, file: &FileName) -> io::Result<Stream> {
        let pieces = self.pieces(file)?;
        let mut path = pieces[0].0.clone();
        if file.is_chunked {
            path.set_extension("");
        }
        let whole = file.is_chunked.then(|| self.take_digest(&path)).flatten();
        let stored = (pieces.iter().map(|(_, length)| length).sum(), Rc::default());
        let pieces = pieces
            .into_iter()
            .map(|(path, _)| (self.take_digest(&path), path));
        let joined = Joined {
            rest: Vec::from_iter(pieces).into_iter(),
            place: self.place.clone(),
            current: Box::new(io::empty()),
            count: Rc::clone(&stored.1),
        };
        let checked = Checked::new(joined, whole);
        let reader: Box<dyn Read> = match file.is_gzipped {
            true => Box::new(MultiGzDecoder::new(checked)),
            false => Box::new(checked),
        };
        if file.is_gzipped && extension(&path) == "gz" {
            path.set_extension("");
        }
        Ok(Stream {
            reader,
            path,
            stored,
        })
    }

    /// The manifest's files that no stream has checked yet. One that is not there is not needed.
    pub fn unchecked(&self) -> Vec<FileName> {
        let pending = self
            .listed
            .iter()
            .flatten()
            .filter(|(_, it)| it.digest.is_some());
        let files = pending.map(|(_, it)| FileName::new(&it.name, None));
        files
            .filter(|it| self.find(None, &it.name).is_ok())
            .collect()
    }

    fn take_digest(&mut self, path: &Path) -> Option<Digest> {
        self.listed.as_mut()?.get_mut(path)?.digest.take()
    }
}

/// Opens each piece in its turn, as there may be more than a process can have open.
struct Joined {
    rest: std::vec::IntoIter<(Option<Digest>, PathBuf)>,
    place: Arc<Place>,
    current: Box<dyn Read>,
    count: Rc<Cell<u64>>,
}

impl Read for Joined {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let count = self.current.read(buffer)?;
            self.count.update(|it| it + count as u64);
            if count > 0 || buffer.is_empty() {
                return Ok(count);
            }
            let Some((digest, path)) = self.rest.next() else {
                return Ok(0);
            };
            self.current = Box::new(Checked::new(self.place.open(&path)?.reader()?, digest));
        }
    }
}
