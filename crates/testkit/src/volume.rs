//! A file system of a test's own, which it can freeze. Making one takes root.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use tempfile::TempDir;

use crate::{LoopDevice, output, require_program};

/// ext4 on a loop device. Use it within [`in_private_network`](crate::in_private_network).
pub struct Volume {
    path: PathBuf,
    _device: LoopDevice,
    _place: TempDir,
}

/// Whatever would change the volume hangs until this is dropped, or the test's process dies.
pub struct Frozen(Child);

impl Volume {
    pub fn new(bytes: u64) -> Option<Self> {
        Self::within(&std::env::temp_dir(), bytes)
    }

    /// Its image is a sparse file in `directory`, so that it is a thin volume.
    pub fn within(directory: &Path, bytes: u64) -> Option<Self> {
        let mkfs = require_program("mkfs.ext4", "e2fsprogs")?;
        let place = TempDir::new_in(directory).unwrap();
        let (image, path) = (place.path().join("image"), place.path().join("volume"));
        File::create(&image).unwrap().set_len(bytes).unwrap();
        fs::create_dir(&path).unwrap();
        output(Command::new(mkfs).arg("-q").arg(&image));
        let device = LoopDevice::attach(&image, &[])?;
        output(Command::new("mount").arg(&device.path).arg(&path));
        fs::remove_dir(path.join("lost+found")).unwrap();
        Some(Self {
            path,
            _device: device,
            _place: place,
        })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    #[must_use]
    pub fn freeze(&self) -> Frozen {
        let fsfreeze = require_program("fsfreeze", "util-linux").unwrap();
        let mut thaw = Command::new("sh");
        thaw.args(["-c", r#"read -r _; exec "$0" --unfreeze "$1""#]);
        let thaw = thaw.arg(&fsfreeze).arg(&self.path).stdin(Stdio::piped());
        // So that it outlives a Ctrl-C.
        let frozen = Frozen(thaw.process_group(0).spawn().unwrap());
        output(Command::new(fsfreeze).arg("--freeze").arg(&self.path));
        frozen
    }
}

impl Drop for Frozen {
    fn drop(&mut self) {
        _ = self.0.wait();
    }
}

impl Drop for Volume {
    fn drop(&mut self) {
        _ = Command::new("umount")
            .arg("--lazy")
            .arg(&self.path)
            .status();
    }
}
