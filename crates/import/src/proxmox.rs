//! Proxmox's `VMID.conf`: lines of `name: value`, where a value may be a list of `key=value`.

use std::collections::{BTreeMap, BTreeSet};

use data_encoding::BASE64;

use crate::keys::{Keys, Remedies};
use crate::remedy::{
    AUTOSTART, CPU_MODEL, FIREWALL, HOT_ADD, HUGE_PAGES, LIMITS, MEMORY_ENCRYPTION, PASSTHROUGH,
    PINNING, SCREEN, SERIAL_PORT, SHARED_DISK, SHARED_FOLDER, SMBIOS, SNAPSHOTS, SUSPENDED,
    TPM_1_2, TRANSIENT_DISK, TRUNK, UNATTACHED,
};
use crate::value::{self, MIB};
use crate::{
    Boot, Card, CardModel, Controller, Definition, Disk, FileName, Firmware, Processors, Refusal,
    Tpm, check_count,
};

const BUSES: [&str; 4] = ["ide", "scsi", "virtio", "sata"];
const DEFAULT_MEMORY: u64 = 512 * MIB;

const CLOUD_INIT: &str = "the guest keeps what cloud-init has set up; to keep it from running again, \
    make /etc/cloud/cloud-init.disabled in the guest first";

const REMEDIES: &Remedies = &[
    ("hostpci* usb*", Some(PASSTHROUGH)),
    ("serial*", Some(SERIAL_PORT)),
    ("audio* spice_enhancements", Some(SCREEN)),
    ("virtiofs*", Some(SHARED_FOLDER)),
    ("affinity numa*", Some(PINNING)),
    ("hugepages", Some(HUGE_PAGES)),
    ("cpulimit cpuunits", Some(LIMITS)),
    ("onboot startup", Some(AUTOSTART)),
    ("amd-sev intel-tdx", Some(MEMORY_ENCRYPTION)),
    (
        "ci* ipconfig* sshkeys nameserver searchdomain",
        Some(CLOUD_INIT),
    ),
    ("unused*", Some(UNATTACHED)),
    (
        "acpi agent balloon description digest hotplug keephugepages keyboard kvm lock machine meta \
         migrate_* parent protection rng0 shares tablet tags tdf template vga vmstatestorage",
        None,
    ),
];
const DRIVE_REMEDIES: &Remedies = &[
    ("iops* mbps* bps*", Some(LIMITS)),
    ("snapshot", Some(TRANSIENT_DISK)),
    ("shared", Some(SHARED_DISK)),
    (
        "aio backup cache detect_zeroes discard iothread queues replicate rerror size ssd werror",
        None,
    ),
];
const CARD_REMEDIES: &Remedies = &[
    ("firewall rate", Some(FIREWALL)),
    ("trunks", Some(TRUNK)),
    ("queues", None),
];

/// Each device that can boot, by its name.
type Devices = Vec<(String, Boot)>;

pub fn read(text: &str) -> Result<Definition, Refusal> {
    let mut definition = Definition::default();
    let mut keys = current_keys(text, &mut definition)?;
    if keys.take("rootfs").is_some() {
        return Err(Refusal::new(
            "is of a container, which has no kernel; import a VM instead",
        ));
    } else if keys.take("vmstate").is_some() {
        return Err(Refusal::new(SUSPENDED));
    } else if let Some(arch) = keys.take("arch").filter(|it| it != "x86_64") {
        return Err(crate::foreign(&arch));
    }
    check_namesakes(&keys)?;
    definition.name = keys.take("name");
    definition.name_guest(match keys.take("ostype").unwrap_or_default().as_str() {
        "l24" | "l26" => "linux",
        "wxp" | "w2k" | "w2k3" => "winxp",
        "w2k8" | "wvista" => "windows",
        other => other,
    });
    definition.local_time = keys.switch("localtime")?;
    read_sizes(&mut keys, &mut definition)?;
    read_identity(&mut keys, &mut definition)?;
    read_firmware(&mut keys, &mut definition)?;
    let mut devices = read_drives(&mut keys, &mut definition)?;
    devices.extend(read_cards(&mut keys, &mut definition)?);
    definition.boot = boot_order(&mut keys, &devices, &mut definition);
    keys.omit_rest("", REMEDIES, &mut definition);
    Ok(definition)
}

/// The present settings come first, and then a section for each snapshot.
fn current_keys(text: &str, definition: &mut Definition) -> Result<Keys, Refusal> {
    let (mut keys, mut is_current) = (Keys::default(), true);
    for (number, line) in value::lines(text) {
        if let Some(section) = line.strip_prefix('[').and_then(|it| it.strip_suffix(']')) {
            is_current = false;
            if section.eq_ignore_ascii_case("pending") {
                definition.omit(
                    "pending changes",
                    "make them in vm.toml, if you still want them",
                );
            } else if !section.starts_with("special:") {
                definition.omit(format_args!("the snapshot `{section}`"), SNAPSHOTS);
            }
        } else if is_current {
            let (name, value) = line.split_once(':').ok_or_else(|| {
                Refusal::new(format_args!(
                    "has no `name: value` in line {number}; name a file from /etc/pve/qemu-server"
                ))
            })?;
            let value = value.split(" #").next().unwrap_or_default();
            keys.insert(name, value.trim().trim_matches('"'));
        }
    }
    if keys.names().next().is_none() {
        return Err(Refusal::new(
            "has no settings; name a file from /etc/pve/qemu-server",
        ));
    }
    Ok(keys)
}

