//! Finding UEFI's loaders in a FAT file system (Microsoft's "FAT: General Overview of On-Disk
//! Format"). Their names are short ones.

use stent_block::Image;

use super::bytes::{self, number};
use crate::Error;

const ENTRY_SIZE: usize = 32;
const NAME_SIZE: usize = 11;
const ATTRIBUTES: usize = 11;
/// A part of a long name has this too.
const IS_LABEL: u8 = 0x08;
const FIRST_CLUSTER: u64 = 2;
/// The count of clusters alone tells the three kinds apart.
const FAT12_CLUSTERS: u64 = 4085;
/// Far more than a real directory takes.
const DIRECTORY_LIMIT: usize = 256 << 10;
const MAX_VENDORS: usize = 16;
/// A shim comes first, as only it starts under Secure Boot.
const VENDORS_LOADERS: [&str; 3] = ["SHIMX64", "SHIM", "GRUBX64"];

pub(crate) struct Fat<'a> {
    image: &'a Image,
    table: u64,
    entry_bits: u64,
    clusters: u64,
    cluster_size: u64,
    data: u64,
    root: Vec<u8>,
}

impl<'a> Fat<'a> {
    /// The file system that starts at `start`, if one does.
    pub fn open(image: &'a Image, start: u64) -> Result<Option<Self>, Error> {
        let boot = bytes::read(image, start, 512)?;
        let field = |offset, width| number(&boot, offset, width);
        let either = |short, long| {
            Some(field(short, 2))
                .filter(|&it| it != 0)
                .unwrap_or(field(long, 4))
        };
        let (sector, per_cluster) = (field(11, 2), field(13, 1));
        if ![512, 1024, 2048, 4096].contains(&sector) || !per_cluster.is_power_of_two() {
            return Ok(None);
        }
        let table = field(14, 2) * sector;
        let root = table + field(16, 1) * either(22, 36) * sector;
        let root_size = field(17, 2) * ENTRY_SIZE as u64;
        let data = root + root_size.next_multiple_of(sector);
        let cluster_size = sector * per_cluster;
        let clusters = (either(19, 32) * sector).saturating_sub(data) / cluster_size;
        let mut this = Self {
            image,
            table: start + table,
            entry_bits: match root_size {
                0 => 32,
                _ if clusters < FAT12_CLUSTERS => 12,
                _ => 16,
            },
            clusters,
            cluster_size,
            data: start + data,
            root: Vec::new(),
        };
        this.root = match root_size {
            0 => this.directory(field(44, 4))?,
            _ => bytes::read(image, start + root, root_size as usize)?,
        };
        Ok(Some(this))
    }

    /// Whether it has what x64 firmware starts when no variable names a loader.
    pub fn has_x64_loader(&self) -> Result<bool, Error> {
        Ok(self.list(&["EFI", "BOOT"])?.contains(&"BOOTX64 EFI".into()))
    }

    /// The path of the likeliest loader, such as `\EFI\DEBIAN\SHIMX64.EFI`.
    pub fn loader(&self) -> Result<Option<String>, Error> {
        let vendors = self.list(&["EFI"])?.into_iter().take(MAX_VENDORS);
        let vendors = vendors.map(|it| it.trim_end().to_owned());
        let vendors = Vec::from_iter(vendors.filter(|it| !it.starts_with('.') && it.is_ascii()));
        let own = VENDORS_LOADERS
            .iter()
            .flat_map(|&name| vendors.iter().map(move |it| (vec!["EFI", it], name)));
        let places = [(vec!["EFI", "BOOT"], "BOOTX64")].into_iter().chain(own);
        for (directory, name) in places.chain([(vec!["EFI", "MICROS~1", "BOOT"], "BOOTMGFW")]) {
            if self.list(&directory)?.contains(&format!("{name:8}EFI")) {
                // Windows finds its files by the long name.
                let directory = directory.join("\\").replace("MICROS~1", "Microsoft");
                return Ok(Some(format!("\\{directory}\\{name}.EFI")));
            }
        }
        Ok(None)
    }

    /// The names in the directory at `path`, each as eight and three padded capitals.
    fn list(&self, path: &[&str]) -> Result<Vec<String>, Error> {
        let mut directory = self.root.clone();
        for name in path {
            let found = entries(&directory).find(|entry| name_of(entry).trim_end() == *name);
            let high = |entry| {
                if self.entry_bits == 32 {
                    number(entry, 20, 2)
                } else {
                    0
                }
            };
            let cluster = found.map(|entry| high(entry) << 16 | number(entry, 26, 2));
            directory = self.directory(cluster.unwrap_or(0))?;
        }
        Ok(entries(&directory).map(name_of).collect())
    }

    fn directory(&self, mut cluster: u64) -> Result<Vec<u8>, Error> {
        let mut contents = Vec::new();
        while (FIRST_CLUSTER..FIRST_CLUSTER + self.clusters).contains(&cluster)
            && contents.len() < DIRECTORY_LIMIT
        {
            let start = self.data + (cluster - FIRST_CLUSTER) * self.cluster_size;
            contents.extend(bytes::read(self.image, start, self.cluster_size as usize)?);
            let bit = cluster * self.entry_bits;
            let entry = bytes::read(self.image, self.table + bit / 8, 4)?;
            // FAT32's top four bits are reserved.
            cluster = number(&entry, 0, 4) >> (bit % 8) & ((1 << self.entry_bits.min(28)) - 1);
        }
        Ok(contents)
    }
}

fn entries(directory: &[u8]) -> impl Iterator<Item = &[u8]> {
    let all = directory.chunks_exact(ENTRY_SIZE);
    (all.take_while(|entry| entry[0] != 0)).filter(|entry| entry[ATTRIBUTES] & IS_LABEL == 0)
}

fn name_of(entry: &[u8]) -> String {
    String::from_utf8_lossy(&entry[..NAME_SIZE]).to_ascii_uppercase()
}
