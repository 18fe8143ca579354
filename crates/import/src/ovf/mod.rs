//! DMTF's Open Virtualization Format (DSP0243), with VMware's and VirtualBox's extensions.

mod disks;
mod items;
mod virtualbox;

use roxmltree::Node;

use crate::keys::Keys;
use crate::xml::Element;
use crate::{Definition, Firmware, Guest, Refusal, value, vmware};

const PROPERTIES: &str =
    "nothing hands them to the guest; answer the appliance's questions on its screen";

/// `wanted` names one of several VMs.
pub fn read<'a>(envelope: Node<'a, 'a>, wanted: Option<&str>) -> Result<Definition, Refusal> {
    let system = choose(envelope, wanted)?;
    let hardware = sections(system, "VirtualHardwareSection")
        .next()
        .ok_or_else(|| Refusal::new("has no <VirtualHardwareSection>; export the VM again"))?;
    let mut definition = Definition {
        name: name(system).map(Into::into),
        ..Definition::default()
    };
    definition.name_guest(guest(system).unwrap_or_default());
    let boot_entries = items::read(envelope, hardware, &mut definition)?;

    let mut keys = Keys::default();
    let configs = hardware.all("Config").chain(hardware.all("ExtraConfig"));
    for (name, text) in configs.filter_map(|it| Some((it.get("key")?, it.get("value")?))) {
        keys.insert(name, text);
    }
    let family = hardware
        .text_at("System/VirtualSystemType")
        .unwrap_or_default();
    let version = family
        .split([' ', ','])
        .find_map(|it| value::numbered(it, "vmx-"));
    vmware::read(keys, version, &mut definition)?;
    let boot = system.all("BootOrderSection").filter_map(|section| {
        let device = section
            .get("instanceId")
            .and_then(|id| boot_entries.get(id).copied());
        device.or_else(|| vmware::boot_entry(section.get("type")?))
    });
    definition.boot.splice(0..0, boot);
    // oVirt's: two kinds of BIOS, UEFI, and UEFI with Secure Boot.
    if let Some(kind) = system.text_at("BiosType") {
        let is_uefi = ["2", "3"].contains(&kind);
        definition.firmware = Some(if is_uefi {
            Firmware::Uefi
        } else {
            Firmware::Bios
        });
        definition.secure_boot = kind == "3";
    }
    if let Some(machine) = system.find("Machine") {
        virtualbox::read(machine, &mut definition)?;
    }

    if sections(system, "ProductSection").any(|it| it.find("Property").is_some()) {
        definition.omit("the appliance's properties", PROPERTIES);
    }
    if sections(system, "EulaSection").next().is_some() {
        definition.omit("a licence agreement", "read it in the OVF's <EulaSection>");
    }
    Ok(definition)
}

/// OVF 0.9 and oVirt give a section's kind as its type.
fn sections<'a>(parent: Node<'a, 'a>, kind: &str) -> impl Iterator<Item = Node<'a, 'a>> {
    parent.elements().filter(move |it| is_a(*it, kind))
}

fn is_a<'a>(element: Node<'a, 'a>, kind: &str) -> bool {
    let named = element
        .get("type")
        .and_then(|it| it.rsplit(':').next()?.strip_suffix("_Type"));
    element.name() == kind || named == Some(kind)
}

fn name<'a>(system: Node<'a, 'a>) -> Option<&'a str> {
    system.text_at("Name").or(system.get("id"))
}

fn choose<'a>(envelope: Node<'a, 'a>, wanted: Option<&str>) -> Result<Node<'a, 'a>, Refusal> {
    let systems = Vec::from_iter(
        envelope
            .descendants()
            .filter(|it| is_a(*it, "VirtualSystem")),
    );
    let is_wanted =
        |it: &&Node<'a, 'a>| wanted.is_none() || name(**it) == wanted || it.get("id") == wanted;
    match Vec::from_iter(systems.iter().filter(is_wanted))[..] {
        [&system] => Ok(system),
        _ if systems.is_empty() => Err(Refusal::new("has no <VirtualSystem>; export the VM again")),
        _ => {
            let names = Vec::from_iter(systems.iter().filter_map(|it| name(*it)).take(20));
            let names = stent_host::text::shorten(&names.join("`, `"), 400);
            Err(Refusal::new(format_args!(
                "holds the VMs `{names}`; choose one with `--system`"
            )))
        }
    }
}

fn guest<'a>(system: Node<'a, 'a>) -> Option<&'a str> {
    let section = sections(system, "OperatingSystemSection").next()?;
    let names = [
        section.get("osType"),
        section.text_at("OSType"),
        section.text_at("Description"),
    ];
    names
        .into_iter()
        .flatten()
        .find(|it| Guest::named(it) != Guest::Unknown)
}

/// DSP0004's programmatic units, such as `byte * 2^20`, or the older words.
fn unit(setting: &str, text: &str) -> Result<u64, Refusal> {
    let plain = text.replace(' ', "").to_ascii_lowercase();
    let power = |text: &str| match text.split_once('^') {
        Some((base, exponent)) => base
            .parse::<u64>()
            .ok()?
            .checked_pow(exponent.parse().ok()?),
        None => text.parse().ok(),
    };
    let unit = match plain.trim_end_matches('s') {
        "byte" => Some(1),
        "kilobyte" | "kb" => Some(1 << 10),
        "megabyte" | "mb" => Some(1 << 20),
        "gigabyte" | "gb" => Some(1 << 30),
        other => other.strip_prefix("byte*").and_then(power),
    };
    unit.ok_or_else(|| value::bad(setting, text, "a unit such as `byte * 2^20`"))
}
