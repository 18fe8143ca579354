//! A driver for any virtio device's registers and rings.

use stent_devices::pci::Address;
use stent_devices::testing::PciDriver;

use crate::Input;
use crate::devices::machine::{Arena, Machine, aim};

pub const ADDRESS: Address = Address::new(2, 0);
const STATUS: u64 = 0x14;
const NEEDS_RESET: u64 = 0x40;
const VERSION_1: u64 = 1 << 32;
const DEVICE_CONFIG: u64 = 0x2000;
const NOTIFY: u64 = 0x3000;
/// The capability that reaches the BARs from configuration space.
const ACCESS: usize = 0x84;

/// Each queue has a page, with its descriptors first.
const AVAILABLE: u64 = 0x800;
const USED: u64 = 0xA00;
const NEXT: u64 = 1;
const WRITE: u64 = 2;
const INDIRECT: u64 = 4;

#[derive(Default)]
pub struct Transport {
    rings: Vec<Ring>,
    arena: Arena,
}

#[derive(Default)]
struct Ring {
    size: u64,
    descriptors_taken: u64,
    offered: u64,
}

fn page(queue: usize) -> u64 {
    0x1000 * (1 + queue as u64)
}

fn register<H>(machine: &Machine<H>, offset: u64) -> u64 {
    machine.pci(ADDRESS).bar(4).wrapping_add(offset)
}

impl Transport {
    pub fn start<H>(&mut self, machine: &Machine<H>, input: &mut Input<'_>) {
        let pci = PciDriver::enable(machine, ADDRESS);
        if input.one_in(2) {
            pci.enable_msix();
        }
        self.restart(machine, input);
    }

    fn restart<H>(&mut self, machine: &Machine<H>, input: &mut Input<'_>) {
        let base = register(machine, 0);
        let read = |offset, width| machine.read_mmio(base.wrapping_add(offset), width);
        let write =
            |offset, width, value| machine.write_mmio(base.wrapping_add(offset), width, value);
        write(STATUS, 1, 0);
        let declined = if input.one_in(2) {
            input.number() & !VERSION_1
        } else {
            0
        };
        for half in 0..2 {
            write(0x00, 4, half);
            write(0x08, 4, half);
            write(0x0C, 4, read(0x04, 4) & !declined >> (32 * half));
        }
        write(STATUS, 1, 0x0B);
        write(0x10, 2, 0);
        self.rings.clear();
        // A mistake in any queue fails the device, so most starts have none.
        let flawed = input.one_in(4).then(|| input.index(8));
        let size = input.pick(&[32, 8, 128, 2]);
        for queue in 0..read(0x12, 2).min(8) as usize {
            let sound = &mut Input::default();
            let input = if flawed == Some(queue) {
                &mut *input
            } else {
                sound
            };
            write(0x16, 2, queue as u64);
            let size = read(0x18, 2).clamp(1, size);
            let start = page(queue);
            machine.store(start + AVAILABLE, &[0; 0x800]);
            let mut fields = [
                size,
                queue as u64 + 1,
                start,
                start + AVAILABLE,
                start + USED,
                1,
            ];
            if input.one_in(2) {
                let field = &mut fields[input.index(6)];
                *field = input.near(*field);
            }
            let places = [
                (0x18, 2),
                (0x1A, 2),
                (0x20, 8),
                (0x28, 8),
                (0x30, 8),
                (0x1C, 2),
            ];
            for ((offset, width), value) in places.into_iter().zip(fields) {
                write(offset, width, aim(input, value));
            }
            self.rings.push(Ring {
                size,
                ..Ring::default()
            });
        }
        write(STATUS, 1, 0x0F);
    }

