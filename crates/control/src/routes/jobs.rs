//! Finding, following and cancelling jobs. The routes that start one are with their kinds.

use std::ops::ControlFlow;

use super::{Call, Route};
use crate::api::{Code, Job, JobState, Problem, Progress};
use crate::record::Record;
use crate::{Client, ClientError};

pub const JOBS: Route<(), Vec<Job>> = Route::get(
    "/v1/jobs",
    "Lists the latest 32 backups, saves, dumps and migrations, the oldest first. It has those of \
     the directory's earlier runs too.",
    |call, ()| Ok(call.routes.recorder.jobs()),
);

pub const JOB: Route<(), Job> =
    Route::get("/v1/jobs/{id}", "Describes a job.", |call, ()| find(call));

pub const FOLLOW: Route<(), Job> = Route::get(
    "/v1/jobs/{id}/follow",
    "Waits for a job to end, and describes it. If it ended the VM, the files are then free.",
    |call, ()| {
        let Some(job) = call.vm().job(call.id) else {
            return find(call);
        };
        _ = call.as_follower(|| Ok(job.follow(call.progress())))?;
        call.wait_if_ended();
        Ok(Job::from(&job))
    },
)
.long();

pub const CANCEL: Route<(), ()> = Route::post(
    "/v1/jobs/{id}/cancel",
    "Calls a job off, and answers at once. It is refused if that is known to be too late. A job at \
     its last step may still succeed, so follow it.",
    |call, ()| {
        if call.vm().job(call.id).is_some_and(|job| job.cancel()) {
            return Ok(());
        }
        Err(Code::Invalid.because(match find(call)?.state {
            JobState::Running => "the migration is already handing its guest over; follow it",
            _ => "the job has already ended; `stent jobs` shows how",
        }))
    },
);

fn find(call: &Call<'_>) -> Result<Job, Problem> {
    among(call.routes.recorder.jobs(), call.id)
}

fn among(jobs: Vec<Job>, id: &str) -> Result<Job, Problem> {
    let job = jobs.into_iter().find(|job| job.id == id);
    job.ok_or_else(no_such_job)
}

fn no_such_job() -> Problem {
    Code::NotFound.because("the VM has no job with that id; `stent jobs` lists the latest")
}

/// Anything else would not stay within its place in a path.
fn checked(id: &str) -> Result<&str, Problem> {
    let is_valid = (1..=64).contains(&id.len()) && id.bytes().all(|it| it.is_ascii_hexdigit());
    is_valid.then_some(id).ok_or_else(no_such_job)
}

impl Client {
    /// The latest jobs, the oldest first. For a VM that has ended, they come from its record.
    pub fn jobs(&self) -> Result<Vec<Job>, ClientError> {
        match self.call(&JOBS, &()) {
            Err(ClientError::NotRunning(_)) => self.recorded_jobs(),
            answer => answer,
        }
    }

    /// The one of [`Client::jobs`] that has this id.
    pub fn job(&self, id: &str) -> Result<Job, ClientError> {
        self.or_recorded(id, self.call(&JOB.with_id(checked(id)?), &()))
    }

    /// Waits for a job to end, even if that ends the VM. If `progress` breaks, it gives the job as
    /// it then is, and the job goes on.
    pub fn follow_job(
        &self,
        id: &str,
        progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<Job, ClientError> {
        let route = FOLLOW.with_id(checked(id)?);
        self.or_recorded(id, self.call_long(&route, &(), progress))
    }

    /// Calls a job off, whoever began it, and returns at once. It is refused if that is known to be
    /// too late. A job at its last step may still succeed, so follow it.
    pub fn cancel_job(&self, id: &str) -> Result<(), ClientError> {
        self.call(&CANCEL.with_id(checked(id)?), &())
    }

    fn or_recorded(&self, id: &str, answer: Result<Job, ClientError>) -> Result<Job, ClientError> {
        match answer {
            Err(ClientError::NotRunning(_)) => Ok(among(self.recorded_jobs()?, id)?),
            answer => answer,
        }
    }

    fn recorded_jobs(&self) -> Result<Vec<Job>, ClientError> {
        let record = Record::of_stopped(self.directory());
        let record = record.map_err(|error| Code::Invalid.because(error))?;
        Ok(record.map(|record| record.jobs).unwrap_or_default())
    }
}
