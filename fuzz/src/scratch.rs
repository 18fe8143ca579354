//! The only place where a harness makes files.

use std::env;
use std::fs::File;
use std::path::Path;

use stent_block::{Image, OpenOptions};
use tempfile::TempDir;

/// In memory unless `TMPDIR` says otherwise, as stent syncs what it writes.
pub fn directory() -> TempDir {
    let parent = env::var_os("TMPDIR").unwrap_or("/dev/shm".into());
    let directory = TempDir::with_prefix_in("stent-fuzz", parent);
    directory.or_else(|_| TempDir::new()).unwrap()
}

/// Opens a raw image, which starts as a hole.
pub fn raw_image(path: &Path, size: u64, options: &OpenOptions) -> Image {
    let file = File::options().append(true).create(true).open(path);
    file.unwrap().set_len(size).unwrap();
    Image::open(path, options).unwrap()
}
