//! Checking an installer's disc, and finding which Windows it holds.
//!
//! A Windows image file (Microsoft's "Windows Imaging File Format") has a header that points to an
//! XML description of its images. That is never compressed, even in an ESD.

use super::disc::{BootSupport, Disc};
use super::release::Release;
use super::{Os, Report, drivers};
use crate::Error;
use crate::new_vm::bytes::number;

/// Deployment tools make discs that have only the last.
const IMAGE_FILES: [&str; 4] = [
    "sources/install.wim",
    "sources/install.esd",
    "sources/install.swm",
    "sources/boot.wim",
];
const MAGIC: &[u8] = b"MSWIM\0\0\0";
const HEADER_SIZE: usize = 208;
const XML_SIZE: usize = 72;
const XML_OFFSET: usize = 80;
const XML_LIMIT: u64 = 4 << 20;

const X86: u32 = 0;
const AMD64: u32 = 9;

#[derive(Clone, Copy)]
pub(super) struct Windows {
    pub release: &'static Release,
    pub build: u32,
}

/// Refuses a disc that can't install `os`, and returns which Windows it holds.
pub(super) fn check(disc: &Disc, os: Os, report: &mut Report) -> Result<Option<Windows>, Error> {
    check_boots(disc)?;
    let path = disc.path().display();
    match (os, is_windows(disc)?) {
        (Os::Windows, true) => return identify(disc),
        (Os::Linux, false) => {}
        (Os::Windows, false) => report.warn(format!(
            "{path} has no sources/install.wim, so it may not be a Windows installer; for Linux, \
             use `--os linux`"
        )),
        (Os::Linux, true) => {
            return Err(Error::config(format_args!(
                "{path} is a Windows installer; use `--os windows`"
            )));
        }
    }
    Ok(None)
}

fn check_boots(disc: &Disc) -> Result<(), Error> {
    let path = disc.path().display();
    Err(Error::config(match disc.boot_support()? {
        BootSupport::Uefi => return Ok(()),
        _ if drivers::is_virtio_win(disc)? => format!(
            "{path} is the disc of virtio drivers, not an installer; give it to `--drivers`, and \
             the installer to `--iso`"
        ),
        BootSupport::None => format!("{path} is not bootable; give `--iso` an installer's disc"),
        BootSupport::BiosOnly => format!(
            "{path} boots only by BIOS, and stent has only UEFI; get the 64-bit UEFI installer"
        ),
    }))
}

pub(super) fn is_windows(disc: &Disc) -> Result<bool, Error> {
    has_any(disc, &IMAGE_FILES)
}

/// Whether the system to install is on the disc itself.
pub(super) fn has_system(disc: &Disc) -> Result<bool, Error> {
    has_any(disc, &IMAGE_FILES[..IMAGE_FILES.len() - 1])
}

fn has_any(disc: &Disc, paths: &[&str]) -> Result<bool, Error> {
    for path in paths {
        if disc.find(path)?.is_some() {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Returns nothing if the disc doesn't say, and refuses a Windows that can't run here.
fn identify(disc: &Disc) -> Result<Option<Windows>, Error> {
    let mut found = None;
    for path in IMAGE_FILES {
        if found.is_none() {
            found = description(disc, path)?.as_deref().and_then(summarise);
        }
    }
    let Some((architecture, build, is_server)) = found else {
        return Ok(None);
    };
    let path = disc.path().display();
    if architecture != AMD64 {
        let kind = if architecture == X86 { "32-bit" } else { "Arm" };
        return Err(Error::config(format_args!(
            "{path} installs {kind} Windows; get the x64 installer"
        )));
    }
    match Release::of(build, is_server) {
        Some(release) => Ok(Some(Windows { release, build })),
        None => Err(Error::config(format_args!(
            "{path} installs Windows build {build}, which needs a BIOS, and stent has only UEFI; \
             use Windows 8, Server 2012 or later"
        ))),
    }
}

fn description(disc: &Disc, path: &str) -> Result<Option<String>, Error> {
    let Some(file) = disc.find(path)? else {
        return Ok(None);
    };
    let header = disc.read(&file, 0, HEADER_SIZE)?;
    if !header.starts_with(MAGIC) {
        return Ok(None);
    }
    let size = number(&header, XML_SIZE, 7).min(XML_LIMIT) as usize;
    let xml = disc.read(&file, number(&header, XML_OFFSET, 8), size)?;
    if xml.len() < size {
        return Err(Error::config(format_args!(
            "{path} on {} is cut short; download or make the disc again",
            disc.path().display()
        )));
    }
    Ok(Some(encoding_rs::UTF_16LE.decode(&xml).0.into()))
}

/// The architecture, the build and whether it is a server. An ESD's first images are Setup's own,
/// so the last image speaks for the file.
fn summarise(xml: &str) -> Option<(u32, u32, bool)> {
    let document = roxmltree::Document::parse(xml).ok()?;
    let mut all = document.descendants();
    let windows = all.rfind(|node| node.has_tag_name("WINDOWS"))?;
    let field = |name| {
        let node = windows.descendants().find(|node| node.has_tag_name(name))?;
        node.text().map(str::trim)
    };
    let is_server = field("INSTALLATIONTYPE").is_some_and(|kind| kind.starts_with("Server"))
        || field("PRODUCTTYPE") == Some("ServerNT");
    let numeric = |name| field(name)?.parse().ok();
    Some((numeric("ARCH")?, numeric("BUILD")?, is_server))
}
