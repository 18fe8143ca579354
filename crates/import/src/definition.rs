//! A VM as its old hypervisor had it, in the same terms for all of them.

use std::fmt::Display;
use std::path::Path;

use stent_host::text::shorten;
use uuid::Uuid;

/// The most disks, CD drives or cards that a definition may have.
pub const MAX_DEVICES: usize = 255;
/// The most settings that are listed as left behind.
const MAX_OMISSIONS: usize = 1000;
const SETTING_LENGTH: usize = 200;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Definition {
    pub name: Option<String>,
    pub guest: Guest,
    /// As the guest reads it.
    pub uuid: Option<Uuid>,
    pub serial: Option<String>,
    pub generation_id: Option<Uuid>,
    pub processors: Option<Processors>,
    pub memory_bytes: Option<u64>,
    /// Without one, the first disk's partition table decides.
    pub firmware: Option<Firmware>,
    pub secure_boot: bool,
    pub uefi_vars: Option<FileName>,
    pub tpm: Option<Tpm>,
    pub nested: bool,
    /// Whether its clock kept local time, if the definition says.
    pub local_time: Option<bool>,
    pub disks: Vec<Disk>,
    /// Each with the disc that is in it.
    pub cdroms: Vec<Option<FileName>>,
    pub cards: Vec<Card>,
    /// Empty for the usual order.
    pub boot: Vec<Boot>,
    pub omissions: Vec<Omission>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Guest {
    Windows,
    Linux,
    #[default]
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Processors {
    pub sockets: u32,
    pub cores: u32,
    pub threads: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Firmware {
    Bios,
    Uefi,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Tpm {
    /// Only its old hypervisor can read its state.
    Sealed,
    /// swtpm's file, or a volume that holds it.
    State(FileName),
}

/// A file as a definition names it, which its [`Source`](crate::Source) may or may not allow.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FileName {
    pub name: String,
    /// A key such as `qcow2`. Without one, the extension decides.
    pub format: Option<String>,
    /// It is said to be a VMDK that can be read in one pass.
    pub is_stream_optimized: bool,
    pub is_gzipped: bool,
    /// It lies in pieces, whose names end in nine digits.
    pub is_chunked: bool,
    /// The bytes of all its pieces.
    pub length: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Disk {
    /// Without one, it is blank.
    pub file: Option<FileName>,
    pub capacity: Option<u64>,
    pub controller: Controller,
    /// Logical and physical, if the definition decides and not the image.
    pub sectors: Option<(u32, u32)>,
    pub serial: Option<String>,
    pub wwn: Option<String>,
    pub is_readonly: bool,
}

/// As far as it says which drivers the guest has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Controller {
    VirtioScsi,
    Sata,
    #[default]
    Other,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Card {
    pub mac: Option<[u8; 6]>,
    pub model: CardModel,
    /// Its bridge, port group or switch.
    pub network: Option<String>,
    pub vlan: Vlan,
    pub is_unplugged: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CardModel {
    Virtio,
    E1000e,
    #[default]
    Other,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Vlan {
    #[default]
    None,
    Id(u16),
    /// The network has it, where the definition doesn't say.
    Unknown,
}

/// A kind of device, with the position of one or else for all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Boot {
    Disk(Option<usize>),
    Cdrom(Option<usize>),
    Net(Option<usize>),
}

/// A setting that the new VM lacks.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Omission {
    /// What the definition had.
    pub setting: String,
    /// What to do about it.
    pub remedy: String,
}

impl Definition {
    /// Takes any hypervisor's name for an operating system.
    pub(crate) fn name_guest(&mut self, name: &str) {
        const BEFORE_VISTA: [&str; 7] = ["xp", "2000", "2003", "2k3", "winnet", "winnt", "nt4"];
        self.guest = Guest::named(name);
        let name = name.to_ascii_lowercase();
        if self.guest == Guest::Windows && BEFORE_VISTA.iter().any(|it| name.contains(it)) {
            self.omit(
                "a disk controller and a card that so old a Windows drives by itself",
                "install Intel's drivers for ICH9 AHCI and the 82574L before the move",
            );
        }
    }

    pub fn omit_check(&mut self, path: &Path) {
        self.omit(
            format_args!(
                "a check of {}, which the manifest leaves out",
                path.display()
            ),
            "make sure that the file is the one that was exported",
        );
    }

    pub fn omit(&mut self, setting: impl Display, remedy: impl Display) {
        let omission = match self.omissions.len() {
            ..MAX_OMISSIONS => Omission {
                setting: shorten(&setting.to_string(), SETTING_LENGTH),
                remedy: remedy.to_string(),
            },
            MAX_OMISSIONS => Omission {
                setting: "more settings than can be listed".into(),
                remedy: "read the definition itself".into(),
            },
            _ => return,
        };
        if !self.omissions.contains(&omission) {
            self.omissions.push(omission);
        }
    }
}

impl Guest {
    /// From any hypervisor's name for an operating system.
    pub(crate) fn named(name: &str) -> Self {
        const LINUX: &str = "linux ubuntu debian rhel redhat centos fedora suse sles oracle rocky \
                             alma photon coreos gentoo";
        let name = name.to_ascii_lowercase();
        let is_windows = ["win", "longhorn"].iter().any(|it| name.starts_with(it));
        if is_windows || name.contains("windows") || name.contains("microsoft") {
            Self::Windows
        } else if LINUX.split(' ').any(|it| name.contains(it)) && !name.contains("solaris") {
            Self::Linux
        } else {
            Self::Unknown
        }
    }
}

impl Processors {
    /// In one socket, unless the cores divide them evenly.
    pub(crate) fn of(count: u32, cores_per_socket: Option<u32>) -> Self {
        let fits = |cores: &u32| *cores != 0 && count.is_multiple_of(*cores);
        let cores = cores_per_socket.filter(fits).unwrap_or(count);
        Self {
            sockets: count.checked_div(cores).unwrap_or(0),
            cores,
            threads: 1,
        }
    }
}

impl FileName {
    pub fn new(name: impl Into<String>, format: Option<&str>) -> Self {
        Self {
            name: name.into(),
            format: format.map(str::to_ascii_lowercase),
            ..Self::default()
        }
    }
}

impl CardModel {
    pub(crate) fn named(name: &str) -> Self {
        match name.to_ascii_lowercase().as_str() {
            "e1000e" => Self::E1000e,
            name if name.starts_with("virtio") => Self::Virtio,
            _ => Self::Other,
        }
    }
}
