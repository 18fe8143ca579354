//! What `resources/hyper-v/describe-vm.ps1` writes of a Hyper-V VM.

use serde::Deserialize;

use crate::remedy::{
    CPU_MODEL, FIREWALL, FLOPPY, HOT_ADD, LIMITS, PASSTHROUGH, PHYSICAL_DISK, SERIAL_PORT,
    SHARED_DISK, SNAPSHOTS, SUSPENDED, TRUNK,
};
use crate::{
    Boot, Card, Definition, Disk, FileName, Firmware, Guest, Processors, Refusal, Tpm, Vlan, value,
};

const FORMAT: &str = "stent-hyper-v";
const VERSION: u32 = 1;
const RUN_SCRIPT: &str = "run this release's describe-vm.ps1 on the Hyper-V host";

#[derive(Deserialize)]
struct Header {
    format: String,
    version: u32,
}

#[derive(Deserialize)]
struct Machine {
    name: String,
    state: String,
    generation: u32,
    guest_os: Option<String>,
    bios_guid: Option<String>,
    bios_serial: Option<String>,
    processors: u32,
    threads_per_core: u32,
    nested: bool,
    compatible_processor: bool,
    memory_bytes: u64,
    dynamic_memory: bool,
    secure_boot: bool,
    secure_boot_template: Option<String>,
    tpm: bool,
    shielded: bool,
    checkpoints: u32,
    floppy: bool,
    com_ports: u32,
    host_devices: u32,
    disks: Vec<Drive>,
    dvds: Vec<Option<String>>,
    adapters: Vec<Adapter>,
    boot: Vec<Entry>,
}

#[derive(Deserialize)]
struct Drive {
    place: String,
    /// A pass-through disk has none.
    path: Option<String>,
    shared: bool,
    limited: bool,
}

#[derive(Deserialize)]
struct Adapter {
    mac: String,
    switch: Option<String>,
    vlan_mode: String,
    vlan: u32,
    filtered: bool,
}

