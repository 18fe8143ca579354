//! The virtio devices other than virtio-scsi, one at a time.

mod balloon;
pub(super) mod net;
mod serial;
pub(super) mod transport;
mod vhost_user;

use stent_devices::testing::Rig;
use stent_devices::virtio::VirtioPci;
use stent_devices::virtio::rng::Rng;

use super::machine::Machine;
use super::{Devices, Guest, drive};
use crate::Input;
use transport::{ADDRESS, Transport};

pub fn run(input: &mut Input<'_>) {
    match input.below(10) {
        ..4 => drive::<net::Driver>(input),
        4 | 5 => drive::<serial::Driver>(input),
        6 => drive::<RngDriver>(input),
        7 | 8 => drive::<balloon::Driver>(input),
        _ => drive::<vhost_user::Driver>(input),
    }
}

#[derive(Default)]
struct RngDriver(Transport);

impl Guest for RngDriver {
    type Host = ();

    fn plug(rig: &Rig, _: u8) -> (Devices, ()) {
        (
            vec![VirtioPci::new(&rig.platform, ADDRESS, Rng).unwrap()],
            (),
        )
    }

    fn start(&mut self, machine: &Machine<()>, input: &mut Input<'_>) {
        self.0.start(machine, input);
    }

    fn step(&mut self, machine: &Machine<()>, input: &mut Input<'_>) {
        if input.one_in(2) {
            return self.0.meddle(machine, input);
        }
        let request = (input.bytes(1), input.index(8192));
        self.0.submit(machine, input, 0, request);
        input.reach_if(self.0.answered(machine, 0) != 0, "random bytes");
    }

    fn check(&mut self, machine: &Machine<()>) {
        self.0.submit(machine, &mut Input::default(), 0, (&[], 8));
        machine.wait_until(|| self.0.answered(machine, 0) == 1);
    }
}
