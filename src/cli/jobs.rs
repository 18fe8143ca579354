//! `stent jobs`, and the `--detach` of the commands that start one.

use indicatif::HumanBytes;
use serde_json::json;
use stent::control::ClientError;
use stent::control::api::{Job, JobKind, JobResult, JobState, Progress};
use stent_host::text::printable;

use crate::control::Question;
use crate::failure::{Failure, Status, bail};

use crate::status::row;
use crate::{backup, checkpoint, migrate, output, progress};

/// List, follow or cancel a VM's backups, migrations and other long work
///
/// It has the latest 32, whoever began them, even after the VM has ended or started again.
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    question: Question,
    /// The job to show, follow or cancel [default: list all, or follow or cancel the latest]
    id: Option<String>,
    /// Wait for the job, and exit as the command that waits for such work would. Ctrl-C leaves the
    /// job running
    #[arg(long, short)]
    follow: bool,
    /// Call the job off, and wait for it to end
    #[arg(long, conflicts_with = "follow")]
    cancel: bool,
}

pub fn run(arguments: Arguments) -> Result<(), Failure> {
    let (question, waits) = (&arguments.question, arguments.follow || arguments.cancel);
    let client = question.target.client()?;
    let mut job = match &arguments.id {
        Some(id) => client.job(id)?,
        None if waits => client.jobs()?.pop().ok_or_else(|| {
            let message = "the VM has had no job; start one, as with `stent backup --detach`";
            Failure::new(Status::Usage, message)
        })?,
        None => {
            let jobs = client.jobs()?;
            let line =
                |job: &Job| printable(&format!("{} {}", job.started_at, summary(job))) + "\n";
            return question.answer(&jobs, &String::from_iter(jobs.iter().map(line)));
        }
    };
    if arguments.cancel {
        client.cancel_job(&job.id)?;
    }
    if waits {
        job = client.follow_job(&job.id, progress::show())?;
    }
    question.answer(&job, &describe(&job))?;
    match (job.state, job.problem) {
        _ if !waits => Ok(()),
        (JobState::Cancelled, _) if arguments.cancel => Ok(()),
        (JobState::Succeeded, _) if arguments.cancel && job.export.is_none() => bail!(
            Usage,
            "the job was at its last step, and succeeded; undo it by hand if you need to"
        ),
        (JobState::Succeeded, _) => Ok(()),
        (_, Some(problem)) => Err(ClientError::from(problem).into()),
        (_, None) => bail!(
            NotRunning,
            "the VM left no word of the job's end; check {}",
            job.target
        ),
    }
}

/// For a job that has just been started.
pub fn print_id(job: &Job, as_json: bool) -> Result<(), Failure> {
    output::answer(as_json, job, &(printable(&job.id) + "\n"))
}

/// The API's word for a kind or a state.
fn word(value: impl serde::Serialize) -> String {
    json!(value).as_str().unwrap_or_default().into()
}

pub fn summary(job: &Job) -> String {
    let (id, kind, target) = (&job.id, word(job.kind), &job.target);
    let state = match (job.state, &job.progress) {
        (JobState::Running, Some(progress)) => describe_progress(progress),
        (state, _) => word(state),
    };
    match job.kind {
        JobKind::Checkpoint | JobKind::Merge => format!("{id} {kind} {target}: {state}"),
        _ => format!("{id} {kind} to {target}: {state}"),
    }
}

pub fn describe_progress(now: &Progress) -> String {
    let (done, total) = (HumanBytes(now.done), HumanBytes(now.total));
    match now.total {
        0 => now.step.clone(),
        _ => format!("{}, {done} of {total}", now.step),
    }
}

fn describe(job: &Job) -> String {
    let mut text = row("Job", summary(job)) + &row("Started", &job.started_at);
    text.extend(job.ended_at.iter().map(|at| row("Ended", at)));
    text.extend(job.problem.iter().map(|it| row("Problem", &it.message)));

    text + &match &job.result {
        Some(JobResult::Backup(got)) => {
            backup::describe(got) + &String::from_iter(got.notes.iter().map(|it| row("Note", it)))
        }
        Some(JobResult::Save(saved)) => row("Saved", HumanBytes(saved.file_bytes)),
        Some(JobResult::Dump(dumped)) => row("Dumped", HumanBytes(dumped.written_bytes)),
        Some(JobResult::Migration(moved)) => row("Moved", migrate::describe(moved)),
        Some(JobResult::Checkpoint(it)) => checkpoint::line(it),
        Some(JobResult::DiskMove(moved)) => {
            let notes = moved.notes.iter().map(|it| row("Note", printable(it)));
            crate::disk::moving::describe(moved) + &String::from_iter(notes)
        }
        _ => String::new(),
    }
}
