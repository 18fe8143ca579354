//! Saving a VM to a snapshot.

use std::ops::ControlFlow;
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use stent_vmm::{AfterSave, Recipients};

use super::{Call, Route};
use crate::api::{Code, Job, Problem, Progress};
use crate::{Client, ClientError};

/// Where to save a VM.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Save {
    /// Absolute. The VM's own process writes it, and replaces nothing but an earlier snapshot.
    pub path: PathBuf,
    /// Lets the VM run on. Once it writes to a disk, the snapshot needs a copy of that from before.
    #[serde(default)]
    pub keep_running: bool,
    /// age public keys, as `age1...`. With any, the snapshot is an age file.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub encrypt_to: Vec<String>,
}

impl Save {
    /// A save that ends the VM.
    pub fn to(path: impl Into<PathBuf>) -> Self {
        Self {
            path: path.into(),
            keep_running: false,
            encrypt_to: Vec::new(),
        }
    }

    fn recipients(&self) -> Result<Option<Recipients>, Problem> {
        let parsed = (!self.encrypt_to.is_empty()).then(|| Recipients::parse(&self.encrypt_to));
        parsed
            .transpose()
            .map_err(|error| Code::Invalid.because(error))
    }

    fn after(&self) -> AfterSave {
        match self.keep_running {
            true => AfterSave::Continue,
            false => AfterSave::Stop,
        }
    }
}

/// A snapshot that is complete and durable.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Saved {
    /// Where it is.
    pub path: PathBuf,
    /// The file's length.
    pub file_bytes: u64,
    /// The guest's RAM.
    pub memory_bytes: u64,
}

pub const SAVE: Route<Save, Saved> = Route::post(
    "/v1/save",
    "Writes all of the guest but its disks to a snapshot. It then ends the VM, and answers once \
     its files are free. After a failure or a cancellation, the VM is as it was.",
    save,
)
.long();

pub const START: Route<Save, Job> = Route::post(
    "/v1/jobs/save",
    "Starts a save that goes on without its client. If that ends the VM, last-run.json has the job.",
    |call, save| {
        let (vm, path) = (call.vm(), call.absolute(&save.path)?);
        Ok(Job::from(&match save.recipients()? {
            Some(recipients) => vm.start_encrypted_save(path, save.after(), recipients)?,
            None => vm.start_save(path, save.after())?,
        }))
    },
);

fn save(call: &Call<'_>, save: Save) -> Result<Saved, Problem> {
    let (vm, path, after) = (call.vm(), call.absolute(&save.path)?, save.after());
    let snapshot = match save.recipients()? {
        Some(recipients) => vm.save_encrypted(path, after, recipients, call.progress())?,
        None => vm.save(path, after, call.progress())?,
    };
    // This frees the directory for the restore.
    call.wait_if_ended();
    Ok(Saved {
        path: save.path,
        file_bytes: snapshot.file_bytes(),
        memory_bytes: snapshot.memory().bytes(),
    })
}

impl Client {
    /// Starts a [`Client::save`] that goes on without this client.
    pub fn start_save(&self, save: &Save) -> Result<Job, ClientError> {
        self.call(&START, save)
    }

    /// Writes all of the guest but its disks to a snapshot.
    pub fn save(
        &self,
        save: &Save,
        progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<Saved, ClientError> {
        self.call_long(&SAVE, save, progress)
    }
}
