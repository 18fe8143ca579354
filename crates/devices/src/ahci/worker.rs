//! The I/O thread: starts the commands that are waiting, runs the engine once, reports their ends.
//!
//! It holds the controller's lock for the first and the last, never across a system call for I/O.
//! A command that its disk's limit delays, or that is held after a failure, waits in its slot.

#![expect(unsafe_code, reason = "the engine moves data straight to guest memory")]

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Instant;

use stent_block::{Engine, Event, IoError, Operation, SECTOR_SIZE};
use stent_sandbox::{Role, Thread};

use super::ata::{self, Protocol};
use super::command::Command;
use super::fis::TaskFile;
use super::hba::Hba;
use super::port::{Port, SLOTS, cause};
use crate::activity::{DiskLoad, Pending};
use crate::storage::{Action, Task, Ticket};
use crate::{Platform, Power};

const NAME: &str = "ahci0";

pub(super) fn spawn(hba: Arc<Hba>, platform: &Platform) -> io::Result<Thread> {
    let (activity, power) = (platform.activity.clone(), platform.power.clone());
    let mut engine = platform.activity.new_engine(NAME)?;
    engine.watch(hba.doorbell.as_fd(), 0)?;
    let add_load = |port| activity.add_disk_queue(format!("sata-{port}"));
    let loads = (0..hba.units.len()).map(add_load).collect();
    stent_sandbox::spawn_soon(NAME, Role::Disk, move || {
        activity.enlist_this_thread();
        let jobs = (0..hba.units.len() * SLOTS).map(|_| Job::default());
        let worker = PortWorker {
            engine,
            jobs: jobs.collect(),
            loads,
            tickets: hba.units.iter().map(|_| None).collect(),
            wake: None,
            power,
            hba: &hba,
        };
        if let Err(error) = worker.run() {
            tracing::error!("the SATA controller has stopped: {error}; restart the VM");
        }
        // The engine is gone, so no reset may wait for it.
        for port in &mut hba.lock().registers.ports {
            (0..SLOTS).for_each(|slot| _ = port.end_io(slot));
        }
        hba.progress.notify_all();
    })
}

struct PortWorker<'a> {
    engine: Engine,
    /// One for each slot of each port with a drive. An engine token is an index into this.
    jobs: Vec<Job>,
    /// For each port with a drive.
    loads: Vec<Arc<DiskLoad>>,
    tickets: Vec<Option<Ticket>>,
    /// When the first delayed command is due.
    wake: Option<Instant>,
    power: Arc<dyn Power>,
    hba: &'a Hba,
}

#[derive(Default)]
struct Job {
    command: Command,
    /// How many bytes move, and the drive's answer, if all goes well.
    length: usize,
    result: TaskFile,
    fills_buffer: bool,
    pending: Option<Pending>,
    /// While the host works on the command.
    task: Option<Task>,
}

