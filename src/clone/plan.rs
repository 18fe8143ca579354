//! What all the clones of a request have in common.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use stent_block::Format;
use stent_vmm::{FIRST_BOOT_MARKER, FLAGS, FlagKind, Original, OriginalDisk, SEED_DISCS};

use super::Request;
use crate::create::SETUP_LABEL;
use crate::create::disc::Disc;
use crate::create::seed::Seed;
use crate::new_vm::{Report, SERIAL_LOG, SETTINGS, UEFI_VARS};
use crate::{Config, Error, Sandbox};

pub(super) struct Plan<'a> {
    pub original: &'a Original,
    pub sandbox: Sandbox,
    /// The original's, without the discs that no clone gets.
    pub config: Config,
    pub disks: Vec<PlannedDisk>,
    /// The other files that each clone gets a copy of.
    pub files: Vec<CopiedFile>,
    pub seed: Option<Seed>,
}

pub(super) struct PlannedDisk {
    pub original: OriginalDisk,
    /// Its place in the settings.
    pub index: usize,
    pub way: Way,
    pub name: String,
    pub format: Format,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Way {
    Overlay,
    /// The file as it is.
    Copy,
    /// What the guest sees of a chain or a device.
    Flatten,
}

pub(super) struct CopiedFile {
    /// The setting that names it, if one must.
    pub key: Option<String>,
    pub source: PathBuf,
    pub name: String,
}

impl<'a> Plan<'a> {
    pub fn new(
        request: &Request,
        original: &'a Original,
        report: &mut Report,
    ) -> Result<Self, Error> {
        let mut this = Self {
            original,
            sandbox: request.sandbox,
            config: original.config.clone(),
            disks: Vec::new(),
            files: Vec::new(),
            seed: asked_seed(request, report)?,
        };
        let is_installing = original.directory.join(FIRST_BOOT_MARKER).exists();
        this.sort_discs(is_installing, report)?;

        let marker = is_installing.then(|| original.directory.join(FIRST_BOOT_MARKER));
        for (source, name) in [(original.store(), UEFI_VARS), (marker, FIRST_BOOT_MARKER)] {
            let (key, name) = (None, name.into());
            (this.files).extend(source.map(|source| CopiedFile { key, source, name }));
        }
        this.straighten_paths()?;
        let mut names = Names::new();
        let disks = this.sort_disks(report)?;
        this.add_disks(disks, request.linked, &mut names)?;
        if !request.linked {
            this.add_own_files(&mut names)?;
        }
        if original.has_used_a_tpm() {
            report.warn(
                "each clone gets a new TPM, so a disk that BitLocker or LUKS has sealed to the \
                 original's asks for its recovery key; turn that off in the original before you clone it",
            );
        }
        Ok(this)
    }

    /// Takes out those that would give a clone the original's name.
    fn sort_discs(&mut self, is_installing: bool, report: &mut Report) -> Result<(), Error> {
        for index in (0..self.config.count("cdrom")?).rev() {
            let Some(path) = self.config.get(&format!("cdrom.{index}.path"))? else {
                continue;
            };
            let disc = Disc::open(path.as_ref())?;
            if Seed::is_on(&disc)? {
                if self.seed.is_none() {
                    self.seed = Some(Seed::read(&disc, report)?);
                }
            } else if disc.label()? == SETUP_LABEL && !is_installing {
                report.note(format!(
                    "a clone doesn't get {path}, which was for the original's Setup"
                ));
            } else {
                continue;
            }
            remove_drive(&mut self.config, "cdrom", index)?;
        }
        Ok(())
    }

    /// The same for a NoCloud seed that is attached as a disk. It gives the others.
    fn sort_disks(&mut self, report: &mut Report) -> Result<Vec<OriginalDisk>, Error> {
        let mut disks = self.original.open_disks()?;
        for index in (0..disks.len()).rev() {
            let image = &disks[index].image;
            if !Seed::is_on_disk(image)? {
                continue;
            }
            if self.seed.is_none() {
                let disc = Disc::open(image.path()).map_err(|_| {
                    Error::config(format_args!(
                        "{} would give each clone the original's name, and is no ISO image to make \
                         others from; give `--cloud-init` its user data",
                        image.path().display()
                    ))
                })?;
                self.seed = Some(Seed::read(&disc, report)?);
            }
            disks.remove(index);
            remove_drive(&mut self.config, "disk", index)?;
        }
        Ok(disks)
    }

