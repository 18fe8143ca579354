//! The handle on a running VM.

use std::fmt;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread::JoinHandle;
use std::time::Duration;

use stent_vnc::keyboard;

use crate::event::Events;
use crate::jobs::Jobs;
use crate::machine::{Arrival, Machine, Panel};
use crate::vcpu::{Halt, Halter, Tally};
use crate::{
    Config, Crash, Error, EventStream, Exit, Pause, Size, Snapshot, Unclaimed, supervisor,
};

/// A running VM. Any thread may use it, and a process may hold many.
///
/// Dropping it cuts the power, like [`Vm::stop`].
pub struct Vm {
    pub(crate) halter: Arc<Halter>,
    pub(crate) events: Arc<Events>,
    pub(crate) panel: Arc<Panel>,
    pub(crate) jobs: Arc<Jobs>,
    memory: Size,
    directory: Option<PathBuf>,
    /// A handle from [`Vm::share`] has none.
    supervisor: Option<JoinHandle<()>>,
}

/// Counts since a VM started, over all its vCPUs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Exits that KVM passed on to stent for an I/O port.
    pub port_exits: u64,
    /// Exits that KVM passed on to stent for a register in memory.
    pub mmio_exits: u64,
    /// How often the guest has rebooted.
    pub reboots: u64,
}

impl Vm {
    /// Builds the machine and starts the guest. If the VM last ended by being saved, the guest
    /// resumes from [that snapshot](Snapshot::awaited_by). After an error, no file has changed.
    pub fn start(config: Config) -> Result<Self, Error> {
        Self::start_with_progress(config, |_| ControlFlow::Continue(()))
    }

    /// Like [`Vm::start`], which takes long if it resumes a guest, or is the first start of a backup
    /// and so [checks](crate::Backup::verify) it.
    pub fn start_with_progress(
        mut config: Config,
        mut progress: impl FnMut(crate::Progress) -> ControlFlow<()>,
    ) -> Result<Self, Error> {
        if let Some(snapshot) = Snapshot::awaited_by(&config)? {
            tracing::info!(
                "the VM was saved, so it resumes from {}",
                snapshot.path().display()
            );
            return Self::restore(config, &snapshot, progress);
        }
        crate::operations::backup::check_first_start(&mut config, &mut progress)?;
        Self::launch(config, None)
    }

    /// Like [`Vm::start`], for a guest that has run elsewhere.
    pub(crate) fn arrive(mut config: Config, arrival: Arrival) -> Result<Self, Error> {
        crate::operations::backup::check_first_start(&mut config, &mut |_| {
            ControlFlow::Continue(())
        })?;
        Self::launch(arrival.blueprint.shape(config)?, Some(arrival))
    }

    fn launch(config: Config, arrival: Option<Arrival>) -> Result<Self, Error> {
        let events = Arc::<Events>::default();
        let (supervisor, halter, panel) =
            supervisor::spawn(config.clone(), events.clone(), arrival)
                .map_err(|error| config.locate(error))?;
        Ok(Self {
            halter,
            jobs: events.pulses.jobs.clone(),
            events,
            panel: Arc::new(panel),
            memory: config.spec.memory(),
            directory: config.directory.clone(),
            supervisor: Some(supervisor),
        })
    }

    /// A handle for a job's thread, on a VM that has not ended. Dropping it leaves the power on.
    pub(crate) fn share(&self) -> Result<Self, Error> {
        if self.is_ending() {
            return Err(Error::ended());
        }
        Ok(Self {
            halter: self.halter.clone(),
            events: self.events.clone(),
            panel: self.panel.clone(),
            jobs: self.jobs.clone(),
            memory: self.memory,
            directory: self.directory.clone(),
            supervisor: None,
        })
    }

    /// Where the VM keeps its state. A throwaway VM has no directory.
    pub fn directory(&self) -> Option<&Path> {
        self.directory.as_deref()
    }

    /// How many vCPUs the guest has.
    pub fn vcpus(&self) -> usize {
        self.panel.counters.len()
    }

    /// The guest's RAM.
    pub fn memory(&self) -> Size {
        self.memory
    }

