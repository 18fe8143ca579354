//! `running.toml`, in which a VM whose guest is leaving or being saved tells the next VM in its
//! directory which files, taps and bridges that guest has.
//!
//! It is trusted as `vm.toml` is, and only for the one blueprint whose token it has. So an old record
//! is harmless, and need never be removed.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::files::{read_text, write_whole};
use crate::plan::Attachment;
use crate::spec::{Config, Spec};

const NAME: &str = "running.toml";
const VERSION: u32 = 1;
const HEADING: &str =
    "# What the guest ran with when it last moved or was saved. Edit vm.toml, not this.\n";

#[derive(Serialize, Deserialize)]
pub(crate) struct Record {
    version: u32,
    token: String,
    /// Where it was written.
    directory: PathBuf,
    /// What came as descriptors. Their names lead to no file or tap.
    handed: Vec<PathBuf>,
    /// Without the kernel's command line, which may hold secrets. Paths within the directory are
    /// relative to it.
    settings: toml::Table,
}

pub(super) struct Trust {
    /// The directory has been neither copied nor moved.
    pub is_at_home: bool,
    handed: Vec<PathBuf>,
}

impl Trust {
    pub fn covers(&self, name: &Path) -> bool {
        !self.handed.iter().any(|handed| handed == name)
    }
}

fn from_descriptors(spec: &Spec) -> Vec<PathBuf> {
    let boot = [
        (&spec.kernel_file, spec.kernel.clone()),
        (&spec.initrd_file, spec.initrd.clone()),
    ];
    let disks = spec
        .disks
        .iter()
        .map(|it| (&it.file, Some(it.path.clone())));
    let cdroms = spec.cdroms.iter().map(|it| (&it.file, it.path.clone()));
    let files = boot.into_iter().chain(disks).chain(cdroms);
    let files = files.filter_map(|(file, name)| name.filter(|_| file.is_some()));
    let taps = spec.nets.iter().filter(|net| net.open_tap.is_some());
    files
        .chain(taps.filter_map(|net| Some(net.tap.as_ref()?.into())))
        .collect()
}

impl Record {
    /// For a guest that runs with `config`, whose directory is now at `place`.
    pub fn new(config: Config, attachments: Vec<Option<Attachment>>, place: &Path) -> Option<Self> {
        let (mut spec, directory) = (config.spec, config.directory?);
        let token = super::token(&spec.to_table().ok()?.to_string());
        spec.cmdline = None;
        for (net, attachment) in spec.nets.iter_mut().zip(attachments) {
            let joined = attachment
                .filter(|it| !it.is_lasting)
                .and_then(|it| it.bridge);
            net.bridge = net.bridge.take().or(joined);
        }
        let handed = from_descriptors(&spec);
        spec.map_paths(|_, path| match path.strip_prefix(&directory) {
            // The dot keeps a name such as `none` from being taken for a word.
            Ok(inside) if !handed.contains(&path) => Path::new(".").join(inside),
            _ => path,
        });
        Some(Self {
            version: VERSION,
            token: Uuid::from_bytes(token).to_string(),
            settings: spec.to_table().ok()?,
            directory: place.canonicalize().ok()?,
            handed,
        })
    }

    /// A failure costs only what the record is for, so it is logged.
    pub fn write(self) {
        let path = self.directory.join(NAME);
        let write = || {
            let text = toml::to_string(&self).map_err(io::Error::other)?;
            write_whole(&self.directory, NAME, &[HEADING, &text].concat())
        };
        if let Err(error) = write() {
            tracing::warn!(
                "the guest can go on only where the settings name all its drives and networks, as \
                 {} can't be written: {}",
                path.display(),
                error.kind()
            );
        }
    }
}

/// The settings in the directory of the VM with `own`, if they were recorded with this token.
pub(super) fn read(own: &Config, token: [u8; 16]) -> Option<(Spec, Trust)> {
    let directory = own.directory.as_ref()?;
    let path = directory.join(NAME);
    let owner = |path: &Path| path.symlink_metadata().ok().map(|file| file.uid());
    // Others may be able to add a file to the directory, and not to change `vm.toml`.
    let trusted = [
        Some(0),
        Some(rustix::process::geteuid().as_raw()),
        own.source.as_deref().and_then(owner),
    ];
    owner(&path).filter(|&owner| trusted.contains(&Some(owner)))?;
    let record: Record = toml::from_str(&read_text("record", &path).ok()?).ok()?;
    if record.version != VERSION || record.token.parse() != Ok(Uuid::from_bytes(token)) {
        return None;
    }
    let mut settings: Spec = record.settings.try_into().ok()?;
    settings.map_paths(|_, path| directory.join(path).components().collect());
    let real = |path: &Path| path.canonicalize().ok();
    let trust = Trust {
        is_at_home: real(&record.directory) == real(directory),
        handed: record.handed,
    };
    Some((settings, trust))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_record_of_version_1_vouches_for_its_own_token_alone() {
        let directory = tempfile::tempdir().unwrap();
        let path = |name| directory.path().join(name);
        fs::write(path("vm.toml"), "").unwrap();
        fs::write(path(NAME), include_str!("running-v1.toml")).unwrap();
        let own = Config::load(directory.path()).unwrap();
        assert!(read(&own, [2; 16]).is_none());
        let (settings, trust) = read(&own, [1; 16]).unwrap();
        assert_eq!(settings.disks[0].path, path("system.qcow2"));
        assert_eq!(settings.nets[0].bridge.as_deref(), Some("br0"));
        assert!(trust.covers(&path("system.qcow2")) && !trust.covers("/handed.raw".as_ref()));
        assert!(!trust.is_at_home);
    }
}