impl PortWorker<'_> {
    fn run(mut self) -> io::Result<()> {
        let (hba, mut events) = (self.hba, Vec::new());
        loop {
            let mut state = hba.lock();
            for event in events.drain(..) {
                if let Event::Done { token, result } = event {
                    self.finish(&mut state.registers.ports, token as usize, result);
                }
            }
            if state.is_closing {
                return Ok(());
            }
            if state.is_paused || !hba.function.is_bus_master() {
                self.tickets.fill_with(|| None);
            } else {
                for (index, port) in state.registers.ports.iter_mut().enumerate() {
                    while let Some(slot) = port.waiting_slot()
                        && self.start(port, index, slot)
                    {}
                    if let Some(ticket) = self.tickets.get_mut(index) {
                        ticket.take_if(|_| !port.has_commands());
                    }
                }
            }
            hba.signal(&mut state, false);
            drop(state);
            hba.progress.notify_all();
            match self.wake.take() {
                Some(due) => self.engine.turn_until(due, &mut events)?,
                None => self.engine.turn(true, &mut events)?,
            }
        }
    }

    /// Returns whether the port may go on to its next command.
    fn start(&mut self, port: &mut Port, index: usize, slot: usize) -> bool {
        let (memory, unit) = (&self.hba.memory, &self.hba.units[index]);
        let token = index * SLOTS + slot;
        let job = &mut self.jobs[token];
        if job.command.load(memory, port.list_base, slot).is_err() {
            port.select(slot);
            port.halt(cause::HOST_BUS_FATAL);
            return false;
        }
        let request = job.command.request;
        let is_queued = matches!(Protocol::of(&request), Protocol::Queued { .. });
        if !is_queued && port.has_io() {
            return false;
        }
        if let Some(level) = request.software_reset() {
            port.select(slot);
            port.set_software_reset(level, Some(memory));
            return true;
        }
        let Some(drive) = &mut port.drive else {
            return false;
        };
        let (action, task);
        (action, task, job.result) = drive.execute(unit, &job.command, memory);
        let buffer = &job.command.buffer;
        job.length = match &action {
            Action::Reply(data) => data.len(),
            Action::Io { length, .. } => *length as usize,
        };
        let (service, now) = (unit.service(), Instant::now());
        if let Action::Io { operation, .. } = &action
            && let Some(due) = service.delay(operation, job.length, &mut self.tickets[index], now)
        {
            self.wake = Some(self.wake.map_or(due, |wake| wake.min(due)));
            return false;
        }
        port.select(slot);
        if is_queued {
            port.accept_queued(TaskFile::success(&request), Some(memory));
        }
        if job.length > buffer.len() && job.command.buffer_is_cut {
            port.halt(cause::HOST_BUS_FATAL);
            return false;
        }
        match (action, task) {
            (Action::Reply(data), _) => job.length = buffer.write(memory, 0, &data),
            // An empty drive has nothing to flush.
            (Action::Io { .. }, None) => {}
            (Action::Io { .. }, _) if job.length > buffer.len() => {
                port.raise(cause::OVERFLOW);
                job.fail(ata::ABORTED);
            }
            (Action::Io { operation, .. }, Some(task)) => {
                job.fills_buffer = matches!(operation, Operation::Read { .. });
                let has_data = job.fills_buffer || matches!(operation, Operation::Write { .. });
                let segments = buffer.segments(memory, 0..if has_data { job.length } else { 0 });
                let loads = [&self.loads[index], service.meter.of_thread(0)];
                job.pending = Some(Pending::begin(loads, &operation, job.length, now));
                // SAFETY: the segments are guest RAM, to which no reference is ever made, and
                // `self.hba` keeps it mapped for longer than the engine lives.
                unsafe {
                    self.engine
                        .submit(task.image(), operation, segments, token as u64)
                };
                job.task = Some(task);
                port.begin_io(slot, !is_queued);
                return true;
            }
        }
        job.report(port, self.hba);
        true
    }

    fn finish(&mut self, ports: &mut [Port], token: usize, result: Result<(), IoError>) {
        let (index, slot, job) = (token / SLOTS, token % SLOTS, &mut self.jobs[token]);
        let (port, unit) = (&mut ports[index], &self.hba.units[index]);
        if let Some(pending) = job.pending.take() {
            let loads = [&self.loads[index], unit.service().meter.of_thread(0)];
            pending.end(loads, result.is_ok(), Instant::now());
        }
        job.task = None;
        if job.fills_buffer {
            let buffer = &job.command.buffer;
            buffer.mark_dirty(&self.hba.memory, 0..job.length);
        }
        let is_awaited = port.end_io(slot);
        match result {
            Err(error) if is_awaited && unit.service().holds(&error) => {
                port.hold(slot);
                return self.power.pause_for_disk(unit.serial(), &error.to_string());
            }
            Err(error) => job.fail(ata::host_error(unit, &error)),
            Ok(()) => {}
        }
        if is_awaited {
            job.report(port, self.hba);
        }
    }
}

impl Job {
    fn fail(&mut self, error: u8) {
        (self.length, self.result) = (0, self.result.failed(error));
    }

    fn report(&self, port: &mut Port, hba: &Hba) {
        let dma = hba.dma();
        if let Some(memory) = dma {
            self.command.report_length(memory, self.length);
        }
        match Protocol::of(&self.command.request) {
            Protocol::Queued { tag } => return port.complete_queued(tag, self.result, dma),
            Protocol::Pio { to_host } if self.length != 0 => {
                let last_block = (self.length - 1) % SECTOR_SIZE as usize + 1;
                let fis = self.result.pio_setup_fis(to_host, last_block as u16);
                port.receive_pio_setup(&fis, to_host, dma);
            }
            _ => {}
        }
        port.complete(self.result, dma);
    }
}
