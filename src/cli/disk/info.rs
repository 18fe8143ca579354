//! `stent disk info`.

use std::path::{Path, PathBuf};

use indicatif::HumanBytes;
use serde_json::{Value, json};
use stent::image::{Description, Format, Sectors, Source};

use crate::failure::Failure;
use crate::status::row;
use crate::{output, sandbox};

/// Check an image and describe it
///
/// It changes nothing, and works while a VM has the image. It also checks the parents that lie beside a
/// snapshot of VMware's or Hyper-V's.
#[derive(clap::Args)]
pub struct Arguments {
    /// A file or a block device
    image: PathBuf,
    /// raw, qcow2, vhdx, vhd or vmdk [default: by its contents, unless its name says raw]
    #[arg(long)]
    format: Option<Format>,
    /// Trust the image, and check the backing files and parents that it names
    #[arg(long)]
    backing: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: Arguments) -> Result<(), Failure> {
    let mut source = Source::new(arguments.image);
    (source.format, source.backing) = (arguments.format, arguments.backing);
    let image = source.describe(sandbox::default()?)?;
    show(&source.path, &image, arguments.json)
}

pub(super) fn show(path: &Path, image: &Description, json: bool) -> Result<(), Failure> {
    output::answer(json, to_json(path, image), &to_text(path, image))
}

fn to_json(path: &Path, image: &Description) -> Value {
    json!({
        "path": path.to_string_lossy(),
        "format": image.format.key(),
        "variant": image.variant,
        "size": image.size,
        "file_length": image.file_length,
        "space_used": image.space_used,
        "cluster_size": image.cluster_size,
        "sector_size": image.sector_size,
        "physical_sector_size": image.physical_sector_size,
        "set_sector_size": image.sectors_to_set.map(Sectors::key),
        "parents": Vec::from_iter(image.parents.iter().map(|path| path.to_string_lossy())),
        "backing": image.backing.as_ref().map(|backing| json!({
            "name": backing.name.to_string_lossy(),
            "format": backing.format.map(Format::key),
        })),
        "snapshots": image.snapshots,
        "unclean": image.is_unclean,
        "in_use": image.is_in_use,
    })
}

fn to_text(path: &Path, image: &Description) -> String {
    let human = |bytes| HumanBytes(bytes).to_string();
    let variant = image.variant.map(|variant| format!(", {variant}"));
    let backing = image.backing.as_ref().map(|backing| {
        let format = backing.format.map_or("format unknown", Format::key);
        format!("{} ({format})", backing.name.display())
    });
    let state = match (image.is_in_use, image.is_unclean, image.format) {
        (true, ..) => Some("in use, so not checked"),
        (_, true, Format::Vhdx) => Some("not closed; its log is replayed when it is used"),
        (_, true, Format::Qcow2) => Some("needs `qemu-img check -r all` before it is written"),
        (_, true, _) => Some("not closed by its last writer"),
        _ => None,
    };
    let format = format!("{}{}", image.format, variant.unwrap_or_default());
    let size = format!("{} ({} bytes)", human(image.size), image.size);
    let snapshots = (image.snapshots != 0).then(|| image.snapshots.to_string());
    let sectors = match image.physical_sector_size {
        Some(physical) => format!(
            "{} bytes, in physical ones of {physical}",
            image.sector_size
        ),
        None => format!("{} bytes", image.sector_size),
    };
    let parents = (image.parents.iter()).map(|path| ("Parent", Some(path.display().to_string())));
    let rows = [
        ("Image", Some(path.display().to_string())),
        ("Format", Some(format)),
        ("Size", Some(size)),
        ("Space used", image.space_used.map(human)),
        ("Cluster size", image.cluster_size.map(human)),
        ("Sector size", Some(sectors)),
        ("Backing file", backing),
        ("Snapshots", snapshots),
        ("State", state.map(String::from)),
    ];
    (rows.into_iter().chain(parents))
        .filter_map(|(label, value)| Some(row(label, value?)))
        .collect()
}
