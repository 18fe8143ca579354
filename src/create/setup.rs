//! What Windows Setup is to find on its disc.

use super::boot::Holds;
use super::commands::{INSTALL_TOOLS, KEEP_UTC};
use super::disc::{Disc, Files};
use super::doubts::Machine;
use super::installer::{self, Windows};
use super::{Os, Report, Request, added_files, answers, drivers};
use crate::Error;

#[derive(Default)]
pub(super) struct Setup {
    pub files: Files,
    /// Setup will tell Windows that its clock is in UTC.
    pub keeps_utc: bool,
}

impl Setup {
    /// `disk` is what an adopted system disk holds.
    pub fn new(
        request: &Request,
        disk: Option<Holds>,
        windows: Option<Windows>,
        machine: Machine,
        report: &mut Report,
    ) -> Result<Self, Error> {
        let installer = request.iso.as_deref().map(Disc::open).transpose()?;
        let virtio = request.drivers.as_deref().map(Disc::open).transpose()?;
        let mut this = Self::default();
        if let Some(disc) = &installer {
            this.keeps_utc = request.os == Os::Windows
                && takes_our_answers(disc, request, report)?
                && will_install(request, disk);
        }
        let unattend = request.unattend.as_deref().filter(|_| installer.is_some());
        let has_answers = this.keeps_utc || unattend.is_some();
        let mut commands = Vec::from_iter(this.keeps_utc.then_some(KEEP_UTC));
        let mut offered = Vec::new();
        if let Some(disc) = &virtio {
            drivers::check(disc)?;
            // An adopted disk alone never runs Setup.
            if installer.is_some() || disk.is_none() {
                offered = drivers::add(&mut this.files, disc, windows, report)?;
            }
            if has_answers {
                drivers::add_tools(&mut this.files, disc, report)?;
                commands.push(INSTALL_TOOLS);
            }
            if !this.keeps_utc {
                report.note(
                    "for the guest agent, which freezes backups, run virtio-win-guest-tools.exe \
                     from the drivers' disc in Windows",
                );
            }
        }
        if has_answers {
            let text = answers::prepare(unattend, machine, &offered, &commands, report)?;
            (this.files).insert(answers::NAME.into(), text.into_bytes().into());
        }
        if let Some(directory) = &request.add_files {
            added_files::add(&mut this.files, directory, request.unattend.as_deref())?;
        }
        Ok(this)
    }
}

/// Setup reads only the first answer file that it finds. A deployment tool's disc has one inside
/// `boot.wim`, which ours would displace.
fn takes_our_answers(disc: &Disc, request: &Request, report: &mut Report) -> Result<bool, Error> {
    if disc.find(answers::NAME)?.is_some() {
        report.warn(format!(
            "{} has its own {}, which Setup finds first; to let stent set up the clock and the \
             agent, use a disc without one, and give that file to `--unattend`",
            disc.path().display(),
            answers::NAME
        ));
        return Ok(false);
    }
    // Setup looks there only after the tops of all the discs.
    if request.unattend.is_none()
        && let Some(in_sources) = installer::find_source(disc, &[answers::NAME])?
    {
        report.warn(format!(
            "{} has its own {in_sources}; to let stent set up the clock and the agent, give that \
             file to `--unattend`",
            disc.path().display()
        ));
        return Ok(false);
    }
    Ok(request.unattend.is_some() || installer::has_system(disc)?)
}

/// An installer beside a disk with partitions is there to mend it, unless it comes with answers.
fn will_install(request: &Request, disk: Option<Holds>) -> bool {
    match disk.unwrap_or(Holds::Nothing) {
        Holds::Nothing => true,
        Holds::Partitions => request.unattend.is_some(),
        Holds::BootableSystem => false,
    }
}
