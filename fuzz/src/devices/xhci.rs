//! The USB controller and the tablet: registers, commands, transfers and requests.

use stent_devices::pci::Address;
use stent_devices::testing::{PciDriver, Rig};
use stent_devices::usb::{Tablet, Xhci};

use super::machine::{BUFFERS, Machine, aim};
use super::{Devices, Guest, drive};
use crate::Input;

const ADDRESS: Address = Address::new(3, 0);
const USBCMD: u64 = 0x40;
const CRCR: u64 = 0x58;
const DCBAAP: u64 = 0x70;
const PORTSC: u64 = 0x480;
const IMAN: u64 = 0x1020;
const ERDP: u64 = 0x1038;
const DOORBELLS: u64 = 0x2000;
const POWER: u64 = 1 << 9;

const CONTEXT_TABLE: u64 = 0x1000;
const OUTPUT: u64 = 0x2000;
const INPUT: u64 = 0x3000;
const SEGMENT_TABLE: u64 = 0x4000;
const EVENTS: u64 = 0x5000;
const EVENT_COUNT: u64 = 16;
const RINGS: u64 = 0x6000;
/// Small and odd, so that links fall in the middle of transfers.
const RING_LENGTH: u64 = 13;
const COMMANDS: usize = 0;
const CONTROL: usize = 1;
const REPORTS: usize = 3;

const NORMAL: u64 = 1;
const SETUP: u64 = 2;
const DATA: u64 = 3;
const STATUS: u64 = 4;
const LINK: u64 = 6;
const EVENT_DATA: u64 = 7;
const ENABLE_SLOT: u64 = 9;
const ADDRESS_DEVICE: u64 = 11;
const CONFIGURE: u64 = 12;
const RESET_ENDPOINT: u64 = 14;
const SET_DEQUEUE: u64 = 16;
const CHAIN: u64 = 1 << 4;
const IOC: u64 = 1 << 5;
const IMMEDIATE: u64 = 1 << 6;

/// Setup packets: the length, the index, the value, the request and its type.
const GET_DEVICE: u64 = 0x0040_0000_0100_0680;
const SET_CONFIGURATION: u64 = 0x0000_0000_0001_0900;
const REQUESTS: &[u64] = &[
    GET_DEVICE,
    SET_CONFIGURATION,
    0x00FF_0000_0200_0680,
    0x00FF_0409_0302_0680,
    0x00FF_0000_2200_0681,
    0x0002_0000_0000_0080,
    0x0002_0081_0000_0082,
    0x0000_0000_0001_0300,
    0x0000_0081_0000_0302,
    0x0000_0081_0000_0102,
    0x0001_0000_0000_0880,
    0x0000_0000_0100_0A21,
    0x0006_0000_0100_01A1,
    0x0001_0000_0200_0921,
];

pub fn run(input: &mut Input<'_>) {
    drive::<Driver>(input);
}

/// A TRB's type, parameter, status and flags.
type Trb = (u64, u64, u64, u64);

#[derive(Default)]
struct Driver {
    /// How many TRBs have gone on each ring, and come off the event ring.
    produced: [u64; 4],
    consumed: u64,
}

fn register(machine: &Machine<Tablet>, offset: u64) -> u64 {
    machine.pci(ADDRESS).bar(0).wrapping_add(offset)
}

fn write(machine: &Machine<Tablet>, offset: u64, width: usize, value: u64) {
    machine.write_mmio(register(machine, offset), width, value);
}

impl Driver {
    /// Where the next TRB will go, with its cycle bit.
    fn enqueue_pointer(&self, ring: usize) -> u64 {
        let count = self.produced[ring];
        RINGS + 0x100 * ring as u64 + 16 * (count % RING_LENGTH) + (1 - count / RING_LENGTH % 2)
    }

