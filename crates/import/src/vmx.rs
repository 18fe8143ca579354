//! VMware's `.vmx`: lines of `name = "value"`.

use std::collections::{BTreeMap, BTreeSet};

use stent_host::text::decode_as;

use crate::keys::Keys;
use crate::remedy::{PHYSICAL_DISK, SHARED_DISK, TRANSIENT_DISK};
use crate::value::{self, MIB};
use crate::{
    Boot, Card, CardModel, Controller, Definition, Disk, FileName, Firmware, Processors, Refusal,
    Tpm, Vlan, check_count, vmware,
};

/// In the order in which VMware's firmware tries them.
const BUSES: [&str; 4] = ["ide", "scsi", "sata", "nvme"];

pub fn read(bytes: &[u8]) -> Result<Definition, Refusal> {
    let ascii = String::from_utf8_lossy(bytes);
    let mut pairs = value::lines(&ascii).filter_map(|(_, line)| pair(line));
    let encoding = pairs.find(|(name, _)| name.eq_ignore_ascii_case(".encoding"));
    let text = decode_as(bytes, encoding.map_or("utf-8", |(_, value)| value))?;
    let mut keys = Keys::default();
    for (number, line) in value::lines(&text) {
        let (name, text) = pair(line).ok_or_else(|| {
            Refusal::new(format_args!(
                "has no `name = \"value\"` in line {number}; mend that line, or copy it again"
            ))
        })?;
        keys.insert(name, value::unescape(text, '|'));
    }
    let Some(memory) = keys.parse("memsize", |name, it| value::bytes(name, it, MIB))? else {
        return Err(Refusal::new(match keys.take("encryption.keysafe") {
            Some(_) => "is encrypted; decrypt the VM in VMware, and copy it again",
            None => "has no `memSize`, so it describes no VM; name the VM's own .vmx",
        }));
    };
    let count = keys.parse("numvcpus", value::number)?.unwrap_or(1);
    let cores = keys.parse("cpuid.corespersocket", value::number)?;
    let mut definition = Definition {
        name: keys.take("displayname"),
        processors: Some(Processors::of(count, cores)),
        memory_bytes: Some(memory),
        firmware: Some(Firmware::Bios),
        tpm: keys.is_on("vtpm.present")?.then_some(Tpm::Sealed),
        ..Definition::default()
    };
    definition.name_guest(&keys.take("guestos").unwrap_or_default());
    let disk_names = read_drives(&mut keys, &mut definition)?;
    let card_numbers = read_cards(&mut keys, &mut definition)?;
    let disk_order = keys.take("bios.hddorder").unwrap_or_default();
    let version = keys.parse("virtualhw.version", value::number)?;
    vmware::read(keys, version, &mut definition)?;

    let is_named = |name: &str| {
        disk_names
            .iter()
            .position(|it| it.eq_ignore_ascii_case(name.trim()))
    };
    let first_disks = Vec::from_iter(
        disk_order
            .split(',')
            .filter_map(is_named)
            .take(disk_names.len()),
    );
    if definition.boot.is_empty() && !first_disks.is_empty() {
        definition.boot = vec![Boot::Disk(None), Boot::Cdrom(None)];
    }
    let mut order = Vec::new();
    for entry in definition.boot.drain(..).take(crate::MAX_DEVICES) {
        match entry {
            Boot::Disk(None) => {
                order.extend(first_disks.iter().map(|&it| Boot::Disk(Some(it))));
                order.push(entry);
            }
            Boot::Net(Some(number)) => {
                let position = card_numbers.iter().position(|&it| it as usize == number);
                order.extend(position.map(|it| Boot::Net(Some(it))));
            }
            _ => order.push(entry),
        }
    }
    definition.boot = order;
    Ok(definition)
}

fn pair(line: &str) -> Option<(&str, &str)> {
    let (name, value) = line.split_once('=')?;
    let value = match value.trim().strip_prefix('"') {
        Some(quoted) => quoted.split_once('"')?.0,
        None => value.split('#').next()?.trim(),
    };
    Some((name.trim(), value))
}

