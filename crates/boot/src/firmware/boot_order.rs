//! `bootorder`: Open Firmware device paths, one to a line (edk2's `QemuBootOrderLib`).

/// A disk, a CD drive or a network card.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BootDevice {
    /// On the virtio-scsi controller in a slot of bus 0. OVMF sees targets 0 to 31 and LUNs 0 to 7.
    Scsi { slot: u8, target: u8, lun: u16 },
    /// On the AHCI controller at 00:1f.2.
    Ahci { port: u8 },
    /// In a slot of bus 0.
    Net { slot: u8 },
}

impl BootDevice {
    fn path(&self) -> String {
        match self {
            Self::Scsi { slot, target, lun } => {
                format!("/pci@i0cf8/scsi@{slot:x}/channel@0/disk@{target:x},{lun:x}")
            }
            Self::Ahci { port } => format!("/pci@i0cf8/pci8086,2922@1f,2/drive@{port:x}/disk@0"),
            Self::Net { slot } => format!("/pci@i0cf8/ethernet@{slot:x}/ethernet-phy@0"),
        }
    }
}

pub(super) fn encode(devices: &[BootDevice]) -> Vec<u8> {
    lines(devices.iter().map(BootDevice::path))
}

/// SeaBIOS tries nothing that follows `HALT`, but leaves a drive that is not listed at all without a
/// BIOS number. A boot loader may need those `others`.
pub(super) fn encode_for_bios(tried: &[BootDevice], others: &[BootDevice]) -> Vec<u8> {
    let [tried, others] = [tried, others].map(|it| it.iter().map(BootDevice::path));
    lines(tried.chain(["HALT".into()]).chain(others))
}

fn lines(paths: impl Iterator<Item = String>) -> Vec<u8> {
    (Vec::from_iter(paths).join("\n") + "\0").into_bytes()
}
