//! The new VM's directory: nothing in it is overwritten, and a failure takes back what was made.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{self, Component, Path, PathBuf};

use rustix::io::Errno;
use stent_vmm::FIRST_BOOT_MARKER;

use crate::{Error, ErrorKind};

pub(crate) const SETTINGS: &str = "vm.toml";
pub(crate) const SERIAL_LOG: &str = "serial.log";
pub(crate) const UEFI_VARS: &str = "uefi-vars.fd";
/// What a VM would take for its own.
const STATE: [&str; 4] = [FIRST_BOOT_MARKER, SERIAL_LOG, UEFI_VARS, "tpm"];

pub(crate) struct Directory {
    /// As the user spelled it.
    pub name: PathBuf,
    /// Absolute, and without links.
    pub path: PathBuf,
}

impl Directory {
    /// It may exist, and hold other files, such as the disk to adopt.
    pub fn check(name: &Path) -> Result<Self, Error> {
        let shown = name.display();
        let path = resolve(name).map_err(|error| {
            Error::config(format_args!(
                "cannot use {shown}: {error}; name another directory"
            ))
        })?;
        let this = Self {
            name: name.into(),
            path,
        };
        if exists(&this.path) && !this.path.is_dir() {
            return Err(Error::config(format_args!(
                "{shown} exists and is not a directory; name a new directory"
            )));
        }
        if exists(&this.path.join(SETTINGS)) {
            return Err(Error::config(format_args!(
                "{shown} already holds a VM; name a new directory, or edit its {SETTINGS}"
            )));
        }
        match STATE.iter().find(|file| exists(&this.path.join(file))) {
            Some(file) => Err(this.explain(file, io::ErrorKind::AlreadyExists.into())),
            None => Ok(this),
        }
    }

    /// What people call the VM.
    pub fn last_name(&self) -> String {
        let name = self.name.file_name().or(self.path.file_name());
        name.unwrap_or_default().to_string_lossy().into()
    }

    /// How `vm.toml` names a file: from the directory if it is inside, so that both can move.
    pub fn refer_to(&self, file: &Path) -> Result<String, Error> {
        let shown = file.display();
        // The last name stays, as a link such as those in /dev/disk/by-id outlasts its target.
        let absolute = path::absolute(file).and_then(|file| {
            let parent = resolve(file.parent().unwrap_or(&file))?;
            Ok(parent.join(file.file_name().unwrap_or_default()))
        });
        let absolute = absolute.map_err(|error| {
            Error::config(format_args!("cannot find {shown}: {error}; check the path"))
        })?;
        let text = absolute
            .strip_prefix(&self.path)
            .unwrap_or(&absolute)
            .to_str();
        text.map(String::from).ok_or_else(|| {
            Error::config(format_args!(
                "the path of {shown} is not UTF-8, which {SETTINGS} must be; rename the file or its \
                 directory"
            ))
        })
    }

    /// Makes the directory, and those above it.
    pub fn begin(&self) -> Result<Draft<'_>, Error> {
        let mut draft = Draft {
            directory: self,
            made: Vec::new(),
        };
        let missing = Vec::from_iter(self.path.ancestors().take_while(|path| !exists(path)));
        for &path in missing.iter().rev() {
            // Other users' VMs may come to share a parent, but nobody else may rename this one.
            let mode = if path == self.path { 0o700 } else { 0o755 };
            match DirBuilder::new().mode(mode).create(path) {
                Ok(()) => draft.made.push(path.into()),
                // Another VM is being made beside this one.
                Err(_) if path.is_dir() => {}
                Err(error) => return Err(self.explain("", error)),
            }
        }
        Ok(draft)
    }

    /// Why `file` could not be made in it.
    pub fn explain(&self, file: &str, error: io::Error) -> Error {
        use io::ErrorKind::{
            AlreadyExists, FileTooLarge, InvalidInput, QuotaExceeded, StorageFull,
        };
        let error = match error.downcast() {
            Ok(explained) => return explained,
            Err(error) => error,
        };
        let path = self.name.join(file);
        let path = path.display();
        let (kind, remedy) = match error.kind() {
            AlreadyExists => {
                return Error::config(format_args!(
                    "{path} already exists; move it away, or name a new directory"
                ));
            }
            StorageFull | QuotaExceeded => (ErrorKind::Host, "free some space"),
            FileTooLarge | InvalidInput => (
                ErrorKind::Config,
                "give a smaller `--disk-size`, or use a file system that allows such a file",
            ),
            _ if error.raw_os_error() == Some(Errno::IO.raw_os_error()) => (
                ErrorKind::Host,
                "check the host's storage and its kernel log",
            ),
            _ => (
                ErrorKind::Config,
                "name a directory that this user may write",
            ),
        };
        Error::new(kind, format_args!("cannot make {path}: {error}; {remedy}"))
    }
}

