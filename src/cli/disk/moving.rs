//! `stent disk move`.

use std::path::PathBuf;

use stent::control::api::{ImageFormat, MoveDisk, MovedDisk};
use stent::{Fencing, Size};
use stent_host::text::printable;

use super::drives::{absolute, drives};
use super::naming::{DriveKind, choose, serial};
use crate::control::Target;
use crate::failure::{Failure, bail};
use crate::status::row;
use crate::{create, jobs, output, progress, sandbox};

/// Move a running or a stopped VM's disk to another file, device or format
///
/// The guest runs on, and sees no change. The copy keeps holes and has no backing file. When it is
/// whole, vm.toml names it and the old file is deleted. Ctrl-C leaves the disk where it was.
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    vm: Target,
    /// Its serial, its file, or its place as in `scsi:1`
    disk: String,
    /// A new file, or a block device of the disk's size
    #[arg(value_parser = output::destination())]
    path: PathBuf,
    /// By default the extension decides, and any other name is raw
    #[arg(long, value_enum)]
    format: Option<Format>,
    /// The most to copy in a second, such as 200M, unless the guest writes faster
    #[arg(long, value_name = "SIZE")]
    bandwidth: Option<Size>,
    /// Leave the old file
    #[arg(long)]
    keep_source: bool,
    /// Overwrite a block device that holds data
    #[arg(long)]
    force: bool,
    /// `external` if something other than stent keeps other hosts from the new place
    #[arg(long, value_name = "auto|external", default_value_t)]
    fencing: Fencing,
    /// Print the job's id and return at once. `stent jobs` follows or cancels it
    #[arg(long)]
    detach: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Raw,
    Qcow2,
    Vhdx,
    Vhd,
}

pub fn run(arguments: Arguments) -> Result<(), Failure> {
    let client = arguments.vm.client()?;
    let (drives, stopped) = drives(&client)?;
    let drive = choose(&drives, DriveKind::Disk, Some(&arguments.disk))?;
    let mut request = MoveDisk::new(serial(drive), absolute(&arguments.path)?);
    request.format = arguments.format.map(|format| match format {
        Format::Raw => ImageFormat::Raw,
        Format::Qcow2 => ImageFormat::Qcow2,
        Format::Vhdx => ImageFormat::Vhdx,
        Format::Vhd => ImageFormat::Vhd,
    });
    request.bandwidth = arguments.bandwidth.map(Size::bytes);
    request.keep_source = arguments.keep_source;
    request.overwrite_device = arguments.force;
    request.external_fencing = arguments.fencing == Fencing::External;
    let moved = match (stopped, arguments.detach) {
        (None, true) => return jobs::print_id(&client.start_disk_move(&request)?, arguments.json),
        (None, false) => client.move_disk(&request, progress::show())?,
        (Some(_), true) => bail!(
            NotRunning,
            "the VM is not running, so it has no jobs; leave out `--detach`"
        ),
        (Some(config), false) => {
            let (config, _) = sandbox::choose(config)?;
            config.move_disk(&request.into(), create::follow())?.into()
        }
    };
    moved.notes.iter().for_each(|note| tracing::warn!("{note}"));
    output::answer(arguments.json, &moved, &describe(&moved))
}

pub fn describe(moved: &MovedDisk) -> String {
    let mut text = row("Moved to", printable(&moved.path));
    text.extend((moved.kept_source.iter()).map(|old| row("Old copy", printable(old))));
    if moved.downtime_microseconds != 0 {
        let milliseconds = moved.downtime_microseconds.div_ceil(1000);
        text += &row("Paused", format!("{milliseconds} ms"));
    }
    text
}
