//! What the disk that boots says of a guest whose definition leaves things out.

use stent_block::Image;
use stent_import::Firmware;

use crate::Error;
use crate::create::Os;
use crate::new_vm::fat::Fat;
use crate::new_vm::partitions::{self, Layout, SystemPartition};

// UEFI 2.10, sections 3.1.3 and 10.3.
const ACTIVE: u32 = 1;
const MEDIA: u8 = 4;
const HARD_DRIVE: u8 = 1;
const FILE_PATH: u8 = 4;
const GPT_WITH_GUID: [u8; 2] = [2, 2];
const END: [u8; 4] = [0x7F, 0xFF, 4, 0];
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
        boot_entry = fat.loader()?.map(|it| load_option(&partition, &it));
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

fn load_option(partition: &SystemPartition, loader: &str) -> Vec<u8> {
    let utf16 =
        |text: &str| Vec::from_iter(text.encode_utf16().chain([0]).flat_map(u16::to_le_bytes));
    let node = |kind: u8, body: &[u8]| {
        let length = (END.len() + body.len()) as u16;
        [&[MEDIA, kind], &length.to_le_bytes(), body].concat()
    };
    let drive = [
        &partition.number.to_le_bytes()[..],
        &partition.first_sector.to_le_bytes(),
        &partition.sectors.to_le_bytes(),
        &partition.guid,
        &GPT_WITH_GUID,
    ];
    let path = [
        node(HARD_DRIVE, &drive.concat()),
        node(FILE_PATH, &utf16(loader)),
        END.into(),
    ]
    .concat();
    let length = (path.len() as u16).to_le_bytes();
    [
        &ACTIVE.to_le_bytes()[..],
        &length,
        &utf16(DESCRIPTION),
        &path,
    ]
    .concat()
}
