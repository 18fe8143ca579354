//! Whether an adopted disk can boot.

use stent_block::Image;

use super::{Os, Report};
use crate::Error;
use crate::new_vm::partitions::{Layout, layout};

#[derive(Clone, Copy)]
pub(super) enum Holds {
    Nothing,
    Partitions,
    BootableSystem,
}

/// Refuses a disk that can't boot, unless there is an installer to mend or replace its system.
pub(super) fn check_boots(
    image: &Image,
    sector_size: u64,
    os: Os,
    has_installer: bool,
    report: &mut Report,
) -> Result<Holds, Error> {
    let convert = match os {
        Os::Windows => {
            "run `mbr2gpt /convert /allowFullOS` in Windows on its old host, and copy the disk again"
        }
        Os::Linux => "give it an EFI system partition, and install grub-efi on its old host",
    };
    let bios_only = "boots only by BIOS, and stent has only UEFI";
    let layout = layout(image, sector_size)?;
    let may_boot = matches!(layout, Layout::Hybrid | Layout::MbrWithFat);
    let problem = match layout {
        Layout::Uefi => return Ok(Holds::BootableSystem),
        Layout::Hybrid if os == Os::Linux => return Ok(Holds::BootableSystem),
        Layout::None if has_installer => return Ok(Holds::Nothing),
        Layout::Hybrid => String::from(
            "has a hybrid MBR, which Windows reads in place of the GPT; if it doesn't boot, write \
             a protective MBR with gdisk (x, n, w)",
        ),
        Layout::MbrWithFat => format!(
            "has an MBR and no EFI system partition, so unless its FAT partition holds a UEFI \
             loader it {bios_only}; if it doesn't boot, {convert}"
        ),
        Layout::Mbr => format!("{bios_only}: it has an MBR and no EFI system partition; {convert}"),
        Layout::GptForBios | Layout::GptWithoutEsp => format!(
            "{bios_only}: its GPT has no EFI system partition; if it holds only data, give \
             `--disk` the system disk, and otherwise {}",
            match os {
                Os::Windows => "add that partition and fill it with `bcdboot`",
                Os::Linux => convert,
            }
        ),
        Layout::Truncated => String::from("is shorter than its GPT says; copy it again, whole"),
        Layout::DamagedGpt => {
            String::from("has lost both copies of its GPT; copy it again, or mend it with gdisk")
        }
        Layout::None => String::from(
            "has no partition table, so it can't boot; give `--disk` a whole disk, not one \
             partition, or add `--iso` to install on it",
        ),
    };
    let message = format!("{} {problem}", image.path().display());
    if !may_boot && !has_installer {
        return Err(Error::config(message));
    }
    report.warn(message);
    Ok(match may_boot {
        true => Holds::BootableSystem,
        false => Holds::Partitions,
    })
}
