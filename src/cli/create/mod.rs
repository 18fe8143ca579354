//! `stent create`.

use std::io::{self, Write};
use std::ops::ControlFlow;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use stent::create::{Firmware, Network, Os, Request};
use stent::{Config, Progress, Size, Topology};
use stent_host::text::printable;
use uuid::Uuid;

use crate::failure::Failure;
use crate::progress::Bar;
use crate::{output, sandbox};

/// Make a VM's directory, ready for `stent run`
///
/// It checks the media and the host first, and never overwrites a file.
#[derive(clap::Args)]
pub struct Arguments {
    /// Where the VM will keep its settings, disk and state
    #[arg(value_name = "DIR", value_parser = output::destination())]
    directory: PathBuf,
    /// The guest, which decides the defaults
    #[arg(long, ignore_case = true)]
    os: Guest,
    /// What boots it [default: uefi, unless the disk or the installer needs a BIOS]
    #[arg(long, ignore_case = true)]
    firmware: Option<Boot>,
    /// What the guest knows the machine by, such as its old host's UUID for it [default: a new one]
    #[arg(long, value_parser = parse_uuid)]
    uuid: Option<u128>,
    /// The installer's disc
    #[arg(long, value_name = "FILE")]
    iso: Option<PathBuf>,
    /// virtio-win.iso, from which Windows gets its drivers and the guest agent
    #[arg(long, value_name = "FILE")]
    drivers: Option<PathBuf>,
    /// An answer file, with which Windows Setup asks no questions
    #[arg(long, value_name = "FILE")]
    unattend: Option<PathBuf>,
    /// Name the sysprepped Windows on --disk after DIR. --unattend without --iso does so too
    #[arg(long)]
    sysprepped: bool,
    /// User data for cloud-init, which also names Linux after DIR
    #[arg(long, value_name = "FILE")]
    cloud_init: Option<PathBuf>,
    /// A directory whose contents go on Setup's disc, such as an answer file's scripts
    #[arg(long, value_name = "DIR")]
    add_files: Option<PathBuf>,
    /// Let Windows run virtualisation-based security, for Credential Guard and HVCI
    #[arg(long)]
    vbs: bool,
    /// The size of the new, sparse disk [default: 80G for Windows, 20G for Linux]
    #[arg(long, value_name = "SIZE")]
    disk_size: Option<Size>,
    /// Use this disk where it is, instead of a new one: raw, qcow2, VHDX or VHD, with any keys
    /// of `run --disk`. Repeat it for more, after the system disk
    #[arg(long, value_name = "FILE[,KEY=VALUE]...")]
    disk: Vec<PathBuf>,
    /// A count, or sockets=2,cores=3,threads=1 [default: 2]
    #[arg(long)]
    cpus: Option<Topology>,
    /// The guest's RAM [default: 4G for Windows, 2G for Linux]
    #[arg(long, value_name = "SIZE")]
    memory: Option<Size>,
    /// A network card, as for `run`, or none [default: user, forwarding a free port to RDP or SSH]
    #[arg(long, value_name = "BACKEND[,KEY=VALUE]...")]
    net: Vec<Network>,
    /// A UEFI variable store with the Secure Boot keys to start from
    #[arg(long, value_name = "FILE")]
    uefi_vars_template: Option<PathBuf>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Guest {
    Windows,
    Linux,
}

impl From<Guest> for Os {
    fn from(guest: Guest) -> Self {
        match guest {
            Guest::Windows => Self::Windows,
            Guest::Linux => Self::Linux,
        }
    }
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Boot {
    Uefi,
    Bios,
}

/// In any spelling that `vm.toml` takes.
fn parse_uuid(text: &str) -> Result<u128, stent::Error> {
    let mut config = Config::default();
    config.set("uuid", text)?;
    let uuid = config.get("uuid")?.unwrap_or_default().parse::<Uuid>();
    uuid.map(|it| it.as_u128()).map_err(stent::Error::config)
}

pub fn run(arguments: Arguments) -> Result<(), Failure> {
    let mut request = Request::new(arguments.directory, arguments.os.into());
    (request.iso, request.drivers) = (arguments.iso, arguments.drivers);
    (request.unattend, request.add_files) = (arguments.unattend, arguments.add_files);
    (request.sysprepped, request.cloud_init) = (arguments.sysprepped, arguments.cloud_init);
    request.uuid = arguments.uuid;
    request.firmware = arguments.firmware.map(|boot| match boot {
        Boot::Uefi => Firmware::Uefi,
        Boot::Bios => Firmware::Bios,
    });
    let mut disks = arguments.disk.into_iter();
    (request.disk, request.disk_size) = (disks.next(), arguments.disk_size);
    request.more_disks = disks.collect();
    (request.cpus, request.memory) = (arguments.cpus, arguments.memory);
    (request.vbs, request.networks) = (arguments.vbs, arguments.net);
    request.uefi_vars_template = arguments.uefi_vars_template;
    request.sandbox = sandbox::default()?;
    let report = request.create(follow())?;
    for note in &report.notes {
        tracing::info!("note: {note}");
    }
    for warning in &report.warnings {
        tracing::warn!("{warning}");
    }
    // The VM is made, whether or not anyone reads this.
    _ = io::stdout().write_all(next_steps(&request, report.remote_port).as_bytes());
    Ok(())
}

/// Shows the writing of a new VM's files. Only then are there files for a signal to clear away.
pub fn follow() -> impl FnMut(Progress) -> ControlFlow<()> {
    let mut started = None;
    move |now| {
        let start = || (Bar::of_bytes(), Signals::new([SIGHUP, SIGINT, SIGTERM]));
        let (bar, signals) = started.get_or_insert_with(start);
        bar.show(now.step, now.done, now.total);
        let signal = signals.as_mut().ok().and_then(|it| it.pending().next());
        signal.map_or(ControlFlow::Continue(()), |_| ControlFlow::Break(()))
    }
}

fn next_steps(request: &Request, remote_port: Option<u16>) -> String {
    let directory = &request.directory;
    let mut text = format!(
        "Made {}. Start the VM, and watch its screen from another terminal:\n\n    \
         stent run {}\n    vncviewer {}\n",
        printable(&directory.join("vm.toml").to_string_lossy()),
        for_shell(directory),
        for_shell(&directory.join("vnc.sock")),
    );
    if let Some(port) = remote_port {
        let service = match request.os {
            Os::Windows => "Remote Desktop",
            _ => "SSH",
        };
        text += &format!("\nOnce {service} is on in the guest, it is at 127.0.0.1:{port}.\n");
    }
    text
}

/// The path as one word that no command takes for an option.
pub fn for_shell(path: &Path) -> String {
    let text = printable(&path.to_string_lossy());
    let dot = if text.starts_with('-') { "./" } else { "" };
    if path.to_str() != Some(&text) {
        // What a terminal must not get, or can't show, is left for the shell to spell.
        let spell = |&byte: &u8| match byte.is_ascii_alphanumeric() {
            true => char::from(byte).to_string(),
            false => format!("\\{byte:03o}"),
        };
        let spelt: String = path.as_os_str().as_bytes().iter().map(spell).collect();
        return format!("\"$(printf '{dot}{spelt}')\"");
    }
    let is_plain = |letter: char| letter.is_alphanumeric() || "/._-+,@".contains(letter);
    match text.chars().all(is_plain) {
        true => format!("{dot}{text}"),
        false => format!("'{dot}{}'", text.replace('\'', r"'\''")),
    }
}
