use std::time::Duration;

use proptest::prelude::*;

use super::*;
use crate::EventStream;

/// It panics at whatever a real machine would not survive.
#[derive(Debug, Default)]
struct Model {
    vcpus_are_in: bool,
    clocks_stand: bool,
    is_quiesced: bool,
    halt: Option<Halt>,
    attempt: u64,
    reboots: u64,
    host: Surroundings,
    /// Its guest is in a snapshot or on another host.
    has_left: bool,
}

#[derive(Clone, Debug, Default)]
struct Surroundings {
    disk_is_stuck: bool,
    loss: Option<Loss>,
    recovers: bool,
    pause_is_wanted: bool,
}

impl Hardware for Model {
    fn leave(&mut self) {
        self.vcpus_are_in = false;
    }

    fn enter(&mut self) {
        assert!(!self.clocks_stand && !self.is_quiesced, "{self:?}");
        self.vcpus_are_in = true;
    }

    fn halt(&mut self, reason: Halt) {
        reason.record(&mut self.halt);
    }

    fn halt_reason(&self) -> Option<Halt> {
        self.halt.clone()
    }

    fn reboot(&mut self) -> Option<Result<Halt, Error>> {
        assert!(!self.vcpus_are_in);
        let halt = self.halt.take_if(|it| it.is_reboot())?;
        (self.reboots, self.attempt) = (self.reboots + 1, self.attempt + 1);
        Some(Ok(halt))
    }

    fn stop_clocks(&mut self) -> Result<(), Error> {
        assert!(!self.vcpus_are_in);
        self.clocks_stand = true;
        Ok(())
    }

    fn hold_clocks(&mut self) {
        assert!(self.clocks_stand);
    }

    fn start_clocks(&mut self) -> Result<(), Error> {
        assert!(!self.vcpus_are_in && self.clocks_stand);
        self.clocks_stand = false;
        Ok(())
    }

    fn quiesce(&mut self) {
        assert!(!self.vcpus_are_in);
        self.is_quiesced = true;
    }

    fn resume_devices(&mut self) {
        assert!(self.is_quiesced && !self.has_left, "{self:?}");
        (self.is_quiesced, self.attempt) = (false, self.attempt + 1);
    }

    fn attempt(&self) -> u64 {
        self.attempt
    }

    fn disks_fall_idle(&mut self) -> bool {
        !self.host.disk_is_stuck
    }

    fn check_reservations(&mut self) -> Result<(), Loss> {
        self.host.loss.clone().map_or(Ok(()), Err)
    }

    fn recover_reservations(&mut self) -> Result<bool, Loss> {
        self.check_reservations().map(|()| self.host.recovers)
    }

    fn is_pause_wanted(&self) -> bool {
        self.host.pause_is_wanted
    }

    fn blame(&self, what: &str) -> Error {
        Error::new(ErrorKind::Guest, what)
    }
}

struct Rig {
    lifecycle: Lifecycle,
    machine: Model,
    events: EventStream,
}

impl Rig {
    fn new(on_reboot: OnReboot, arrives: bool) -> Self {
        let events = Arc::<Events>::default();
        Self {
            lifecycle: Lifecycle::new(on_reboot, events.clone(), arrives),
            machine: Model {
                clocks_stand: arrives,
                is_quiesced: arrives,
                ..Model::default()
            },
            events: EventStream::new(events),
        }
    }

    fn apply(&mut self, request: Request) -> Result<(), ErrorKind> {
        let applied = self.lifecycle.apply(&mut self.machine, request);
        applied.map_err(|error| error.kind())
    }

    fn proceed(&mut self) -> Option<Result<Exit, Error>> {
        self.lifecycle.proceed(&mut self.machine)
    }

    /// The events that the requests cause in a running VM.
    fn after(&mut self, requests: impl IntoIterator<Item = Request>) -> Vec<Event> {
        for request in requests {
            self.apply(request).unwrap();
        }
        assert_eq!(self.proceed(), None);
        std::iter::from_fn(|| Some(self.events.next_timeout(Duration::ZERO)?.event)).collect()
    }
}

