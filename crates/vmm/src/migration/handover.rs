//! The source's side, from the pause on. It runs on the supervisor, so no other job comes between.
//!
//! The destination runs the guest only after `Go`, and the source only until it has sent that, or
//! again after a `Refusal`. If neither that nor `Running` comes, only a person can tell.

use std::time::{Duration, Instant};

use super::Settlement;
use super::link::Link;
use super::pages::Sender;
use super::wire::{Go, Kind};
use crate::machine::{Blueprint, Machine};
use crate::{Error, ErrorKind, Pause};

/// Gives the downtime.
pub(super) fn give(
    machine: &mut Machine,
    link: &mut Link,
    sender: &mut Sender,
    offered: &Blueprint,
) -> Result<Duration, Error> {
    if machine.blueprint() != *offered {
        let message = "a drive came, went or changed during the migration; start it again";
        return Err(stayed(Error::new(ErrorKind::Busy, message)));
    }
    let start = Instant::now();
    let earlier = machine.pause(Pause::Migration)?;
    let paused = earlier == Some(Pause::Requested);
    let failure = match say_go(machine, link, sender, paused) {
        Err(error) => link.refusal_or(error),
        Ok(()) => match link.answer(Kind::Running) {
            Ok(Ok(_)) => {
                let downtime = start.elapsed();
                machine.depart();
                return Ok(downtime);
            }
            Ok(Err(refusal)) => refusal,
            Err(error) => return Err(unsettled(machine, earlier, &error)),
        },
    };
    if let Err(error) = machine.take_files() {
        let both = Error::new(error.kind(), format_args!("{failure}; and then {error}"));
        return Err(unsettled(machine, earlier, &both));
    }
    match earlier {
        Some(earlier) => _ = machine.pause(earlier),
        None => machine.resume(),
    }
    Err(stayed(failure))
}

/// After an error, `Go` has not left.
fn say_go(
    machine: &mut Machine,
    link: &mut Link,
    sender: &mut Sender,
    paused: bool,
) -> Result<(), Error> {
    // First, as reading a vCPU's state can make KVM write to the guest's memory.
    let state = machine.capture()?;
    sender.collect()?;
    sender.send(link, true)?;
    link.tell(Kind::State, &state)?;
    // While the destination loads the state.
    machine.flush_disks()?;
    link.expect(Kind::Ready)?;
    link.watch().commit()?;
    machine.give_up_files()?;
    link.tell_value(Kind::Go, &Go { paused })
}

pub(super) fn stayed(error: Error) -> Error {
    match error.kind() {
        ErrorKind::Ended | ErrorKind::Unsettled => error,
        kind => Error::new(kind, format_args!("{error}. The guest stays here")),
    }
}

fn unsettled(machine: &mut Machine, earlier: Option<Pause>, cause: &Error) -> Error {
    machine.hold_unsettled(earlier);
    let message = format!("{cause}. The VM stays paused, as {}", Pause::Unsettled);
    tracing::warn!("{message}");
    Error::new(ErrorKind::Unsettled, message)
}

pub(super) fn settle(machine: &mut Machine, settlement: Settlement) -> Result<(), Error> {
    if settlement == Settlement::There {
        machine.depart();
        return Ok(());
    }
    let taken = machine
        .check_untouched()
        .and_then(|()| machine.take_files());
    taken.map_err(|error| {
        Error::new(
            error.kind(),
            format_args!(
                "the guest can't go on here, as {error}. If the destination has run it, end this \
                 copy with `stent migrate DIR --settle there`"
            ),
        )
    })?;
    machine.end_unsettled();
    Ok(())
}
