//! Serving a backup over NBD.

use std::ops::ControlFlow;
use std::path::PathBuf;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use stent_vmm::{ExportBase, ExportOptions};

use super::Route;
use crate::api::{BackedUp, Consistency, Freeze, Job, Progress, timestamp};
use crate::{Client, ClientError};

/// Where an instant is served, and how it is taken.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Export {
    /// The absolute path of a new Unix socket, which only the VM's user and root can connect to.
    pub socket: PathBuf,
    /// Whether the guest's agent freezes its file systems.
    #[serde(default)]
    pub freeze: Freeze,
    /// What the dirty bitmaps count from: the id of an earlier export or backup, or the absolute
    /// path of a backup or a folder of them.
    pub base: Option<PathBuf>,
    /// The serials of the disks to serve. With none, it has all of them.
    #[serde(default)]
    pub disks: Vec<String>,
    /// The export fails once no client has asked for anything for this long. It is 3600 by default.
    pub idle_seconds: Option<u64>,
}

impl Export {
    /// An export of every disk, which is frozen if it can be.
    pub fn new(socket: impl Into<PathBuf>) -> Self {
        Self {
            socket: socket.into(),
            freeze: Freeze::Auto,
            base: None,
            disks: Vec::new(),
            idle_seconds: None,
        }
    }
}

/// An instant that is being served over NBD.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Exported {
    /// The id of this point, which a later export can name as its `base`.
    pub id: String,
    /// The id of the point that the bitmaps count from, if there is a bitmap.
    pub base: Option<String>,
    /// The instant that it shows, in RFC 3339 and UTC.
    pub taken_at: String,
    /// What state the guest's data is in.
    pub consistency: Consistency,
    /// The Unix socket.
    pub socket: PathBuf,
    /// The disks, and then the settings, the UEFI variables and the TPM's state.
    pub exports: Vec<ExportedFile>,
    /// Why it is not frozen, and what it leaves out, a sentence each.
    pub notes: Vec<String>,
}

/// One of the things that are served.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct ExportedFile {
    /// What an NBD client asks for. For a disk it is the serial.
    pub name: String,
    /// Where a copy of it belongs in a VM's directory.
    pub file: String,
    /// Its size.
    pub bytes: u64,
    /// Whether it is a disk.
    pub disk: bool,
    /// The NAME in the context `qemu:dirty-bitmap:NAME`, if its changes since the base are known.
    pub bitmap: Option<String>,
    /// Why a disk has no bitmap.
    pub no_bitmap_because: Option<String>,
}

pub const EXPORT: Route<Export, BackedUp> = Route::post(
    "/v1/export",
    "Serves one instant over NBD until the client hangs up or cancels, which ends it well. From \
     the step `serving` on, the latest job has the `export`.",
    |call, export: Export| {
        let (socket, options) = (call.absolute(&export.socket)?, (&export).into());
        let got = call.vm().export(socket, &options, |_| {}, call.progress());
        Ok(got?.into())
    },
)
.long();

pub const START: Route<Export, Job> = Route::post(
    "/v1/jobs/export",
    "Starts an export that goes on without its client. The job has the `export` once that is \
     ready, and cancelling it then ends it well.",
    |call, export: Export| {
        let (socket, options) = (call.absolute(&export.socket)?, (&export).into());
        Ok(Job::from(&call.vm().start_export(socket, &options)?))
    },
);

impl From<&Export> for ExportOptions {
    fn from(export: &Export) -> Self {
        let mut options = Self::default();
        (options.freeze, options.disks) = (export.freeze.into(), export.disks.clone());
        options.base = export.base.clone().map(|base| match base.is_absolute() {
            true => ExportBase::Backup(base),
            false => ExportBase::Point(base.to_string_lossy().into()),
        });
        options.idle_timeout =
            (export.idle_seconds).map_or(Self::IDLE_TIMEOUT, Duration::from_secs);
        options
    }
}

impl Client {
    /// Starts an export that goes on without this client, and waits until it is ready or has ended.
    /// The job then has its `export` or its `problem`. [`Client::cancel_job`] ends it.
    pub fn start_export(&self, export: &Export) -> Result<Job, ClientError> {
        let job = self.call(&START, export)?;
        self.follow_job(&job.id, |now| match now.step == stent_vmm::Export::STEP {
            true => ControlFlow::Break(()),
            false => ControlFlow::Continue(()),
        })
    }

    /// Serves one instant of the running VM over NBD, and tells `ready` of it. That lasts until
    /// `progress` breaks, or this process ends.
    pub fn export(
        &self,
        export: &Export,
        ready: impl FnOnce(&Exported),
        mut progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<BackedUp, ClientError> {
        let (mut ready, mut failure) = (Some(ready), None);
        let got = self.call_long(&EXPORT, export, |now| {
            if let Some(ready) = ready.take_if(|_| now.step == stent_vmm::Export::STEP) {
                match self.jobs().map(|mut jobs| jobs.pop()?.export) {
                    Ok(exported) => exported.as_ref().map_or((), ready),
                    Err(error) => failure = Some(error),
                }
            }
            match failure {
                Some(_) => ControlFlow::Break(()),
                None => progress(now),
            }
        });
        failure.map_or(got, Err)
    }
}

impl From<stent_vmm::Export> for Exported {
    fn from(export: stent_vmm::Export) -> Self {
        let exports = export.exports.into_iter().map(|it| ExportedFile {
            name: it.name,
            file: it.file,
            bytes: it.bytes,
            disk: it.is_disk,
            bitmap: it.bitmap,
            no_bitmap_because: it.no_bitmap_because,
        });
        Self {
            id: export.id,
            base: export.base,
            taken_at: timestamp(export.time, 3),
            consistency: export.consistency.into(),
            socket: export.socket,
            exports: exports.collect(),
            notes: export.notes,
        }
    }
}
