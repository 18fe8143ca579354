//! Making an ISO 9660 image (ECMA-119) with Joliet names, which are the ones that Windows reads.
//!
//! The two hierarchies share the files' contents. Each has a volume descriptor, its directories,
//! and a table of those directories in each byte order. The contents come last, and are streamed.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};

use super::iso9660::{
    ESCAPES, FIRST_DESCRIPTOR, IS_DIRECTORY, JOLIET, NAME, PRIMARY, ROOT_RECORD, SIGNATURE,
    SUPPLEMENTARY, TERMINATOR,
};
use super::{BLOCK_SIZE, Files};

/// Readers look for UDF in block 256, and must find a block there.
const MIN_BLOCKS: usize = 300;
/// The start of 2000, so that the same files give the same image.
const RECORD_DATE: [u8; 7] = [100, 1, 1, 0, 0, 0, 0];
const VOLUME_DATE: &[u8] = b"2000010100000000";
const NO_DATE: &[u8] = b"0000000000000000";
const PLAIN_STEM_LIMIT: usize = 20;

/// The first block of something, and its length in bytes.
type Place = (u32, u32);

struct Entry {
    identifier: Vec<u8>,
    path: String,
    is_directory: bool,
}

struct DiscDirectory {
    identifier: Vec<u8>,
    path: String,
    parent: usize,
    entries: Vec<Entry>,
}

/// `progress` gets the bytes of contents that are done and in all, and may end it with an error.
pub(crate) fn write(
    label: &str,
    files: &Files,
    out: &mut impl Write,
    mut progress: impl FnMut(u64, u64) -> io::Result<()>,
) -> io::Result<()> {
    // Its length doesn't depend on where the contents are.
    let first_block = head(label, files, 0)?.len() / BLOCK_SIZE;
    out.write_all(&head(label, files, first_block as u32)?)?;
    let total = files.values().map(|it| u64::from(it.size())).sum();
    let mut done = 0;
    for contents in files.values() {
        contents.read(|piece| {
            done += piece.len() as u64;
            out.write_all(piece)?;
            progress(done, total)
        })?;
        let size = contents.size() as usize;
        out.write_all(&vec![0; size.next_multiple_of(BLOCK_SIZE) - size])?;
    }
    Ok(())
}

/// All but the contents, which start at `block`.
fn head(label: &str, files: &Files, mut block: u32) -> io::Result<Vec<u8>> {
    let mut image = vec![0; (FIRST_DESCRIPTOR + 3) * BLOCK_SIZE];
    let mut places = BTreeMap::new();
    for (path, contents) in files {
        let size = contents.size();
        // An empty file must not start past the disc's end.
        places.insert(path.clone(), (if size == 0 { 0 } else { block }, size));
        let next = block.checked_add(size.div_ceil(BLOCK_SIZE as u32));
        block = next.ok_or_else(|| io::Error::other("a disc holds only 8 TiB"))?;
    }
    let mut descriptors = [false, true].map(|joliet| {
        add_hierarchy(
            &mut image,
            label,
            &directories(files, joliet),
            &places,
            joliet,
        )
    });
    image.resize(image.len().max(MIN_BLOCKS * BLOCK_SIZE), 0);

    let blocks = both_u32(block);
    for descriptor in &mut descriptors {
        put(descriptor, 80, &blocks);
    }
    let all = [descriptors.concat(), descriptor(TERMINATOR)].concat();
    put(&mut image, FIRST_DESCRIPTOR * BLOCK_SIZE, &all);
    Ok(image)
}

/// In the path table's order: by depth, then by parent, then by name.
fn directories(files: &Files, joliet: bool) -> Vec<DiscDirectory> {
    let directory = |identifier, path, parent| DiscDirectory {
        identifier,
        path,
        parent,
        entries: Vec::new(),
    };
    let mut all = vec![directory(vec![0], String::new(), 0)];
    let mut index = 0;
    while let Some(prefix) = all.get(index).map(|parent| parent.path.clone()) {
        // A directory's name keeps its slash.
        let names: BTreeSet<_> = files
            .range(prefix.clone()..)
            .map_while(|(path, _)| path.strip_prefix(&prefix))
            .filter_map(|rest| rest.split_inclusive('/').next())
            .collect();
        let mut entries: Vec<Entry> = Vec::new();
        let mut taken = BTreeSet::new();
        for (number, name) in names.into_iter().enumerate() {
            let mut identifier = identify(name, joliet, None);
            if !taken.insert(identifier.clone()) {
                identifier = identify(name, joliet, Some(number));
            }
            entries.push(Entry {
                identifier,
                path: format!("{prefix}{name}"),
                is_directory: name.ends_with('/'),
            });
        }
        entries.sort_by(|a, b| a.identifier.cmp(&b.identifier));
        for entry in entries.iter().filter(|entry| entry.is_directory) {
            all.push(directory(
                entry.identifier.clone(),
                entry.path.clone(),
                index,
            ));
        }
        all[index].entries = entries;
        index += 1;
    }
    all
}

/// Plain names have only capitals, digits and `_`, so they may need a number to tell them apart.
fn identify(name: &str, joliet: bool, number: Option<usize>) -> Vec<u8> {
    if joliet {
        return encode(name.trim_end_matches('/'), true);
    }
    let plain = |text: &str, limit| -> String {
        let allowed = |letter: char| match letter.is_ascii_alphanumeric() {
            true => letter.to_ascii_uppercase(),
            false => '_',
        };
        text.chars().map(allowed).take(limit).collect()
    };
    // No other stem is this long.
    let stem = |text| match number {
        Some(number) => format!(
            "{:_<PLAIN_STEM_LIMIT$}{number}",
            plain(text, PLAIN_STEM_LIMIT)
        ),
        None => plain(text, PLAIN_STEM_LIMIT),
    };
    match name.strip_suffix('/') {
        Some(directory) => stem(directory).into(),
        None => {
            let (start, extension) = name.rsplit_once('.').unwrap_or((name, ""));
            format!("{}.{};1", stem(start), plain(extension, 3)).into()
        }
    }
}

