//! An OVF's hardware, which is a list of CIM's resource allocation settings.

use std::collections::HashMap;

use roxmltree::Node;

use super::disks::Catalogue;
use super::{sections, unit};
use crate::remedy::{
    FLOPPY, NO_COUNTERPART, PASSTHROUGH, PHYSICAL_DISK, SCREEN, SERIAL_PORT, SHARED_DISK,
    UNATTACHED,
};
use crate::xml::Element;
use crate::{
    Boot, Card, CardModel, Controller, Definition, Disk, Processors, Refusal, Tpm, Vlan,
    check_count, value,
};

// CIM's resource types.
const OTHER: u32 = 1;
const PROCESSOR: u32 = 3;
const MEMORY: u32 = 4;
const IDE: u32 = 5;
const SCSI: u32 = 6;
const ETHERNET: u32 = 10;
const FLOPPY_DRIVE: u32 = 14;
const CD_DRIVE: u32 = 15;
const DVD_DRIVE: u32 = 16;
const DISK_DRIVE: u32 = 17;
const OTHER_STORAGE: u32 = 20;
const SERIAL: u32 = 21;
const USB: u32 = 23;
const GRAPHICS: u32 = 24;
const LOGICAL_DISK: u32 = 31;
const SOUND: u32 = 35;

type Item<'a> = Node<'a, 'a>;

/// Returns each device that can boot, by its id.
pub fn read<'a>(
    envelope: Node<'a, 'a>,
    hardware: Node<'a, 'a>,
    definition: &mut Definition,
) -> Result<HashMap<&'a str, Boot>, Refusal> {
    let catalogue = Catalogue::of(envelope);
    let mut items = Vec::new();
    for item in chosen(envelope, hardware, definition) {
        let kind = item.text_at("ResourceType").unwrap_or_default();
        items.push((value::number::<u32>("<ResourceType>", kind)?, item));
    }
    let controllers: HashMap<_, _> = (items.iter())
        .filter_map(|&(kind, item)| Some((id(item)?, controller(kind, item))))
        .collect();
    let parent = |item: Item<'a>| controllers.get(item.text_at("Parent")?).copied();
    // Drives go by their place, and all else stays in order.
    items.sort_by_cached_key(|&(kind, item)| {
        let (_, place) = parent(item).filter(|_| kind != ETHERNET)?;
        Some((place, address(item, "AddressOnParent")))
    });
    let (mut devices, mut ranked) = (HashMap::new(), Vec::new());
    for (kind, item) in items {
        let subtype = item
            .text_at("ResourceSubType")
            .unwrap_or_default()
            .to_ascii_lowercase();
        let quantity = item.text_at("VirtualQuantity").unwrap_or_default();
        let resource = item.text_at("HostResource");
        let is_unplugged = item.text_at("AutomaticAllocation") == Some("false");
        // oVirt's, where 0 is for a device that doesn't boot.
        let rank = item
            .text_at("BootOrder")
            .and_then(|it| it.parse::<u32>().ok());
        let (mut added, mut rank) = (None, rank.filter(|&it| it != 0));
        match kind {
            PROCESSOR => {
                let cores = item
                    .text_at("CoresPerSocket")
                    .map(|it| value::number("<CoresPerSocket>", it));
                let count = value::number("the count of processors", quantity)?;
                definition.processors = Some(Processors::of(count, cores.transpose()?));
            }
            MEMORY => {
                let unit = unit(
                    "the unit of memory",
                    item.text_at("AllocationUnits").unwrap_or("MB"),
                )?;
                definition.memory_bytes = Some(value::bytes("the memory", quantity, unit)?);
            }
            DISK_DRIVE | LOGICAL_DISK => {
                let Some(resource) = resource else {
                    definition.omit("a disk drive that names no disk", PHYSICAL_DISK);
                    continue;
                };
                if catalogue.boots(resource) {
                    rank = rank.or(Some(u32::MAX));
                }
                added = Some(Boot::Disk(Some(definition.disks.len())));
                let controller = parent(item).map(|(it, _)| it).unwrap_or_default();
                definition.disks.push(Disk {
                    controller,
                    ..catalogue.disk(resource)?
                });
                if setting(item, "backing.sharing") == Some("sharingMultiWriter") {
                    definition.omit(format_args!("the sharing of `{resource}`"), SHARED_DISK);
                }
            }
            CD_DRIVE | DVD_DRIVE => {
                added = Some(Boot::Cdrom(Some(definition.cdroms.len())));
                let disc = resource
                    .filter(|_| !is_unplugged)
                    .and_then(|it| catalogue.disk(it).ok());
                definition.cdroms.push(disc.and_then(|it| it.file));
            }
            ETHERNET => {
                added = Some(Boot::Net(Some(definition.cards.len())));
                let address = item.text_at("Address").or(item.text_at("MACAddress"));
                let mac = address.map(|it| value::mac("a card's address", it));
                let vlan = item.text_at("PortVID").or(item.text_at("DefaultPortVID"));
                let vlan = vlan.map(|it| value::vlan("a card's VLAN", it));
                definition.cards.push(Card {
                    mac: mac.transpose()?.flatten(),
                    model: CardModel::named(&subtype),
                    network: item.text_at("Connection").map(Into::into),
                    vlan: vlan.transpose()?.unwrap_or(Vlan::Unknown),
                    is_unplugged,
                });
            }
            OTHER if subtype.ends_with("vtpm") => definition.tpm = Some(Tpm::Sealed),
            _ => omit(kind, &subtype, item, definition),
        }
        devices.extend(id(item).zip(added));
        ranked.extend(rank.zip(added));
        check_count(definition)?;
    }
    ranked.sort_by_key(|&(rank, _)| rank);
    definition.boot = ranked.into_iter().map(|(_, it)| it).collect();
    for id in catalogue.unattached(envelope) {
        definition.omit(format_args!("the disk `{id}`"), UNATTACHED);
    }
    Ok(devices)
}

