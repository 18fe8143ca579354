//! The SATA controller: its registers, its command lists, and ATA and packet commands.

use stent_devices::ahci::{ADDRESS, Ahci, MAX_PORTS};
use stent_devices::testing::{PciDriver, Rig};

use super::drives::{CD, DISK, Drives, SECTORS};
use super::machine::{Arena, Machine, aim};
use super::{Devices, Guest, drive};
use crate::Input;
use crate::scsi::Command;

const INTERRUPT_STATUS: u64 = 0x10;
const COMMAND: u64 = 0x18;
const LINK_CONTROL: u64 = 0x2C;
const ACTIVE_TAGS: u64 = 0x34;
const ISSUED_SLOTS: u64 = 0x38;
const RECEIVE: u64 = 0x10;
const START: u64 = 0x11;
const HALTING_CAUSES: u64 = 3 << 29;

const TRIM: u8 = 0x06;
const READ_DMA_EXT: u8 = 0x25;
const READ_LOG: u8 = 0x2F;
const READ_QUEUED: u8 = 0x60;
const WRITE_QUEUED: u8 = 0x61;
const PACKET: u8 = 0xA0;
const SET_FEATURES: u8 = 0xEF;
const OPCODES: &[u8] =
    b"\x25\x06\x06\x08\x20\x24\x29\x2F\x30\x34\x35\x39\x3D\x40\x42\x60\x60\x60\x61\x61\
    \x61\x90\xA1\xC4\xC5\xC6\xC8\xCA\xCE\xE0\xE1\xE5\xE7\xEA\xEC\xEF\xEF\xF5";

pub fn run(input: &mut Input<'_>) {
    drive::<Driver>(input);
}

#[derive(Default)]
struct Driver(Arena);

struct Port<'a> {
    machine: &'a Machine<Drives>,
    base: u64,
    list: u64,
}

impl<'a> Port<'a> {
    fn new(machine: &'a Machine<Drives>, index: u8) -> Self {
        let offset = 0x100 + 0x80 * u64::from(index);
        Self {
            machine,
            base: machine.pci(ADDRESS).bar(5).wrapping_add(offset),
            list: 0x1000 + 0x800 * u64::from(index),
        }
    }

    fn read(&self, register: u64) -> u64 {
        self.machine.read_mmio(self.base.wrapping_add(register), 4)
    }

    fn write(&self, register: u64, value: u64) {
        (self.machine).write_mmio(self.base.wrapping_add(register), 4, value);
    }

    fn start(&self, input: &mut Input<'_>) {
        self.write(COMMAND, 0);
        for (register, address) in [(0, self.list), (8, self.list + 0x400)] {
            let address = aim(input, address);
            self.write(register, address);
            self.write(register + 4, address >> 32);
        }
        self.write(COMMAND, RECEIVE);
        self.write(INTERRUPT_STATUS, u64::MAX);
        self.write(INTERRUPT_STATUS + 4, u64::MAX);
        self.write(COMMAND, START);
    }
}

