//! Making a VM's directory, as `stent create` does: its settings, its disk and a disc for Windows
//! Setup.
//!
//! Every input and the host are checked before the first file is written, and no file is ever
//! overwritten. The remedy in a message names the command's flag for a field of [`Request`].
//!
//! ```no_run
//! use std::ops::ControlFlow;
//!
//! use stent::create::{Os, Request};
//! use stent::{Config, Sandbox, Vm};
//!
//! let mut request = Request::new("ehr1", Os::Windows);
//! request.iso = Some("server-2025.iso".into());
//! request.drivers = Some("virtio-win.iso".into());
//! request.networks.push("bridge=br0".parse()?);
//! request.sandbox = Sandbox::On;
//! let report = request.create(|_| ControlFlow::Continue(()))?;
//! assert!(report.warnings.is_empty(), "{:?}", report.warnings);
//! let vm = Vm::start(Config::load("ehr1")?)?;
//! # Ok::<(), stent::Error>(())
//! ```

mod added_files;
mod adopt;
mod answers;
mod boot;
mod commands;
pub(crate) mod disc;
mod doubts;
mod drivers;
mod fill;
mod host;
mod installer;
mod network;
mod plan;
mod release;
pub(crate) mod seed;
mod settings;
mod setup;

use std::ops::ControlFlow;
use std::path::PathBuf;

use crate::new_vm::Directory;
use crate::{Error, Progress, Sandbox, Size, Topology};

pub use crate::new_vm::Report;
pub(crate) use fill::SETUP_LABEL;
pub use network::Network;

use plan::Plan;

/// The guest, which decides the defaults.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Os {
    /// Windows 7, Server 2008 R2 or later.
    Windows,
    /// Any distribution.
    Linux,
}

/// What boots a VM.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Firmware {
    /// OVMF, which gives Windows Secure Boot.
    Uefi,
    /// SeaBIOS, for a system that was installed on a legacy BIOS.
    Bios,
}

/// A VM to make. Whatever is left out gets the default for `os`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Request {
    /// Where the VM will keep its settings, disk and state.
    pub directory: PathBuf,
    /// The guest.
    pub os: Os,
    /// By default UEFI, unless the disk or the installer boots only by BIOS.
    pub firmware: Option<Firmware>,
    /// What the guest knows the machine by. By default it is a new one.
    pub uuid: Option<u128>,
    /// The installer's disc.
    pub iso: Option<PathBuf>,
    /// `virtio-win.iso`, from which Windows gets its drivers and the guest agent.
    pub drivers: Option<PathBuf>,
    /// An answer file, with which Windows Setup asks no questions. Without `iso`, it implies
    /// `sysprepped`.
    pub unattend: Option<PathBuf>,
    /// Sysprep has prepared the Windows on `disk`, which is to be named after the directory.
    pub sysprepped: bool,
    /// User data for cloud-init, which also names Linux after the directory.
    pub cloud_init: Option<PathBuf>,
    /// A directory whose contents go at the top of the disc for Setup.
    pub add_files: Option<PathBuf>,
    /// Let Windows run virtualisation-based security.
    pub vbs: bool,
    /// An existing disk, in place of a new one of `disk_size`. Keys may follow, as for a
    /// [`Disk`](crate::Disk).
    pub disk: Option<PathBuf>,
    /// The disks after that one, in their order and in the same form.
    pub more_disks: Vec<PathBuf>,
    /// By default 80G for Windows, and 20G for Linux.
    pub disk_size: Option<Size>,
    /// By default two cores.
    pub cpus: Option<Topology>,
    /// By default 4G for Windows, and 2G for Linux.
    pub memory: Option<Size>,
    /// By default one card on passt, which forwards a free port to RDP or SSH.
    pub networks: Vec<Network>,
    /// A UEFI variable store with the Secure Boot keys to start from.
    pub uefi_vars_template: Option<PathBuf>,
    /// What confines the threads that read the files above. It is off by default, and is no setting
    /// of the new VM.
    pub sandbox: Sandbox,
}

impl Request {
    /// One with every default.
    pub fn new(directory: impl Into<PathBuf>, os: Os) -> Self {
        Self {
            directory: directory.into(),
            os,
            firmware: None,
            uuid: None,
            iso: None,
            drivers: None,
            unattend: None,
            sysprepped: false,
            cloud_init: None,
            add_files: None,
            vbs: false,
            disk: None,
            more_disks: Vec::new(),
            disk_size: None,
            cpus: None,
            memory: None,
            networks: Vec::new(),
            uefi_vars_template: None,
            sandbox: Sandbox::Off,
        }
    }

    /// Makes the VM. After a failure, or if `progress` calls off the writing of Setup's disc, nothing
    /// has changed.
    pub fn create(
        &self,
        progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<Report, Error> {
        let directory = Directory::check(&self.directory)?;
        let mut report = Report::default();
        let plan = Plan::new(self, &directory, &mut report)?;
        fill::fill(&directory, &plan, self.sandbox, progress)?;
        Ok(report)
    }
}