/// The items of the default configuration, without those that only bound a choice.
fn chosen<'a>(
    envelope: Node<'a, 'a>,
    hardware: Node<'a, 'a>,
    definition: &mut Definition,
) -> Vec<Item<'a>> {
    let options =
        sections(envelope, "DeploymentOptionSection").flat_map(|it| it.all("Configuration"));
    let options = Vec::from_iter(options);
    let default = options.iter().find(|it| it.get("default") == Some("true"));
    let default = default.or(options.first()).and_then(|it| it.get("id"));
    if let Some(default) = default.filter(|_| options.len() > 1) {
        definition.omit(
            format_args!("the configurations other than `{default}`"),
            "for another size, set `cpus` and `memory` in vm.toml",
        );
    }
    let is_chosen = |item: &Item<'a>| {
        let is_in = |list: &str| list.split_whitespace().any(|it| Some(it) == default);
        item.name().ends_with("Item")
            && !matches!(item.get("bound"), Some("min" | "max"))
            && item.get("configuration").is_none_or(is_in)
    };
    hardware.elements().filter(is_chosen).collect()
}

fn id<'a>(item: Item<'a>) -> Option<&'a str> {
    item.text_at("InstanceID").or(item.text_at("InstanceId"))
}

fn address<'a>(item: Item<'a>, name: &str) -> u32 {
    item.text_at(name)
        .and_then(|it| it.parse().ok())
        .unwrap_or(0)
}

/// With its place in the order in which VMware's firmware tries them.
fn controller<'a>(kind: u32, item: Item<'a>) -> (Controller, (u32, u32)) {
    let subtype = item
        .text_at("ResourceSubType")
        .unwrap_or_default()
        .to_ascii_lowercase();
    let (controller, rank) = match kind {
        IDE => (Controller::Other, 0),
        _ if subtype.starts_with("virtio") => (Controller::VirtioScsi, 1),
        SCSI => (Controller::Other, 1),
        _ if subtype.contains("ahci") => (Controller::Sata, 2),
        _ => (Controller::Other, 3),
    };
    (controller, (rank, address(item, "Address")))
}

fn setting<'a>(item: Item<'a>, key: &str) -> Option<&'a str> {
    item.all("Config")
        .find(|it| it.get("key") == Some(key))?
        .get("value")
}

fn omit<'a>(kind: u32, subtype: &str, item: Item<'a>, definition: &mut Definition) {
    let remedy = match kind {
        GRAPHICS if setting(item, "enable3DSupport") == Some("true") => {
            return definition.omit("3D graphics", SCREEN);
        }
        IDE | SCSI | OTHER_STORAGE | USB | GRAPHICS => return,
        OTHER if subtype.ends_with("vmci") => return,
        FLOPPY_DRIVE if item.text_at("HostResource").is_none() => return,
        FLOPPY_DRIVE => FLOPPY,
        SERIAL => SERIAL_PORT,
        _ if kind == SOUND || subtype.contains("sound") => SCREEN,
        _ if subtype.contains("passthrough") => PASSTHROUGH,
        _ => NO_COUNTERPART,
    };
    let name = item
        .text_at("ElementName")
        .or(item.text_at("Caption"))
        .unwrap_or(subtype);
    definition.omit(format_args!("the device `{name}`"), remedy);
}
