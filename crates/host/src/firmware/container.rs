//! A variable store as other hypervisors keep it: in a qcow2 image, or padded to a volume's size.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use stent_block::{Format, Image};

use super::journal::as_firmware_sees;
use super::volume::Volume;
use super::{FirmwareError, MAX_FLASH_SIZE, read_file};

const QCOW2_MAGIC: [u8; 4] = *b"QFI\xFB";
/// Those of OVMF's 4 MiB and 2 MiB builds.
const USUAL_SIZES: [usize; 2] = [0x8_4000, 0x2_0000];

/// A guest that writes this into its own store gains nothing, as no backing file is opened.
pub(super) fn is_qcow2(path: &Path) -> bool {
    let mut magic = [0; QCOW2_MAGIC.len()];
    let read = File::open(path).and_then(|file| file.read_exact_at(&mut magic, 0));
    read.is_ok() && magic == QCOW2_MAGIC
}

/// What the flash would hold.
pub(super) fn read(path: &Path) -> Result<Vec<u8>, FirmwareError> {
    let bytes = read_file(path)?;
    if !bytes.starts_with(&QCOW2_MAGIC) {
        return Ok(bytes);
    }
    let unpack = || {
        let image = Image::open_source(path, Some(Format::Qcow2), false);
        let image = image.map_err(io::Error::other)?;
        let mut bytes = vec![0; image.size().min(MAX_FLASH_SIZE as u64) as usize];
        image.read_at(0, &mut bytes).map_err(io::Error::other)?;
        Ok(bytes)
    };
    unpack().map_err(|error| FirmwareError::Unreadable {
        path: path.into(),
        error,
    })
}

/// Drops whatever follows the variables' volume, unless that is firmware's code.
pub(super) fn without_padding(mut bytes: Vec<u8>) -> Vec<u8> {
    // In the midst of a compaction the header is erased, and only the length tells where its copy is.
    let claimed = Volume::at(&bytes).map(|volume| volume.length);
    let fits = |&length: &usize| {
        let Some((store, rest)) = bytes.split_at_checked(length) else {
            return false;
        };
        let volume = Volume::at(&as_firmware_sees(store));
        volume.is_some_and(|it| it.length == length) && Volume::at(rest).is_none()
    };
    if let Some(length) = claimed.into_iter().chain(USUAL_SIZES).find(fits) {
        bytes.truncate(length);
    }
    bytes
}
