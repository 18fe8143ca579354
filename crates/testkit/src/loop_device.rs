//! A block device for a test. Setting one up takes root.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::{require_program, skip};

/// It is detached when dropped.
pub struct LoopDevice {
    losetup: PathBuf,
    pub path: PathBuf,
}

impl LoopDevice {
    pub fn attach(file: &Path, flags: &[&str]) -> Option<Self> {
        let losetup = require_program("losetup", "mount")?;
        let mut command = Command::new(&losetup);
        command.args(["--find", "--show"]).args(flags).arg(file);
        let output = command.output().unwrap();
        if !output.status.success() {
            let complaint = String::from_utf8_lossy(&output.stderr);
            skip(&format!(
                "no loop device could be set up: {}",
                complaint.trim()
            ));
            return None;
        }
        let path = String::from_utf8(output.stdout).unwrap().trim().into();
        Some(Self { losetup, path })
    }
}

impl Drop for LoopDevice {
    fn drop(&mut self) {
        let _ = Command::new(&self.losetup)
            .arg("--detach")
            .arg(&self.path)
            .status();
    }
}
