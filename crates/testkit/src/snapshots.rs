//! Writes the snapshots of Hyper-V and VMware, most of which `qemu-img` can't make. It must be
//! installed all the same.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Command;

use crate::output;

const SECTOR: u64 = 512;
const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;

/// Bytes of the disk, and the byte that they are filled with. Later ones win.
pub type Change = (Range<u64>, u8);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Snapshot {
    Vhdx,
    Vhdx4kn,
    Vhd,
    HostedVmdk,
    SplitVmdk,
    VmfsSparse,
    SeSparse,
}

impl Snapshot {
    pub const ALL: [Self; 7] = [
        Self::Vhdx,
        Self::Vhdx4kn,
        Self::Vhd,
        Self::HostedVmdk,
        Self::SplitVmdk,
        Self::VmfsSparse,
        Self::SeSparse,
    ];

    pub fn extension(self) -> &'static str {
        match self {
            Self::Vhdx | Self::Vhdx4kn => "vhdx",
            Self::Vhd => "vhd",
            _ => "vmdk",
        }
    }

    /// Changes must be multiples of this.
    pub fn unit(self) -> u64 {
        match self {
            Self::Vhdx4kn | Self::SeSparse => 4 * KIB,
            _ => SECTOR,
        }
    }

    /// Makes `path` a snapshot of `parent`, which it calls `hint`.
    pub fn write(self, path: &Path, parent: &Path, hint: &str, size: u64, changes: &[Change]) {
        let mut units = Units::new();
        for (range, fill) in changes {
            units
                .extend((range.start / self.unit()..range.end / self.unit()).map(|it| (it, *fill)));
        }
        match self {
            Self::Vhdx | Self::Vhdx4kn => vhdx(path, parent, hint, size, self.unit(), &units),
            Self::Vhd => vhd(path, parent, hint, size, &units),
            Self::HostedVmdk => hosted(path, hint, size, "monolithicSparse", changes),
            Self::SplitVmdk => hosted(path, hint, size, "twoGbMaxExtentSparse", changes),
            Self::VmfsSparse => {
                vmfs_sparse(
                    &esxi(path, parent, hint, size, "vmfsSparse", "delta"),
                    size,
                    &units,
                );
            }
            Self::SeSparse => {
                se_sparse(
                    &esxi(path, parent, hint, size, "seSparse", "sesparse"),
                    size,
                    &units,
                );
            }
        }
    }
}

/// What each changed unit is filled with, by its number.
type Units = BTreeMap<u64, u8>;

struct Output(File);

impl Output {
    fn by_qemu(path: &Path, format: &str, options: &str, size: u64) -> Self {
        let mut create = Command::new("qemu-img");
        create.args(["create", "-f", format, "-o", options]);
        output(create.arg(path).arg(size.to_string()));
        Self(File::options().read(true).write(true).open(path).unwrap())
    }

    fn put(&self, offset: u64, bytes: &[u8]) {
        self.0.write_all_at(bytes, offset).unwrap();
    }

    fn put_words(&self, offset: u64, words: &[u64]) {
        self.put(
            offset,
            &Vec::from_iter(words.iter().flat_map(|it| it.to_le_bytes())),
        );
    }

    fn set_bits(&self, offset: u64, bits: u8) {
        self.put(offset, &[get::<1>(&self.0, offset)[0] | bits]);
    }

    /// Returns where `length` new bytes start.
    fn append(&self, length: u64, alignment: u64) -> u64 {
        let start = self.0.metadata().unwrap().len().next_multiple_of(alignment);
        self.0.set_len(start + length).unwrap();
        start
    }
}

fn get<const N: usize>(file: &File, offset: u64) -> [u8; N] {
    let mut bytes = [0; N];
    file.read_exact_at(&mut bytes, offset).unwrap();
    bytes
}

/// The numbers of the groups of `length` units that have any.
fn groups(units: &Units, length: u64) -> BTreeSet<u64> {
    units.keys().map(|unit| unit / length).collect()
}

fn utf16(text: &str) -> Vec<u8> {
    text.encode_utf16().flat_map(u16::to_le_bytes).collect()
}

