//! Connecting the serial port as the settings say.

use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;

use super::Devices;
use crate::Error;
use crate::console::Connection;
use crate::spec::Streams;
use crate::spec::{Config, SerialSpec};

pub(super) fn connect(settings: &Config, devices: &Devices) -> Result<Option<Connection>, Error> {
    let streams = match &settings.spec.serial {
        SerialSpec::Stdio | SerialSpec::None => return Ok(None),
        SerialSpec::Streams(id) => settings.descriptors.streams(*id)?,
        SerialSpec::File(path) => Streams {
            input: None,
            output: Arc::new(open_log(path, settings)?.into()),
            is_log: true,
        },
    };
    let uart = Arc::downgrade(&devices.uart);
    let connection = devices.cable.clone().connect(uart, streams);
    connection.map(Some).map_err(Error::host("start a thread"))
}

fn open_log(path: &Path, settings: &Config) -> Result<File, Error> {
    let identity = |path: &Path| fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
    let mut others = settings.clone();
    others.spec.serial = SerialSpec::None;
    let mut inputs = others.files();
    inputs.extend(crate::firmware::store_path(settings));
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
