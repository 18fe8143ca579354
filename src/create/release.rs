//! The versions of Windows, and what each needs.

use crate::Size;

const GIB: u64 = 1 << 30;

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Release {
    pub name: &'static str,
    /// Its directory under each driver on virtio-win's disc.
    pub directory: &'static str,
    is_server: bool,
    first_build: u32,
}

const fn release(
    name: &'static str,
    directory: &'static str,
    is_server: bool,
    first_build: u32,
) -> Release {
    Release {
        name,
        directory,
        is_server,
        first_build,
    }
}

/// The first build with the Setup of Windows 11 24H2 and Server 2025.
pub(super) const NEW_SETUP_BUILD: u32 = 26100;
/// Older ones need a video BIOS, even under UEFI.
pub(super) const FIRST_UEFI_BUILD: u32 = 9200;
pub(super) const SERVER_2025: Release = release("Windows Server 2025", "2k25", true, 26100);
pub(super) const WINDOWS_11: Release = release("Windows 11", "w11", false, 22000);

/// Newest first.
pub(super) const RELEASES: &[Release] = &[
    SERVER_2025,
    WINDOWS_11,
    release("Windows Server 2022", "2k22", true, 20348),
    release("Windows Server 2019", "2k19", true, 17763),
    release("Windows Server 2016", "2k16", true, 14393),
    release("Windows 10", "w10", false, 10240),
    release("Windows Server 2012 R2", "2k12R2", true, 9600),
    release("Windows 8.1", "w8.1", false, 9600),
    release("Windows Server 2012", "2k12", true, 9200),
    release("Windows 8", "w8", false, 9200),
    release("Windows Server 2008 R2", "2k8R2", true, 7600),
    release("Windows 7", "w7", false, 7600),
];

/// Microsoft's stated minimums.
pub(super) struct Needs {
    pub vcpus: u32,
    pub memory: Size,
    pub disk: Size,
}

impl Release {
    pub fn of(build: u32, is_server: bool) -> Option<&'static Self> {
        RELEASES
            .iter()
            .find(|release| release.is_server == is_server && release.first_build <= build)
    }
}

impl Needs {
    /// An unknown release gets the lowest.
    pub fn of(release: Option<&Release>) -> Self {
        let (vcpus, memory, disk) = match release {
            Some(&WINDOWS_11) => (2, 4, 64),
            _ => (1, 1, 32),
        };
        Self {
            vcpus,
            memory: Size::from_bytes(memory * GIB),
            disk: Size::from_bytes(disk * GIB),
        }
    }
}
