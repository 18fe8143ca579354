//! The files of cloud-init's NoCloud source.

use std::fmt::Display;
use std::path::Path;

use stent_host::text::decode;
use uuid::Uuid;

use super::read;
use crate::Error;
use crate::create::answers;
use crate::create::disc::{Disc, Files};
use crate::new_vm::Report;

pub(super) const LABEL: &str = "cidata";
const USER_DATA: &str = "user-data";
const VENDOR_DATA: &str = "vendor-data";
const META_DATA: &str = "meta-data";
const GZIP: &[u8] = b"\x1f\x8b";
/// cloud-init ignores, in silence, a file that starts otherwise and is no MIME archive.
const HEADERS: [&str; 6] = [
    "#cloud-config",
    "#!",
    "#include",
    "#cloud-boothook",
    "#part-handler",
    "## template: jinja",
];

/// The copy is in UTF-8 with line feeds, as a shell in the guest needs.
pub(super) fn from_file(path: &Path, is_shared: bool) -> Result<Files, Error> {
    let name = path.display();
    let refuse = |why: &str| Error::config(format_args!("the cloud-init file {name} {why}"));
    let mut bytes = answers::read(path).map_err(|why| refuse(&why))?;
    if !bytes.starts_with(GZIP) {
        let text = decode(&bytes).map_err(|error| refuse(&format!("{error}; save it as UTF-8")))?;
        let text = text.trim_start().replace("\r\n", "\n").replace('\r', "\n");
        let lowercase = text.to_lowercase();
        let is_known = HEADERS.iter().any(|it| lowercase.starts_with(it));
        if !is_known && !text.is_empty() && !lowercase.contains("mime-version:") {
            return Err(refuse(
                "has no header, so cloud-init would ignore it; make `#cloud-config` its first line",
            ));
        }
        bytes = text.into();
    }
    if is_shared {
        check_names_no_host(&bytes, name, "remove that line")?;
    }
    Ok(Files::from([(USER_DATA.into(), bytes.into())]))
}

pub(super) fn from_disc(disc: &Disc, report: &mut Report) -> Result<Files, Error> {
    let name = disc.path().display();
    let user_data = read(disc, USER_DATA)?.unwrap_or_default();
    let remedy = "give `--cloud-init` a file without that line";
    check_names_no_host(&user_data, format_args!("user-data on {name}"), remedy)?;
    let mut files = Files::from([(USER_DATA.into(), user_data.into())]);
    files.extend(read(disc, VENDOR_DATA)?.map(|bytes| (VENDOR_DATA.into(), bytes.into())));
    let meta_data = read(disc, META_DATA)?.unwrap_or_default();
    if String::from_utf8_lossy(&meta_data).contains("public-keys") {
        report.warn(format!(
            "a clone doesn't get the keys in the meta-data on {name}; put them in a file for \
             `--cloud-init`"
        ));
    }
    if disc.find("network-config")?.is_some() {
        report.warn(format!(
            "a clone doesn't get the network-config on {name}, whose addresses are the original's; \
             it asks DHCP"
        ));
    }
    Ok(files)
}

/// Either key would overrule the name in `meta-data`.
fn check_names_no_host(user_data: &[u8], file: impl Display, remedy: &str) -> Result<(), Error> {
    let text = String::from_utf8_lossy(user_data);
    let is_fixed = |line: &str| {
        let key = line
            .split_once(':')
            .map(|(key, _)| key.trim_end().trim_matches(['"', '\'']));
        matches!(key, Some("hostname" | "fqdn")) && !line.contains("{{")
    };
    match text.lines().position(is_fixed) {
        Some(index) => Err(Error::config(format_args!(
            "line {} of {file} would give every clone one host name; {remedy}",
            index + 1
        ))),
        None => Ok(()),
    }
}

/// A new instance id is what makes cloud-init set the system up again.
pub(super) fn with_meta_data(files: &Files, name: &str, uuid: Uuid) -> Files {
    let text = format!("instance-id: \"{uuid}\"\nlocal-hostname: \"{name}\"\n");
    let mut files = files.clone();
    files.insert(META_DATA.into(), text.into_bytes().into());
    files
}