fn vhdx(path: &Path, parent: &Path, hint: &str, size: u64, sector: u64, units: &Units) {
    // Where `qemu-img` puts them.
    const BAT: u64 = 2 * MIB;
    const METADATA: u64 = 3 * MIB;
    const VALUES: u64 = METADATA + 64 * KIB;
    const BLOCK: u64 = 2 * MIB;
    let file = Output::by_qemu(path, "vhdx", "block_size=2M,block_state_zero=off", size);
    file.put(VALUES + 4, &[2]);
    file.put_words(VALUES + 32, &[sector << 32 | sector]);
    let locator = vhdx_locator(parent, hint);
    file.put(METADATA + 10, &[6]);
    let item = [0x454d_b30b_a8d3_5f2d, 0x0cab_3448_d8d3_f7ab];
    file.put_words(METADATA + 6 * 32, &item);
    file.put_words(
        METADATA + 6 * 32 + 16,
        &[(locator.len() as u64) << 32 | (68 * KIB), 4],
    );
    file.put(METADATA + 68 * KIB, &locator);

    let (per_block, per_chunk) = (BLOCK / sector, (sector << 23) / BLOCK);
    // `qemu-img` may have marked blocks as zeros.
    file.put(BAT, &vec![0; MIB as usize]);
    let mut bitmaps = BTreeMap::new();
    for block in groups(units, per_block) {
        let (chunk, held) = (
            block / per_chunk,
            units.range(block * per_block..(block + 1) * per_block),
        );
        let is_whole = held.clone().count() as u64 == per_block;
        if is_whole && held.clone().all(|it| *it.1 == 0) {
            file.put_words(BAT + 8 * (block + chunk), &[2]);
            continue;
        }
        let start = file.append(BLOCK, MIB);
        file.put_words(
            BAT + 8 * (block + chunk),
            &[start | if is_whole { 6 } else { 7 }],
        );
        let bitmap = *bitmaps
            .entry(chunk)
            .or_insert_with(|| file.append(MIB, MIB));
        file.put_words(BAT + 8 * ((chunk + 1) * per_chunk + chunk), &[bitmap | 6]);
        for (unit, &fill) in held {
            file.put(
                start + unit % per_block * sector,
                &vec![fill; sector as usize],
            );
            if !is_whole {
                file.set_bits(bitmap + unit % (1 << 23) / 8, 1 << (unit % 8));
            }
        }
    }
}

fn vhdx_locator(parent: &Path, hint: &str) -> Vec<u8> {
    let parent = File::open(parent).unwrap();
    let headers = [64 * KIB, 128 * KIB].into_iter();
    let current = headers.max_by_key(|at| u64::from_le_bytes(get(&parent, at + 8)));
    let id: [u8; 16] = get(&parent, current.unwrap() + 32);
    let hex =
        |places: &[usize]| String::from_iter(places.iter().map(|&at| format!("{:02x}", id[at])));
    let fields = [
        &[3, 2, 1, 0][..],
        &[5, 4],
        &[7, 6],
        &[8, 9],
        &[10, 11, 12, 13, 14, 15],
    ];
    let link = format!("{{{}}}", fields.map(hex).join("-"));
    let pairs = [("parent_linkage", &*link), ("absolute_win32_path", hint)];

    let kind = [0x4a81_d19e_b04a_efb7_u64, 0x1359_44e9_b825_89b7];
    let mut locator = [kind.map(u64::to_le_bytes).as_flattened(), &[0, 0, 2, 0]].concat();
    let (mut texts, start) = (Vec::new(), locator.len() + 12 * pairs.len());
    for (key, value) in pairs {
        let both = [key, value].map(utf16);
        for text in &both {
            locator.extend(((start + texts.len()) as u32).to_le_bytes());
            texts.extend(text);
        }
        locator.extend(both.iter().flat_map(|it| (it.len() as u16).to_le_bytes()));
    }
    [locator, texts].concat()
}

fn vhd(path: &Path, parent: &Path, hint: &str, size: u64, units: &Units) {
    const BAT: u64 = 3 * SECTOR;
    const PER_BLOCK: u64 = 2 * MIB / SECTOR;
    let seal = |bytes: &mut [u8], at: usize| {
        bytes[at..at + 4].fill(0);
        let sum: u32 = bytes.iter().map(|&byte| u32::from(byte)).sum();
        bytes[at..at + 4].copy_from_slice(&(!sum).to_be_bytes());
    };
    let file = Output::by_qemu(path, "vpc", "force_size=on", size);
    let (mut footer, mut header) = (get::<512>(&file.0, 0), get::<1024>(&file.0, SECTOR));
    let parent = File::open(parent).unwrap();
    let parent_footer = parent.metadata().unwrap().len() - SECTOR;
    header[40..56].copy_from_slice(&get::<16>(&parent, parent_footer + 68));
    let name = Vec::from_iter(hint.encode_utf16().flat_map(u16::to_be_bytes));
    header[64..][..name.len()].copy_from_slice(&name);
    let place = file.append(SECTOR, SECTOR);
    file.put(place, &utf16(hint));
    let locator = [
        u32::from_be_bytes(*b"W2ku"),
        512,
        name.len() as u32,
        0,
        0,
        place as u32,
    ];
    header[576..600].copy_from_slice(locator.map(u32::to_be_bytes).as_flattened());
    seal(&mut header, 36);
    file.put(SECTOR, &header);

    for block in groups(units, PER_BLOCK) {
        let bitmap = file.append((1 + PER_BLOCK) * SECTOR, SECTOR);
        file.put(BAT + 4 * block, &((bitmap / SECTOR) as u32).to_be_bytes());
        for (unit, &fill) in units.range(block * PER_BLOCK..(block + 1) * PER_BLOCK) {
            file.put(bitmap + (1 + unit % PER_BLOCK) * SECTOR, &[fill; 512]);
            file.set_bits(bitmap + unit % PER_BLOCK / 8, 0x80 >> (unit % 8));
        }
    }
    footer[63] = 4;
    seal(&mut footer, 64);
    file.put(0, &footer);
    file.put(file.append(SECTOR, SECTOR), &footer);
}

