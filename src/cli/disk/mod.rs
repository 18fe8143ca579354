//! `stent disk`.

mod drives;
mod info;
mod make;
mod naming;

use stent_block::{Format, OpenError, OpenErrorKind};

use crate::failure::{Failure, Status};

/// Make, inspect and convert disk images, and change a VM's disks and CDs
#[derive(clap::Args)]
pub struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    Create(make::Create),
    Info(info::Arguments),
    Convert(make::Convert),
    #[command(flatten)]
    Drives(drives::Command),
}

pub fn run(arguments: Arguments) -> Result<(), Failure> {
    match arguments.command {
        Command::Create(arguments) => make::create(arguments),
        Command::Info(arguments) => info::run(arguments),
        Command::Convert(arguments) => make::convert(arguments),
        Command::Drives(command) => drives::run(command),
    }
}

/// The library's remedies are a disk's keys. Here the format of the file has `flag`.
fn cannot_open(error: OpenError, flag: &str) -> Failure {
    let status = match &error.kind {
        kind if kind.is_busy() => Status::Busy,
        OpenErrorKind::Other(_) => Status::Host,
        _ => Status::Usage,
    };
    let mut message = error.to_string().replace("`backing=true`", "`--backing`");
    for format in [
        Format::Raw,
        Format::Qcow2,
        Format::Vhdx,
        Format::Vhd,
        Format::Vmdk,
    ] {
        let key = format.key();
        message = message.replace(&format!("`format={key}`"), &format!("`{flag} {key}`"));
    }
    for no_remedy in [", add `readonly=true`", ", or add `readonly=true`"] {
        message = message.replace(no_remedy, "");
    }
    Failure::new(status, message)
}

fn usage(message: impl std::fmt::Display) -> Failure {
    Failure::new(Status::Usage, message)
}
