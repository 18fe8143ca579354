//! Runs many VMs in one process, and starts again any that fails. It ends when all have powered off.
//!
//!     cargo run --example many_vms -- DIR...
//!
//! Each VM keeps its control socket, so `stent status`, `stent stop` and the others work on it. One
//! thread follows all their events. Under an async runtime, each would be a task that awaits
//! `EventStream::next_async`.

use std::error::Error;
use std::path::PathBuf;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use stent::control::Control;
use stent::{Config, Event, EventStream, Exit, OnReboot, Vm};

/// The wait before a restart doubles with each failure in a row.
const FIRST_WAIT: Duration = Duration::from_millis(500);
const LONGEST_WAIT: Duration = Duration::from_secs(60);

struct Member {
    directory: PathBuf,
    state: State,
    wait: Duration,
}

enum State {
    Due(Instant),
    Running {
        since: Instant,
        events: EventStream,
        /// It owns the VM.
        _control: Option<Control>,
    },
    Done,
}

fn main() -> Result<(), Box<dyn Error>> {
    let members = std::env::args_os().skip(1).map(|directory| Member {
        directory: directory.into(),
        state: State::Due(Instant::now()),
        wait: FIRST_WAIT,
    });
    let mut fleet: Vec<_> = members.collect();
    if fleet.is_empty() {
        return Err("usage: many_vms DIR...".into());
    }
    let waker = Waker::from(Arc::new(Unpark(thread::current())));
    loop {
        for member in &mut fleet {
            member.tend(&mut Context::from_waker(&waker));
        }
        fleet.retain(|member| !matches!(member.state, State::Done));
        match fleet.iter().filter_map(Member::due).min() {
            Some(due) => thread::park_timeout(due.saturating_duration_since(Instant::now())),
            None if fleet.is_empty() => return Ok(()),
            None => thread::park(),
        }
    }
}

impl Member {
    fn due(&self) -> Option<Instant> {
        match self.state {
            State::Due(time) => Some(time),
            _ => None,
        }
    }

    fn tend(&mut self, context: &mut Context<'_>) {
        if self.due().is_some_and(|due| due <= Instant::now())
            && let Err(error) = self.start()
        {
            self.try_again(&error);
        }
        while let State::Running { events, .. } = &mut self.state
            && let Poll::Ready(Some(notice)) = events.poll_next(context)
        {
            match notice.event {
                Event::Ended(Err(error)) => self.try_again(&error),
                Event::Ended(Ok(Exit::Crashed(crash))) => self.try_again(&crash),
                Event::Ended(Ok(Exit::Rebooted)) => self.try_again(&"the guest reset itself"),
                Event::Ended(Ok(exit)) => {
                    self.state = State::Done;
                    self.say(format_args!("ended: {exit:?}"));
                }
                other => self.say(format_args!("{other:?}")),
            }
        }
    }

    fn start(&mut self) -> Result<(), Box<dyn Error>> {
        // A reset then ends the VM, so a guest that can't boot doesn't loop at full speed.
        let config = Config::load(&self.directory)?
            .into_builder()
            .sandbox(stent::Sandbox::On);
        let vm = Arc::new(Vm::start(config.on_reboot(OnReboot::Stop).build())?);
        self.state = State::Running {
            since: Instant::now(),
            events: vm.events(),
            _control: Control::start(&vm, Vec::new())?,
        };
        self.say(format_args!("started"));
        Ok(())
    }

    fn try_again(&mut self, cause: &dyn std::fmt::Display) {
        if matches!(self.state, State::Running { since, .. } if since.elapsed() > LONGEST_WAIT) {
            self.wait = FIRST_WAIT;
        }
        self.state = State::Due(Instant::now() + self.wait);
        self.say(format_args!("failed: {cause}"));
        self.wait = LONGEST_WAIT.min(2 * self.wait);
    }

    fn say(&self, news: std::fmt::Arguments<'_>) {
        println!("{} {news}", self.directory.display());
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}
