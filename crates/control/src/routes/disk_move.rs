//! Moving a disk of the running VM.

use std::ops::ControlFlow;
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use stent_vmm::{DiskFormat, DiskMove, Fencing, Size};

use super::Route;
use crate::api::{Job, Progress};
use crate::{Client, ClientError};

/// Which disk is to move, and where.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct MoveDisk {
    /// The disk's serial.
    pub serial: String,
    /// The absolute path of a new file, or of a block device of the disk's size.
    pub path: PathBuf,
    /// By default the extension decides, and one that names no format means raw.
    #[serde(default)]
    pub format: Option<ImageFormat>,
    /// The most bytes to copy in a second, unless the guest writes faster.
    #[serde(default)]
    pub bandwidth: Option<u64>,
    /// Leaves the old file, which is otherwise deleted.
    #[serde(default)]
    pub keep_source: bool,
    /// Accepts a block device that holds data, and destroys that.
    #[serde(default)]
    pub overwrite_device: bool,
    /// Something other than stent keeps other hosts from writing to the new place.
    #[serde(default)]
    pub external_fencing: bool,
}

impl MoveDisk {
    /// A move with no limit, which deletes the old file.
    pub fn new(serial: impl Into<String>, path: impl Into<PathBuf>) -> Self {
        Self {
            serial: serial.into(),
            path: path.into(),
            ..Self::default()
        }
    }
}

/// How an image file stores its disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ImageFormat {
    /// Byte for byte.
    Raw,
    /// QEMU's.
    Qcow2,
    /// Hyper-V's.
    Vhdx,
    /// Hyper-V's older one, and Azure's.
    Vhd,
}

/// A disk that has moved.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct MovedDisk {
    /// What the guest knows it by, as before.
    pub serial: String,
    /// Where it is now.
    pub path: String,
    /// Its old file or device, if that is still there. The VM no longer uses it.
    pub kept_source: Option<String>,
    /// How long the guest stood still.
    pub downtime_microseconds: u64,
    /// What is left for people to do, a sentence each.
    pub notes: Vec<String>,
}

pub const MOVE: Route<MoveDisk, MovedDisk> = Route::post(
    "/v1/drives/move",
    "Moves a disk to another file, device or format, while the guest runs.",
    |call, body: MoveDisk| {
        call.absolute(&body.path)?;
        Ok((call.vm().move_disk(&body.into(), call.progress())?).into())
    },
)
.long();

pub const START: Route<MoveDisk, Job> = Route::post(
    "/v1/jobs/disk-move",
    "Starts a disk's move that goes on without its client.",
    |call, body: MoveDisk| {
        call.absolute(&body.path)?;
        Ok(Job::from(&call.vm().start_disk_move(&body.into())?))
    },
);

impl From<MoveDisk> for DiskMove {
    fn from(body: MoveDisk) -> Self {
        let request = Self::new(body.serial, body.path)
            .bandwidth(Size::from_bytes(body.bandwidth.unwrap_or(0)))
            .keep_source(body.keep_source)
            .overwrite_device(body.overwrite_device)
            .fencing(match body.external_fencing {
                true => Fencing::External,
                false => Fencing::Auto,
            });
        match body.format {
            None => request,
            Some(ImageFormat::Raw) => request.format(DiskFormat::Raw),
            Some(ImageFormat::Qcow2) => request.format(DiskFormat::Qcow2),
            Some(ImageFormat::Vhdx) => request.format(DiskFormat::Vhdx),
            Some(ImageFormat::Vhd) => request.format(DiskFormat::Vhd),
        }
    }
}

impl From<stent_vmm::MovedDisk> for MovedDisk {
    fn from(moved: stent_vmm::MovedDisk) -> Self {
        let text = |path: PathBuf| path.to_string_lossy().into();
        Self {
            serial: moved.serial,
            path: text(moved.path),
            kept_source: moved.kept_source.map(text),
            downtime_microseconds: moved.downtime.as_micros() as u64,
            notes: moved.notes,
        }
    }
}

impl Client {
    /// Starts a [`Client::move_disk`] that goes on without this client.
    pub fn start_disk_move(&self, request: &MoveDisk) -> Result<Job, ClientError> {
        self.call(&START, request)
    }

    /// Moves a disk while the VM runs. If `progress` breaks, the disk stays where it was.
    pub fn move_disk(
        &self,
        request: &MoveDisk,
        progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<MovedDisk, ClientError> {
        self.call_long(&MOVE, request, progress)
    }
}