#[derive(Deserialize)]
struct Entry {
    kind: Kind,
    index: Option<usize>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Kind {
    Disk,
    Dvd,
    Network,
}

pub fn read(text: &str) -> Result<Definition, Refusal> {
    let unreadable = |error| {
        Refusal::new(format_args!(
            "describes no Hyper-V VM: {error}; {RUN_SCRIPT}"
        ))
    };
    let Header { format, version } = serde_json::from_str(text).map_err(unreadable)?;
    if (&*format, version) != (FORMAT, VERSION) {
        return Err(Refusal::new(format_args!(
            "is not version {VERSION} of a description of a Hyper-V VM; {RUN_SCRIPT}"
        )));
    }
    let vm: Machine = serde_json::from_str(text).map_err(unreadable)?;
    if vm.state.ends_with("Saved") {
        return Err(Refusal::new(SUSPENDED));
    } else if vm.shielded {
        return Err(Refusal::new(
            "is of a shielded VM, whose disks only its guardians unlock; turn shielding and \
             BitLocker off, and describe it again",
        ));
    }
    let threads =
        Some(vm.threads_per_core).filter(|&it| it > 1 && vm.processors.is_multiple_of(it));
    let threads = threads.unwrap_or(1);
    let uuid = vm
        .bios_guid
        .as_deref()
        .map(|it| value::uuid("`bios_guid`", it));
    let mut definition = Definition {
        guest: guest(&vm),
        name: Some(vm.name.clone()),
        uuid: uuid.transpose()?.flatten(),
        serial: vm.bios_serial.clone().filter(|it| !it.is_empty()),
        processors: Some(Processors {
            threads,
            ..Processors::of(vm.processors / threads, None)
        }),
        memory_bytes: Some(vm.memory_bytes),
        firmware: Some(if vm.generation == 1 {
            Firmware::Bios
        } else {
            Firmware::Uefi
        }),
        secure_boot: vm.secure_boot,
        tpm: vm.tpm.then_some(Tpm::Sealed),
        nested: vm.nested,
        cdroms: Vec::from_iter(vm.dvds.iter().map(|it| {
            Some(FileName::new(
                it.as_deref().filter(|it| !it.is_empty())?,
                Some("raw"),
            ))
        })),
        ..Definition::default()
    };
    let positions = Vec::from_iter(vm.disks.iter().map(|it| read_drive(it, &mut definition)));
    for adapter in &vm.adapters {
        read_adapter(adapter, &mut definition)?;
    }
    let entry = |entry: &Entry| match (entry.kind, entry.index) {
        (Kind::Disk, Some(index)) => Some(Boot::Disk(Some((*positions.get(index)?)?))),
        (Kind::Disk, None) => Some(Boot::Disk(None)),
        (Kind::Dvd, index) => Some(Boot::Cdrom(index)),
        (Kind::Network, index) => Some(Boot::Net(index)),
    };
    definition.boot = vm.boot.iter().filter_map(entry).collect();
    for (is_there, setting, remedy) in [
        (
            vm.state != "Off",
            "a clean shutdown, as the VM was running",
            "shut it down before you copy its disks",
        ),
        (
            true,
            "the generation id, which Hyper-V doesn't reveal",
            "a domain controller will act once as if it had been restored; keep another one running",
        ),
        (vm.checkpoints > 0, "its checkpoints", SNAPSHOTS),
        (
            vm.dynamic_memory,
            "dynamic memory, beyond what it starts with",
            HOT_ADD,
        ),
        (
            vm.compatible_processor,
            "processor compatibility",
            CPU_MODEL,
        ),
        (vm.floppy, "the floppy disk", FLOPPY),
        (vm.com_ports > 0, "the pipes on its COM ports", SERIAL_PORT),
        (
            vm.host_devices > 0,
            "its assigned devices and Fibre Channel adapters",
            PASSTHROUGH,
        ),
    ] {
        if is_there {
            definition.omit(setting, remedy);
        }
    }
    Ok(definition)
}

/// Only a running guest says what it is. Windows boots by no other keys than its own.
fn guest(vm: &Machine) -> Guest {
    match (
        Guest::named(vm.guest_os.as_deref().unwrap_or_default()),
        &vm.secure_boot_template,
    ) {
        (Guest::Unknown, Some(keys)) if vm.secure_boot && keys == "MicrosoftWindows" => {
            Guest::Windows
        }
        (guest, _) => guest,
    }
}

/// Returns its position among the disks that are carried.
fn read_drive(drive: &Drive, definition: &mut Definition) -> Option<usize> {
    let place = &drive.place;
    let Some(path) = &drive.path else {
        definition.omit(format_args!("the physical disk at {place}"), PHYSICAL_DISK);
        return None;
    };
    if drive.shared {
        definition.omit(
            format_args!("the sharing of the disk at {place}"),
            SHARED_DISK,
        );
    }
    if drive.limited {
        definition.omit(format_args!("the quality of service at {place}"), LIMITS);
    }
    definition.disks.push(Disk {
        file: Some(FileName::new(path, None)),
        ..Disk::default()
    });
    Some(definition.disks.len() - 1)
}

fn read_adapter(adapter: &Adapter, definition: &mut Definition) -> Result<(), Refusal> {
    let index = definition.cards.len();
    let vlan = match &*adapter.vlan_mode {
        "Untagged" => Vlan::None,
        "Access" | "Trunk" => value::vlan("`vlan`", &adapter.vlan.to_string())?,
        _ => Vlan::Unknown,
    };
    if adapter.vlan_mode == "Trunk" {
        definition.omit(format_args!("card {index}'s tagged VLANs"), TRUNK);
    }
    if adapter.filtered {
        definition.omit(
            format_args!("card {index}'s guards and access lists"),
            FIREWALL,
        );
    }
    let network = adapter.switch.clone().filter(|it| !it.is_empty());
    definition.cards.push(Card {
        mac: value::mac("`mac`", &adapter.mac)?,
        is_unplugged: network.is_none(),
        network,
        vlan,
        ..Card::default()
    });
    Ok(())
}
