//! Other hypervisors' definitions of a VM, and the files that come with them.
//!
//! Each reader is a pure function from bytes to a [`Definition`]. A [`Source`] adds the files, of
//! which a definition may name only those that the user has handed over with it.

mod archive;
mod definition;
mod folders;
mod hyperv;
mod keys;
mod libvirt;
mod manifest;
mod ovf;
mod proxmox;
mod remedy;
mod source;
mod tpm;
mod value;
mod vmware;
mod vmx;
mod window;
mod xml;

use std::fmt::Display;
use std::path::Path;

use stent_host::text::{self, NotText};
use stent_host::xml::XmlError;

pub use definition::{
    Boot, Card, CardModel, Controller, Definition, Disk, FileName, Firmware, Guest, MAX_DEVICES,
    Omission, Processors, Tpm, Vlan,
};
pub use source::{Source, Stream};
pub use tpm::{MAX_TPM_VOLUME, tpm_state};
pub use window::Window;

/// The most bytes in a definition. An OVF may hold licences in many languages.
pub const MAX_LENGTH: u64 = 4 << 20;

/// Why a VM can't be imported, and the remedy. It follows the definition's name.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Refusal(String);

impl Refusal {
    fn new(message: impl Display) -> Self {
        Self(message.to_string())
    }
}

impl From<NotText> for Refusal {
    fn from(error: NotText) -> Self {
        Self::new(format_args!("{error}; save it as UTF-8"))
    }
}

impl From<XmlError> for Refusal {
    fn from(error: XmlError) -> Self {
        match error {
            XmlError::BadToken(_) | XmlError::Malformed(_) => Self::new(format_args!(
                "{error}; it must hold one VM, whole, as it was exported"
            )),
            XmlError::Limit(..) => Self::new(format_args!("{error}; export the VM again")),
        }
    }
}

/// How a definition is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Syntax {
    /// OVF, or libvirt's.
    Xml,
    Vmx,
    Proxmox,
    HyperV,
}

impl Syntax {
    fn of(path: &Path) -> Result<Self, Refusal> {
        match extension(path).as_str() {
            "ovf" | "xml" => Ok(Self::Xml),
            "vmx" | "vmtx" => Ok(Self::Vmx),
            "conf" => Ok(Self::Proxmox),
            "json" => Ok(Self::HyperV),
            "vmcx" | "vmrs" | "vmgs" => Err(Refusal::new(
                "is Hyper-V's own, which only Hyper-V reads; run describe-vm.ps1 on its host, and \
                 import the .json file that it writes",
            )),
            "vmdk" | "vhdx" | "avhdx" | "vhd" | "qcow2" | "raw" | "img" => Err(Refusal::new(
                "is a disk alone; name the VM's definition, or use `stent create --disk`",
            )),
            "vbox" => Err(Refusal::new("is VirtualBox's own; export the VM as an OVA")),
            "gz" | "tgz" | "xz" | "zst" | "zip" | "7z" | "lzo" | "vma" => Err(Refusal::new(
                "is compressed or packed; unpack it, and name the .ova or the definition in it",
            )),
            _ => Err(Refusal::new(
                "is no kind of definition that stent knows by its name; name an .ova, an .ovf, a \
                 .vmx, libvirt's .xml, Proxmox's .conf or describe-vm.ps1's .json",
            )),
        }
    }
}

impl Definition {
    /// `system` chooses among the VMs of an OVF.
    pub fn read(syntax: Syntax, bytes: &[u8], system: Option<&str>) -> Result<Self, Refusal> {
        use xml::Element;
        if bytes.len() as u64 > MAX_LENGTH {
            return Err(Refusal::new(format_args!(
                "is over {} MiB, which no definition is; check that you named the right file",
                MAX_LENGTH >> 20
            )));
        }
        let definition = match syntax {
            Syntax::Vmx => vmx::read(bytes)?,
            Syntax::Proxmox => proxmox::read(&text::decode(bytes)?)?,
            Syntax::HyperV => hyperv::read(&text::decode(bytes)?)?,
            Syntax::Xml => {
                let text = stent_host::xml::decode(bytes)?;
                let document = stent_host::xml::parse(&text)?;
                let root = document.root_element();
                match root.name() {
                    "Envelope" => ovf::read(root, system)?,
                    "domain" => libvirt::read(root)?,
                    _ => {
                        return Err(Refusal::new(
                            "is neither an OVF nor a libvirt domain; name an .ovf, or what `virsh \
                             dumpxml --inactive` prints",
                        ));
                    }
                }
            }
        };
        check_count(&definition).map(|()| definition)
    }
}

fn check_count(definition: &Definition) -> Result<(), Refusal> {
    let Definition {
        disks,
        cdroms,
        cards,
        ..
    } = definition;
    match disks.len().max(cdroms.len()).max(cards.len()) > MAX_DEVICES {
        true => Err(Refusal::new(format_args!(
            "has more than {MAX_DEVICES} disks, CD drives or cards; remove some"
        ))),
        false => Ok(()),
    }
}

fn foreign(architecture: &str) -> Refusal {
    let architecture = text::shorten(architecture, 40);
    Refusal::new(format_args!(
        "is of a VM for {architecture}, and stent runs x86 alone; use a build for x86-64"
    ))
}

/// In lower case.
fn extension(path: &Path) -> String {
    let extension = path.extension().unwrap_or_default();
    extension.to_string_lossy().to_lowercase()
}
