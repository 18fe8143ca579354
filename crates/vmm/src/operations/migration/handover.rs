//! The source's side, from the pause on. It runs on the supervisor, so no other job comes between.
//!
//! The destination runs the guest only after `Go`, and the source only until it has sent that, or
//! again after a `Refusal`. If neither that nor `Running` comes, only the disks or a person can tell.

use std::time::{Duration, Instant};

use super::Settlement;
use super::disks::{self, Deal, Proof};
use super::link::Link;
use super::pages::Sender;
use super::wire::{Go, Kind};
use crate::machine::{Blueprint, Machine};
use crate::{Error, ErrorKind, Pause};

const UNKNOWN: &str = "nothing shows whether the destination has run the guest, or still can. Make \
    sure that it has ended, and read its log. If that says \"the guest has arrived\", end this copy \
    with `stent migrate DIR --settle there`. If not, go on with `stent migrate DIR --settle here \
    --destination-ended`";

/// Gives the downtime.
pub(super) fn give(
    machine: &mut Machine,
    link: &mut Link,
    sender: &mut Sender,
    offered: &Blueprint,
    deal: &Deal,
) -> Result<Duration, Error> {
    if machine.blueprint() != *offered {
        let message = "a drive came, went or changed during the migration; start it again";
        return Err(stayed(Error::new(ErrorKind::Busy, message)));
    }
    let start = Instant::now();
    let earlier = machine.pause(Pause::Migration)?;
    let paused = earlier == Some(Pause::Requested);
    let (failure, proof) = match say_go(machine, link, sender, paused, deal) {
        Err(error) => (link.refusal_or(error), None),
        Ok(proof) => match link.answer(Kind::Running) {
            Ok(Ok(_)) => {
                let downtime = start.elapsed();
                machine.depart();
                return Ok(downtime);
            }
            Ok(Err(refusal)) => (refusal, proof),
            Err(error) => return Err(unsettled(machine, earlier, proof, &error)),
        },
    };
    // The destination is out of the way, but the files were free for any other VM.
    if let Err(error) = machine.take_files() {
        let both = Error::new(error.kind(), format_args!("{failure}; and then {error}"));
        return Err(unsettled(machine, earlier, proof, &both));
    }
    disks::forget_tickets(machine);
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
    deal: &Deal,
) -> Result<Option<Proof>, Error> {
    // First, as reading a vCPU's state can make KVM write to the guest's memory.
    let state = machine.capture()?;
    sender.collect()?;
    sender.send(link, true)?;
    link.tell(Kind::State, &state)?;
    // While the destination loads the state.
    machine.flush_disks()?;
    link.expect(Kind::Ready)?;
    let ready = Instant::now();
    link.watch().commit()?;
    let (departure, proof) = deal.give(machine, ready)?;
    link.tell_value(Kind::Go, &Go { paused, departure })?;
    Ok(proof)
}

pub(super) fn stayed(error: Error) -> Error {
    match error.kind() {
        ErrorKind::Ended | ErrorKind::Unsettled => error,
        kind => Error::new(kind, format_args!("{error}. The guest stays here")),
    }
}

fn unsettled(
    machine: &mut Machine,
    earlier: Option<Pause>,
    proof: Option<Proof>,
    cause: &Error,
) -> Error {
    machine.hold_unsettled(earlier, proof);
    let message = format!("{cause}. The VM stays paused, as {}", Pause::Unsettled);
    tracing::warn!("{message}");
    Error::new(ErrorKind::Unsettled, message)
}

pub(super) fn settle(machine: &mut Machine, settlement: Settlement) -> Result<(), Error> {
    if settlement == Settlement::There {
        machine.depart();
        return Ok(());
    }
    let (proof, is_stated) = (machine.proof(), settlement == Settlement::DestinationEnded);
    let check = |machine: &Machine| match is_stated || proof.is_some_and(|it| it.holds(machine)) {
        true => Ok(()),
        false => Err(Error::new(ErrorKind::Unsettled, UNKNOWN)),
    };
    // Once before the locks too, as that tells of a guest that has run, and a lock doesn't.
    let taken = (machine.check_untouched()).and_then(|()| machine.take_files_if(check));
    taken.map_err(|error| match error.kind() {
        ErrorKind::Unsettled => error,
        kind => Error::new(
            kind,
            format_args!(
                "the guest can't go on here, as {error}. If the destination has run it, end this \
                 copy with `stent migrate DIR --settle there`"
            ),
        ),
    })?;
    disks::forget_tickets(machine);
    machine.end_unsettled();
    Ok(())
}