impl Driver {
    /// Returns where the count of bytes moved will be.
    fn issue(&mut self, port: &Port<'_>, input: &mut Input<'_>, mut opcode: u8) -> u64 {
        let (machine, slot) = (port.machine, input.below(32));
        let lba = input.pick(&[0, SECTORS - 16]) + input.below(16);
        let (mut lba, mut count, mut features) = (input.usually(lba), 1 + input.below(16), 0);
        let (mut data, mut packet) = (vec![input.byte(); 512 * count as usize], [0; 16]);
        opcode = input.usually(opcode.into()) as u8;
        match opcode {
            READ_QUEUED | WRITE_QUEUED => (features, count) = (count, slot << 3),
            READ_LOG => (lba, count) = (input.pick(&[0x10, 0]), 1),
            SET_FEATURES => {
                features = input.pick(&[2, 3, 3, 0x55, 0x82]);
                count = input.bits(1);
            }
            TRIM => {
                data = (lba | input.usually(count) << 48).to_le_bytes().repeat(3);
                (features, count) = (1, 1);
            }
            PACKET => (packet, features) = (Command::for_drive(input).cdb, input.below(2)),
            _ => {}
        }
        let [count, features] = [count, features].map(|it| input.usually(it).to_le_bytes());
        let (device, lba) = (input.pick(&[0x40, 0x40, 0xC0, 0]), lba.to_le_bytes());
        let mut frame = [0; 0x80];
        frame[..4].copy_from_slice(&[0x27, 0x80, opcode, features[0]]);
        frame[4..8].copy_from_slice(&[lba[0], lba[1], lba[2], device]);
        frame[8..14].copy_from_slice(&[lba[3], lba[4], lba[5], features[1], count[0], count[1]]);
        if input.one_in(16) {
            // Either half of a software reset.
            (frame[1], frame[15]) = (0, input.pick(&[4, 0]));
        }
        input.damage(16, &mut frame[..16]);
        frame[0x40..0x50].copy_from_slice(&packet);

        let regions = self.0.scatter(machine, input, &data);
        let table = self
            .0
            .take(0x100 + 16 * regions.len())
            .next_multiple_of(0x80);
        let table = aim(input, table) & !0x7F;
        machine.store(table, &frame);
        for (index, &(address, length)) in (8..).zip(&regions) {
            let words = [address, length.wrapping_sub(1) << 32];
            machine.store_words(table.wrapping_add(16 * index), words);
        }
        let header = port.list + 32 * slot;
        let count = input.usually(regions.len() as u64) & 0xFFFF;
        machine.store_words(header, [5 | count << 16, table]);
        let slots = input.usually(1 << slot);
        if matches!(opcode, READ_QUEUED | WRITE_QUEUED) {
            port.write(ACTIVE_TAGS, slots);
        }
        port.write(ISSUED_SLOTS, slots);
        header + 4
    }
}

impl Guest for Driver {
    type Host = Drives;

    fn plug(rig: &Rig, shape: u8) -> (Devices, Drives) {
        let drives = Drives::new(shape);
        let mut units = drives.units.clone();
        if shape & 0b1100 == 0b1100 {
            units.resize(MAX_PORTS, units[2].clone());
        }
        let ahci = Ahci::new(&rig.platform, ADDRESS, units);
        (vec![ahci.unwrap()], drives)
    }

    fn start(&mut self, machine: &Machine<Drives>, input: &mut Input<'_>) {
        let pci = PciDriver::enable(machine, ADDRESS);
        let msi = pci.capability(5);
        pci.write_config(msi + 2, 2, input.below(2));
        machine.write_mmio(pci.bar(5) + 4, 4, 0x8000_0002);
        (0..5).for_each(|index| Port::new(machine, index).start(input));
    }

    fn step(&mut self, machine: &Machine<Drives>, input: &mut Input<'_>) {
        let (index, pci) = (
            input.pick(&[DISK, DISK, CD, CD, 2, 3, 3, 3, 4]),
            machine.pci(ADDRESS),
        );
        let port = Port::new(machine, index);
        match input.below(32) {
            ..22 => {
                if port.read(INTERRUPT_STATUS) & HALTING_CAUSES != 0 && !input.one_in(8) {
                    port.start(input);
                }
                let opcode = match index == CD && !input.one_in(4) {
                    true => PACKET,
                    false => input.pick(OPCODES),
                };
                let moved = self.issue(&port, input, opcode);
                if !input.one_in(2) {
                    machine.settle();
                    let goal = if index == CD {
                        "a packet's reply"
                    } else {
                        "a transfer"
                    };
                    input.reach_if(machine.load(moved, 4) != 0, goal);
                }
            }
            22..25 => machine.poke(input, port.base, 0x40),
            25 => {
                let length = input.pick(&[0x20, 0x1000]);
                machine.poke(input, pci.bar(5), length);
            }
            26 => machine.poke_port(input, (pci.bar(4) & 0xFFFF) + 0x10, 8),
            27 => machine.poke_config(input, ADDRESS),
            28 => [1, 0]
                .into_iter()
                .for_each(|it| port.write(LINK_CONTROL, it)),
            29 => machine.host.change_disc(input.one_in(2)),
            _ => port.start(input),
        }
    }

    fn check(&mut self, machine: &Machine<Drives>) {
        let port = Port::new(machine, DISK);
        let moved = self.issue(&port, &mut Input::default(), READ_DMA_EXT);
        machine.wait_until(|| port.read(ISSUED_SLOTS) == 0);
        assert_eq!(machine.load(moved, 4), 512);
        machine.host.check();
    }
}
