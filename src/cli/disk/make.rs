//! `stent disk create` and `stent disk convert`.

use std::ops::ControlFlow;
use std::path::PathBuf;

use stent::Size;
use stent::image::{Format, NewImage, Source};

use super::info;
use crate::failure::Failure;
use crate::progress::Bar;
use crate::sandbox;

/// Make an empty, sparse image
#[derive(clap::Args)]
pub struct Create {
    /// Its extension chooses the format: .raw, .qcow2, .vhdx or .vhd
    #[arg(value_parser = crate::output::destination())]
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
    target: ImageFlags,
}

/// Copy a disk into a new, sparse image of any format
///
/// It also reads VMDK, and merges a snapshot of VMware's or Hyper-V's with its parents. The copy appears
/// whole or not at all, and the source is never changed.
#[derive(clap::Args)]
pub struct Convert {
    /// The image or the block device to read
    source: PathBuf,
    /// Its extension chooses the format: .raw, .qcow2, .vhdx or .vhd
    #[arg(value_parser = crate::output::destination())]
    image: PathBuf,
    /// The source's format: raw, qcow2, vhdx, vhd or vmdk [default: by its extension]
    #[arg(long, value_name = "FORMAT")]
    from: Option<Format>,
    /// Trust the source, and read the backing files and parents that it names, wherever they are
    #[arg(long)]
    backing: bool,
    #[command(flatten)]
    target: ImageFlags,
}

#[derive(clap::Args)]
struct ImageFlags {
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

impl ImageFlags {
    fn new_image(&self, path: PathBuf) -> Result<NewImage, Failure> {
        let mut new = NewImage::new(path);
        (new.format, new.fixed, new.force) = (self.format, self.fixed, self.force);
        (new.cluster_size, new.sector_size) = (self.cluster_size, self.sector_size);
        new.sandbox = sandbox::default()?;
        Ok(new)
    }
}

pub fn create(arguments: Create) -> Result<(), Failure> {
    let new = arguments.target.new_image(arguments.image)?;
    let made = match arguments.backing {
        Some(backing) => new.overlay(backing, arguments.backing_format, arguments.size)?,
        None => new.create(arguments.size.expect("clap requires one or the other"))?,
    };
    if made.backing.is_some() {
        tracing::info!("note: a VM needs `backing=true` to use this disk");
    }
    info::show(&new.path, &made, arguments.target.json)
}

pub fn convert(arguments: Convert) -> Result<(), Failure> {
    let mut source = Source::new(arguments.source);
    (source.format, source.backing) = (arguments.from, arguments.backing);
    let new = arguments.target.new_image(arguments.image)?;
    let mut bar = Bar::of_bytes();
    let made = new.convert(&source, move |now| {
        bar.show("Converting", now.done, now.total);
        ControlFlow::Continue(())
    })?;
    info::show(&new.path, &made, arguments.target.json)
}
