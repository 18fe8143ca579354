//! Taking the drivers and the guest agent from virtio-win's disc, where each driver is in
//! `DRIVER/RELEASE/amd64`.
//!
//! Setup looks for `$WinPEDriver$` at the top of every drive, loads the drivers in it and adds them
//! to the new system (Microsoft's KB 2686316). An answer file's `DriverPaths` would have to guess
//! the drive's letter, and the Setup of 24H2 stops with 0x80070103 when it is offered a driver twice.

use super::Report;
use super::disc::{self, Disc, Files, Node};
use super::installer::{self, Windows};
use super::release::{NEW_SETUP_BUILD, RELEASES, Release, SERVER_2025};
use crate::Error;

const SEARCHED_BY_SETUP: &str = "$WinPEDriver$";
/// Where `commands::INSTALL_TOOLS` looks.
const TOOLS: &str = "stent";
const PREPARE: &str = include_str!("../../resources/windows/prepare.ps1");
const AGENT: &str = "qemu-ga-x86_64.msi";
const BALLOON_SERVICE: &str = "blnsvr.exe";

struct Driver {
    directory: &'static str,
    /// Of its files' names.
    stem: &'static str,
    /// What Windows lacks without it. With none, a disc must have the driver.
    gives: Option<&'static str>,
}

const fn driver(
    directory: &'static str,
    stem: &'static str,
    gives: Option<&'static str>,
) -> Driver {
    Driver {
        directory,
        stem,
        gives,
    }
}

const SCSI: Driver = driver("vioscsi", "vioscsi", None);
const DRIVERS: [Driver; 5] = [
    SCSI,
    driver("NetKVM", "netkvm", None),
    driver("vioserial", "vioser", Some("channel for the guest agent")),
    driver("Balloon", "balloon", Some("balloon")),
    driver("viorng", "viorng", Some("entropy from the host")),
];
/// Its description, its code and its signature.
const ESSENTIALS: [&str; 3] = ["inf", "sys", "cat"];
/// A real driver takes a few megabytes, in about ten files.
const SIZE_LIMIT: u64 = 64 << 20;
const FILES_LIMIT: usize = 256;

pub(super) fn is_virtio_win(disc: &Disc) -> Result<bool, Error> {
    Ok(disc.find(SCSI.directory)?.is_some())
}

pub(super) fn check(disc: &Disc) -> Result<(), Error> {
    let path = disc.path().display();
    if is_virtio_win(disc)? {
        Ok(())
    } else if installer::is_windows(disc)? {
        Err(Error::config(format_args!(
            "{path} is a Windows installer, not the disc of virtio drivers; give it to `--iso`, \
             and virtio-win.iso to `--drivers`"
        )))
    } else {
        Err(Error::config(format_args!(
            "{path} has no vioscsi directory, so Setup would not see the disk; give `--drivers` \
             the virtio-win project's virtio-win.iso"
        )))
    }
}

/// Puts the drivers where Setup finds them, and returns their names.
pub(super) fn add(
    files: &mut Files,
    disc: &Disc,
    windows: Option<Windows>,
    report: &mut Report,
) -> Result<Vec<&'static str>, Error> {
    let path = disc.path().display();
    let release = match windows {
        Some(windows) => windows.release,
        None => {
            let newest = newest(disc)?;
            report.warn(format!(
                "no installer says which Windows this is, so Setup gets the drivers for {}; for \
                 another, choose \"Load driver\" in Setup and browse to vioscsi on the drivers' disc",
                newest.name
            ));
            newest
        }
    };
    let mut added = Vec::new();
    for driver in DRIVERS {
        let name = driver.directory;
        let directory = directory(&driver, release);
        let nodes = driver_files(disc, &directory)?;
        if let Some(missing) = missing_essential(&driver, &nodes) {
            let problem = format!(
                "{path} has no {name} driver for {} ({directory}/{missing} is missing)",
                release.name
            );
            let remedy = "get a virtio-win.iso that supports it";
            let Some(loss) = driver.gives else {
                return Err(Error::config(format_args!(
                    "{problem}; {remedy}, or leave out `--drivers` to install on SATA"
                )));
            };
            report.warn(format!("{problem}, so Windows gets no {loss}; {remedy}"));
            continue;
        }
        for node in nodes {
            let place = format!("{SEARCHED_BY_SETUP}/{name}/{}", node.name);
            files.insert(place, disc.read(&node, 0, SIZE_LIMIT as usize)?.into());
        }
        added.push(name);
    }
    if windows.is_some_and(|windows| windows.build >= NEW_SETUP_BUILD) && !has(disc, &SERVER_2025)?
    {
        report.warn(format!(
            "{path} is older than this Windows, whose Setup may refuse its drivers; get virtio-win \
             0.1.258 or later"
        ));
    }
    report.note(format!(
        "Setup will load {} for {} ({})",
        added.join(", "),
        release.name,
        release.directory
    ));
    Ok(added)
}