/// Returns the name of each disk, such as `scsi0:1`.
fn read_drives(keys: &mut Keys, definition: &mut Definition) -> Result<Vec<String>, Refusal> {
    let place = |name: &str| {
        let (adapter, unit) = name.strip_suffix(".present")?.split_once(':')?;
        let bus = BUSES.iter().position(|bus| adapter.starts_with(bus))?;
        Some((
            bus,
            value::numbered(adapter, BUSES[bus])?,
            value::numbered(unit, "")?,
        ))
    };
    let places = BTreeSet::from_iter(keys.names().filter_map(place));
    let mut names = Vec::new();
    let mut adapters = BTreeMap::new();
    for (bus, adapter, unit) in places {
        let adapter = format!("{}{adapter}", BUSES[bus]);
        let name = format!("{adapter}:{unit}");
        if !adapters.contains_key(&adapter) {
            let mut own = keys.split_off(&format!("{adapter}."));
            let is_shared = own
                .take("sharedbus")
                .is_some_and(|it| !it.eq_ignore_ascii_case("none"));
            adapters.insert(
                adapter.clone(),
                (own.switch("present")? != Some(false), is_shared),
            );
        }
        let (has_adapter, is_shared) = adapters[&adapter];
        let mut own = keys.split_off(&format!("{name}."));
        if !(has_adapter && own.is_on("present")?) {
            continue;
        }
        let kind = own
            .take("devicetype")
            .unwrap_or_default()
            .to_ascii_lowercase();
        let file = own.take("filename");
        if kind.contains("cdrom") {
            let is_in = kind == "cdrom-image" && own.switch("startconnected")? != Some(false);
            let disc = file.filter(|it| is_in && it != "emptyBackingString");
            definition
                .cdroms
                .push(disc.map(|it| FileName::new(it, Some("raw"))));
        } else if kind.contains("passthru") || kind == "rawdisk" {
            definition.omit(format_args!("the host's device on `{name}`"), PHYSICAL_DISK);
        } else {
            let file = file.ok_or_else(|| {
                Refusal::new(format_args!(
                    "has no `{name}.fileName`; add the disk's name"
                ))
            })?;
            if is_shared {
                definition.omit(format_args!("the shared bus of `{name}`"), SHARED_DISK);
            }
            if own
                .take("mode")
                .is_some_and(|it| it.to_lowercase().contains("nonpersistent"))
            {
                definition.omit(format_args!("`{name}.mode`"), TRANSIENT_DISK);
            }
            if own
                .take("sharing")
                .is_some_and(|it| it.eq_ignore_ascii_case("multi-writer"))
            {
                definition.omit(format_args!("`{name}.sharing`"), SHARED_DISK);
            }
            definition.disks.push(Disk {
                file: Some(FileName::new(file, Some("vmdk"))),
                controller: match BUSES[bus] {
                    "sata" => Controller::Sata,
                    _ => Controller::Other,
                },
                ..Disk::default()
            });
            names.push(name);
        }
        check_count(definition)?;
    }
    Ok(names)
}

/// Returns the number of each card.
fn read_cards(keys: &mut Keys, definition: &mut Definition) -> Result<Vec<u32>, Refusal> {
    let number = |name: &str| value::numbered(name.split_once('.')?.0, "ethernet");
    let mut numbers = Vec::new();
    for number in BTreeSet::from_iter(keys.names().filter_map(number)) {
        let prefix = format!("ethernet{number}.");
        let mut own = keys.split_off(&prefix);
        if !own.is_on("present")? {
            continue;
        }
        let is_static = own
            .take("addresstype")
            .is_some_and(|it| it.eq_ignore_ascii_case("static"));
        let [set, generated] = ["address", "generatedaddress"].map(|name| own.take(name));
        let address = if is_static {
            set.or(generated)
        } else {
            generated.or(set)
        };
        let mac = address.map(|it| value::mac(&format!("`{prefix}address`"), &it));
        // ESXi's port groups have VLANs, and Workstation's networks have none.
        let group = own.take("networkname").or(own.take("dvs.portgroupid"));
        definition.cards.push(Card {
            mac: mac.transpose()?.flatten(),
            model: CardModel::named(&own.take("virtualdev").unwrap_or_default()),
            vlan: if group.is_some() {
                Vlan::Unknown
            } else {
                Vlan::None
            },
            network: group.or(own.take("vnet")).or(own.take("connectiontype")),
            is_unplugged: own.switch("startconnected")? == Some(false),
        });
        numbers.push(number);
        check_count(definition)?;
    }
    Ok(numbers)
}
