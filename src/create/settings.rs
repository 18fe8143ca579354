//! The text of a new `vm.toml`: a template with its comments, in which the writer puts the values.

use stent_vmm::fill_settings;
use uuid::Uuid;

use super::Os;
use super::network::Card;
use super::plan::Plan;
use crate::Error;
use crate::new_vm::{SERIAL_LOG, new_serial, quote};

pub(super) fn write(plan: &Plan) -> Result<String, Error> {
    let mut sections = vec![
        "# A stent VM. Start it with `stent run DIR`, whose flags override these keys.\n\
         # Relative paths start in this directory.\n\
         version = 1\n\
         # The virtual hardware, which stays the same when stent is upgraded.\n\
         machine = 1\n"
            .into(),
        IDENTITY.into(),
        processor(plan),
        firmware(plan),
        clock(plan),
        consoles(plan.os),
        lifecycle(plan.os),
        disk(plan),
    ];
    let values = [
        ("uuid", Some(Uuid::new_v4().to_string())),
        ("system-serial", Some(new_serial())),
        ("cpus", Some(plan.cpus.to_string())),
        ("memory", Some(plan.memory.to_string())),
        ("uefi-vars-template", plan.uefi_vars_template.clone()),
        ("disk.0.path", Some(plan.disk.clone())),
        ("disk.0.serial", Some(new_serial())),
    ];
    let values = values
        .into_iter()
        .filter_map(|(key, value)| Some((key.into(), value?)));
    let mut values = Vec::from_iter(values);
    for (index, (path, purpose)) in plan.discs.iter().enumerate() {
        let advice = match index {
            0 => "# The disk boots first once it can. Remove each CD when you are done with it.\n",
            _ => "",
        };
        sections.push(format!("{advice}# {purpose}\n[[cdrom]]\n"));
        values.push((format!("cdrom.{index}.path"), path.clone()));
    }
    sections.retain(|section| !section.is_empty());
    let machine = fill_settings(&sections.join("\n"), &values);
    let parts = [machine].into_iter().chain(plan.cards.iter().map(card));
    Ok(parts.collect::<Result<Vec<_>, _>>()?.join("\n"))
}

const IDENTITY: &str = "\
# The guest knows its machine by these, the disk's serial and the MAC address, and licences
# depend on them. Keep them when the VM moves; change them all in a copy.
uuid = \"00000000-0000-0000-0000-000000000000\"
system-serial = \"\"
";

fn processor(plan: &Plan) -> String {
    let hyperv = match plan.os {
        Os::Windows => {
            "# Windows leaves protection keys off. Hiding them lets stent say when that slows exits.\n\
             cpu = \"host,-pku\"\n\
             # Every Hyper-V enlightenment that the host offers. They spare Windows most of its exits.\n\
             hyperv = \"auto\"\n\
             # If Windows doesn't boot, try SATA, the fewest enlightenments and lenient MSRs.\n\
             # compat = true\n"
        }
        Os::Linux => "# Linux does best on KVM's own interfaces.\nhyperv = \"off\"\n",
    };
    let extras = match plan.os {
        Os::Windows => format!(
            "# For virtualisation-based security (VBS), which also needs Secure Boot. \"auto\" above\n\
             # then adds the enlightenments for it. `stent doctor` says whether this host makes it fast.\n\
             nested = {}\n\
             # For `stent balloon`. It doesn't go with `hugepages` or a vhost-user adapter.\n\
             balloon = true\n",
            plan.vbs
        ),
        Os::Linux => String::new(),
    };
    format!(
        "# A count, or \"sockets=2,cores=3,threads=1\".\n\
         cpus = 1\n\
         memory = \"1G\"\n\
         {hyperv}{extras}"
    )
}

fn firmware(plan: &Plan) -> String {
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

fn clock(plan: &Plan) -> String {
    let rtc = match (plan.os, plan.keeps_utc) {
        (Os::Linux, _) => return String::new(),
        (Os::Windows, true) => {
            "# Setup tells Windows that the clock is in UTC, so its time zone need not be the host's.\n\
             # A Windows that was installed otherwise expects \"local\".\n\
             rtc = \"utc\"\n"
        }
        (Os::Windows, false) => {
            "# Windows expects its own time zone, and this is the host's. \"utc\" suits any zone, after:\n\
             # reg add HKLM\\SYSTEM\\CurrentControlSet\\Control\\TimeZoneInformation /v RealTimeIsUniversal /t REG_DWORD /d 1 /f\n\
             rtc = \"local\"\n"
        }
    };
    format!(
        "{rtc}# As libvirt and Proxmox have it for Windows, whose own timers cost fewer exits.\nhpet = false\n"
    )
}

fn consoles(os: Os) -> String {
    let screen = "# The screen is on the socket vnc.sock. For a viewer that needs a port on loopback:\n\
                  # vnc = \":1\"\n";
    match os {
        Os::Windows => format!(
            "# The firmware's messages.\n\
             serial = \"{SERIAL_LOG}\"\n\
             {screen}"
        ),
        Os::Linux => format!(
            "# The serial console: \"stdio\", \"none\" or a file.\nserial = \"stdio\"\n{screen}"
        ),
    }
}

fn lifecycle(os: Os) -> String {
    let (package, timeout) = match os {
        // Windows installs its updates while it shuts down.
        Os::Windows => ("virtio-win's guest agent", "15min"),
        Os::Linux => ("qemu-guest-agent", "2min"),
    };
    format!(
        "# For frozen backups, addresses and shutdown, once the guest has {package}.\n\
         agent = true\n\
         # How long the guest gets to shut down before the power is cut.\n\
         stop-timeout = \"{timeout}\"\n"
    )
}

fn disk(plan: &Plan) -> String {
    let bus = match plan.disk_on_sata {
        true => {
            "# Windows drives SATA by itself, but virtio-scsi is faster. To move, add a small second\n\
             # disk with bus = \"scsi\", install vioscsi for it, shut down, and set \"scsi\" here.\n\
             bus = \"sata\""
        }
        false => "# virtio-scsi, the fast one. The other is \"sata\".\nbus = \"scsi\"",
    };
    format!("[[disk]]\npath = \"\"\n{}{bus}\n", plan.disk_keys)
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
    if card.uses_tap() {
        return fill_settings(&format!("[[net]]\n{mac}"), &values);
    }
    let forwards = Vec::from_iter(card.forwards.iter().map(ToString::to_string));
    values.push(("net.0.forward".into(), forwards.join(",")));
    let mut table = fill_settings(&format!("[[net]]\n{mac}forward = []\n"), &values)?;
    if card.disabled {
        table = table.lines().map(|line| format!("# {line}\n")).collect();
    }
    Ok(format!(
        "# User networking, through passt. A forward is HOST_PORT:GUEST_PORT, on loopback.\n\
         # To join a network instead, replace `forward` with bridge = \"br0\" or tap = \"tap0\".\n\
         {table}"
    ))
}
