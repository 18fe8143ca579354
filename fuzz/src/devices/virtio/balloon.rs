//! The balloon, with a host that sets its target and asks for statistics.

use std::sync::Arc;
use std::time::Duration;

use stent_devices::testing::Rig;
use stent_devices::virtio::VirtioPci;
use stent_devices::virtio::balloon::{Balloon, BalloonHandle, PAGE};

use super::transport::{ADDRESS, Transport};
use crate::Input;
use crate::devices::machine::{BUFFERS, Machine, aim};
use crate::devices::{Devices, Guest};

const INFLATE: usize = 0;
const STATISTICS: usize = 2;
const REPORTS: usize = 3;
const LAST_PAGE: u64 = BUFFERS.end - PAGE;

#[derive(Default)]
pub struct Driver(Transport);

impl Guest for Driver {
    type Host = Arc<BalloonHandle>;

    fn plug(rig: &Rig, _: u8) -> (Devices, Arc<BalloonHandle>) {
        let handle = BalloonHandle::new().unwrap();
        let device = VirtioPci::new(&rig.platform, ADDRESS, Balloon(handle.clone()));
        (vec![device.unwrap()], handle)
    }

    fn start(&mut self, machine: &Machine<Arc<BalloonHandle>>, input: &mut Input<'_>) {
        self.0.start(machine, input);
    }

    fn step(&mut self, machine: &Machine<Arc<BalloonHandle>>, input: &mut Input<'_>) {
        match input.below(8) {
            0 | 1 => {
                let first = aim(input, LAST_PAGE) / PAGE;
                let pages = (first..).take(input.pick(&[1, 2, 9, 1030]));
                let mut list = Vec::from_iter(pages.flat_map(|it| (it as u32).to_le_bytes()));
                input.damage(4, &mut list);
                let queue = INFLATE + usize::from(input.one_in(4));
                self.0.submit(machine, input, queue, (&list, 0));
            }
            2 => {
                let mut figure = [input.pick(&[4, 6, 0]), 0, 1, 0, 0, 0, 0, 0, 0, 0];
                input.damage(2, &mut figure);
                let figures = figure.repeat(input.pick(&[1, 70]));
                self.0.submit(machine, input, STATISTICS, (&figures, 0));
            }
            3 | 4 => {
                let room = input.index(4 * PAGE as usize);
                self.0.submit(machine, input, REPORTS, (&[], room));
            }
            5 => {
                machine.host.want(input.number() as u32);
                let reading = machine.host.read(Duration::ZERO);
                input.reach_if(reading.reported != 0, "free pages");
            }
            _ => self.0.meddle(machine, input),
        }
    }

    fn check(&mut self, machine: &Machine<Arc<BalloonHandle>>) {
        machine.store(LAST_PAGE, &[1]);
        let list = ((LAST_PAGE / PAGE) as u32).to_le_bytes();
        (self.0).submit(machine, &mut Input::default(), INFLATE, (&list, 0));
        machine.wait_until(|| self.0.answered(machine, INFLATE) == 1);
    }
}