/// Each storage numbers its volumes from 0, and nothing here says which folder a storage is.
fn check_namesakes(keys: &Keys) -> Result<(), Refusal> {
    let kinds = BUSES.iter().chain(&["efidisk", "tpmstate", "unused"]);
    let mut storages = BTreeMap::new();
    for (key, text) in keys.iter() {
        if kinds
            .clone()
            .any(|kind| value::numbered(key, kind).is_some())
            && let Some(volume) = list(text, "file")
                .take("file")
                .filter(|it| !it.starts_with('/'))
            && let Some((storage, name)) = volume.split_once(':')
            && storages
                .insert(name.to_owned(), storage.to_owned())
                .is_some_and(|it| it != storage)
        {
            let name = stent_host::text::shorten(name, 80);
            return Err(Refusal::new(format_args!(
                "has `{name}` on two storages; in a copy of it, replace both with the paths that \
                 `pvesm path` prints"
            )));
        }
    }
    Ok(())
}

/// A list's keys. An item without one is the `default` key's.
fn list(text: &str, default: &str) -> Keys {
    let mut keys = Keys::default();
    for item in text.split(',').filter(|it| !it.trim().is_empty()) {
        let (name, value) = item.split_once('=').unwrap_or((default, item));
        keys.insert(name, value.trim());
    }
    keys
}

fn read_sizes(keys: &mut Keys, definition: &mut Definition) -> Result<(), Refusal> {
    let sockets = keys.parse("sockets", value::number)?.unwrap_or(1);
    let cores = keys.parse("cores", value::number)?.unwrap_or(1);
    let all = Processors {
        sockets,
        cores,
        threads: 1,
    };
    definition.processors = Some(match keys.parse("vcpus", value::number::<u32>)? {
        Some(plugged) if plugged < sockets.saturating_mul(cores) => {
            definition.omit("room for more processors", HOT_ADD);
            Processors::of(plugged, Some(cores))
        }
        _ => all,
    });
    let memory = list(&keys.take("memory").unwrap_or_default(), "current").take("current");
    let memory = memory.map(|it| value::bytes("`memory`", &it, MIB));
    definition.memory_bytes = Some(memory.transpose()?.unwrap_or(DEFAULT_MEMORY));
    let model = list(&keys.take("cpu").unwrap_or_default(), "cputype").take("cputype");
    if let Some(model) = model.filter(|it| it != "host") {
        definition.omit(format_args!("the processor model `{model}`"), CPU_MODEL);
    }
    Ok(())
}

fn read_identity(keys: &mut Keys, definition: &mut Definition) -> Result<(), Refusal> {
    let mut smbios = list(&keys.take("smbios1").unwrap_or_default(), "uuid");
    definition.uuid = smbios.parse("uuid", value::uuid)?.flatten();
    let is_encoded = smbios.is_on("base64")?;
    definition.serial = smbios.parse("serial", |name, text| match is_encoded {
        true => (BASE64.decode(text.as_bytes()).ok())
            .and_then(|it| String::from_utf8(it).ok())
            .ok_or_else(|| value::bad(name, text, "text in base64")),
        false => Ok(text.into()),
    })?;
    smbios.omit_rest("smbios1: ", &[("*", Some(SMBIOS))], definition);
    // 0 is for none, and 1 for one that is yet to be made.
    if let Some(id) = keys.take("vmgenid").filter(|it| it.len() > 1) {
        definition.generation_id = value::uuid("`vmgenid`", &id)?;
    }
    Ok(())
}

fn read_firmware(keys: &mut Keys, definition: &mut Definition) -> Result<(), Refusal> {
    definition.firmware = Some(match keys.take("bios").as_deref() {
        Some("ovmf") => Firmware::Uefi,
        None | Some("seabios") => Firmware::Bios,
        Some(other) => return Err(value::bad("`bios`", other, "`ovmf` or `seabios`")),
    });
    if let Some(text) = keys.take("efidisk0")
        && definition.firmware == Some(Firmware::Uefi)
    {
        let mut own = list(&text, "file");
        definition.secure_boot = own.is_on("pre-enrolled-keys")?;
        definition.uefi_vars = volume(&mut own);
    }
    if let Some(text) = keys.take("tpmstate0") {
        let mut own = list(&text, "file");
        match own.take("version").as_deref() {
            Some("v2.0") => definition.tpm = volume(&mut own).map(Tpm::State),
            _ => definition.omit("a TPM 1.2", TPM_1_2),
        }
    }
    Ok(())
}

