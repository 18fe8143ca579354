//! `stent disk create` and `stent disk convert`.

use std::path::PathBuf;

use stent::Size;
use stent_block::{BackingFile, Format, Image, MakeError, NewImage, SECTOR_SIZE};

use super::{cannot_open, info};
use crate::failure::{Failure, Status};
use crate::progress::Bar;

/// Make an empty, sparse image
#[derive(clap::Args)]
pub struct Create {
    /// Its extension chooses the format: .raw, .qcow2, .vhdx or .vhd
    image: PathBuf,
    /// Such as 80G [default: the backing file's]
    #[arg(required_unless_present = "backing")]
    size: Option<Size>,
    /// For qcow2: the image to start from, relative to the new one's directory
    #[arg(long, value_name = "FILE")]
    backing: Option<PathBuf>,
    /// The backing file's format [default: by its extension]
    #[arg(long, value_name = "FORMAT", requires = "backing")]
    backing_format: Option<Format>,
    #[command(flatten)]
    target: Target,
}

/// Copy a disk into a new, sparse image of any format
///
/// It also reads VMDK. The copy appears whole or not at all, and the source is never changed.
#[derive(clap::Args)]
pub struct Convert {
    /// The image or the block device to read
    source: PathBuf,
    /// Its extension chooses the format: .raw, .qcow2, .vhdx or .vhd
    image: PathBuf,
    /// The source's format: raw, qcow2, vhdx, vhd or vmdk [default: by its extension]
    #[arg(long, value_name = "FORMAT")]
    from: Option<Format>,
    /// Trust the source, and read the backing files that it names
    #[arg(long)]
    backing: bool,
    #[command(flatten)]
    target: Target,
}

#[derive(clap::Args)]
struct Target {
    /// The new image's format, if its name doesn't say [default: raw]
    #[arg(long)]
    format: Option<Format>,
    /// For VHDX and VHD: the fixed kind, not the dynamic one
    #[arg(long)]
    fixed: bool,
    /// The unit of allocation [default: 64K for qcow2, 32M for VHDX]
    #[arg(long, value_name = "SIZE")]
    cluster_size: Option<Size>,
    /// For VHDX: 512, or 4096 for a 4Kn disk [default: the source's, or 512]
    #[arg(long, value_name = "BYTES")]
    sector_size: Option<u32>,
    /// Replace a file of that name, unless it is in use
    #[arg(long)]
    force: bool,
    /// Describe the new image in JSON
    #[arg(long)]
    json: bool,
}

impl Target {
    fn new_image(&self, backing: Option<BackingFile>) -> NewImage {
        NewImage {
            format: self.format,
            fixed: self.fixed,
            cluster_size: self.cluster_size.map(Size::bytes),
            sector_size: self.sector_size,
            backing,
            replace: self.force,
        }
    }
}

pub fn create(arguments: Create) -> Result<(), Failure> {
    let backing = arguments.backing.map(|name| BackingFile {
        name,
        format: arguments.backing_format,
    });
    let new = arguments.target.new_image(backing);
    let format = (new.create(&arguments.image, arguments.size.map(Size::bytes)))
        .map_err(|error| cannot_make(error, "--backing-format"))?;
    if new.backing.is_some() {
        tracing::info!("note: a VM needs `backing=true` to use this disk");
    }
    info::show(&arguments.image, Some(format), arguments.target.json)
}

pub fn convert(arguments: Convert) -> Result<(), Failure> {
    let source = Image::open_source(&arguments.source, arguments.from, arguments.backing)
        .and_then(|image| image.check_backing().map(|()| image))
        .map_err(|error| cannot_open(error, "--from"))?;
    let (new, size) = (arguments.target.new_image(None), source.size());
    let mut bar = Bar::of_bytes();
    let format = (new.convert(&source, &arguments.image, |done| {
        bar.show("Converting", done, size)
    }))
    .map_err(|error| cannot_make(error, "--format"))?;
    drop(bar);
    if let Some(sector) = source
        .logical_block_size()
        .filter(|&it| u64::from(it) > SECTOR_SIZE)
        && (format != Format::Vhdx || new.sector_size.is_some_and(|it| it != sector))
    {
        tracing::warn!(
            "the source has {sector}-byte sectors, which the copy doesn't record; give the disk \
             `sector-size=4kn` in the VM's settings"
        );
    }
    info::show(&arguments.image, Some(format), arguments.target.json)
}

fn cannot_make(error: MakeError, format_flag: &str) -> Failure {
    match error {
        MakeError::Open(error) => cannot_open(error, format_flag),
        MakeError::Refused { .. } => Failure::new(Status::Usage, error),
        MakeError::Io(error) if error.cause.kind() == std::io::ErrorKind::InvalidData => {
            Failure::new(Status::Usage, error)
        }
        MakeError::Failed { .. } | MakeError::Io(_) => Failure::new(Status::Host, error),
    }
}
