//! The copy of its own settings that VirtualBox adds to an OVF.

use roxmltree::Node;
use uuid::Uuid;

use crate::remedy::{SHARED_FOLDER, TPM_1_2};
use crate::xml::Element;
use crate::{Boot, Definition, Firmware, Guest, Refusal, Tpm, Vlan, foreign, value};

pub fn read<'a>(machine: Node<'a, 'a>, definition: &mut Definition) -> Result<(), Refusal> {
    let Some(hardware) = machine.find("Hardware") else {
        return Ok(());
    };
    if let Some(text) = hardware.get("uuid").or(machine.get("uuid")) {
        // Older VMs have it big-endian in SMBIOS, where Windows takes it for little-endian.
        let flag = ["BIOS", "Firmware"]
            .map(|it| hardware.get_at(&format!("{it}/SmbiosUuidLittleEndian"), "enabled"));
        let is_swapped = definition.guest == Guest::Windows && !flag.contains(&Some("true"));
        let read = |it: Uuid| {
            if is_swapped {
                Uuid::from_bytes_le(it.into_bytes())
            } else {
                it
            }
        };
        definition.uuid = value::uuid("<Machine>", text)?.map(read);
    }
    let is_uefi = hardware
        .get_at("Firmware", "type")
        .is_some_and(|it| it.starts_with("EFI"));
    definition.firmware = Some(if is_uefi {
        Firmware::Uefi
    } else {
        Firmware::Bios
    });
    // Since version 1.20 of the settings, these have a place of their own.
    let platform = machine.find("Platform").unwrap_or(hardware);
    if let Some(architecture) = platform.get("architecture").filter(|it| *it != "x86") {
        return Err(foreign(architecture));
    }
    definition.local_time = Some(platform.get_at("RTC", "localOrUTC") != Some("UTC"));
    definition.nested = platform
        .descendants()
        .any(|it| it.name() == "NestedHWVirt" && it.get("enabled") == Some("true"));
    match hardware.get_at("TrustedPlatformModule", "type") {
        None | Some("None") => {}
        Some("v1_2") => definition.omit("a TPM 1.2", TPM_1_2),
        Some(_) => definition.tpm = Some(Tpm::Sealed),
    }
    if hardware.find("SharedFolders/SharedFolder").is_some() {
        definition.omit("shared folders", SHARED_FOLDER);
    }

    let adapters = hardware.all("Network").flat_map(|it| it.all("Adapter"));
    let adapters = adapters.filter(|it| it.get("enabled") == Some("true"));
    for (card, adapter) in definition.cards.iter_mut().zip(adapters) {
        if let Some(text) = adapter.get("MACAddress") {
            card.mac = value::mac("`MACAddress`", text)?;
        }
        card.vlan = Vlan::None;
        card.is_unplugged |= adapter.get("cable") == Some("false");
    }

    let mut order = Vec::from_iter(hardware.all("Boot").flat_map(|it| it.all("Order")));
    order.sort_by_key(|it| it.get("position"));
    let entry = |it: Node<'a, 'a>| match it.get("device")? {
        "HardDisk" => Some(Boot::Disk(None)),
        "DVD" => Some(Boot::Cdrom(None)),
        "Network" => Some(Boot::Net(None)),
        _ => None,
    };
    definition.boot = order.into_iter().filter_map(entry).collect();
    Ok(())
}