fn running() -> Rig {
    let mut rig = Rig::new(OnReboot::Restart, false);
    assert_eq!(rig.after([]), []);
    rig
}

fn disk_failed(attempt: u64) -> Request {
    let (serial, cause) = ("records".into(), "no space".into());
    Request::DiskFailed {
        serial,
        cause,
        attempt,
    }
}

fn fenced() -> Loss {
    Loss::Fenced(Error::new(ErrorKind::Busy, "fenced"))
}

#[test]
fn a_hold_gives_the_guest_back_as_it_was() {
    use Event::{Paused, Resumed};
    let requested = || Paused(Pause::Requested);
    for (hold, if_running, if_paused) in [
        (Hold::Instant, vec![], vec![]),
        (Hold::Save, vec![Paused(Pause::Saving), Resumed], vec![]),
        (Hold::Dump, vec![Paused(Pause::Dumping), Resumed], vec![]),
        (
            Hold::Migration,
            vec![Paused(Pause::Migration), Resumed],
            vec![Paused(Pause::Migration), requested()],
        ),
    ] {
        let (mut rig, both) = (running(), [Request::Hold(hold), Request::Release]);
        assert_eq!(rig.after(both.clone()), if_running);
        assert_eq!(rig.after([Request::Pause]), [requested()]);
        assert_eq!(rig.after(both), if_paused);
    }
}

#[test]
fn a_pause_that_waits_behind_a_save_lets_the_guest_run_no_instruction() {
    let mut rig = running();
    rig.machine.host.pause_is_wanted = true;
    let events = rig.after([Request::Hold(Hold::Save), Request::Release]);
    assert_eq!(events, [Pause::Saving, Pause::Requested].map(Event::Paused));
}

#[test]
fn a_reboot_that_is_due_comes_before_a_save_and_after_a_dump() {
    use Event::{Paused, Rebooted, Resumed};
    for (hold, expected) in [
        (Hold::Save, [Rebooted, Paused(Pause::Saving), Resumed]),
        (Hold::Dump, [Paused(Pause::Dumping), Resumed, Rebooted]),
    ] {
        let requests = [Request::Reset, Request::Hold(hold), Request::Release];
        assert_eq!(running().after(requests), expected);
    }
}

#[test]
fn a_disk_failure_pauses_nothing_once_its_request_has_been_retried() {
    let mut rig = running();
    let retry = [Request::Hold(Hold::Instant), Request::Release];
    assert_eq!(rig.after(retry.into_iter().chain([disk_failed(0)])), []);
    let events = rig.after([disk_failed(1), disk_failed(1)]);
    assert!(matches!(events[..], [Event::Paused(Pause::Disk { .. })]));
}

#[test]
fn a_guest_that_may_be_elsewhere_runs_only_once_that_is_settled() {
    let mut rig = running();
    rig.after([Request::Hold(Hold::Migration), Request::Unsettle]);
    for request in [Request::Resume, Request::Reset, Request::Hold(Hold::Save)] {
        assert_eq!(rig.apply(request), Err(ErrorKind::Unsettled));
    }
    let dump = [Request::Hold(Hold::Dump), Request::Release];
    assert_eq!(rig.after(dump.into_iter().chain([Request::Wake])), []);
    assert_eq!(rig.after([Request::Settle]), [Event::Resumed]);
}

#[test]
fn a_guest_that_is_stopped_as_it_is_settled_ends_settled() {
    let mut rig = running();
    rig.after([Request::Hold(Hold::Migration), Request::Unsettle]);
    rig.machine.halt(Halt::Stop);
    assert_eq!(rig.apply(Request::Settle), Ok(()));
    assert_eq!(rig.proceed(), Some(Ok(Exit::Stopped)));
    rig.lifecycle.events.post(Event::Ended(Ok(Exit::Stopped)));
    assert!(!rig.lifecycle.events.has_ended_unsettled());
}

#[test]
fn a_paused_guest_that_has_been_fenced_ends_without_running() {
    let mut rig = running();
    rig.after([Request::Pause]);
    rig.machine.host.loss = Some(fenced());
    rig.apply(Request::Resume).unwrap();
    assert!(rig.machine.is_quiesced && rig.proceed().unwrap().is_err());
}