/// `qemu-img` must find the parent by the hint.
fn hosted(path: &Path, hint: &str, size: u64, kind: &str, changes: &[Change]) {
    let options = format!("subformat={kind},zeroed_grain=on,backing_file={hint},backing_fmt=vmdk");
    Output::by_qemu(path, "vmdk", &options, size);
    let mut write = Command::new("qemu-io");
    write.args(["-t", "unsafe", "-c", "flush"]);
    for (Range { start, end }, fill) in changes {
        let what = match fill {
            0 => "-z".into(),
            fill => format!("-P {fill}"),
        };
        write.args(["-c", &format!("write {what} {start} {}", end - start)]);
    }
    output(write.arg(path));
}

/// Writes the descriptor, and returns its empty extent.
fn esxi(path: &Path, parent: &Path, hint: &str, size: u64, kind: &str, suffix: &str) -> Output {
    let parent = fs::read(parent).unwrap();
    let parent = String::from_utf8_lossy(&parent[..parent.len().min(4096)]);
    let link = parent.lines().find_map(|line| line.strip_prefix("CID="));
    let link = u32::from_str_radix(link.unwrap(), 16).unwrap();
    let extent = format!("{}-{suffix}.vmdk", path.file_stem().unwrap().display());
    let text = format!(
        "# Disk DescriptorFile\nversion=1\nencoding=\"UTF-8\"\nCID={:08x}\nparentCID={link:08x}\n\
         createType=\"{kind}\"\nparentFileNameHint=\"{hint}\"\nRW {} {} \"{extent}\"\n",
        link ^ 0x10,
        size / SECTOR,
        kind.to_uppercase()
    );
    fs::write(path, text).unwrap();
    Output(File::create(path.with_file_name(extent)).unwrap())
}

fn vmfs_sparse(file: &Output, size: u64, units: &Units) {
    const DIRECTORY: u64 = 4;
    const PER_TABLE: u64 = 4096;
    let sector = |offset: u64| ((offset / SECTOR) as u32).to_le_bytes();
    let tables = size.div_ceil(PER_TABLE * SECTOR);
    let header = [1, 3, size / SECTOR, 1, DIRECTORY, tables].map(|it| (it as u32).to_le_bytes());
    file.put(0, &[b"COWD", header.as_flattened()].concat());
    file.append(4 * tables.next_multiple_of(128), DIRECTORY * SECTOR);
    for table in groups(units, PER_TABLE) {
        let start = file.append(4 * PER_TABLE, SECTOR);
        file.put(DIRECTORY * SECTOR + 4 * table, &sector(start));
        for (unit, &fill) in units.range(table * PER_TABLE..(table + 1) * PER_TABLE) {
            let grain = file.append(SECTOR, SECTOR);
            file.put(grain, &[fill; 512]);
            file.put(start + 4 * (unit % PER_TABLE), &sector(grain));
        }
    }
}

fn se_sparse(file: &Output, size: u64, units: &Units) {
    const DIRECTORY: u64 = 4;
    const PER_TABLE: u64 = 4096;
    const GRAIN: u64 = 4 * KIB;
    /// So that both halves of a grain's number are used.
    const FIRST_GRAIN: u64 = 4090;
    let present = groups(units, PER_TABLE);
    let directory_length = (8 * size.div_ceil(PER_TABLE * GRAIN)).div_ceil(SECTOR);
    let (tables, tables_length) = (DIRECTORY + directory_length, 64 * present.len() as u64);
    let grains = tables + tables_length;
    file.put_words(0, &[0xcafe_babe, 0x2_0000_0001, size / SECTOR, 8, 64]);
    file.put_words(
        80,
        &[
            1,
            1,
            2,
            2,
            0,
            0,
            DIRECTORY,
            directory_length,
            tables,
            tables_length,
        ],
    );
    file.put_words(192, &[grains, size / SECTOR]);
    file.put_words(SECTOR, &[0xcafe_cafe]);
    file.0.set_len(grains * SECTOR).unwrap();
    let mut grain = FIRST_GRAIN;
    for (number, table) in (0..).zip(present) {
        file.put_words(DIRECTORY * SECTOR + 8 * table, &[1 << 60 | number]);
        for (unit, &fill) in units.range(table * PER_TABLE..(table + 1) * PER_TABLE) {
            // Unmapped or zeroed.
            let mut entry = (1 + unit % 2) << 60;
            if fill != 0 {
                file.put(grains * SECTOR + grain * GRAIN, &[fill; GRAIN as usize]);
                entry = 3 << 60 | (grain & 0xfff) << 48 | grain >> 12;
                grain += 1;
            }
            let place = tables * SECTOR + 8 * (number * PER_TABLE + unit % PER_TABLE);
            file.put_words(place, &[entry]);
        }
    }
}
