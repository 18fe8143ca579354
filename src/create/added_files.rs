//! `--add-files`: a directory of the user's, at the top of the disc for Setup.

use std::collections::HashMap;
use std::fmt::Display;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use walkdir::WalkDir;

use super::answers;
use super::disc::{self, Contents, Files};
use crate::Error;

/// `MAX_PATH`, less a drive and a terminator.
const PATH_LIMIT: usize = 256;
/// A disc numbers its directories in 16 bits.
const COUNT_LIMIT: usize = 65_000;

/// Links are followed, as the guest could not follow them. `unattend` is left out if it is there.
pub(super) fn add(
    files: &mut Files,
    directory: &Path,
    unattend: Option<&Path>,
) -> Result<(), Error> {
    if !directory.is_dir() {
        let why = "it is not a directory; give `--add-files` the one that holds the files";
        return Err(refuse(directory, why));
    }
    let identity = |path: &Path| fs::metadata(path).ok().map(|it| (it.dev(), it.ino()));
    let unattend = unattend.and_then(identity);
    let mut names = Names::of(files);
    // On the disc, each with its last slash.
    let mut ancestors = vec![String::new()];
    let walk = WalkDir::new(directory).min_depth(1).follow_links(true);
    for entry in walk.sort_by_file_name() {
        let entry = entry.map_err(|error| {
            let why = match error.io_error() {
                Some(error) => format!("{error}; check its permissions, and where any link leads"),
                None => "it is a link to a directory above it; remove the link".into(),
            };
            refuse(error.path().unwrap_or(directory), why)
        })?;
        let source = entry.path();
        let refuse = |why: &str| refuse(source, why);
        // Its passwords need no second copy.
        if unattend.is_some() && identity(source) == unattend {
            continue;
        }
        let name = entry.file_name().to_str();
        let name = name.ok_or_else(|| refuse("its name is not UTF-8; rename it"))?;
        disc::check_name(name).map_err(|why| refuse(&format!("{why}; rename it")))?;
        ancestors.truncate(entry.depth());
        let path = format!("{}{name}", ancestors[entry.depth() - 1]);
        if path.eq_ignore_ascii_case(answers::NAME) {
            return Err(refuse(
                "Setup would take it for its answer file; give it to `--unattend`, or rename it",
            ));
        }
        if path.encode_utf16().count() > PATH_LIMIT {
            return Err(refuse(&format!(
                "Windows opens no path of over {PATH_LIMIT} characters; shorten it"
            )));
        }
        let is_directory = entry.file_type().is_dir();
        let path = names
            .claim(path, is_directory)
            .map_err(|why| refuse(&why))?;
        if is_directory {
            ancestors.push(path.clone());
            files.insert(path, Vec::new().into());
        } else {
            files.insert(path, open(source).map_err(|why| refuse(&why))?);
        }
        if files.len() > COUNT_LIMIT {
            return Err(refuse(&format!(
                "the disc takes {COUNT_LIMIT} files; put them in a ZIP archive"
            )));
        }
    }
    Ok(())
}

fn refuse(path: &Path, why: impl Display) -> Error {
    Error::config(format_args!(
        "cannot put {} on the disc for Setup: {why}",
        path.display()
    ))
}

fn open(path: &Path) -> Result<Contents, String> {
    // Opening a pipe would wait for its writer.
    if !path.is_file() {
        return Err("it is a socket, a pipe or a device; move it away".into());
    }
    let file = File::open(path).and_then(|file| file.metadata());
    let file = file.map_err(|error| format!("{error}; check its permissions"))?;
    let size = file.len().try_into().map_err(|_| {
        "a file there must be under 4 GiB; move it away, and give it to the VM on a `[[cdrom]]` \
         or a `[[disk]]` of its own"
    })?;
    Ok(Contents::File(path.into(), size))
}

/// The paths on the disc by their capitals, since Windows ignores case.
struct Names {
    /// As they are spelled there. The user may add to these directories.
    ours: HashMap<String, String>,
    theirs: HashMap<String, String>,
}

impl Names {
    fn of(files: &Files) -> Self {
        let paths = files.keys().flat_map(|path| {
            let directories = path.match_indices('/').map(|(at, _)| &path[..=at]);
            directories.chain([&**path])
        });
        Self {
            ours: paths.map(|it| (capitals(it), it.into())).collect(),
            theirs: HashMap::new(),
        }
    }

    /// Returns the path to use, with a last slash for a directory.
    fn claim(&mut self, path: String, is_directory: bool) -> Result<String, String> {
        let key = capitals(&path);
        if let Some(other) = self.theirs.insert(key.clone(), path.clone()) {
            return Err(format!(
                "Windows can't tell it from {other}, as it ignores case; rename one"
            ));
        }
        match self.ours.get(&key) {
            Some(ours) if is_directory && ours.ends_with('/') => Ok(ours.clone()),
            Some(ours) => Err(format!("stent has its own {ours} there; move yours away")),
            None if is_directory => Ok(path + "/"),
            None => Ok(path),
        }
    }
}

/// Letter for letter, as in Windows, where ß is not SS.
fn capitals(path: &str) -> String {
    let capital = |letter: char| match letter.to_uppercase() {
        mut capitals if capitals.len() == 1 => capitals.next().unwrap_or(letter),
        _ => letter,
    };
    path.trim_end_matches('/').chars().map(capital).collect()
}
