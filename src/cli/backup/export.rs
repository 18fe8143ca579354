//! `stent backup --nbd`.

use std::ops::ControlFlow;
use std::path::Path;

use indicatif::HumanBytes;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use stent::control::api::{BackedUp, Export, Exported, ExportedFile, Progress};
use stent::control::{Client, ClientError};
use stent_host::text::printable;
use uuid::Uuid;

use super::{Arguments, absolute, describe_consistency};
use crate::failure::{Failure, failure};
use crate::output;
use crate::signals::Signals;
use crate::status::row;

pub fn run(arguments: &Arguments, client: &Client, socket: &Path) -> Result<(), Failure> {
    let mut export = Export::new(absolute(socket));
    (export.freeze, export.disks) = (arguments.freeze.into(), arguments.disks.clone());
    export.idle_seconds = arguments.idle_timeout.map(|it| it.as_secs());
    export.base = arguments.base.as_deref().map(|base| {
        match Uuid::try_parse(&base.to_string_lossy()).is_ok() && !base.exists() {
            true => base.into(),
            false => absolute(base),
        }
    });
    let stopped = arguments.stopped(client)?;
    if arguments.detach {
        return detach(client, &export, arguments.json);
    }
    let signals = Signals::new([SIGHUP, SIGINT, SIGTERM].into_iter());
    let mut signals = signals.map_err(|error| {
        failure!(
            Host,
            "cannot handle signals: {error}; raise the limit on open files"
        )
    })?;
    let (unprinted, mut bar) = (std::cell::Cell::new(None), crate::progress::Bar::of_bytes());
    let ready = |exported: &Exported| {
        warn_of(exported);
        unprinted.set(output::answer(arguments.json, exported, &describe(exported)).err());
    };
    let mut failure = None;
    let mut progress = |now: Progress| {
        bar.show(&now.step, now.done, now.total);
        failure = failure.take().or(unprinted.take());
        match signals.take().is_some() || failure.is_some() {
            true => ControlFlow::Break(()),
            false => ControlFlow::Continue(()),
        }
    };
    let got: BackedUp = match stopped {
        Some(sandbox) => {
            let (ready, options) = (
                |it: &stent::Export| ready(&it.clone().into()),
                (&export).into(),
            );
            let progress = |now: stent::Progress| progress(now.into());
            stent::Export::of_stopped(
                client.settings(),
                &export.socket,
                &options,
                sandbox,
                ready,
                progress,
            )?
            .into()
        }
        None => client.export(&export, ready, progress)?,
    };
    let read = got.per_disk.iter().map(|disk| disk.copied_bytes).sum();
    tracing::info!(
        "the export has ended, and its clients read {}",
        HumanBytes(read)
    );
    failure.map_or(Ok(()), Err)
}

fn detach(client: &Client, export: &Export, as_json: bool) -> Result<(), Failure> {
    let job = client.start_export(export)?;
    if let Some(problem) = job.problem {
        return Err(ClientError::from(problem).into());
    }
    let exported = job.export.as_ref().ok_or_else(|| {
        failure!(
            NotRunning,
            "the VM ended before the export was ready; try again"
        )
    })?;
    warn_of(exported);
    output::answer(as_json, &job, &(row("Job", &job.id) + &describe(exported)))
}

fn warn_of(exported: &Exported) {
    (exported.notes.iter()).for_each(|note| tracing::warn!("{note}"));
}

fn describe(exported: &Exported) -> String {
    let mut text = row("Socket", printable(&exported.socket.to_string_lossy()));
    text += &row("Id", &exported.id);
    text.extend(exported.base.iter().map(|id| row("Base", id)));
    text += &row("Taken", &exported.taken_at);
    text += &row("Consistency", describe_consistency(exported.consistency));
    text + &String::from_iter(exported.exports.iter().map(describe_file))
}

fn describe_file(file: &ExportedFile) -> String {
    let mut text = format!("{}, {}", file.name, HumanBytes(file.bytes));
    text.extend((file.bitmap.iter()).map(|name| format!(", with qemu:dirty-bitmap:{name}")));
    text.extend((file.no_bitmap_because.iter()).map(|why| format!(", with no bitmap, as {why}")));
    row("Export", printable(&text))
}
