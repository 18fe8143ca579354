//! The new VM's directory: nothing in it is overwritten, and a failure takes back what was made.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::ops::ControlFlow;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{self, Component, Path, PathBuf};

use stent_sandbox::Rights;
use stent_vmm::{FIRST_BOOT_MARKER, Relay, confined, relay};

use super::disc;
use super::plan::Plan;
use crate::{Error, ErrorKind, Progress, Sandbox};

pub(super) const SETTINGS: &str = "vm.toml";
/// The extension settles the format, whatever the guest writes.
pub(super) const SYSTEM_DISK: &str = "system.raw";
pub(super) const SETUP_DISC: &str = "setup.iso";
const SETUP_LABEL: &str = "STENT_SETUP";
pub(super) const SERIAL_LOG: &str = "serial.log";
const UEFI_VARS: &str = "uefi-vars.fd";
/// What a VM would take for its own.
const STATE: [&str; 4] = [FIRST_BOOT_MARKER, SERIAL_LOG, UEFI_VARS, "tpm"];

pub(super) struct Directory {
    /// As the user spelled it.
    name: PathBuf,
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

    pub fn fill(
        &self,
        plan: &Plan,
        settings: &str,
        sandbox: Sandbox,
        mut progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<(), Error> {
        let mut made = Made::default();
        made.directories(&self.path)
            .map_err(|error| self.explain("", error))?;
        let rights = Rights {
            writable: &[&self.path],
            ..Rights::default()
        };
        relay(&mut progress, |relay| {
            confined(sandbox, rights, || {
                self.write(plan, settings, &mut made, &relay)
            })
        })?;
        made.0.clear();
        // Some file systems can't sync a directory.
        _ = File::open(&self.path).and_then(|directory| directory.sync_all());
        Ok(())
    }

    fn write(
        &self,
        plan: &Plan,
        settings: &str,
        made: &mut Made,
        relay: &Relay,
    ) -> Result<(), Error> {
        let mut write = |name, fill: &mut dyn FnMut(&mut File) -> io::Result<()>| {
            made.file(self.path.join(name), fill)
                .map_err(|error| self.explain(name, error))
        };
        if let Some(size) = plan.new_disk {
            write(SYSTEM_DISK, &mut |file| file.set_len(size.bytes()))?;
        }
        if !plan.setup_files.is_empty() {
            let mut go_on = |done, total| {
                relay.tell("writing setup.iso", done, total).map_err(|_| {
                    let message = "it was called off, and no VM was made";
                    io::Error::other(Error::new(ErrorKind::Cancelled, message))
                })
            };
            write(SETUP_DISC, &mut |file| {
                disc::write(SETUP_LABEL, &plan.setup_files, file, &mut go_on)
            })?;
        }
        if let Some(store) = &plan.uefi_vars {
            write(UEFI_VARS, &mut |file| file.write_all(store))?;
        }
        if plan.answers_any_key {
            write(FIRST_BOOT_MARKER, &mut |_| Ok(()))?;
        }
        // Last, as it is what makes the directory a VM.
        write(SETTINGS, &mut |file| file.write_all(settings.as_bytes()))
    }

    fn explain(&self, file: &str, error: io::Error) -> Error {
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

/// Dropping it removes these files and directories.
#[derive(Default)]
struct Made(Vec<PathBuf>);

impl Made {
    fn directories(&mut self, path: &Path) -> io::Result<()> {
        let missing: Vec<_> = path.ancestors().take_while(|path| !exists(path)).collect();
        for &directory in missing.iter().rev() {
            // Other users' VMs may come to share a parent, but nobody else may rename this one.
            let mode = if directory == path { 0o700 } else { 0o755 };
            match DirBuilder::new().mode(mode).create(directory) {
                Ok(()) => self.0.push(directory.into()),
                // Another VM is being made beside this one.
                Err(_) if directory.is_dir() => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// It is private, as a disk and an answer file hold secrets.
    fn file(
        &mut self,
        path: PathBuf,
        fill: impl FnOnce(&mut File) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut file = File::options()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(&path)?;
        self.0.push(path);
        fill(&mut file)?;
        file.sync_all()
    }
}

impl Drop for Made {
    fn drop(&mut self) {
        for path in self.0.iter().rev() {
            _ = fs::remove_file(path).or_else(|_| fs::remove_dir(path));
        }
    }
}