    /// Offers a request with `sent` and room for an answer, and returns where that room starts.
    pub fn submit<H>(
        &mut self,
        machine: &Machine<H>,
        input: &mut Input<'_>,
        queue: usize,
        (sent, room): (&[u8], usize),
    ) -> u64 {
        if machine.read_mmio(register(machine, STATUS), 1) & NEEDS_RESET != 0 && !input.one_in(8) {
            self.restart(machine, input);
        }
        let readable = self.arena.scatter(machine, input, sent);
        let writable = self.arena.scatter(machine, input, &vec![0xFF; room]);
        let Some(ring) = self.rings.get_mut(queue) else {
            return 0;
        };
        let pieces = readable.iter().map(|piece| (piece, 0));
        let pieces: Vec<_> = pieces
            .chain(writable.iter().map(|piece| (piece, WRITE)))
            .collect();
        let (count, head) = (pieces.len() as u64, ring.descriptors_taken % ring.size);
        let is_indirect = count > ring.size || input.one_in(2);
        let (table, first, size) = match is_indirect {
            true => (self.arena.take(16 * pieces.len()), 0, count + 1),
            false => (page(queue), head, ring.size),
        };
        let describe = |address: u64, length: u64, flags: u64, next: u64| {
            [address, length & 0xFFFF_FFFF | flags << 32 | next << 48]
        };
        let flawed = input.one_in(32).then(|| input.below(count + 1));
        for (index, (&(address, length), flags)) in (0..).zip(pieces) {
            let (mut flags, mut next) = (
                flags | (NEXT * u64::from(index + 1 < count)),
                (first + index + 1) % size,
            );
            if flawed == Some(index) {
                (flags, next) = (input.below(8), input.near(next));
            }
            let words = describe(address, length, flags, next);
            machine.store_words(table + 16 * ((first + index) % size), words);
        }
        if is_indirect {
            let words = describe(aim(input, table), input.usually(16 * count), INDIRECT, 0);
            machine.store_words(page(queue) + 16 * head, words);
        }
        ring.descriptors_taken += if is_indirect { 1 } else { count };

        let available = page(queue) + AVAILABLE;
        let entry = available + 4 + 2 * (ring.offered % ring.size);
        machine.store(entry, &input.usually(head).to_le_bytes()[..2]);
        ring.offered += 1;
        machine.store(available + 2, &ring.offered.to_le_bytes()[..2]);
        machine.write_mmio(register(machine, NOTIFY + 4 * queue as u64), 2, 0);
        if !input.one_in(2) {
            machine.settle();
        }
        writable.first().map_or(0, |piece| piece.0)
    }

    /// How many requests the device has answered on a queue.
    pub fn answered<H>(&self, machine: &Machine<H>, queue: usize) -> u64 {
        machine.load(page(queue) + USED + 2, 2)
    }

    /// Does something to the transport that no driver would.
    pub fn meddle<H>(&mut self, machine: &Machine<H>, input: &mut Input<'_>) {
        let pci = machine.pci(ADDRESS);
        match input.below(10) {
            0 | 1 => machine.poke(input, register(machine, 0), 0x40),
            2 => machine.poke(input, register(machine, DEVICE_CONFIG), 0x28),
            3 => {
                let page = register(machine, 0x1000 * input.below(4));
                let length = input.pick(&[0x20, 0x1000]);
                machine.poke(input, page, length);
            }
            4 => {
                let table = pci.bar(1).wrapping_add(input.pick(&[0, 0, 0x800]));
                machine.poke(input, table, 0x60);
            }
            5 => machine.poke_config(input, ADDRESS),
            6 => {
                let offset = 0x1000 * input.below(4) + input.below(0x40);
                let fields = [4, offset, 1 << input.below(3), input.number()];
                for (at, value) in (ACCESS + 4..).step_by(4).zip(fields) {
                    pci.write_config(at, 4, input.usually(value));
                }
                pci.read_config(ACCESS + 16, 4);
            }
            7 => {
                // The available ring's flags or index, which may offer old requests again.
                let queue = input.index(8);
                let field = page(queue) + AVAILABLE + 2 * input.below(2);
                machine.store(
                    field,
                    &input.near(machine.load(field, 2)).to_le_bytes()[..2],
                );
                machine.write_mmio(register(machine, NOTIFY + 4 * queue as u64), 2, 0);
            }
            _ => self.restart(machine, input),
        }
    }
}