    fn submit(
        &mut self,
        machine: &Machine<Tablet>,
        input: &mut Input<'_>,
        ring: usize,
        trbs: &[Trb],
    ) {
        for &(kind, parameter, status, flags) in trbs {
            let pointer = self.enqueue_pointer(ring);
            let (address, cycle) = (pointer & !1, pointer & 1);
            let words = [
                parameter,
                status & 0xFFFF_FFFF | (kind << 10 | flags | cycle) << 32,
            ];
            let mut words = words.map(u64::to_le_bytes);
            input.damage(48, words.as_flattened_mut());
            machine.store(address, words.as_flattened());
            self.produced[ring] += 1;
            if self.produced[ring].is_multiple_of(RING_LENGTH) {
                let link = LINK << 10 | flags & CHAIN | input.usually(2) & 0x3E | cycle;
                machine.store_words(address + 16, [aim(input, address & !0xFF), link << 32]);
            }
        }
        write(machine, DOORBELLS + 4 * ring.min(1) as u64, 4, ring as u64);
        if !input.one_in(8) {
            self.take_events(machine);
        }
    }

    fn take_events(&mut self, machine: &Machine<Tablet>) {
        for _ in 0..2 * EVENT_COUNT {
            let address = EVENTS + 16 * (self.consumed % EVENT_COUNT);
            if machine.load(address + 12, 1) & 1 == self.consumed / EVENT_COUNT % 2 {
                write(machine, IMAN, 4, 3);
                return write(machine, ERDP, 8, address | 8);
            }
            self.consumed += 1;
        }
    }

    fn command(
        &mut self,
        machine: &Machine<Tablet>,
        input: &mut Input<'_>,
        kind: u64,
        ring: usize,
    ) {
        let dequeue = self.enqueue_pointer(ring);
        let (endpoint_type, added) = (if ring == CONTROL { 4 } else { 7 }, 1 | 1 << ring);
        let mut contexts = [[0u64; 4]; 5];
        contexts[0][0] = added << 32 | input.usually(0) & 0xFFFF_FFFF;
        contexts[1][0] = 5 << 48 | (ring as u64) << 27 | 3 << 20;
        contexts[1 + ring][..2]
            .copy_from_slice(&[(64 << 16 | endpoint_type << 3 | 6) << 32, dequeue]);
        let words = contexts.as_flattened().iter();
        let mut bytes: Vec<_> = words.flat_map(|word| word.to_le_bytes()).collect();
        input.damage(16, &mut bytes);
        machine.store(INPUT, &bytes);
        let parameter = aim(input, if kind == SET_DEQUEUE { dequeue } else { INPUT });
        let variant = u64::from(input.one_in(16)) << 9;
        let flags = input.usually(1) << 24 | (ring as u64) << 16 | variant;
        self.submit(machine, input, COMMANDS, &[(kind, parameter, 0, flags)]);
    }

    fn control(&mut self, machine: &Machine<Tablet>, input: &mut Input<'_>, setup: u64) {
        let (length, reads) = (setup >> 48, (setup >> 7 & 1) << 16);
        let mut stages = vec![(SETUP, setup, 8, IMMEDIATE)];
        if length != 0 {
            let (buffer, first) = (aim(input, BUFFERS.start), input.pick(&[length, length / 2]));
            stages.push((
                DATA,
                buffer,
                first,
                reads | CHAIN | input.pick(&[0, 4, IOC, IMMEDIATE]),
            ));
            stages.push((NORMAL, BUFFERS.start + first, length - first, CHAIN));
            stages.push((EVENT_DATA, 0, 0, IOC));
        }
        stages.push((STATUS, 0, 0, IOC | reads ^ 1 << 16));
        self.submit(machine, input, CONTROL, &stages);
    }

    fn get_device(&mut self, machine: &Machine<Tablet>) -> bool {
        machine.store(BUFFERS.start, &[0]);
        self.control(machine, &mut Input::default(), GET_DEVICE);
        machine.load(BUFFERS.start, 2) == 0x0112
    }
}

impl Guest for Driver {
    type Host = Tablet;

