//! An existing disk, which the new VM uses where it is.

use std::path::{Path, PathBuf};

use stent_block::{Format, Image, OpenOptions, SECTOR_SIZE};
use stent_sandbox::Rights;
use stent_vmm::{Explain, confined};

use super::boot::{self, Holds};
use super::{Os, Report, Request};
use crate::Error;
use crate::new_vm::partitions;

pub(super) struct Adopted {
    pub path: PathBuf,
    pub size: u64,
    pub holds: Holds,
    /// SATA has no such disks.
    pub is_4kn: bool,
    /// The lines of its table in `vm.toml` that opening it takes.
    pub keys: String,
}

/// Opens the disk as the VM will, to find what would stop it. That doesn't change it.
pub(super) fn adopt(
    given: &Path,
    request: &Request,
    report: &mut Report,
) -> Result<Adopted, Error> {
    let (path, options) = split_keys(given)?;
    if !path.exists() {
        return Err(Error::config(format_args!(
            "the disk {} does not exist; check the path, or leave out `--disk` to get a new one",
            path.display()
        )));
    }
    let rights = Rights {
        writable: &[&path],
        ..Rights::default()
    };
    confined(request.sandbox, rights, || {
        examine(&path, &options, request, report)
    })
}

fn examine(
    path: &Path,
    options: &OpenOptions,
    request: &Request,
    report: &mut Report,
) -> Result<Adopted, Error> {
    let image = Image::open(path, options).map_err(Explain::explain)?;
    let sector_size = partitions::sector_size(&image)?;
    let holds = boot::check_boots(
        &image,
        sector_size,
        request.os,
        request.iso.is_some(),
        report,
    )?;
    let mut keys = String::new();
    if let Some(format) = options.format {
        keys += &format!("format = \"{}\"\n", format.key());
    }
    if options.backing {
        keys += "backing = true\n";
    }
    let is_4kn = sector_size != SECTOR_SIZE;
    if is_4kn {
        keys += "sector-size = \"4kn\"\n";
    } else if image
        .logical_block_size()
        .is_some_and(|size| u64::from(size) != SECTOR_SIZE)
    {
        keys += "sector-size = \"512e\"\n";
    }
    if is_4kn && request.os == Os::Windows {
        report.warn(format!(
            "{} has 4096-byte sectors (4Kn), so it is on virtio-scsi, which Windows boots from \
             only if it has run vioscsi before; if it doesn't boot, add that driver with `dism \
             /add-driver` from Setup's command prompt",
            path.display()
        ));
    }
    Ok(Adopted {
        holds,
        is_4kn,
        path: path.into(),
        size: image.size(),
        keys,
    })
}

/// Takes `format` and `backing` off the end, as `stent run --disk` has them.
fn split_keys(given: &Path) -> Result<(PathBuf, OpenOptions), Error> {
    let mut options = OpenOptions::default();
    let mut path = given;
    while !path.exists()
        && let Some((start, pair)) = path.to_str().and_then(|text| text.rsplit_once(','))
        && let Some((key, value)) = pair.split_once('=')
    {
        match (key, value) {
            ("format", _) => options.format = Some(value.parse::<Format>().map_err(Error::config)?),
            ("backing", "true" | "on" | "yes") => options.backing = true,
            ("backing", "false" | "off" | "no") => {}
            _ => {
                return Err(Error::config(format_args!(
                    "`--disk` takes only `format=` and `backing=true` here; put `{pair}` in vm.toml \
                     afterwards"
                )));
            }
        }
        path = start.as_ref();
    }
    Ok((path.into(), options))
}
