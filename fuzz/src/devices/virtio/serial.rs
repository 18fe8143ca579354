//! virtio-serial, with a host that talks to the agent.

use std::sync::Arc;
use std::time::{Duration, Instant};

use stent_devices::testing::Rig;
use stent_devices::virtio::VirtioPci;
use stent_devices::virtio::serial::{Channel, Serial};

use super::transport::{ADDRESS, Transport};
use crate::Input;
use crate::devices::machine::Machine;
use crate::devices::{Devices, Guest};

const CONTROL_IN: usize = 2;
const CONTROL_OUT: usize = 3;
const PORT_IN: usize = 4;
const PORT_OUT: usize = 5;
const PORT_OPEN: u8 = 6;

#[derive(Default)]
pub struct Driver(Transport);

impl Guest for Driver {
    type Host = Arc<Channel>;

    fn plug(rig: &Rig, _: u8) -> (Devices, Arc<Channel>) {
        let channel = Channel::new().unwrap();
        let device = VirtioPci::new(&rig.platform, ADDRESS, Serial(channel.clone()));
        (vec![device.unwrap()], channel)
    }

    fn start(&mut self, machine: &Machine<Arc<Channel>>, input: &mut Input<'_>) {
        self.0.start(machine, input);
    }

    fn step(&mut self, machine: &Machine<Arc<Channel>>, input: &mut Input<'_>) {
        match input.below(8) {
            ..3 => {
                let (event, value) = (input.pick(&[PORT_OPEN, PORT_OPEN, 0, 3]), !input.one_in(4));
                let mut message = [1, 0, 0, 0, event, 0, value.into(), 0];
                input.damage(8, &mut message);
                self.0.submit(machine, input, CONTROL_OUT, (&message, 0));
            }
            3 | 4 => {
                let (queue, room) = (input.pick(&[CONTROL_IN, PORT_IN, 0]), input.index(64));
                self.0.submit(machine, input, queue, (&[], room));
            }
            5 | 6 => {
                let connection = machine.host.connect();
                let line = [input.bytes(8), b"\n"].concat();
                self.0.submit(machine, input, PORT_OUT, (&line, 0));
                if let Ok(connection) = connection {
                    _ = connection.send(&vec![0; input.index(20_000)]);
                    let line = connection.read_line(Instant::now() + Duration::from_micros(200));
                    input.reach_if(line.is_ok(), "a line from the agent");
                }
            }
            _ => self.0.meddle(machine, input),
        }
    }

    fn check(&mut self, machine: &Machine<Arc<Channel>>) {
        assert!(!machine.host.is_open());
        let message = [1, 0, 0, 0, PORT_OPEN, 0, 1, 0];
        (self.0).submit(machine, &mut Input::default(), CONTROL_OUT, (&message, 0));
        machine.wait_until(|| machine.host.is_open());
    }
}
