//! What the serial port is connected to.

use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;

use super::firmware::store_path;
use crate::spec::{SerialSpec, Streams};
use crate::{Config, Error};

/// This may create a file.
pub(crate) fn open(config: &Config) -> Result<Option<Streams>, Error> {
    Ok(Some(match &config.spec.serial {
        SerialSpec::Stdio | SerialSpec::None => return Ok(None),
        SerialSpec::Streams(id) => config.descriptors.streams(*id)?,
        SerialSpec::File(path) => Streams {
            input: None,
            output: Arc::new(open_log(path, config)?.into()),
            is_log: true,
        },
    }))
}

fn open_log(path: &Path, config: &Config) -> Result<File, Error> {
    let identity = |path: &Path| fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
    let mut others = config.clone();
    others.spec.serial = SerialSpec::None;
    let mut inputs = others.files();
    inputs.extend(store_path(config));
    if let Some(log) = identity(path)
        && inputs.iter().any(|input| identity(input) == Some(log))
    {
        return Err(Error::config(format_args!(
            "the serial log {} is one of the VM's own files; name another",
            path.display()
        )));
    }
    File::options()
        .append(true)
        .create(true)
        .mode(0o600)
        // A pipe without a reader must be refused, not waited for.
        .custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY)
        .open(path)
        .map_err(|error| Error::unreadable("serial log", path, &error))
}