    fn plug(rig: &Rig, _: u8) -> (Devices, Tablet) {
        let tablet = Tablet::new();
        let xhci = Xhci::new(&rig.platform, ADDRESS, vec![Box::new(tablet.clone())]);
        (vec![xhci], tablet)
    }

    fn start(&mut self, machine: &Machine<Tablet>, input: &mut Input<'_>) {
        *self = Self::default();
        let pci = PciDriver::enable(machine, ADDRESS);
        if input.one_in(2) {
            pci.enable_msix();
        }
        machine.store(0, &[0; RINGS as usize + 0x400]);
        machine.store_words(CONTEXT_TABLE + 8, [aim(input, OUTPUT), OUTPUT + 0x800]);
        machine.store_words(
            SEGMENT_TABLE,
            [aim(input, EVENTS), input.usually(EVENT_COUNT)],
        );
        write(machine, DCBAAP, 8, aim(input, CONTEXT_TABLE));
        write(machine, CRCR, 8, aim(input, RINGS) | 1);
        for interrupter in [IMAN, IMAN + 0x20].into_iter().take(1 + input.index(2)) {
            write(machine, interrupter + 8, 4, 1);
            write(machine, interrupter + 0x18, 8, EVENTS);
            write(machine, interrupter + 0x10, 8, aim(input, SEGMENT_TABLE));
            write(machine, interrupter, 4, 2);
        }
        write(machine, USBCMD, 4, input.pick(&[5, 0x405]));
        write(machine, PORTSC, 4, POWER | 1 << 4);
        self.command(machine, input, ENABLE_SLOT, CONTROL);
        self.command(machine, input, ADDRESS_DEVICE, CONTROL);
        self.command(machine, input, CONFIGURE, REPORTS);
        self.control(machine, input, SET_CONFIGURATION);
    }

    fn step(&mut self, machine: &Machine<Tablet>, input: &mut Input<'_>) {
        let ring = input.pick(&[CONTROL, REPORTS, CONTROL, REPORTS, 2]);
        match input.below(16) {
            0..4 => {
                let mut setup = input.pick(REQUESTS).to_le_bytes();
                input.damage(3, &mut setup);
                self.control(machine, input, u64::from_le_bytes(setup));
            }
            4 | 5 => {
                machine.store(BUFFERS.start, &[0; 6]);
                let first = (NORMAL, aim(input, BUFFERS.start), input.usually(6), CHAIN);
                self.submit(machine, input, ring, &[first, (EVENT_DATA, 0, 0, IOC)]);
                let is_report = ring == REPORTS && machine.load(BUFFERS.start, 6) != 0;
                input.reach_if(is_report, "a report");
            }
            6 => {
                let [x, y] = [(); 2].map(|()| input.bits(2) as u16 & stent_vnc::POINTER_MAX);
                (machine.host).pointer(x, y, input.byte() % 8, input.byte().cast_signed());
            }
            7 | 8 => {
                let kind = 9 + input.below(16);
                self.command(machine, input, kind, ring);
            }
            9 | 10 => {
                self.command(machine, input, RESET_ENDPOINT, ring);
                self.command(machine, input, SET_DEQUEUE, ring);
                input.reach_if(self.get_device(machine), "a descriptor");
            }
            // A change of the link's state.
            11 => write(
                machine,
                PORTSC,
                4,
                POWER | 1 << 16 | input.pick(&[0, 3, 15, 2]) << 5,
            ),
            12 => machine.poke_config(input, ADDRESS),
            _ => {
                let (offset, length) = input.pick(&[
                    (USBCMD, 0x40),
                    (PORTSC - 0x40, 0x80),
                    (PORTSC, 4),
                    (IMAN - 0x20, 0x60),
                    (DOORBELLS, 0x10),
                    (0x3000, 0x20),
                    (0, 0x4000),
                ]);
                machine.poke(input, register(machine, offset), length);
            }
        }
    }

    fn check(&mut self, machine: &Machine<Tablet>) {
        assert!(self.get_device(machine));
    }
}
