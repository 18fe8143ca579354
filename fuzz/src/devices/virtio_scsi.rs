//! virtio-scsi: commands, task management and events, on real images and the real I/O engine.

use std::time::Duration;

use stent_devices::testing::Rig;
use stent_devices::virtio::VirtioPci;
use stent_devices::virtio::scsi::{Controller, Targets};

use super::drives::{CD, DISK, Drives, SECTORS};
use super::machine::Machine;
use super::virtio::transport::{ADDRESS, Transport};
use super::{Devices, Guest, drive};
use crate::Input;
use crate::scsi::Command;

const CONTROL_QUEUE: usize = 0;
const EVENT_QUEUE: usize = 1;
const REQUEST_QUEUE: usize = 2;
const RESPONSE_LENGTH: usize = 108;
/// The status, and then the transport's own code.
const OUTCOME: u64 = 10;

pub fn run(input: &mut Input<'_>) {
    drive::<Driver>(input);
}

type Host = (Drives, Targets);

#[derive(Default)]
struct Driver(Transport);

impl Driver {
    /// Returns where the response will be.
    fn send(&mut self, machine: &Machine<Host>, input: &mut Input<'_>, target: u8) -> u64 {
        let command = match target {
            CD => Command::for_drive(input),
            _ => Command::for_disk(input, SECTORS, 512),
        };
        let mut header = [0; 51];
        header[..4].copy_from_slice(&[1, target, input.pick(&[0, 0x40]), input.one_in(16).into()]);
        input.damage(32, &mut header[..8]);
        header[19..35].copy_from_slice(&command.cdb);
        let room = if command.data.is_empty() { 8192 } else { 0 };
        let room = input.usually((RESPONSE_LENGTH + room) as u64) as usize % 0x8000;
        let (queue, sent) = (
            REQUEST_QUEUE + input.index(2),
            [&header, &command.data[..]].concat(),
        );
        self.0.submit(machine, input, queue, (&sent, room))
    }
}

impl Guest for Driver {
    type Host = Host;

    fn plug(rig: &Rig, shape: u8) -> (Devices, Host) {
        let drives = Drives::new(shape);
        let targets: Targets = (0..).zip(drives.units.clone()).collect();
        let threads = 1 + usize::from(shape >> 2 & 1);
        let polling = Duration::from_micros((shape >> 3 & 1).into());
        let controller = Controller::new(targets.clone(), 2).tuned(Some(threads), Some(polling));
        let device = VirtioPci::new(&rig.platform, ADDRESS, controller).unwrap();
        (vec![device], (drives, targets))
    }

    fn start(&mut self, machine: &Machine<Host>, input: &mut Input<'_>) {
        self.0.start(machine, input);
    }

    fn step(&mut self, machine: &Machine<Host>, input: &mut Input<'_>) {
        let (drives, targets) = &machine.host;
        let target = input.pick(&[DISK, DISK, CD, 2, 3, 3, 3, 4]);
        match input.below(16) {
            ..10 => {
                let response = self.send(machine, input, target);
                let data = response.wrapping_add(RESPONSE_LENGTH as u64);
                let has_sector =
                    response != 0 && machine.load(data.wrapping_add(504), 8) != u64::MAX;
                let is_good = machine.load(response.wrapping_add(OUTCOME), 2) == 0;
                input.reach_if(is_good && has_sector, "a transfer");
            }
            10 | 11 => {
                let lun = [1, target, 0, 0];
                let mut request = match input.pick(&[0, 0, 0, 1, 2]) {
                    0 => [
                        [0; 4],
                        [input.byte() % 9, 0, 0, 0],
                        lun,
                        [0; 4],
                        [0; 4],
                        [0; 4],
                    ]
                    .concat(),
                    query => [[query, 0, 0, 0], lun, [0; 4], [0; 4]].concat(),
                };
                input.damage(16, &mut request);
                let response = self.0.submit(machine, input, CONTROL_QUEUE, (&request, 5));
                input.reach_if(machine.load(response, 2) == 0xFF00, "a task function");
            }
            12 => {
                match input.below(5) {
                    0 => targets.insert(4, drives.units[2].clone()),
                    1 => targets.remove(4),
                    2 => targets.announce_growth(DISK),
                    3 => drives.change_disc(input.one_in(2)),
                    _ => {}
                }
                self.0.submit(machine, input, EVENT_QUEUE, (&[], 16));
            }
            _ => self.0.meddle(machine, input),
        }
    }

    fn check(&mut self, machine: &Machine<Host>) {
        let response = self.send(machine, &mut Input::default(), DISK);
        machine.wait_until(|| self.0.answered(machine, REQUEST_QUEUE) == 1);
        assert_eq!(machine.load(response + OUTCOME, 2), 0);
        machine.host.0.check();
    }
}
