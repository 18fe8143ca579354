//! Makes a VM's directory: its settings, its disk and a disc for Windows Setup.
//!
//! Every input and the host are checked before the first file is written.

mod added_files;
mod adopt;
mod answers;
mod bytes;
mod commands;
mod directory;
mod disc;
mod drivers;
mod host;
mod installer;
mod network;
mod partitions;
mod plan;
mod release;
mod settings;
mod setup;

use std::ops::ControlFlow;
use std::path::PathBuf;

use crate::{Error, Size, Topology};

pub use network::Network;

use directory::Directory;
use plan::Plan;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Os {
    Windows,
    Linux,
}

/// What the user asks for. Whatever is left out gets the default for `os`.
#[derive(Debug)]
pub struct Request {
    pub directory: PathBuf,
    pub os: Os,
    pub iso: Option<PathBuf>,
    pub drivers: Option<PathBuf>,
    pub unattend: Option<PathBuf>,
    /// A directory whose contents go at the top of the disc for Setup.
    pub add_files: Option<PathBuf>,
    /// Let Windows run virtualisation-based security.
    pub vbs: bool,
    /// An existing disk, in place of a new one of `disk_size`. `,format=` and `,backing=` may follow.
    pub disk: Option<PathBuf>,
    pub disk_size: Option<Size>,
    pub cpus: Option<Topology>,
    pub memory: Option<Size>,
    pub networks: Vec<Network>,
    pub uefi_vars_template: Option<PathBuf>,
}

/// What the user should know of a new VM.
#[derive(Debug, Default)]
pub struct Report {
    /// What was chosen, and why.
    pub notes: Vec<String>,
    /// What may keep the guest from working, each with its remedy.
    pub warnings: Vec<String>,
    /// The loopback port that leads to the guest's RDP or SSH.
    pub remote_port: Option<u16>,
}

/// Makes the VM. On failure, nothing has changed.
///
/// `progress` gets the bytes of Setup's disc that are written and in all, and may call the work off.
pub fn create(
    request: &Request,
    progress: impl FnMut(u64, u64) -> ControlFlow<()>,
) -> Result<Report, Error> {
    let directory = Directory::check(&request.directory)?;
    let mut report = Report::default();
    let plan = Plan::new(request, &directory, &mut report)?;
    directory.fill(&plan, &settings::write(&plan), progress)?;
    Ok(report)
}
