//! The text of a new `vm.toml`: a template with its comments, in which the writer puts the values.

use stent_vmm::fill_settings;

use super::Firmware;
use super::network::Card;
use super::plan::{Plan, PlannedDisk};
use crate::Error;
use crate::new_vm::template::{self, HEADER, IDENTITY, clock, consoles, lifecycle, processor};
use crate::new_vm::{new_serial, quote};

pub(super) fn write(plan: &Plan) -> Result<String, Error> {
    let mut sections = vec![
        HEADER.into(),
        IDENTITY.into(),
        processor(plan.os, plan.vbs),
        firmware(plan),
        clock(plan.os, plan.keeps_utc),
        consoles(plan.os),
        lifecycle(plan.os),
    ];
    let values = [
        ("uuid", Some(plan.uuid.to_string())),
        ("system-serial", Some(new_serial())),
        ("cpus", Some(plan.cpus.to_string())),
        ("memory", Some(plan.memory.to_string())),
        ("uefi-vars-template", plan.uefi_vars_template.clone()),
    ];
    let values = values
        .into_iter()
        .filter_map(|(key, value)| Some((key.into(), value?)));
    let mut values = Vec::from_iter(values);
    for (index, planned) in plan.disks.iter().enumerate() {
        sections.push(disk(planned, index));
        values.push((format!("disk.{index}.path"), planned.path.clone()));
        // A shared disk's is the same in each of its VMs.
        if !planned.keys.contains_key("serial") && !planned.keys.contains_key("shared") {
            values.push((format!("disk.{index}.serial"), new_serial()));
        }
    }
    for (index, (path, purpose)) in plan.discs.iter().enumerate() {
        let advice = match index {
            0 => "# The disk boots first once it can. Remove each CD when you are done with it.\n",
            _ => "",
        };
        sections.push(format!("{advice}# {purpose}\n[[cdrom]]\n"));
        values.push((format!("cdrom.{index}.path"), path.clone()));
    }
    if let Some((seed, _)) = &plan.seed {
        let (path, bus) = (seed.file_name(), seed.bus(plan.disks[0].is_on_sata()));
        sections.push(format!(
            "# It names the guest at its first boot.\n[[cdrom]]\npath = \"{path}\"\nbus = \"{bus}\"\n"
        ));
    }
    sections.retain(|section| !section.is_empty());
    let machine = fill_settings(&sections.join("\n"), &values);
    let parts = [machine].into_iter().chain(plan.cards.iter().map(card));
    Ok(parts.collect::<Result<Vec<_>, _>>()?.join("\n"))
}

fn firmware(plan: &Plan) -> String {
    if plan.firmware == Firmware::Bios {
        return "# A legacy BIOS, on SeaBIOS. It has no Secure Boot.\nfirmware = \"bios\"\n".into();
    }
    let mut text = format!(
        "# Needs OVMF's secboot build, and SMM in KVM. The keys go into uefi-vars.fd when that\n\
         # is made, so to turn this on later, move it away.\n\
         secure-boot = {}\n",
        plan.uefi_vars.is_some()
    );
    if plan.uefi_vars_template.is_some() {
        text += "# What uefi-vars.fd starts as.\nuefi-vars-template = \"\"\n";
    }
    text + &format!(
        "# A TPM 2.0, on swtpm. Back up its state, in tpm/, with the disk.\ntpm = {}\n",
        plan.tpm
    )
}

fn disk(disk: &PlannedDisk, index: usize) -> String {
    let mut keys = disk.keys.clone();
    keys.remove("bus");
    let bus = match disk.is_on_sata() {
        true if index > 0 || !disk.needs_sata => "bus = \"sata\"",
        false if index > 0 => "bus = \"scsi\"",
        is_sata => template::bus(is_sata),
    };
    format!("[[disk]]\npath = \"\"\n{keys}{bus}\n")
}

fn card(card: &Card) -> Result<String, Error> {
    let options = card.options.iter();
    let mut values =
        Vec::from_iter(options.map(|(key, value)| (format!("net.0.{key}"), value.clone())));
    // The address keeps its spelling, for whoever looks for it.
    let mac = card.options.iter().find(|(key, _)| key == "mac");
    let mac = mac.map_or(String::new(), |(_, mac)| {
        format!("mac = {}\n", quote(mac.trim()))
    });
    let is_e1000e = card.options.contains(&("model".into(), "e1000e".into()));
    let mac = match is_e1000e {
        true => format!(
            "# Windows drives this card by itself. Once it has NetKVM, \"virtio\" is faster.\nmodel = \"e1000e\"\n{mac}"
        ),
        false => mac,
    };
    if card.uses_tap() {
        return fill_settings(&format!("[[net]]\n{mac}"), &values);
    }
    let forwards = Vec::from_iter(card.forwards.iter().map(ToString::to_string));
    values.push(("net.0.forward".into(), forwards.join(",")));
    let mut table = fill_settings(&format!("[[net]]\n{mac}forward = []\n"), &values)?;
    if card.disabled {
        table = template::commented_out(&table);
    }
    Ok(format!(
        "# User networking, through passt. A forward is HOST_PORT:GUEST_PORT, on loopback.\n\
         # To join a network instead, replace `forward` with bridge = \"br0\" or tap = \"tap0\".\n\
         {table}"
    ))
}
