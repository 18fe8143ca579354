//! What the commands that draw share.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{self, Path};

use crate::failure::{Failure, failure};
use crate::output::starts_with;

/// Call it before the work, so that a mistake costs neither that nor a file that is no graph.
pub fn check_output(path: &Path) -> Result<(), Failure> {
    may_replace(path).map_err(|error| unwritable(path, &error))
}

pub fn write(path: &Path, drawing: &str) -> Result<(), Failure> {
    let mut options = File::options();
    options.write(true).create(true).truncate(true).mode(0o600);
    let written = (options.open(path)).and_then(|mut file| file.write_all(drawing.as_bytes()));
    written.map_err(|error| unwritable(path, &error))
}

fn unwritable(path: &Path, error: &io::Error) -> Failure {
    let remedy = "name a new .svg file in a directory that is writable and has room";
    failure!(Usage, "cannot write {}: {error}; {remedy}", path.display())
}

fn may_replace(path: &Path) -> io::Result<()> {
    let is_named_so = path
        .extension()
        .is_some_and(|it| it.eq_ignore_ascii_case("svg"));
    let is_svg = || is_named_so && (starts_with(path, b"<svg") || starts_with(path, b"<?xm"));
    match fs::symlink_metadata(path) {
        _ if path == Path::new("-") => Err(io::Error::other("it can't go to standard output")),
        Ok(found) if found.is_file() && (found.len() == 0 || is_svg()) => {
            File::options().write(true).open(path).map(drop)
        }
        Ok(_) => Err(io::Error::other("it exists, and is not an SVG file")),
        Err(_) => {
            let mut directory = path::absolute(path)?;
            directory.pop();
            let trial = tempfile::tempfile_in(directory);
            trial.map(drop).map_err(|error| error.kind().into())
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    #[test]
    fn a_plot_is_private() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("a.svg");
        assert!(super::write(&path, "<svg/>").is_ok());
        assert_eq!(path.metadata().unwrap().mode() & 0o777, 0o600);
    }
}
