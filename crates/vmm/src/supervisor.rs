//! The thread that owns a machine: it builds it, does what is asked of it, and takes it apart.

use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};

use stent_sandbox::Batch;

use crate::event::Events;
use crate::machine::{Arrival, Machine, Panel, unconfined};
use crate::spec::Config;
use crate::vcpu::Halter;
use crate::{Error, ErrorKind, Event, Exit};

type Job = Box<dyn FnOnce(&mut Machine) + Send>;

/// Work for the supervisor, which it does in order while the guest runs on.
#[derive(Clone)]
pub(crate) struct Inbox(Sender<Job>);

impl Inbox {
    /// Returns at once. If the VM ends first, the job is dropped.
    pub fn post(&self, job: impl FnOnce(&mut Machine) + Send + 'static) {
        _ = self.0.send(Box::new(job));
    }

    /// Has the supervisor look at why the vCPUs have halted.
    pub fn wake(&self) {
        self.post(|_| {});
    }

    /// Waits for the result, so none of the VM's own threads may ask.
    pub fn ask<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Machine) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let (answer, answered) = mpsc::channel();
        self.post(move |machine| _ = answer.send(job(machine)));
        answered.recv().unwrap_or_else(|_| Err(Error::ended()))
    }
}

/// Builds the machine on the new thread, so that the caller's own is never pinned.
pub(crate) fn spawn(
    settings: Config,
    events: Arc<Events>,
    arrival: Option<Arrival>,
) -> Result<(JoinHandle<()>, Arc<Halter>, Panel), Error> {
    let (report, built) = mpsc::channel();
    let (inbox, jobs) = mpsc::channel();
    let supervise = move || {
        let machine = match start(&settings, &events, Inbox(inbox), arrival) {
            Ok((machine, panel)) => {
                _ = report.send(Ok((machine.halter(), panel)));
                machine
            }
            Err(error) => return drop(report.send(Err(error))),
        };
        // The settings may hold the serial port's descriptors.
        drop(settings);
        // The machine is gone, and its files closed, before anyone hears of the end.
        let run = AssertUnwindSafe(|| run(machine, jobs, &events));
        let outcome = panic::catch_unwind(run).unwrap_or_else(|_| Err(panicked()));
        events.pulses.set_supervisor_busy(false);
        events.post(Event::Ended(outcome));
    };
    let thread = thread::Builder::new().name("supervisor".into());
    let thread = thread
        .spawn(supervise)
        .map_err(Error::host("start a thread"))?;
    match built.recv().unwrap_or_else(|_| Err(panicked())) {
        Ok((halter, panel)) => Ok((thread, halter, panel)),
        Err(error) => {
            _ = thread.join();
            Err(error)
        }
    }
}

fn start(
    settings: &Config,
    events: &Arc<Events>,
    inbox: Inbox,
    arrival: Option<Arrival>,
) -> Result<(Machine, Panel), Error> {
    let (blueprint, fill) = arrival.map(|it| (it.blueprint, it.fill)).unzip();
    // A guest that boots needs no device at first. One that arrives needs them all.
    let batch = blueprint.is_none().then(Batch::open);
    let (mut machine, panel) = Machine::build(settings, events, inbox, blueprint.as_ref())?;
    // While a failure still leaves every file as it was.
    batch.iter().try_for_each(Batch::wait).map_err(unconfined)?;
    machine.admit(settings, fill)?;
    if let Some(batch) = batch {
        machine.threads.enter();
        batch.close().map_err(unconfined)?;
    }
    panel.settings.refresh(&machine);
    Ok((machine, panel))
}

pub(crate) fn panicked() -> Error {
    let message = "stent has hit a bug of its own; please report the panic message";
    Error::new(ErrorKind::Host, message)
}

fn run(mut machine: Machine, jobs: Receiver<Job>, events: &Events) -> Result<Exit, Error> {
    loop {
        if let Some(outcome) = machine.proceed() {
            return outcome;
        }
        machine.confine_supervisor()?;
        events.pulses.set_supervisor_busy(false);
        let job = jobs.recv().map_err(|_| panicked())?;
        events.pulses.set_supervisor_busy(true);
        job(&mut machine);
    }
}