/// Appends the directories and their tables, and returns their volume descriptor less its size.
fn add_hierarchy(
    image: &mut Vec<u8>,
    label: &str,
    directories: &[DiscDirectory],
    files: &BTreeMap<String, Place>,
    joliet: bool,
) -> Vec<u8> {
    // Records name each other's places, but their lengths don't depend on those.
    let mut places = files.clone();
    for directory in directories {
        let place = append(image, &records(directory, directories, &places));
        places.insert(directory.path.clone(), place);
    }
    for directory in directories {
        let start = places[&directory.path].0 as usize * BLOCK_SIZE;
        put(image, start, &records(directory, directories, &places));
    }
    let [little, big] =
        [false, true].map(|big| append(image, &path_table(directories, &places, big)));

    let mut volume = descriptor(if joliet { SUPPLEMENTARY } else { PRIMARY });
    let blank = |length| encode(&" ".repeat(length), joliet)[..length].to_vec();
    // The system's and the volume's names; then those of the set, its makers and its notices.
    put(&mut volume, 8, &blank(64));
    put(&mut volume, 40, &encode(label, joliet));
    put(&mut volume, 190, &blank(4 * 128));
    for notice in [702, 739, 776] {
        put(&mut volume, notice, &blank(37));
    }
    if joliet {
        put(&mut volume, ESCAPES, &[JOLIET, b"E"].concat());
    }
    // Volume 1 of 1.
    let geometry = [1, 1, BLOCK_SIZE as u16].map(both_u16);
    put(&mut volume, 120, geometry.as_flattened());
    put(&mut volume, 132, &both_u32(little.1));
    put(&mut volume, 140, &little.0.to_le_bytes());
    put(&mut volume, 148, &big.0.to_be_bytes());
    put(&mut volume, ROOT_RECORD, &record(&[0], places[""], true));
    // Made, changed, expires and takes effect, each with a time zone; then the structure's version.
    let dates = [VOLUME_DATE, VOLUME_DATE, NO_DATE, NO_DATE, &[1]];
    put(&mut volume, 813, &dates.join(&0));
    volume
}

fn descriptor(kind: u8) -> Vec<u8> {
    let mut descriptor = [&[kind], SIGNATURE, &[1]].concat();
    descriptor.resize(BLOCK_SIZE, 0);
    descriptor
}

fn records(
    directory: &DiscDirectory,
    all: &[DiscDirectory],
    places: &BTreeMap<String, Place>,
) -> Vec<u8> {
    let place = |path: &str| places.get(path).copied().unwrap_or_default();
    let mut bytes = record(&[0], place(&directory.path), true);
    bytes.extend(record(&[1], place(&all[directory.parent].path), true));
    for entry in &directory.entries {
        let record = record(&entry.identifier, place(&entry.path), entry.is_directory);
        if bytes.len() % BLOCK_SIZE + record.len() > BLOCK_SIZE {
            pad(&mut bytes, BLOCK_SIZE);
        }
        bytes.extend(record);
    }
    pad(&mut bytes, BLOCK_SIZE);
    bytes
}

fn record(identifier: &[u8], (block, length): Place, is_directory: bool) -> Vec<u8> {
    let mut record = [
        &[(NAME + identifier.len()).next_multiple_of(2) as u8, 0][..],
        &both_u32(block),
        &both_u32(length),
        &RECORD_DATE,
        &[if is_directory { IS_DIRECTORY } else { 0 }, 0, 0],
        &both_u16(1),
        &[identifier.len() as u8],
        identifier,
    ]
    .concat();
    pad(&mut record, 2);
    record
}

fn path_table(
    directories: &[DiscDirectory],
    places: &BTreeMap<String, Place>,
    big: bool,
) -> Vec<u8> {
    let mut table = Vec::new();
    for directory in directories {
        let half = usize::from(big);
        table.extend([directory.identifier.len() as u8, 0]);
        table.extend(&both_u32(places[&directory.path].0)[4 * half..][..4]);
        table.extend(&both_u16(directory.parent as u16 + 1)[2 * half..][..2]);
        table.extend(&directory.identifier);
        pad(&mut table, 2);
    }
    table
}

fn encode(text: &str, joliet: bool) -> Vec<u8> {
    match joliet {
        true => text.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        false => text.into(),
    }
}

fn append(image: &mut Vec<u8>, contents: &[u8]) -> Place {
    let block = image.len() / BLOCK_SIZE;
    image.extend(contents);
    pad(image, BLOCK_SIZE);
    (block as u32, contents.len() as u32)
}

fn put(bytes: &mut [u8], offset: usize, field: &[u8]) {
    bytes[offset..][..field.len()].copy_from_slice(field);
}

fn pad(bytes: &mut Vec<u8>, unit: usize) {
    bytes.resize(bytes.len().next_multiple_of(unit), 0);
}

fn both_u16(number: u16) -> [u8; 4] {
    let [low, high] = number.to_le_bytes();
    [low, high, high, low]
}

fn both_u32(number: u32) -> [u8; 8] {
    let [a, b, c, d] = number.to_le_bytes();
    [a, b, c, d, d, c, b, a]
}