    /// The firmware's code file, unless the VM starts a kernel directly.
    pub fn firmware(&self) -> Option<&Path> {
        self.panel.firmware.as_deref()
    }

    /// What the VM's owner should know, a sentence each: what an `auto` setting left out, and what
    /// about this host slows the guest or keeps it from running.
    pub fn notes(&self) -> &[String] {
        &self.panel.notes
    }

    /// The Hyper-V enlightenments that the guest is offered.
    pub fn enlightenments(&self) -> &[&'static str] {
        &self.panel.enlightenments
    }

    /// Where the VNC server listens, as the `vnc` setting would spell it.
    pub fn vnc_address(&self) -> Option<&str> {
        self.panel.vnc_address.as_deref()
    }

    /// The screen as a PNG file. After the VM has ended, it is the last picture.
    pub fn screenshot(&self) -> Result<Vec<u8>, Error> {
        let screen = self.panel.screen.as_deref().ok_or_else(|| {
            Error::config("the VM has no screen; set `display`, for instance to 1280x800")
        })?;
        Ok(stent_vnc::screenshot_png(screen))
    }

    /// Presses and releases keys together, as in `ctrl-alt-delete`, `enter` or `f2`, and waits until
    /// the guest has read them.
    pub fn press_keys(&self, chord: &str) -> Result<(), Error> {
        self.panel.typist.play(keyboard::chord(chord))
    }

    /// Like [`Vm::press_keys`] for each chord in turn. If one has an unknown key, none is pressed.
    pub fn press_chords(&self, chords: &[impl AsRef<str>]) -> Result<(), Error> {
        let chords = chords.iter().map(|chord| keyboard::chord(chord.as_ref()));
        let events = chords.collect::<Result<Vec<_>, _>>();
        self.panel.typist.play(events.map(|events| events.concat()))
    }

    /// Types text on a US keyboard, as fast as the guest reads it.
    pub fn type_text(&self, text: &str) -> Result<(), Error> {
        self.panel.typist.play(keyboard::text(text))
    }

    /// Stops the guest, and returns once none of its I/O is in flight. With Hyper-V's
    /// enlightenments its clocks stand still, and its agent sets the time afterwards. A VM that
    /// is already paused stays so, for the same reason.
    ///
    /// If that is [stuck](Vm::stuck), the result is an [`ErrorKind::Busy`](crate::ErrorKind::Busy),
    /// and the pause follows when it can.
    pub fn pause(&self) -> Result<(), Error> {
        let (answer, answered) = mpsc::channel();
        let wish = self.halter.wish_for_pause();
        self.halter.inbox.post(move |machine| {
            _ = answer.send(match machine.paused() {
                Some(_) => Ok(()),
                None => machine.pause(Pause::Requested).map(drop),
            });
            drop(wish);
        });
        // A save or a dump has the supervisor, and will leave the guest paused.
        if matches!(self.paused(), Some(Pause::Saving | Pause::Dumping)) {
            return Ok(());
        }
        wait_for(&answered, || {
            self.check_supervisor("the pause is not complete yet")
        })
    }

    /// Lets a paused guest run again.
    pub fn resume(&self) -> Result<(), Error> {
        self.ask(|machine| {
            machine.check_settled()?;
            machine.resume();
            Ok(())
        })
    }

    /// Why the VM is paused, if it is.
    pub fn paused(&self) -> Option<Pause> {
        self.events.pause()
    }

    /// Presses the reset button, which gives the guest no warning. A paused VM stays paused.
    pub fn reset(&self) -> Result<(), Error> {
        self.ask(|machine| {
            machine.check_settled()?;
            machine.halter().halt(Halt::Reset);
            Ok(())
        })?;
        // The supervisor reboots before it takes another job. Under `OnReboot::Stop` it takes none.
        self.ask(|_| Ok(())).or_else(|_| self.wait().map(drop))
    }

    /// Raises a non-maskable interrupt on the first vCPU. Windows then crashes and writes a dump.
    pub fn nmi(&self) -> Result<(), Error> {
        self.ask(|machine| {
            let raised = machine.while_still(|machine| machine.threads.vcpus[0].raise_nmi());
            raised?.map_err(Error::host("raise an NMI"))
        })
    }