/// Adds the guest agent, the balloon's service, and the script that installs them.
pub(super) fn add_tools(files: &mut Files, disc: &Disc, report: &mut Report) -> Result<(), Error> {
    files.insert(format!("{TOOLS}/prepare.ps1"), Vec::from(PREPARE).into());
    let service = format!("{SEARCHED_BY_SETUP}/Balloon/{BALLOON_SERVICE}");
    if let Some((_, program)) = files
        .iter()
        .find(|(path, _)| path.eq_ignore_ascii_case(&service))
    {
        files.insert(format!("{TOOLS}/{BALLOON_SERVICE}"), program.clone());
    }
    let source = format!("guest-agent/{AGENT}");
    let is_whole = |node: &Node| !node.is_directory && (1..=SIZE_LIMIT).contains(&node.size());
    match disc.find(&source)?.filter(is_whole) {
        Some(node) => {
            let package = disc.read(&node, 0, SIZE_LIMIT as usize)?;
            files.insert(format!("{TOOLS}/{AGENT}"), package.into());
        }
        None => report.warn(format!(
            "{} has no {source}, so Windows gets no guest agent and its backups are not frozen; \
             get the virtio-win project's whole virtio-win.iso",
            disc.path().display()
        )),
    }
    Ok(())
}

fn directory(driver: &Driver, release: &Release) -> String {
    format!("{}/{}/amd64", driver.directory, release.directory)
}

fn has(disc: &Disc, release: &Release) -> Result<bool, Error> {
    Ok(disc.find(&directory(&SCSI, release))?.is_some())
}

fn newest(disc: &Disc) -> Result<&'static Release, Error> {
    for release in RELEASES {
        if has(disc, release)? {
            return Ok(release);
        }
    }
    Ok(&RELEASES[0])
}

fn driver_files(disc: &Disc, directory: &str) -> Result<Vec<Node>, Error> {
    let mut nodes = disc.list(&disc.find(directory)?.unwrap_or_default())?;
    // Debugging symbols are most of the bulk, and no INF file names them.
    nodes.retain(|node| !node.is_directory && !node.name.to_lowercase().ends_with(".pdb"));
    if nodes.len() > FILES_LIMIT
        || nodes.iter().map(Node::size).sum::<u64>() > SIZE_LIMIT
        || nodes.iter().any(|it| disc::check_name(&it.name).is_err())
    {
        return Err(Error::config(format_args!(
            "{directory} on {} is damaged, or holds more than a driver; download the disc again",
            disc.path().display()
        )));
    }
    Ok(nodes)
}

fn missing_essential(driver: &Driver, nodes: &[Node]) -> Option<String> {
    let is_there = |name: &str| {
        (nodes.iter()).any(|node| node.size() != 0 && node.name.eq_ignore_ascii_case(name))
    };
    let names = ESSENTIALS.map(|extension| format!("{}.{extension}", driver.stem));
    names.into_iter().find(|name| !is_there(name))
}
