//! The source's side, up to the pause.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use stent_block::Image;

use super::address::Endpoint;
use super::disks::{Disks, Terms};
use super::link::Link;
use super::pace::Pace;
use super::pages::Sender;
use super::throttle::Throttle;
use super::watch::Watch;
use super::wire::{KEEP_ALIVE, Kind, Offer};
use super::{Migrated, Migration, Route, handover, socket, tls};
use crate::error::Explain;
use crate::instance::Instance;
use crate::lifecycle::{Inbox, Request};
use crate::plan::Blueprint;
use crate::{Error, ErrorKind, Vm};

/// Huge pages for a large guest take long to clear.
const BUILD_PATIENCE: Duration = Duration::from_secs(600);

pub(super) fn send(vm: &Vm, migration: Migration, watch: &Arc<Watch>) -> Result<Migrated, Error> {
    let start = Instant::now();
    let (mut pace, timeout) = (
        Pace::new(migration.downtime, migration.throttles),
        migration.timeout,
    );
    let (blueprint, network, disks) = vm.ask(|instance| {
        instance.lifecycle.check_settled()?;
        let (network, drives) = (&instance.resources.network, &instance.resources.drives);
        Ok((instance.blueprint(), network.held(), Disks::of(drives)))
    })?;
    let offer = Offer {
        timeout_ms: timeout.as_millis().try_into().unwrap_or(u64::MAX),
        network,
        disks: Some(disks.clone()),
    };
    let copy = || {
        check_disks_answer(vm)?;
        renew_reservations(vm, watch)?;
        let mut link = dial(migration, watch)?;
        watch.update(|progress| progress.step = "checking the destination");
        if let Some(record) = vm.ask(|instance| Ok(instance.record()))? {
            record.write();
        }
        let terms = propose(&mut link, &offer, &blueprint, timeout)?;
        let mut sender = vm.ask(|instance| Sender::new(&instance.machine))?;
        let copied = copy_rounds(vm, &mut link, &mut sender, &mut pace);
        let (rounds, throttle) = copied.map_err(|error| link.refusal_or(error))?;
        check_disks_answer(vm)?;
        Ok((link, sender, terms, rounds, throttle))
    };
    let (mut link, mut sender, terms, rounds, throttle) = copy().map_err(handover::stayed)?;
    watch.update(|progress| progress.step = "handing over");
    let (downtime, bytes) = vm.ask(move |instance| {
        let agreement = disks.agree(terms);
        let downtime = handover::give(instance, &mut link, &mut sender, &blueprint, &agreement)?;
        Ok((downtime, sender.sent))
    })?;
    drop(throttle);
    Ok(Migrated {
        duration: start.elapsed(),
        downtime,
        bytes,
        rounds: rounds + 1,
        throttle_percent: 100 - pace.speed,
    })
}

/// The pause would wait for one that doesn't, with the guest stopped and too late for a cancel.
fn check_disks_answer(vm: &Vm) -> Result<(), Error> {
    match vm.stuck().into_iter().find(|it| it.disk.is_some()) {
        Some(stuck) => Err(Error::new(
            ErrorKind::Busy,
            format_args!("{stuck}; mend its storage, and migrate again"),
        )),
        None => Ok(()),
    }
}

/// Not in the pause, and not on the supervisor, as the storage may be slow to answer.
fn renew_reservations(vm: &Vm, watch: &Watch) -> Result<(), Error> {
    let images = vm.ask(written)?;
    let queue = vm.supervisor.queue.clone();
    let renew = move || {
        let renewed = images
            .iter()
            .try_for_each(|image| image.renew_reservation());
        renewed.map_err(|error| {
            queue.post(Request::CheckReservations);
            error.explain()
        })
    };
    wait_for_disks(renew, || watch.check())?
}

fn written(instance: &mut Instance) -> Result<Vec<Image>, Error> {
    Ok(instance.resources.drives.written().collect())
}