    fn add_disks(
        &mut self,
        disks: Vec<OriginalDisk>,
        is_linked: bool,
        names: &mut Names,
    ) -> Result<(), Error> {
        for (index, original) in disks.into_iter().enumerate() {
            let image = &original.image;
            let (way, format) = match (is_linked, image.is_device()) {
                _ if original.is_readonly && !self.is_own(image.path()) => continue,
                (true, true) if original.is_readonly => continue,
                (true, true) => {
                    return Err(Error::config(format_args!(
                        "{} is a block device, which stent can't keep writers from while its clones \
                         are stopped; make one clone without `--linked`, and link the others to that",
                        image.path().display()
                    )));
                }
                (true, false) if image.has_checkpoints() => {
                    return Err(Error::config(format_args!(
                        "{} has checkpoints, whose files come and go; delete them first, or leave out \
                         `--linked`",
                        image.checkpoint_base().path().display()
                    )));
                }
                (true, false) => (Way::Overlay, Format::Qcow2),
                _ if image.backing().is_some() => (Way::Flatten, Format::Qcow2),
                (false, true) if image.format() != Format::Raw => (Way::Flatten, Format::Qcow2),
                (false, true) => (Way::Flatten, Format::Raw),
                (false, false) => (Way::Copy, image.format()),
            };
            // The extension settles the format, whatever the guest writes.
            let name = names.claim(&image.checkpoint_base().path().with_extension(format.key()));
            self.disks.push(PlannedDisk {
                original,
                index,
                way,
                name,
                format,
            });
        }
        Ok(())
    }

    /// The settings that name a file which a VM only reads, other than a disk.
    fn file_keys(&self) -> Result<Vec<String>, Error> {
        let flags = FLAGS.iter().filter(|it| matches!(it.kind, FlagKind::Path));
        let keys = flags
            .map(|it| it.key.to_owned())
            .filter(|key| key != "uefi-vars");
        let discs = (0..self.config.count("cdrom")?).map(|index| format!("cdrom.{index}.path"));
        Ok(keys.chain(discs).collect())
    }

    /// A full clone needs nothing in the original's directory.
    fn add_own_files(&mut self, names: &mut Names) -> Result<(), Error> {
        for key in self.file_keys()? {
            let source = self.config.get(&key)?.map(PathBuf::from);
            if let Some(source) =
                source.filter(|it| it.is_absolute() && it.is_file() && self.is_own(it))
            {
                let (key, name) = (Some(key), names.claim(&source));
                self.files.push(CopiedFile { key, source, name });
            }
        }
        Ok(())
    }

    /// Nor does a path such as `../virtio-win.iso` lead through it.
    fn straighten_paths(&mut self) -> Result<(), Error> {
        let disks = (0..self.config.count("disk")?).map(|index| format!("disk.{index}.path"));
        for key in self.file_keys()?.into_iter().chain(disks) {
            let path = PathBuf::from(self.config.get(&key)?.unwrap_or_default());
            if path.starts_with(&self.original.directory) {
                self.config.set(&key, straight(&path).unwrap_or(path))?;
            }
        }
        Ok(())
    }

    fn is_own(&self, path: &Path) -> bool {
        let home = self.original.directory.canonicalize().ok();
        (home.zip(straight(path))).is_some_and(|(home, it)| it.starts_with(home))
    }
}

/// `boot` goes on naming the same drives.
fn remove_drive(config: &mut Config, table: &str, index: usize) -> Result<(), Error> {
    let order = config.get("boot")?.unwrap_or_default();
    config.unset(&format!("{table}.{index}"))?;
    let entries = order.split_terminator(',').filter_map(|entry| {
        match entry.strip_prefix(table).map(str::parse::<usize>) {
            Some(Ok(position)) if position == index => None,
            Some(Ok(position)) if position > index => Some(format!("{table}{}", position - 1)),
            _ => Some(entry.into()),
        }
    });
    match &*Vec::from_iter(entries).join(",") {
        "" => config.unset("boot"),
        order => config.set("boot", order),
    }
}

/// The last name stays, as a link may outlast its target.
fn straight(path: &Path) -> Option<PathBuf> {
    Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?))
}

fn asked_seed(request: &Request, report: &mut Report) -> Result<Option<Seed>, Error> {
    let is_windows = request.sysprepped || request.unattend.is_some();
    match (&request.cloud_init, is_windows) {
        (Some(_), true) => Err(Error::config(
            "`--cloud-init` is for Linux, and `--sysprepped` and `--unattend` for Windows; remove one",
        )),
        (Some(path), false) => Seed::cloud_init(path, true).map(Some),
        (None, true) => Seed::windows(request.unattend.as_deref(), report).map(Some),
        (None, false) => Ok(None),
    }
}

/// The names in a clone's directory. Its files may come from several.
struct Names(HashSet<String>);

impl Names {
    fn new() -> Self {
        let usual = [SETTINGS, SERIAL_LOG, UEFI_VARS, FIRST_BOOT_MARKER];
        Self(
            usual
                .into_iter()
                .chain(SEED_DISCS)
                .map(String::from)
                .collect(),
        )
    }

    fn claim(&mut self, path: &Path) -> String {
        let wanted = path.file_name().unwrap_or_default().to_string_lossy();
        let (mut name, mut count) = (wanted.to_string(), 1);
        while !self.0.insert(name.clone()) {
            count += 1;
            name = format!("{count}-{wanted}");
        }
        name
    }
}
