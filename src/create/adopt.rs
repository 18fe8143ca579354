//! Existing disks, which the new VM uses where they are.

use std::path::{Path, PathBuf};

use stent_block::{Image, SECTOR_SIZE};
use stent_sandbox::Rights;
use stent_vmm::{confined, open_disk};
use toml::Table;

use super::{Os, Report, Request};
use crate::new_vm::Directory;
use crate::new_vm::partitions::{self, Layout};
use crate::{Config, Disk, Error};

const SECTOR_KEY: &str = "sector-size";

pub(super) struct Adopted {
    pub path: PathBuf,
    pub size: u64,
    pub layout: Layout,
    /// Whether its first sector has code for a BIOS.
    pub has_boot_code: bool,
    /// Neither SATA nor a BIOS has such disks.
    pub is_4kn: bool,
    /// Those of its table in `vm.toml`, other than `path`.
    pub keys: Table,
}

impl Adopted {
    pub fn needs_scsi(&self) -> bool {
        self.is_4kn
            || ["shared", "target"]
                .iter()
                .any(|key| self.keys.contains_key(*key))
    }
}

/// A disk as `stent run --disk` takes it.
struct Given {
    disk: Disk,
    path: PathBuf,
    keys: Table,
}

/// Opens the disks as the VM will, to find what would stop it. That doesn't change them.
pub(super) fn adopt(
    request: &Request,
    directory: &Directory,
    report: &mut Report,
) -> Result<Vec<Adopted>, Error> {
    let given = request.disk.iter().chain(&request.more_disks);
    let given = given.map(|text| Given::parse(text, directory));
    let given = given.collect::<Result<Vec<_>, _>>()?;
    if given.is_empty() {
        return Ok(Vec::new());
    }
    let rights = Rights {
        writable: &Vec::from_iter(given.iter().map(|it| &*it.path)),
        fencing: true,
        ..Rights::default()
    };
    confined(request.sandbox, rights, || {
        // All at once, so that one which is named twice is refused.
        let images = given.iter().map(|it| open_disk(&it.disk));
        let images = images.collect::<Result<Vec<_>, _>>()?;
        let disks = given.iter().zip(&images);
        (disks.map(|(given, image)| examine(given, image, request.os, report))).collect()
    })
}

impl Given {
    fn parse(text: &Path, directory: &Directory) -> Result<Self, Error> {
        let mut this = Self {
            disk: Disk::new(text),
            path: text.into(),
            keys: Table::new(),
        };
        if let Some(text) = text.to_str().filter(|_| !text.exists()) {
            this.disk = text.parse()?;
            let config = Config::builder().disk(this.disk.clone()).build();
            let settings: Table = config.to_toml()?.parse().map_err(Error::config)?;
            this.keys = (settings["disk"][0].as_table().cloned()).unwrap_or_default();
            this.keys.remove("path");
            this.path = config.get("disk.0.path")?.unwrap_or_default().into();
            if let Some(file) = config.get("disk.0.reservations")? {
                let file = directory.refer_to(file.as_ref())?;
                this.keys.insert("reservations".into(), file.into());
            }
        }
        match this.path.exists() {
            true => Ok(this),
            false => Err(Error::config(format_args!(
                "the disk {} does not exist; check the path, or leave out `--disk` to get a new one",
                this.path.display()
            ))),
        }
    }
}

fn examine(given: &Given, image: &Image, os: Os, report: &mut Report) -> Result<Adopted, Error> {
    let mut keys = given.keys.clone();
    let chosen = keys.get(SECTOR_KEY).and_then(|it| it.as_str());
    let sector_size = partitions::sector_size(image)?;
    let is_4kn = chosen.map_or(sector_size != SECTOR_SIZE, |it| {
        it.eq_ignore_ascii_case("4kn")
    });
    let is_512n = (image.sectors()).is_some_and(|it| u64::from(it.physical) == SECTOR_SIZE);
    let has_large_blocks =
        (image.logical_block_size()).is_some_and(|it| u64::from(it) != SECTOR_SIZE);
    let kinds = [
        (is_4kn, "4kn"),
        (is_512n, "512n"),
        (has_large_blocks, "512e"),
    ];
    if let Some((_, kind)) = kinds.into_iter().find(|(is_it, _)| *is_it) {
        keys.entry(SECTOR_KEY).or_insert(kind.into());
    }
    if is_4kn && os == Os::Windows {
        report.warn(format!(
            "{} has 4096-byte sectors (4Kn), so it is on virtio-scsi, for which Windows needs \
             vioscsi; if it doesn't boot, add that driver with `dism /add-driver` from Setup's \
             command prompt",
            given.path.display()
        ));
    }
    let disk = Adopted {
        path: given.path.clone(),
        size: image.size(),
        layout: partitions::layout(image, sector_size)?,
        has_boot_code: partitions::has_boot_code(image)?,
        is_4kn,
        keys,
    };
    match disk.needs_scsi()
        && disk
            .keys
            .get("bus")
            .is_some_and(|it| it.as_str() == Some("sata"))
    {
        true => Err(Error::config(format_args!(
            "SATA takes no disk that is shared, has a `target` or has 4096-byte sectors; remove \
             `bus=sata` from {}",
            disk.path.display()
        ))),
        false => Ok(disk),
    }
}
