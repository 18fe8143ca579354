//! Where a screenshot or a report goes, without harm to any other file.

use std::fs::{self, File};
use std::io::{self, IsTerminal, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{self, Path, PathBuf};

use clap::builder::{PathBufValueParser, TypedValueParser};
use serde::Serialize;
use stent::Config;
use stent::control::Client;
use stent_control::record::{CRASH_SCREEN, LAST_SCREEN};
use tempfile::NamedTempFile;

use crate::failure::{Failure, bail, failure};

/// Parses a destination that can't be standard output.
pub fn destination() -> impl TypedValueParser<Value = PathBuf> {
    PathBufValueParser::new().try_map(|path| match path == Path::new("-") {
        true => Err("this can't go to standard output; give it a name"),
        false => Ok(path),
    })
}

pub struct Kind {
    label: &'static str,
    extension: &'static str,
    magic: &'static [u8],
}

pub const SCREENSHOT: Kind = Kind {
    label: "screen",
    extension: ".png",
    magic: b"\x89PNG",
};

pub const REPORT: Kind = Kind {
    label: "report",
    extension: ".tar.gz",
    magic: b"\x1f\x8b",
};

pub enum Output {
    Standard,
    File(PathBuf),
}

impl Output {
    pub fn choose(kind: &Kind, file: Option<PathBuf>, vm: &Client) -> Result<Self, Failure> {
        let path = file.unwrap_or_else(|| kind.unused_name(vm));
        let standard = path == Path::new("-");
        let objection = match standard {
            true => io::stdout().is_terminal().then(|| "is a terminal".into()),
            false => kind.objection(&path, vm),
        };
        match objection {
            Some(objection) => {
                let (path, extension) = (path.display(), kind.extension);
                bail!(
                    Usage,
                    "{path} {objection}; name a new file that ends in {extension}"
                )
            }
            None if standard => Ok(Self::Standard),
            None => Ok(Self::File(path)),
        }
    }

    /// A file appears whole or not at all, and only its owner can read it.
    pub fn write(&self, bytes: &[u8]) -> Result<(), Failure> {
        let Self::File(path) = self else {
            return print_unchanged(bytes);
        };
        let write = || {
            let parent = parent(path)?;
            let mut draft = NamedTempFile::new_in(parent)?;
            draft.write_all(bytes)?;
            draft.persist(path).map(drop).map_err(io::Error::from)
        };
        write().map_err(|error| {
            let (path, cause) = (path.display(), error.kind());
            let remedy = "choose a directory that exists, is writable and has room";
            failure!(Usage, "cannot write {path}: {cause}; {remedy}")
        })?;
        tracing::info!("wrote {}", path.display());
        Ok(())
    }
}

impl Kind {
    fn unused_name(&self, vm: &Client) -> PathBuf {
        let directory = vm.directory().canonicalize().unwrap_or_default();
        let name = directory.file_name().unwrap_or_default().to_string_lossy();
        let time = jiff::Timestamp::now().strftime("%Y%m%dT%H%M%SZ");
        let stem = format!("{name:.48}-{}-{time}", self.label);
        let (mut path, mut count) = (format!("{stem}{}", self.extension), 1);
        while fs::symlink_metadata(&path).is_ok() {
            count += 1;
            path = format!("{stem}-{count}{}", self.extension);
        }
        path.into()
    }

    /// Disks given by flags aren't in the settings and hold whatever a guest likes, so a file is
    /// replaced only if both its name and its contents say that it is of this kind.
    fn objection(&self, path: &Path, vm: &Client) -> Option<String> {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let is_named_well = name.to_lowercase().ends_with(self.extension);
        let identity = |path: &Path| fs::metadata(path).ok().map(|it| (it.dev(), it.ino()));
        let same = |a: &Path, b: &Path| identity(a).is_some_and(|it| identity(b) == Some(it));

        let config = Config::load(vm.settings());
        let mut own = config.map(|it| it.files()).unwrap_or_default();
        own.push(vm.settings().into());
        if own.iter().any(|own| same(own, path)) {
            return Some("is one of the VM's own files".into());
        }
        let inside = parent(path).is_ok_and(|it| it.ancestors().any(|it| same(it, vm.directory())));
        if inside && (!is_named_well || [CRASH_SCREEN, LAST_SCREEN].contains(&&*name)) {
            return Some("may be one of the VM's own files, in its directory".into());
        }
        let existing = fs::symlink_metadata(path).ok()?;
        let has_magic = || starts_with(path, self.magic);
        let replaceable =
            existing.is_file() && (existing.len() == 0 || is_named_well && has_magic());
        (!replaceable).then(|| format!("exists, and is not a {} file", self.extension))
    }
}

pub fn starts_with(file: &Path, magic: &[u8]) -> bool {
    let mut start = vec![0; magic.len()];
    let read = File::open(file).and_then(|mut file| file.read_exact(&mut start));
    read.is_ok() && start == magic
}

fn parent(path: &Path) -> io::Result<PathBuf> {
    let mut parent = path::absolute(path)?;
    parent.pop();
    parent.canonicalize()
}

/// For text and JSON. Whatever in them would act on a terminal is spelt out, except for line feeds,
/// so what must stay within its line goes through [`stent_host::text::printable`] first.
pub fn print(text: &str) -> Result<(), Failure> {
    print_unchanged(stent_host::text::printable_lines(text).as_bytes())
}

/// Prints the one or the other, as `--json` chose.
pub fn answer(as_json: bool, value: impl Serialize, text: &str) -> Result<(), Failure> {
    match as_json {
        true => print(&json(value)),
        false => print(text),
    }
}

pub fn json(value: impl Serialize) -> String {
    format!("{:#}\n", serde_json::json!(value))
}

fn print_unchanged(bytes: &[u8]) -> Result<(), Failure> {
    let mut stdout = io::stdout();
    check_printed(stdout.write_all(bytes).and_then(|()| stdout.flush()))
}

/// A reader that has seen enough is no error.
pub fn check_printed(outcome: io::Result<()>) -> Result<(), Failure> {
    match outcome {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => bail!(
            Host,
            "cannot write to standard output: {error}; send it elsewhere"
        ),
        _ => Ok(()),
    }
}
