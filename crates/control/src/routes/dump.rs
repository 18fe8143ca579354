//! Dumping a guest's memory for a debugger.

use std::ops::ControlFlow;
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Route;
use crate::api::{Job, Progress};
use crate::{Client, ClientError};

/// Where to dump a guest.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Dump {
    /// Absolute, and not there yet. The VM's own process writes it.
    pub path: PathBuf,
}

impl Dump {
    /// A dump to this file.
    pub fn to(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into() }
    }
}

/// A dump that is complete and durable.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Dumped {
    /// Where it is.
    pub path: PathBuf,
    /// The file's length.
    pub file_bytes: u64,
    /// The memory that was not all zeros. The rest of the file is holes.
    pub written_bytes: u64,
}

impl Dumped {
    pub(crate) fn new(path: PathBuf, dump: &stent_vmm::Dump) -> Self {
        Self {
            path,
            file_bytes: dump.file_bytes,
            written_bytes: dump.written_bytes,
        }
    }
}

pub const DUMP: Route<Dump, Dumped> = Route::post(
    "/v1/dump",
    "Writes the guest's memory and registers as an ELF core. The guest is paused meanwhile, and \
     then goes on as it was.",
    |call, Dump { path }| {
        let dump = call.vm().dump(call.absolute(&path)?, call.progress())?;
        Ok(Dumped::new(path, &dump))
    },
)
.long();

pub const START: Route<Dump, Job> = Route::post(
    "/v1/jobs/dump",
    "Starts a dump that goes on without its client.",
    |call, Dump { path }| Ok(Job::from(&call.vm().start_dump(call.absolute(&path)?)?)),
);

impl Client {
    /// Starts a [`Client::dump`] that goes on without this client.
    pub fn start_dump(&self, dump: &Dump) -> Result<Job, ClientError> {
        self.call(&START, dump)
    }

    /// Writes the guest's memory and registers as an ELF core.
    pub fn dump(
        &self,
        dump: &Dump,
        progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<Dumped, ClientError> {
        self.call_long(&DUMP, dump, progress)
    }
}