#[derive(Clone, Debug)]
enum Happening {
    Request(Request),
    Halt(Halt),
    Surroundings(Surroundings),
    Proceed,
}

fn happenings() -> impl Strategy<Value = Vec<Happening>> {
    use Request::*;
    use prop::sample::select;
    let mut requests = vec![Halted, Pause, Resume, Wake, Reset, CheckReservations];
    requests.extend([Release, Release, Unsettle, Settle]);
    let holds = {
        use super::Hold::*;
        [Instant, Save, Dump, Migration]
    };
    requests.extend(holds.map(Hold));
    let ends = [Halt::Stop, Halt::PowerOff, Halt::Saved, Halt::Migrated];
    let (serial, cause) = ("lun".into(), "lapsed".into());
    let loss = prop::option::weighted(0.2, select(vec![fenced(), Loss::Lapsed { serial, cause }]));
    let host =
        (loss, any::<[bool; 3]>()).prop_map(|(loss, [stuck, recovers, wanted])| Surroundings {
            disk_is_stuck: stuck,
            loss,
            recovers,
            pause_is_wanted: wanted,
        });
    let one = prop_oneof![
        40 => select(requests).prop_map(Happening::Request),
        5 => (0..4u64).prop_map(|attempt| Happening::Request(disk_failed(attempt))),
        3 => select(vec![Halt::Reset, Halt::TripleFault]).prop_map(Happening::Halt),
        1 => select(Vec::from(ends)).prop_map(Happening::Halt),
        5 => host.prop_map(Happening::Surroundings),
        15 => Just(Happening::Proceed),
    ];
    prop::collection::vec(one, 0..60)
}

proptest! {
    #![proptest_config(stent_testkit::seeded(2000))]

    /// The state, the machine and the events each say whether the guest runs.
    #[test]
    fn no_order_of_requests_leaves_a_vm_in_two_states(
        happenings in happenings(),
        on_reboot in prop::sample::select(&[OnReboot::Restart, OnReboot::Stop][..]),
        arrives: bool,
    ) {
        let (mut rig, mut outcome) = (Rig::new(on_reboot, arrives), None);
        for happening in happenings {
            let before = rig.lifecycle.state.clone();
            match happening.clone() {
                Happening::Request(request) => {
                    if rig.apply(request).is_err() {
                        prop_assert_eq!(&rig.lifecycle.state, &before);
                    }
                }
                Happening::Halt(halt) => {
                    let is_held = matches!(before, State::Held { .. } | State::Unsettled { .. });
                    rig.machine.has_left |= is_held && matches!(halt, Halt::Saved | Halt::Migrated);
                    rig.machine.halt(halt);
                }
                Happening::Surroundings(host) => rig.machine.host = host,
                Happening::Proceed => {
                    let is_ending = rig.lifecycle.is_ending(rig.machine.halt_reason());
                    let now = rig.proceed();
                    prop_assert!(outcome.is_none() || outcome == now);
                    prop_assert_eq!(now.is_some(), is_ending);
                    prop_assert_eq!(rig.machine.vcpus_are_in, rig.lifecycle.state == State::Running);
                    outcome = now;
                }
            }
            let (Rig { lifecycle, machine, .. }, state) = (&rig, &rig.lifecycle.state);
            prop_assert_eq!(lifecycle.events.reboots(), machine.reboots);
            let stands = (machine.clocks_stand, machine.is_quiesced);
            match state {
                State::Ended(_) => {
                    prop_assert!(!machine.vcpus_are_in);
                    continue;
                }
                State::Running => prop_assert_eq!(stands, (false, false)),
                State::Held { devices_run: true, .. } => prop_assert_eq!(stands, (true, false)),
                _ => prop_assert_eq!(stands, (true, true)),
            }
            prop_assert!(!machine.vcpus_are_in || *state == State::Running);
            prop_assert_eq!(lifecycle.events.pause(), state.pause());
            if matches!(before, State::Unsettled { .. }) && before != *state {
                prop_assert!(matches!(happening, Happening::Request(Request::Settle)));
            }
        }
    }
}
