//! A disk's settings as `vm.toml` and `--disk` spell them.

use std::fmt::{self, Display};
use std::path::Path;

use stent_block::Direct;
use toml_edit::Value;

use super::{Disk, DiskSpec, Fencing};
use crate::Error;

impl DiskSpec {
    /// The keys that differ from their defaults, the path first. Paths within `directory` are
    /// relative to it.
    pub fn entries(&self, directory: Option<&Path>) -> Result<Vec<(&'static str, Value)>, Error> {
        // In full, so that a new key can't be forgotten here.
        let Self {
            path,
            file: _,
            format,
            backing,
            readonly,
            direct,
            serial,
            bus,
            iops,
            bandwidth,
            on_error,
            target,
            sector_size,
            discard_granularity,
            shared,
            reservations,
            fencing,
        } = self;
        let switch = |is_on: &bool| is_on.then(|| true.into());
        let direct = direct.filter(|&it| it != Direct::Auto);
        let reservations = reservations.as_ref().map(|it| path_value(it, directory));
        let entries = [
            ("path", Some(path_value(path, directory)?)),
            ("bus", text(bus)),
            ("target", target.map(|target| i64::from(target.0).into())),
            ("serial", text(serial)),
            ("format", format.map(|format| format.key().into())),
            ("backing", switch(backing)),
            ("readonly", switch(readonly)),
            ("direct", direct.map(|it| (it == Direct::On).into())),
            ("iops", text(iops)),
            ("bandwidth", text(bandwidth)),
            ("on-error", text(on_error)),
            ("sector-size", text(sector_size)),
            ("discard-granularity", text(discard_granularity)),
            ("shared", switch(shared)),
            ("reservations", reservations.transpose()?),
            ("fencing", text(&fencing.filter(|&it| it != Fencing::Auto))),
        ];
        let set = |(key, value): (_, Option<Value>)| Some((key, value?));
        Ok(entries.into_iter().filter_map(set).collect())
    }
}

fn text(value: &Option<impl Display>) -> Option<Value> {
    value.as_ref().map(|value| value.to_string().into())
}

pub(crate) fn path_value(path: &Path, directory: Option<&Path>) -> Result<Value, Error> {
    let inside = directory.and_then(|directory| path.strip_prefix(directory).ok());
    let text = inside.unwrap_or(path).to_str().ok_or_else(|| {
        Error::config(format_args!(
            "the path {} is not UTF-8; rename the file, or link to it",
            path.display()
        ))
    })?;
    Ok(text.into())
}

/// The text that the disk parses from. Of a path that is not UTF-8, it has only a likeness.
impl Display for Disk {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}", self.0.path.display())?;
        let entries = self.0.entries(None).unwrap_or_default();
        entries
            .iter()
            .skip(1)
            .try_for_each(|(key, value)| match value.as_str() {
                Some(text) => write!(formatter, ",{key}={text}"),
                None => write!(formatter, ",{key}={value}"),
            })
    }
}
