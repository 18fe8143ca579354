//! The clones' directories.

use std::fs;
use std::path::{Path, PathBuf};

use super::MAX_COUNT;
use crate::Error;
use crate::new_vm::Directory;

pub(super) fn check(name: &Path, count: Option<u32>) -> Result<Vec<Directory>, Error> {
    let names = match count {
        Some(count) => numbered(name, count)?,
        None => vec![name.into()],
    };
    let check = |name: &PathBuf| {
        let directory = Directory::check(name)?;
        match directory.path.to_str() {
            Some(_) => Ok(directory),
            None => Err(Error::config(format_args!(
                "the path of {} is not UTF-8; name another directory",
                name.display()
            ))),
        }
    };
    names.iter().map(check).collect()
}

fn numbered(name: &Path, count: u32) -> Result<Vec<PathBuf>, Error> {
    if !(1..=MAX_COUNT).contains(&count) {
        return Err(Error::config(format_args!(
            "cannot make {count} clones at once; give `--count` from 1 to {MAX_COUNT}"
        )));
    }
    let stem = name.file_name().and_then(|it| it.to_str()).ok_or_else(|| {
        Error::config(format_args!(
            "no number can be added to {}; end it with a name in UTF-8, as in vms/desk",
            name.display()
        ))
    })?;
    let siblings = fs::read_dir(name.with_file_name("."));
    let numbers = siblings
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|entry| {
            let name = entry.file_name().into_string().ok()?;
            name.strip_prefix(stem)?
                .strip_prefix('-')?
                .parse::<u16>()
                .ok()
        });
    let first = numbers.max().map_or(1, |last| u32::from(last) + 1);
    let with_number = |number| name.with_file_name(format!("{stem}-{number:03}"));
    Ok((first..first + count).map(with_number).collect())
}