    /// Runs `job` on the supervisor's thread. The guest runs on, but can't reboot or end meanwhile.
    /// If the supervisor is stuck in an earlier job, this one is withdrawn.
    pub(crate) fn ask<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Machine) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let (answer, answered) = mpsc::channel();
        let is_taken = Arc::new(AtomicBool::new(false));
        let is_withdrawn = is_taken.clone();
        self.halter.inbox.post(move |machine| {
            if !is_withdrawn.swap(true, SeqCst) {
                _ = answer.send(job(machine));
            }
        });
        wait_for(&answered, || {
            match self.check_supervisor("nothing was done") {
                Err(error) if !is_taken.swap(true, SeqCst) => Err(error),
                _ => Ok(()),
            }
        })
    }

    /// Whether the guest has stopped for good.
    pub(crate) fn is_ending(&self) -> bool {
        self.halter.reason().is_some_and(|halt| !halt.is_reboot())
    }

    /// Whether the VM ended in a [`Pause::Unsettled`], so that its guest may be running elsewhere.
    pub fn has_ended_unsettled(&self) -> bool {
        self.events.has_ended_unsettled()
    }

    /// Asks the guest to shut down, and returns at once.
    pub fn press_power_button(&self) {
        if let Some(chipset) = self.panel.chipset.upgrade() {
            chipset.press_power_button();
        }
    }

    /// Cuts the power and waits. Writes that the guest had finished are kept; what was still in
    /// its own memory is lost.
    pub fn stop(&self) -> Result<Exit, Error> {
        self.halter.halt(Halt::Stop);
        self.wait()
    }

    /// Waits for the VM to end. Its disks are then closed and unlocked.
    pub fn wait(&self) -> Result<Exit, Error> {
        loop {
            if let Some(outcome) = self.events.outcome(Duration::MAX) {
                return outcome;
            }
        }
    }

    /// Like [`Vm::wait`], but gives `None` if the VM still runs after `timeout`.
    pub fn wait_timeout(&self, timeout: Duration) -> Result<Option<Exit>, Error> {
        self.events.outcome(timeout).transpose()
    }

    /// The VM's events, from the oldest that is still kept. Each stream sees them all.
    pub fn events(&self) -> EventStream {
        EventStream::new(self.events.clone())
    }

    /// The latest crash that the guest has reported, in this boot or an earlier one.
    pub fn last_crash(&self) -> Option<Crash> {
        self.events.last_crash()
    }

    /// What the guest has looked for and the machine lacks: the first few hundred of each kind.
    pub fn unclaimed(&self) -> Vec<Unclaimed> {
        let mut total = Tally::default();
        for counters in &self.panel.counters {
            total.add(&counters.unclaimed.lock());
        }
        total.into_list()
    }

    /// The counts so far.
    pub fn stats(&self) -> Stats {
        let mut stats = Stats {
            reboots: self.events.reboots(),
            ..Stats::default()
        };
        for counters in &self.panel.counters {
            stats.port_exits += counters.port_exits.get();
            stats.mmio_exits += counters.mmio_exits.get();
        }
        stats
    }
}

/// Waits for a job's answer, for as long as `go_on` succeeds.
fn wait_for<T>(
    answered: &Receiver<Result<T, Error>>,
    go_on: impl Fn() -> Result<(), Error>,
) -> Result<T, Error> {
    loop {
        match answered.recv_timeout(Duration::from_millis(250)) {
            Ok(answer) => return answer,
            Err(RecvTimeoutError::Disconnected) => return Err(Error::ended()),
            Err(RecvTimeoutError::Timeout) => go_on()?,
        }
    }
}

impl Drop for Vm {
    fn drop(&mut self) {
        if let Some(supervisor) = self.supervisor.take() {
            self.halter.halt(Halt::Stop);
            _ = supervisor.join();
            self.jobs.join();
        }
    }
}

impl fmt::Debug for Vm {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Vm")
            .field("outcome", &self.events.outcome(Duration::ZERO))
            .finish_non_exhaustive()
    }
}
