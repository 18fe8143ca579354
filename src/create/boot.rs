//! Which firmware the VM gets, and whether its disk and its installer boot by that.

use super::adopt::Adopted;
use super::installer::Installer;
use super::{Firmware, Os, Report, Request};
use crate::Error;
use crate::new_vm::partitions::Layout;

const TRY_BIOS: &str = "use `--firmware bios`, without `--vbs` or `--uefi-vars-template`";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Holds {
    Nothing,
    Partitions,
    BootableSystem,
}

/// UEFI, unless the request or the media need a BIOS.
pub(super) fn choose(
    request: &Request,
    disk: Option<&Adopted>,
    installer: Option<&Installer>,
    report: &mut Report,
) -> Result<Firmware, Error> {
    let needs_uefi = request.vbs || request.uefi_vars_template.is_some();
    if needs_uefi && request.firmware == Some(Firmware::Bios) {
        return Err(Error::config(
            "`--vbs` and `--uefi-vars-template` need UEFI; remove them, or `--firmware bios`",
        ));
    }
    let chosen = request.firmware.or(needs_uefi.then_some(Firmware::Uefi));
    // An installer without answers is there to mend the disk's system, and one with them to replace it.
    let is_kept = installer.is_none_or(|it| it.by_bios && request.unattend.is_none());
    let of_disk = disk.filter(|it| is_kept && it.layout.needs_bios());
    let of_installer = installer.filter(|it| !it.by_uefi);
    let reason = (of_disk.map(|it| &it.path)).or(of_installer.map(|it| &it.path));
    let firmware = match (chosen, reason) {
        (Some(firmware), _) => firmware,
        (None, None) => Firmware::Uefi,
        (None, Some(path)) => {
            report.note(format!(
                "{} boots only by BIOS, so the VM has one, and no Secure Boot",
                path.display()
            ));
            Firmware::Bios
        }
    };
    let (path, complaint) = match (installer, firmware) {
        (Some(it), Firmware::Uefi) if !it.by_uefi => (
            &it.path,
            format!("boots only by BIOS; get the 64-bit UEFI installer, or {TRY_BIOS}"),
        ),
        (Some(it), Firmware::Bios) if !it.by_bios => (
            &it.path,
            "boots only by UEFI; remove `--firmware bios`".into(),
        ),
        _ => return Ok(firmware),
    };
    Err(Error::config(format_args!(
        "{} {complaint}",
        path.display()
    )))
}

/// Refuses a disk that can't boot, unless there is an installer to mend or replace its system.
pub(super) fn check_disk(
    disk: &Adopted,
    request: &Request,
    firmware: Firmware,
    report: &mut Report,
) -> Result<Holds, Error> {
    let has_installer = request.iso.is_some();
    let is_linux = request.os == Os::Linux;
    let is_bios = firmware == Firmware::Bios;
    let convert = match request.os {
        Os::Windows => {
            "run `mbr2gpt /convert /allowFullOS` in Windows on its old host, and copy the disk again"
        }
        Os::Linux => "give it an EFI system partition, and install grub-efi on its old host",
    };
    let problem = match disk.layout {
        _ if is_bios && disk.is_4kn => String::from(
            "has 4096-byte sectors, which a BIOS can't boot from; give `--disk` the system disk first",
        ),
        Layout::None if has_installer => return Ok(Holds::Nothing),
        Layout::None => String::from(
            "has no partition table, so it can't boot; give `--disk` a whole disk, not one \
             partition, or add `--iso` to install on it",
        ),
        Layout::Truncated => String::from("is shorter than its GPT says; copy it again, whole"),
        Layout::DamagedGpt => {
            String::from("has lost both copies of its GPT; copy it again, or mend it with gdisk")
        }
        Layout::Mbr | Layout::GptForBios | Layout::Hybrid if is_bios => {
            return Ok(Holds::BootableSystem);
        }
        // Cloud images boot both ways. Windows' protective MBR has code that can't start it.
        _ if is_bios && is_linux && disk.has_boot_code => return Ok(Holds::BootableSystem),
        Layout::Uefi if is_bios => String::from("boots only by UEFI; remove `--firmware bios`"),
        Layout::Uefi => return Ok(Holds::BootableSystem),
        Layout::Hybrid if is_linux => return Ok(Holds::BootableSystem),
        Layout::Hybrid => {
            report.warn(format!(
                "{} has a hybrid MBR, which Windows reads in place of the GPT; if it doesn't boot, \
                 write a protective MBR with gdisk (x, n, w)",
                disk.path.display()
            ));
            return Ok(Holds::BootableSystem);
        }
        Layout::Mbr => format!(
            "boots only by BIOS: it has an MBR and no EFI system partition; {TRY_BIOS}, or {convert}"
        ),
        Layout::GptForBios => format!(
            "boots only by BIOS: its GPT has no EFI system partition; {TRY_BIOS}, or {convert}"
        ),
        Layout::GptWithoutEsp => format!(
            "can't boot: its GPT has no EFI system partition; if it holds only data, give `--disk` \
             the system disk first, and otherwise {}",
            match request.os {
                Os::Windows => "add that partition and fill it with `bcdboot`",
                Os::Linux if disk.has_boot_code => TRY_BIOS,
                Os::Linux => convert,
            }
        ),
    };
    let message = format!("{} {problem}", disk.path.display());
    if !has_installer {
        return Err(Error::config(message));
    }
    report.warn(message);
    Ok(Holds::Partitions)
}
