//! What the disk that boots says of a guest whose definition leaves things out.

use stent_block::Image;
use stent_import::Firmware;

use crate::Error;
use crate::create::Os;
use crate::new_vm::fat::Fat;
use crate::new_vm::partitions::{self, Layout};

const DESCRIPTION: &str = "Imported system";

#[derive(Default)]
pub(super) struct SystemDisk {
    pub os: Option<Os>,
    pub firmware: Option<Firmware>,
    /// An `EFI_LOAD_OPTION` for its loader.
    pub boot_entry: Option<Vec<u8>>,
}

pub(super) fn examine(image: &Image) -> Result<SystemDisk, Error> {
    let sector_size = partitions::sector_size(image)?;
    let mut boot_entry = None;
    if let Some(partition) = partitions::system_partition(image, sector_size)?
        && partition.first_sector < image.size() / sector_size
        && let Some(fat) = Fat::open(image, partition.first_sector * sector_size)?
    {
        boot_entry = fat
            .loader()?
            .map(|it| partition.load_option(DESCRIPTION, &it));
    }
    Ok(SystemDisk {
        os: partitions::owner(image, sector_size)?,
        firmware: match partitions::layout(image, sector_size)? {
            Layout::Uefi | Layout::Hybrid => Some(Firmware::Uefi),
            layout => layout.needs_bios().then_some(Firmware::Bios),
        },
        boot_entry,
    })
}
