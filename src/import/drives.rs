//! How an imported guest finds its disks and CD drives.

use std::collections::HashSet;

use stent_block::{Format, SECTOR_SIZE};
use stent_import::{Controller, Definition, Disk};
use stent_vmm::fill_settings;
use uuid::Uuid;

use super::medium::{Media, Medium};
use crate::create::Os;
use crate::new_vm::{partitions, template};
use crate::{Error, SectorSize, Wwn};

const SATA_PORTS: usize = 30;
const SERIAL_LIMIT: usize = 64;
/// As much of a serial as SATA shows.
const SATA_SERIAL: usize = 20;
/// NAA 6, and Microsoft's company id.
const HYPER_V_WWN: &str = "60022480";

pub(super) fn tables(
    vm: &mut Definition,
    os: Option<Os>,
    media: &Media,
) -> Result<Vec<String>, Error> {
    let disks = vm.disks.clone();
    // One port stays for the drivers' CD.
    let (mut tables, mut free_ports) = (Vec::new(), SATA_PORTS - 1);
    let mut taken = HashSet::new();
    for (index, (disk, medium)) in disks.iter().zip(&media.disks).enumerate() {
        let sectors = sectors(disk, medium)?;
        let wants_sata = match os {
            // Its disks keep their order only on one bus, and it is sure to drive the one it had.
            Some(Os::Linux) => disks[0].controller == Controller::Sata,
            _ => disk.controller != Controller::VirtioScsi,
        };
        let is_on_sata = wants_sata && sectors != SectorSize::Native4K && free_ports > 0;
        free_ports -= usize::from(is_on_sata);
        if wants_sata && !is_on_sata {
            vm.omit(
                format_args!("a place on SATA for disk {index}, which has 4Kn sectors or is past the last port"),
                "the guest sees it once it has a virtio-scsi driver; if it boots from it, install that before the move",
            );
        } else if index == 0 && !is_on_sata && disk.controller != Controller::VirtioScsi {
            vm.omit(
                "its disk controller",
                "the disks are on virtio-scsi; if Linux doesn't find its root, put virtio_pci and \
                 virtio_scsi in its initramfs, and mount by UUID",
            );
        }
        let (serial, wwn) = identifiers(disk, medium);
        let mut keep = |kind: &str, text: Option<String>, is_valid: fn(&str) -> bool| {
            let text = text?;
            let known_by = if kind == "serial" {
                text.chars().take(SATA_SERIAL).collect()
            } else {
                text.to_lowercase()
            };
            let is_kept = is_valid(&text) && taken.insert((kind.to_owned(), known_by));
            if !is_kept {
                vm.omit(
                    format_args!(
                        "disk {index}'s {kind}, which is another disk's too or can't be shown"
                    ),
                    "it gets a new one; mend whatever in the guest names the disk by it",
                );
            }
            is_kept.then_some(text)
        };
        let is_serial =
            |it: &str| it.len() <= SERIAL_LIMIT && it.bytes().all(|it| it.is_ascii_graphic());
        let values = [
            ("path", Some(medium.name.clone())),
            ("sector-size", Some(sectors.to_string())),
            ("serial", keep("serial", serial, is_serial)),
            ("wwn", keep("wwn", wwn, |it| it.parse::<Wwn>().is_ok())),
            ("readonly", disk.is_readonly.then(|| true.to_string())),
        ];
        let values = values
            .into_iter()
            .filter_map(|(key, value)| Some((format!("disk.0.{key}"), value?)));
        let bus = match (index, is_on_sata) {
            (0, _) if os != Some(Os::Linux) => template::bus(is_on_sata),
            (_, true) => "bus = \"sata\"",
            (_, false) => "bus = \"scsi\"",
        };
        tables.push(fill_settings(
            &format!("[[disk]]\npath = \"\"\n{bus}\n"),
            &Vec::from_iter(values),
        )?);
    }
    if os == Some(Os::Windows) && disks.len() > 1 {
        vm.omit(
            "Windows' knowledge of its data disks, which it may leave offline",
            "run `Set-StorageSetting -NewDiskPolicy OnlineAll` before the move, or bring them online in Disk Management",
        );
    }
    for (position, disc) in media.discs.iter().enumerate() {
        let path = disc
            .as_ref()
            .map_or(String::new(), |it| format!("path = \"{}\"\n", it.name));
        let bus = if position <= free_ports {
            ""
        } else {
            "bus = \"scsi\"\n"
        };
        tables.push(format!("[[cdrom]]\n{path}{bus}"));
    }
    Ok(tables)
}

/// Other hypervisors show 512-byte sectors, unless they are told otherwise.
fn sectors(disk: &Disk, medium: &Medium) -> Result<SectorSize, Error> {
    let recorded = medium.sectors.map(|it| (it.logical, it.physical));
    let (logical, physical) = match (disk.sectors.or(recorded), &medium.image) {
        (Some((logical, physical)), _) => (logical.into(), physical.into()),
        (None, Some(image)) => (partitions::sector_size(image)?, SECTOR_SIZE),
        (None, None) => (SECTOR_SIZE, SECTOR_SIZE),
    };
    match (logical, physical) {
        (SECTOR_SIZE, SECTOR_SIZE) => Ok(SectorSize::Native512),
        (SECTOR_SIZE, _) => Ok(SectorSize::Emulated512),
        (4096, _) => Ok(SectorSize::Native4K),
        _ => Err(Error::config(format_args!(
            "a disk can't have sectors of {logical} bytes; mend the definition"
        ))),
    }
}

/// Its serial and its World Wide Name. VMware and Hyper-V make those from the image's own id.
fn identifiers(disk: &Disk, medium: &Medium) -> (Option<String>, Option<String>) {
    let id = medium
        .id
        .map(Uuid::from_bytes)
        .filter(|_| disk.sectors.is_none());
    match (id, medium.format) {
        (Some(id), Some(Format::Vhdx | Format::Vhd)) => {
            let stored = Uuid::from_bytes(id.to_bytes_le()).simple().to_string();
            (
                None,
                Some([HYPER_V_WWN, &stored[..12], &stored[20..]].concat()),
            )
        }
        (Some(id), _) => {
            let digits = id.simple().to_string();
            (
                Some(digits.clone()),
                Some(digits).filter(|it| it.starts_with('6')),
            )
        }
        (None, _) => (disk.serial.clone(), disk.wwn.clone()),
    }
}