/// Disks may hang, so their `work` is left behind once `meanwhile` fails.
fn wait_for_disks<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
    mut meanwhile: impl FnMut() -> Result<(), Error>,
) -> Result<T, Error> {
    let (finish, finished) = mpsc::channel();
    let thread = thread::Builder::new().name("file-work".into());
    let thread = thread.spawn(move || _ = finish.send(work()));
    let thread = thread.map_err(Error::host("start a thread"))?;
    loop {
        match finished.recv_timeout(KEEP_ALIVE) {
            Ok(outcome) => {
                return thread
                    .join()
                    .map(|()| outcome)
                    .map_err(|_| Error::panicked());
            }
            Err(RecvTimeoutError::Timeout) => meanwhile()?,
            Err(RecvTimeoutError::Disconnected) => return Err(Error::panicked()),
        }
    }
}

fn dial(migration: Migration, watch: &Arc<Watch>) -> Result<Link, Error> {
    let timeout = migration.timeout;
    let (socket, tls) = match migration.route {
        Route::Socket(socket) => (socket::given(socket)?, None),
        Route::Address(address) => {
            let tls = match &address.0 {
                Endpoint::Unix(_) => None,
                Endpoint::Tcp { host, .. } => Some(
                    migration
                        .credentials
                        .ok_or_else(tls::required)?
                        .client(host)?,
                ),
            };
            (socket::connect(&address, watch, timeout)?, tls)
        }
    };
    let mut link = Link::new(socket, tls, "destination", watch.clone(), timeout);
    link.send_greeting()?;
    let versions = link.receive_greeting()?;
    link.check_versions(&versions)?;
    Ok(link)
}

fn propose(
    link: &mut Link,
    offer: &Offer,
    blueprint: &Blueprint,
    timeout: Duration,
) -> Result<Terms, Error> {
    link.tell_value(Kind::Offer, offer)?;
    link.tell(Kind::Blueprint, &blueprint.to_bytes())?;
    link.set_patience(BUILD_PATIENCE.min(timeout.saturating_mul(20)).max(timeout));
    let terms = link.expect(Kind::Accept)?;
    link.set_patience(timeout);
    match terms.is_empty() {
        true => Ok(Terms::default()),
        false => link.parse(&terms),
    }
}

/// Gives the number of rounds, and the throttle, which must last until the pause.
fn copy_rounds(
    vm: &Vm,
    link: &mut Link,
    sender: &mut Sender,
    pace: &mut Pace,
) -> Result<(u32, Option<Throttle>), Error> {
    let (mut rounds, mut throttle, mut has_flushed) = (0u32, None::<Throttle>, false);
    let mut left = sender.collect()?;
    loop {
        link.watch().update(|progress| {
            progress.total = sender.covered + left;
            progress.step = match (rounds, pace.is_throttling()) {
                (0, _) => "copying memory",
                (_, false) => "copying what has changed",
                (_, true) => "copying what has changed, with the guest slowed",
            };
        });
        let (start, sent_before) = (Instant::now(), sender.sent);
        sender.send(link, false)?;
        // So that the time is the link's and not its buffers', and the pause starts with them empty.
        link.synchronise()?;
        rounds = rounds.saturating_add(1);
        let took = start.elapsed();
        left = sender.collect()?;
        if pace.is_done_after(sender.sent - sent_before, took, left) {
            if std::mem::replace(&mut has_flushed, true) || !flush_disks(vm, link)? {
                return Ok((rounds, throttle));
            }
            left = sender.collect()?;
        }
        match &throttle {
            Some(throttle) => throttle.set(pace.speed),
            None if pace.is_throttling() => {
                throttle = Some(Throttle::start(vm.supervisor.queue.clone(), pace.speed)?);
            }
            None => {}
        }
    }
}

/// Writes out the host's cache while the guest still runs, so that little is left for the pause.
/// Gives false if there are no disks.
fn flush_disks(vm: &Vm, link: &mut Link) -> Result<bool, Error> {
    let images = vm.ask(written)?;
    link.watch()
        .update(|progress| progress.step = "writing out the disks");
    // A failure is the handover's to report.
    let has_disks = !images.is_empty();
    let flush = move || images.iter().for_each(|image| _ = image.flush());
    wait_for_disks(flush, || link.synchronise())?;
    Ok(has_disks)
}
