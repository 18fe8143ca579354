//! `stent import`.

use std::fmt::Write;
use std::path::PathBuf;

use stent::Size;
use stent::import::{Bridge, Report, Request};
use stent_host::text::printable;

use crate::create::{Guest, follow, for_shell};
use crate::failure::{Failure, bail};
use crate::{output, sandbox};

/// Bring a VM over from VMware, Hyper-V, libvirt, Proxmox or an OVA
///
/// It copies the disks, never changes the source, and lists each setting that it could not carry.
#[derive(clap::Args)]
pub struct Arguments {
    /// An .ova, .ovf or .vmx, libvirt's .xml, Proxmox's .conf, or describe-vm.ps1's .json
    source: PathBuf,
    /// Where the VM will keep its settings, disks and state
    #[arg(value_name = "DIR", value_parser = output::destination())]
    directory: PathBuf,
    /// Put the cards on this bridge, or only those that were on NETWORK [default: passt]
    #[arg(long, value_name = "[NETWORK=]BRIDGE[,vlan=ID]")]
    bridge: Vec<Bridge>,
    /// Let the definition name anything in this folder, and not only the disks beside it
    #[arg(long, value_name = "FOLDER")]
    search: Vec<PathBuf>,
    /// Which of an OVF's several VMs to import
    #[arg(long, value_name = "NAME")]
    system: Option<String>,
    /// The guest [default: what the definition or the first disk says]
    #[arg(long, ignore_case = true)]
    os: Option<Guest>,
    /// Only print what would be carried, and what would not
    #[arg(long)]
    dry_run: bool,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: Arguments) -> Result<(), Failure> {
    let mut request = Request::new(arguments.source, arguments.directory);
    (request.bridges, request.search) = (arguments.bridge, arguments.search);
    (request.system, request.os) = (arguments.system, arguments.os.map(Into::into));
    request.sandbox = sandbox::default()?;
    let report = match arguments.dry_run {
        true => request.dry_run()?,
        false => request.import(follow())?,
    };
    let mut text = describe(&report);
    if !arguments.dry_run {
        let directory = for_shell(&request.directory);
        _ = writeln!(
            text,
            "\nStart it, once the old VM is off for good:\n\n    stent run {directory}"
        );
    }
    output::answer(arguments.json, &report, &text)?;
    for obstacle in &report.obstacles {
        tracing::error!("{obstacle}");
    }
    if !report.obstacles.is_empty() {
        bail!(Usage, "the import would fail; mend that first");
    }
    Ok(())
}

fn describe(report: &Report) -> String {
    let mut text = String::from("Carried over:\n");
    let is_carried = |line: &&str| !line.is_empty() && !line.starts_with('#');
    for line in report.settings.lines().filter(is_carried) {
        _ = writeln!(text, "  {}", printable(line));
    }
    text += if report.images.is_empty() {
        ""
    } else {
        "\nImages:\n"
    };
    for image in &report.images {
        let size = image
            .size_bytes
            .map_or("size unknown".into(), |it| Size::from_bytes(it).to_string());
        let sources = match &image.sources[..] {
            [] => String::new(),
            [only] => format!(", from {only}"),
            [first, rest @ ..] => format!(", from {first} and {} more", rest.len()),
        };
        _ = writeln!(text, "  {}: {size}{}", image.file, printable(&sources));
    }
    text += if report.omissions.is_empty() {
        ""
    } else {
        "\nNot carried over:\n"
    };
    for omission in &report.omissions {
        let [setting, remedy] = [&omission.setting, &omission.remedy].map(|it| printable(it));
        _ = writeln!(text, "  {setting}\n      {remedy}");
    }
    text
}
