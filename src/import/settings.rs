//! The text of an imported VM's `vm.toml`.

use stent_host::text::printable;
use stent_import::{Boot, Definition, Firmware, Processors};
use stent_sandbox::launch;
use stent_vmm::fill_settings;
use uuid::Uuid;

use super::medium::Media;
use super::{Bridge, cards, drives};
use crate::create::Os;
use crate::new_vm::template;
use crate::{Config, Error, Size, Topology};

const MIB: u64 = 1 << 20;
/// What firmware takes, with room for a loader.
const LEAST_MEMORY: u64 = 256 * MIB;
const USUAL_MEMORY: u64 = 2048 * MIB;
const SERIAL_LIMIT: usize = 255;

pub(super) fn write(
    vm: &mut Definition,
    os: Option<Os>,
    media: &Media,
    bridges: &[Bridge],
) -> Result<String, Error> {
    if os.is_none() {
        vm.omit(
            "its operating system, which nothing names",
            "it gets devices that any guest drives; import with `--os` for better ones",
        );
    }
    let drives = drives::tables(vm, os, media)?;
    let (cards, card_positions) = cards::tables(vm, os, bridges)?;
    let is_utc = !vm.local_time.unwrap_or(os == Some(Os::Windows));
    let defaults = os.unwrap_or(Os::Windows);
    let firmware = if vm.firmware == Some(Firmware::Bios) {
        "bios"
    } else {
        "auto"
    };
    let generation = vm
        .generation_id
        .map(|it| format!("generation-id = \"{it}\"\n"));
    let boot = boot_order(vm, &card_positions);
    let boot = boot.map_or(String::new(), |it| format!("boot = {it:?}\n"));
    let sections = [
        template::HEADER.into(),
        template::IDENTITY.to_owned() + &generation.unwrap_or_default(),
        template::processor(defaults, vm.nested),
        format!(
            "firmware = \"{firmware}\"\n{boot}secure-boot = {}\ntpm = {}\n",
            vm.secure_boot,
            vm.tpm.is_some()
        ),
        template::clock(defaults, is_utc),
        template::consoles(defaults),
        template::lifecycle(defaults),
    ];
    let uuid = vm.uuid.unwrap_or_else(Uuid::new_v4);
    let values = [
        ("uuid", Some(uuid.to_string())),
        (
            "system-serial",
            Some(serial(vm).unwrap_or(uuid.to_string())),
        ),
        ("cpus", Some(topology(vm)?.to_string())),
        ("memory", Some(memory(vm).to_string())),
        ("nested", vm.nested.then(|| true.to_string())),
        ("rtc", (!is_utc).then(|| "local".into())),
    ];
    let values = values
        .into_iter()
        .filter_map(|(key, value)| Some((key.into(), value?)));
    let sections = Vec::from_iter(sections.into_iter().filter(|it: &String| !it.is_empty()));
    let machine = fill_settings(&sections.join("\n"), &Vec::from_iter(values))?;

    let mut parts = vec![machine];
    parts.extend(drives.into_iter().chain(cards));
    if !vm.omissions.is_empty() {
        let lines = vm
            .omissions
            .iter()
            .map(|it| printable(&format!("# - {}: {}", it.setting, it.remedy)) + "\n");
        parts.push(format!(
            "# Not carried over from the old hypervisor:\n{}",
            String::from_iter(lines)
        ));
    }
    let text = parts.join("\n");
    Config::from_toml(&text)?.drives()?;
    Ok(text)
}

fn serial(vm: &mut Definition) -> Option<String> {
    let serial = vm.serial.clone()?;
    if serial.len() > SERIAL_LIMIT || serial.contains(char::is_control) {
        vm.omit(
            "its serial number, which SMBIOS can't hold",
            "set `system-serial` in vm.toml",
        );
        return None;
    }
    Some(serial)
}

fn topology(vm: &Definition) -> Result<Topology, Error> {
    let Processors {
        sockets,
        cores,
        threads,
    } = vm.processors.unwrap_or(Processors {
        sockets: 1,
        cores: 1,
        threads: 1,
    });
    Topology::new(sockets, cores, threads)
        .map_err(|error| Error::config(format_args!("cannot import the VM's processors: {error}")))
}

fn memory(vm: &mut Definition) -> Size {
    let asked = vm.memory_bytes.unwrap_or(0);
    let bytes = match vm.memory_bytes {
        Some(bytes) => bytes
            .clamp(LEAST_MEMORY, u64::MAX / 2)
            .next_multiple_of(MIB),
        None => USUAL_MEMORY,
    };
    let size = Size::from_bytes(bytes);
    if asked < LEAST_MEMORY {
        vm.omit(
            "its memory, which is not given or is too little to boot with",
            format_args!("it has {size}; set `memory` in vm.toml"),
        );
    } else if launch(stent_host::memory_bytes).is_some_and(|host| bytes > host) {
        vm.omit(
            format_args!("its memory is set to {size}, which is more than this host has"),
            "run it on a larger host, or lower `memory` in vm.toml",
        );
    }
    size
}

/// Nothing, for the usual one.
fn boot_order(vm: &Definition, card_positions: &[Option<usize>]) -> Option<Vec<String>> {
    let cards = card_positions.iter().flatten().count();
    let name = |kind: &str, index: Option<usize>, count: usize| match index {
        _ if count == 0 => None,
        Some(index) if index >= count => None,
        Some(index) if count > 1 => Some(format!("{kind}{index}")),
        _ => Some(kind.to_owned()),
    };
    let entries = vm.boot.iter().filter_map(|entry| match *entry {
        Boot::Disk(index) => name("disk", index, vm.disks.len()),
        Boot::Cdrom(index) => name("cdrom", index, vm.cdroms.len()),
        Boot::Net(None) => name("net", None, cards),
        Boot::Net(Some(index)) => name("net", Some((*card_positions.get(index)?)?), cards),
    });
    let mut order = Vec::<String>::new();
    for entry in entries {
        if !order.contains(&entry) {
            order.push(entry);
        }
    }
    // Other firmware goes on to the disks when its list is done.
    if !order.is_empty() && !order.iter().any(|it| it.starts_with("disk")) {
        order.extend(name("disk", None, vm.disks.len()));
    }
    (!order.is_empty()).then_some(order)
}
