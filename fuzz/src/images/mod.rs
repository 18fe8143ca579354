//! qcow2, VHDX, VHD and VMDK: a damaged image is opened, read, written, grown and opened again.
//! Some are snapshots, and a VMDK is also converted as a stream.
//!
//! Backing files stay off, so an image can name no file but those in its own scratch directory.

mod file;
mod samples;

use std::fs::File;
use std::io::Read;
use std::ops::ControlFlow;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::UNIX_EPOCH;

use stent_block::{Description, Image, NewImage, OpenOptions, Stream};

use crate::{Input, scratch};
use samples::SAMPLES;

const MOST_STEPS: usize = 12;
/// Far more than so few small writes should take.
const MOST_SPACE: u64 = 256 << 20;
/// Damage can make a file terabytes of holes.
const LONGEST_STREAM: u64 = 4 << 20;

pub fn run(input: &mut Input<'_>) {
    let (samples, directory) = (&*SAMPLES, scratch::directory());
    let sample = &samples[input.index(samples.len())];
    let (mut sparse, is_damaged) = (sample.file.clone(), !input.one_in(16));
    if is_damaged {
        for _ in 0..input.pick(&[1, 1, 2, 3, 5, 9]) {
            sparse.damage(input, &sample.fields);
        }
        if !input.one_in(16) {
            sparse.seal();
        }
    }
    for (name, file) in &sample.beside {
        file.store(&directory.path().join(name));
    }
    let path = directory.path().join(&sample.name);
    let file = sparse.store(&path);
    file.set_modified(UNIX_EPOCH).unwrap();

    _ = Description::of(&path, None);
    if let Ok(image) = Image::open_source(&path, None, false) {
        for _ in 0..4 {
            let has_read = read(input, &image);
            assert!(has_read || is_damaged);
            input.reach_if(has_read && is_damaged, "a damaged image read");
            let is_snapshot = image.backing().is_some();
            input.reach_if(
                has_read && is_damaged && is_snapshot,
                "a damaged snapshot read",
            );
        }
    }
    if sample.name.ends_with("vmdk") && sample.beside.is_empty() {
        let has_converted = convert_stream(&path);
        assert!(has_converted || is_damaged);
        input.reach_if(has_converted && is_damaged, "a damaged stream converted");
    }
    assert!(is_untouched(&file), "a reader changed the image");

    let image = match Image::open(&path, &OpenOptions::default()) {
        Ok(image) => image,
        Err(error) => {
            assert!(is_untouched(&file), "it was changed, and then: {error}");
            return input.reach_if(true, "a refusal");
        }
    };
    let mut last_write = None;
    for _ in 0..input.index(MOST_STEPS) {
        last_write = change(input, &image);
        input.reach_if(
            last_write.is_some() && is_damaged,
            "a damaged image written",
        );
    }
    drop(image);
    assert!(file.metadata().unwrap().blocks() * 512 < MOST_SPACE);

    let reopened = Image::open(&path, &OpenOptions::default());
    if !is_damaged {
        let image = reopened.unwrap();
        if let Some((offset, fill)) = last_write {
            assert_eq!(sector(&image, offset), Some([fill; 512]));
        }
    }
}

fn convert_stream(path: &Path) -> bool {
    let stream = Stream {
        reader: &mut File::open(path).unwrap().take(LONGEST_STREAM),
        path,
        format: None,
        max_size: MOST_SPACE,
    };
    let copy = path.with_file_name("copy.raw");
    let made = NewImage::default().convert_stream(stream, &copy, |_| ControlFlow::Continue(()));
    let size = copy.metadata().ok().map(|it| it.len());
    assert_eq!(size, made.ok().map(|it| it.size));
    size.is_some()
}

fn is_untouched(file: &File) -> bool {
    file.metadata().unwrap().modified().unwrap() == UNIX_EPOCH
}

/// Whole sectors within the disk, mostly near those that the samples hold.
fn extent(input: &mut Input<'_>, image: &Image) -> (u64, u64) {
    let sectors = image.size() / 512;
    let anchor = [0, 2040, 4090, sectors.saturating_sub(8), input.number()][input.index(5)];
    let first = anchor.wrapping_add(input.below(16)) % sectors;
    let count = input.pick(&[1, 1, 2, 9, 130, 600]).min(sectors - first);
    (512 * first, 512 * count)
}

fn read(input: &mut Input<'_>, image: &Image) -> bool {
    let (offset, length) = extent(input, image);
    if let Ok(extent) = image.extent_at(offset) {
        assert!((1..=image.size() - offset).contains(&extent.length));
    }
    image.read_at(offset, &mut vec![0; length as usize]).is_ok()
}

fn sector(image: &Image, offset: u64) -> Option<[u8; 512]> {
    let mut sector = [0; 512];
    image.read_at(offset, &mut sector).ok().map(|()| sector)
}

/// Returns the place and the contents of a write that succeeded.
fn change(input: &mut Input<'_>, image: &Image) -> Option<(u64, u8)> {
    let (offset, length) = extent(input, image);
    match input.below(8) {
        ..4 => {
            let fill = input.byte();
            image.write_at(offset, &vec![fill; length as usize]).ok()?;
            let found = sector(image, offset);
            assert!(found.is_none_or(|it| it == [fill; 512]), "a write was lost");
            return Some((offset, fill));
        }
        4 => _ = image.zero_at(offset..image.size().min(offset + length * input.pick(&[1, 4]))),
        5 => _ = image.flush(),
        6 => _ = image.grow(image.size() + (4096 << input.below(20))),
        _ => _ = read(input, image),
    }
    None
}
