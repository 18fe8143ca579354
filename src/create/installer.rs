//! Checking an installer's disc, and finding which Windows it holds.
//!
//! A Windows image file (Microsoft's "Windows Imaging File Format") has a header that points to an
//! XML description of its images. That is never compressed, even in an ESD.

use std::path::{Path, PathBuf};

use super::disc::{BootSupport, Disc};
use super::release::{FIRST_UEFI_BUILD, Release};
use super::{Os, Report, drivers};
use crate::Error;
use crate::new_vm::bytes::number;

/// Deployment tools make discs that have only the last.
const IMAGE_FILES: [&str; 4] = ["install.wim", "install.esd", "install.swm", "boot.wim"];
/// The Media Creation Tool can put both architectures on one disc.
const SOURCES: [&str; 3] = ["x64/sources", "sources", "x86/sources"];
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

pub(super) struct Installer {
    pub path: PathBuf,
    pub windows: Option<Windows>,
    pub by_bios: bool,
    pub by_uefi: bool,
}

/// Refuses a disc that can't install `os`.
pub(super) fn check(path: &Path, os: Os, report: &mut Report) -> Result<Installer, Error> {
    let disc = &Disc::open(path)?;
    let boots = check_boots(disc)?;
    let name = path.display();
    let mut windows = None;
    match (os, is_windows(disc)?) {
        (Os::Windows, true) => windows = identify(disc)?,
        (Os::Linux, false) => {}
        (Os::Windows, false) => report.warn(format!(
            "{name} has no sources/install.wim, so it may not be a Windows installer; for Linux, \
             use `--os linux`"
        )),
        (Os::Linux, true) => {
            return Err(Error::config(format_args!(
                "{name} is a Windows installer; use `--os windows`"
            )));
        }
    }
    let needs_bios = windows.is_some_and(|it| it.build < FIRST_UEFI_BUILD);
    if needs_bios && !boots.bios {
        return Err(Error::config(format_args!(
            "{name} boots only by UEFI, and its Windows needs a BIOS; use Microsoft's own disc"
        )));
    }
    Ok(Installer {
        path: path.into(),
        windows,
        by_bios: boots.bios,
        by_uefi: boots.uefi && !needs_bios,
    })
}

fn check_boots(disc: &Disc) -> Result<BootSupport, Error> {
    let (path, boots) = (disc.path().display(), disc.boot_support()?);
    Err(Error::config(if boots.uefi || boots.bios {
        return Ok(boots);
    } else if drivers::is_virtio_win(disc)? {
        format!(
            "{path} is the disc of virtio drivers, not an installer; give it to `--drivers`, and \
             the installer to `--iso`"
        )
    } else if boots.other_uefi {
        format!(
            "{path} has no BOOTX64.EFI, so it boots only on 32-bit or Arm UEFI; get the x64 installer"
        )
    } else {
        format!("{path} is not bootable; give `--iso` an installer's disc")
    }))
}

pub(super) fn is_windows(disc: &Disc) -> Result<bool, Error> {
    Ok(find_source(disc, &IMAGE_FILES)?.is_some())
}

/// Whether the system to install is on the disc itself.
pub(super) fn has_system(disc: &Disc) -> Result<bool, Error> {
    Ok(find_source(disc, &IMAGE_FILES[..IMAGE_FILES.len() - 1])?.is_some())
}

/// The path of the first of these files that is among Setup's.
pub(super) fn find_source(disc: &Disc, names: &[&str]) -> Result<Option<String>, Error> {
    for path in source_paths(names) {
        if disc.find(&path)?.is_some() {
            return Ok(Some(path));
        }
    }
    Ok(None)
}

fn source_paths(names: &[&str]) -> impl Iterator<Item = String> {
    (SOURCES.iter())
        .flat_map(move |sources| names.iter().map(move |name| format!("{sources}/{name}")))
}

/// Returns nothing if the disc doesn't say, and refuses a Windows that can't run here.
fn identify(disc: &Disc) -> Result<Option<Windows>, Error> {
    let mut found = None;
    for path in source_paths(&IMAGE_FILES) {
        if found.is_none() {
            found = description(disc, &path)?.as_deref().and_then(summarise);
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
            "{path} installs Windows build {build}, which is too old to set up; use Windows 7, \
             Server 2008 R2 or later, or give `--disk` a disk that has it already"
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
/// so the last image for x64 speaks for the file, or else the last of all.
fn summarise(xml: &str) -> Option<(u32, u32, bool)> {
    let document = stent_host::xml::parse(xml).ok()?;
    let all = (document.descendants()).filter(|node| node.has_tag_name("WINDOWS"));
    let images = all.filter_map(|windows| {
        let field = |name| {
            let node = windows.descendants().find(|node| node.has_tag_name(name))?;
            node.text().map(str::trim)
        };
        let kind = field("INSTALLATIONTYPE").unwrap_or_default();
        let is_server = kind.starts_with("Server") || field("PRODUCTTYPE") == Some("ServerNT");
        let numeric = |name| field(name)?.parse().ok();
        let architecture = numeric("ARCH")?;
        let rank = (kind != "WindowsPE", architecture == AMD64);
        Some((rank, (architecture, numeric("BUILD")?, is_server)))
    });
    images.max_by_key(|&(rank, _)| rank).map(|(_, image)| image)
}