/// `STORAGE:NAME` or a path. A volume without an extension is raw.
fn volume(own: &mut Keys) -> Option<FileName> {
    let text = own.take("file").or(own.take("volume"))?;
    let name = match text.split_once(':') {
        Some((_storage, name)) if !text.starts_with('/') => name,
        _ => &text,
    };
    let extension = name.rsplit_once('.').map(|(_, it)| it);
    let named = extension.filter(|it| ["qcow2", "vmdk"].contains(it));
    let format = own.take("format");
    Some(FileName::new(
        name,
        format.as_deref().or(named).or(Some("raw")),
    ))
}

fn read_drives(keys: &mut Keys, definition: &mut Definition) -> Result<Devices, Refusal> {
    let is_virtio = keys
        .take("scsihw")
        .is_some_and(|it| it.starts_with("virtio-scsi"));
    let place = |name: &str| {
        (0..BUSES.len()).find_map(|bus| Some((bus, value::numbered(name, BUSES[bus])?)))
    };
    let mut devices = Devices::new();
    for (bus, number) in BTreeSet::from_iter(keys.names().filter_map(place)) {
        let name = format!("{}{number}", BUSES[bus]);
        let mut own = list(&keys.take(&name).unwrap_or_default(), "file");
        let file = volume(&mut own).filter(|it| !["none", "cdrom"].contains(&&*it.name));
        if file
            .as_ref()
            .is_some_and(|it| it.name.contains("-cloudinit"))
        {
            definition.omit(format_args!("the cloud-init drive `{name}`"), CLOUD_INIT);
        } else if own.take("media").is_some_and(|it| it == "cdrom") {
            devices.push((name, Boot::Cdrom(Some(definition.cdroms.len()))));
            definition.cdroms.push(file);
        } else if file.is_some() {
            let disk = Disk {
                file,
                controller: match BUSES[bus] {
                    "scsi" if is_virtio => Controller::VirtioScsi,
                    "sata" => Controller::Sata,
                    _ => Controller::Other,
                },
                sectors: Some((512, 512)),
                serial: own.take("serial").map(|it| value::unescape(&it, '%')),
                wwn: own.take("wwn"),
                is_readonly: own.is_on("ro")?,
                capacity: None,
            };
            own.omit_rest(&format!("{name}: "), DRIVE_REMEDIES, definition);
            devices.push((name, Boot::Disk(Some(definition.disks.len()))));
            definition.disks.push(disk);
        }
        check_count(definition)?;
    }
    Ok(devices)
}

fn read_cards(keys: &mut Keys, definition: &mut Definition) -> Result<Devices, Refusal> {
    let mut devices = Devices::new();
    for number in BTreeSet::from_iter(keys.names().filter_map(|it| value::numbered(it, "net"))) {
        let name = format!("net{number}");
        let mut own = list(&keys.take(&name).unwrap_or_default(), "model");
        // The usual form is `MODEL=ADDRESS`.
        let is_model = |it: &&str| {
            ["virtio", "e1000", "i825", "ne2k", "pcnet", "rtl", "vmxnet"]
                .iter()
                .any(|model| it.starts_with(model))
        };
        let short = own.names().find(is_model).map(String::from);
        let address = own.take(short.as_deref().unwrap_or("macaddr"));
        let mac = address.map(|it| value::mac(&format!("`{name}`"), &it));
        let card = Card {
            mac: mac.transpose()?.flatten(),
            model: CardModel::named(&own.take("model").or(short).unwrap_or_default()),
            network: own.take("bridge"),
            vlan: own.parse("tag", value::vlan)?.unwrap_or_default(),
            is_unplugged: own.is_on("link_down")?,
        };
        own.omit_rest(&format!("{name}: "), CARD_REMEDIES, definition);
        devices.push((name, Boot::Net(Some(definition.cards.len()))));
        definition.cards.push(card);
        check_count(definition)?;
    }
    Ok(devices)
}

/// `order=scsi0;net0`, or the older letters with a `bootdisk`.
fn boot_order(keys: &mut Keys, devices: &Devices, definition: &mut Definition) -> Vec<Boot> {
    let find = |name: &str| Some(devices.iter().find(|(it, _)| it == name.trim())?.1);
    let disk = keys.take("bootdisk").and_then(|it| find(&it));
    let mut own = list(&keys.take("boot").unwrap_or_default(), "legacy");
    if let Some(order) = own.take("order") {
        for name in order.split(';').filter(|it| find(it).is_none()) {
            definition.omit(
                format_args!("booting from `{name}`"),
                "set `boot` in vm.toml",
            );
        }
        return order.split(';').filter_map(find).collect();
    }
    let letters = own.take("legacy").or(disk.map(|_| "cd".into()));
    let entry = |letter| match letter {
        'c' => disk.or(Some(Boot::Disk(None))),
        'd' => Some(Boot::Cdrom(None)),
        'n' => Some(Boot::Net(None)),
        _ => None,
    };
    letters
        .unwrap_or_default()
        .chars()
        .filter_map(entry)
        .collect()
}