/// A dangling link counts.
fn exists(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

/// Like `canonicalize`, for a path whose end need not exist.
fn resolve(path: &Path) -> io::Result<PathBuf> {
    let mut resolved = PathBuf::new();
    for component in path::absolute(path)?.components() {
        match component {
            Component::ParentDir => _ = resolved.pop(),
            _ => resolved.push(component),
        }
        if exists(&resolved) {
            resolved = resolved.canonicalize()?;
        }
    }
    Ok(resolved)
}

/// A directory that is being filled. Dropping it removes what was made, so a confined thread should
/// only borrow it.
pub(crate) struct Draft<'a> {
    directory: &'a Directory,
    made: Vec<PathBuf>,
}

impl Draft<'_> {
    /// Writes a file durably. It is private, as disks and answer files hold secrets. An [`Error`]
    /// inside a failure of `fill` comes out as it is.
    pub fn file(
        &mut self,
        name: &str,
        fill: impl FnOnce(&mut File) -> io::Result<()>,
    ) -> Result<(), Error> {
        let path = self.directory.path.join(name);
        let write = || {
            let mut options = File::options();
            let mut file = options
                .write(true)
                .create_new(true)
                .mode(0o600)
                .open(&path)?;
            self.made.push(path);
            fill(&mut file)?;
            file.sync_all()
        };
        write().map_err(|error| self.directory.explain(name, error))
    }

    pub fn write(&mut self, name: &str, bytes: &[u8]) -> Result<(), Error> {
        self.file(name, |file| file.write_all(bytes))
    }

    /// Takes charge of the file that `make` makes at the path that it is given, whole or not at all.
    pub fn made_by<T>(
        &mut self,
        name: &str,
        make: impl FnOnce(&Path) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let path = self.directory.path.join(name);
        if exists(&path) {
            return Err((self.directory).explain(name, io::ErrorKind::AlreadyExists.into()));
        }
        make(&path).inspect(|_| self.made.push(path))
    }

    /// Takes charge of a file that is about to be made.
    pub fn reserve(&mut self, name: &str) -> Result<(), Error> {
        self.made_by(name, |_| Ok(()))
    }

    pub fn subdirectory(&mut self, name: &str) -> Result<(), Error> {
        let directory = self.directory;
        self.made_by(name, |path| {
            let made = DirBuilder::new().mode(0o700).create(path);
            made.map_err(|error| directory.explain(name, error))
        })
    }

    /// Takes charge of files that were made for this VM, wherever they are.
    pub fn claim(&mut self, files: impl IntoIterator<Item = PathBuf>) {
        self.made.extend(files);
    }

    /// Writes the settings, which make the directory a VM, and keeps everything.
    pub fn finish(mut self, settings: &str) -> Result<(), Error> {
        self.seal(settings).map(|()| self.keep())
    }

    /// The first half of [`Self::finish`]. The VM is durable, but can still be taken back.
    pub fn seal(&mut self, settings: &str) -> Result<(), Error> {
        self.write(SETTINGS, settings.as_bytes())?;
        let mut parents = Vec::from_iter(self.made.iter().filter_map(|path| path.parent()));
        parents.sort_unstable();
        parents.dedup();
        for parent in parents {
            // Some file systems can't sync a directory.
            _ = File::open(parent).and_then(|directory| directory.sync_all());
        }
        Ok(())
    }

    pub fn keep(mut self) {
        self.made.clear();
    }
}

impl Drop for Draft<'_> {
    fn drop(&mut self) {
        for path in self.made.iter().rev() {
            _ = fs::remove_file(path).or_else(|_| fs::remove_dir(path));
        }
    }
}
