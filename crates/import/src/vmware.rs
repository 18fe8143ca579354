//! VMware's settings for a whole VM, which a `.vmx` and an OVF both hold.

use uuid::Uuid;

use crate::keys::{Keys, Remedies};
use crate::remedy::{
    FLOPPY, HOT_ADD, LIMITS, MEMORY_ENCRYPTION, PASSTHROUGH, PINNING, SCREEN, SERIAL_PORT,
    SHARED_FOLDER, SMBIOS,
};
use crate::{Boot, Definition, Firmware, Guest, Refusal, remedy, value};

/// From this virtual hardware on, SMBIOS is 2.7, and so says which way round a UUID is.
const ORDERED_UUIDS: u32 = 13;

const GUEST_INFO: &str = "nothing hands it to the guest; set that up in the guest itself";

const REMEDIES: &Remedies = &[
    (
        "vcpu.hotadd mem.hotadd cpuhotaddenabled memoryhotaddenabled",
        Some(HOT_ADD),
    ),
    ("pcipassthru*.present", Some(PASSTHROUGH)),
    ("floppy*.present", Some(FLOPPY)),
    ("serial*.present", Some(SERIAL_PORT)),
    ("sound.present mks.enable3d usb.autoconnect.*", Some(SCREEN)),
    ("sharedfolder*.present", Some(SHARED_FOLDER)),
    ("numa.nodeaffinity", Some(PINNING)),
    ("sched.*.max sched.*.throughputcap", Some(LIMITS)),
    ("smbios.reflecthost hw.model board-id", Some(SMBIOS)),
    ("sevenabled sev.enable", Some(MEMORY_ENCRYPTION)),
    (
        "guestinfo.detailed.* guestinfo.vmtools.* guestinfo.appinfo",
        None,
    ),
    ("guestinfo.*", Some(GUEST_INFO)),
    // VMware's own bookkeeping, its tools, and devices that any PC has.
    (
        ".encoding annotation answer.* applianceview.* bios.* bootoptions.* checkpoint.* chipset.* \
         cleanshutdown config.* cpuhotremoveenabled cpuid.* ctkenabled disk.* ehci* encryption.* \
         evccompatibilitymode extendedconfigfile featmask.* filesearchpath flags.* floppy* ft.* \
         guestcpuid.* guestos.* guestosaltname gui.* hgfs.* hostcpuid.* hpet0.* ide* isolation.* \
         keyboardandmouseprofile log.* managedvm.* memallowautoscaledown migrate.* mks.* monitor.* \
         monitor_control.* motherboardlayout msg.* numa.* nvme* nvram pcibridge* pcipassthru* \
         poweropinfo.* powertype.* proxyapps.* remotedisplay.* replay.* sata* sched.* scsi* serial* \
         sgxinfo.flcmode sharedfolder* simultaneousthreads snapshot.* softpoweroff sound.* svga.* \
         tools* unity.* usb* usercpuid.* uuid.* vc.uuid virtualhw.* viv.* vm.createdate \
         vm.lastpowerrequesttimestamp vmci0.* vmotion.* vmware.tools.* vmxstats.* vtpm.* workingdir",
        None,
    ),
];

/// Takes what `keys` say of the whole VM, and lists the rest. `version` is the virtual hardware's.
pub fn read(
    mut keys: Keys,
    version: Option<u32>,
    definition: &mut Definition,
) -> Result<(), Refusal> {
    if keys.take("checkpoint.vmstate").is_some() {
        return Err(Refusal::new(remedy::SUSPENDED));
    }
    if let Some(firmware) = keys.take("firmware") {
        definition.firmware = Some(match firmware.trim().to_ascii_lowercase().as_str() {
            "efi" => Firmware::Uefi,
            "bios" => Firmware::Bios,
            _ => return Err(value::bad("`firmware`", &firmware, "`efi` or `bios`")),
        });
    }
    for name in [
        "uefi.secureboot.enabled",
        "bootoptions.efisecurebootenabled",
    ] {
        definition.secure_boot |= keys.is_on(name)?;
    }
    for name in [
        "vhv.enable",
        "nestedhvenabled",
        "windows.vbs.enabled",
        "flags.vbsenabled",
    ] {
        definition.nested |= keys.is_on(name)?;
    }
    read_identity(&mut keys, version, definition)?;
    if let Some(order) = keys.take("bios.bootorder") {
        definition.boot = order.split(',').filter_map(boot_entry).collect();
    }
    if keys.switch("cleanshutdown")? == Some(false) {
        definition.omit(
            "a clean shutdown, as the VM was running or had lost its power",
            "unless the guest may recover as from a power cut, shut it down and copy it again",
        );
    }
    if keys
        .take("sched.cpu.affinity")
        .is_some_and(|it| it != "all")
    {
        definition.omit("`sched.cpu.affinity`", PINNING);
    }
    keys.omit_rest("", REMEDIES, definition);
    Ok(())
}

fn read_identity(
    keys: &mut Keys,
    version: Option<u32>,
    definition: &mut Definition,
) -> Result<(), Refusal> {
    let written = keys.parse("uuid.bios", value::uuid)?;
    if let Some(written) = written.or(keys.parse("uuid", value::uuid)?).flatten() {
        // Those bytes go into SMBIOS as they are. Windows always takes the first three fields for
        // little-endian, and Linux only if the table's version says so.
        let is_old = version.is_some_and(|it| it < ORDERED_UUIDS);
        definition.uuid = Some(match is_old && definition.guest == Guest::Linux {
            true => written,
            false => Uuid::from_bytes_le(written.into_bytes()),
        });
        let pairs = written.as_bytes().map(|byte| format!("{byte:02x}"));
        let halves = [&pairs[..8], &pairs[8..]].map(|half| half.join(" "));
        definition.serial = Some(format!("VMware-{}", halves.join("-")));
    }
    if let Some(serial) = keys.take("serialnumber") {
        definition.serial = Some(serial);
    }
    let low = keys.parse("vm.genid", value::number::<i64>)?;
    if let (Some(low), Some(high)) = (low, keys.parse("vm.genidx", value::number::<i64>)?) {
        let id = u128::from(high.cast_unsigned()) << 64 | u128::from(low.cast_unsigned());
        definition.generation_id = Some(Uuid::from_bytes_le(id.to_le_bytes()));
    }
    Ok(())
}

/// A card has its number here, which the caller turns into its position.
pub fn boot_entry(name: &str) -> Option<Boot> {
    match name.trim().to_ascii_lowercase().as_str() {
        "hdd" | "disk" => Some(Boot::Disk(None)),
        "cdrom" | "cd" => Some(Boot::Cdrom(None)),
        name if name.starts_with("ethernet") || name == "net" => {
            let number = value::numbered(name, "ethernet");
            Some(Boot::Net(number.map(|it| it as usize)))
        }
        _ => None,
    }
}
