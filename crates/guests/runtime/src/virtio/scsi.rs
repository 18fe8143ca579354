//! virtio-scsi (Virtio 1.2, section 5.6). A request is a header and the data to write, which the
//! device reads, then a response and the data to read, which it writes.

use alloc::vec::Vec;

use super::{Descriptor, FEATURE_EVENT_INDEX, FEATURE_INDIRECT, Queue, Transport, Used, link};
use crate::io::{read, write};
use crate::memory::Buffer;
use crate::msix::Msix;
use crate::pci::Function;
use crate::{apic, boot, interrupts, time};

pub const BLOCK: u32 = 512;
/// The control and event queues come first.
pub const FIRST_REQUEST_QUEUE: u16 = 2;
pub const HEADER_SIZE: u32 = 51;
pub const RESPONSE_SIZE: u32 = 108;

const CONFIG_REQUEST_QUEUES: u64 = 0;
const HEADER_LUN: u64 = 3;
const FLAT_SPACE: u8 = 0x40;
const HEADER_CDB: usize = 19;
const RESPONSE_RESIDUAL: u64 = 4;
const RESPONSE_STATUS: u64 = 10;
const RESPONSE_CODE: u64 = 11;
const RESPONSE_SENSE_KEY: u64 = 14;

const TEST_UNIT_READY: u8 = 0x00;
const READ_10: u8 = 0x28;
const WRITE_10: u8 = 0x2a;
const SYNCHRONIZE_CACHE_10: u8 = 0x35;
const UNIT_ATTENTION: u8 = 6;

pub struct Request {
    header: Buffer,
    response: Buffer,
    /// Not yet linked.
    pub chain: Vec<Descriptor>,
}

impl Request {
    pub fn new(target: u8, cdb: &[u8], to_device: &[Buffer], from_device: &[Buffer]) -> Self {
        let header = Buffer::allocate(HEADER_SIZE);
        let mut bytes = [0; HEADER_SIZE as usize];
        // LUN 0 without the flat-addressing bit, as Windows sends it.
        bytes[..2].copy_from_slice(&[1, target]);
        bytes[8..16].copy_from_slice(&header.address.to_le_bytes());
        bytes[HEADER_CDB..][..cdb.len()].copy_from_slice(cdb);
        header.fill(bytes);
        let response = Buffer::allocate(RESPONSE_SIZE);
        response.fill(core::iter::repeat(u8::MAX));

        let readable = [&header].into_iter().chain(to_device);
        let writable = [&response].into_iter().chain(from_device);
        let chain = readable
            .map(|&buffer| Descriptor::new(buffer, 0))
            .chain(writable.map(|&buffer| Descriptor::new(buffer, Descriptor::WRITE)))
            .collect();
        Self {
            header,
            response,
            chain,
        }
    }

    pub fn at_lun(self, lun: u8) -> Self {
        write(self.header.address + HEADER_LUN, lun);
        self
    }

    /// Points a read or a write at another block, to be sent again.
    pub fn move_to(&self, block: u32) {
        write(self.header.address + HEADER_CDB as u64 + 2, block.to_be());
        write(self.response.address + RESPONSE_CODE, u8::MAX);
    }

    /// Spells the LUN as Linux and OVMF do.
    pub fn flat(self) -> Self {
        write(self.header.address + HEADER_LUN - 1, FLAT_SPACE);
        self
    }

    pub fn test_unit_ready(target: u8) -> Self {
        Self::new(target, &[TEST_UNIT_READY], &[], &[])
    }

    pub fn flush(target: u8) -> Self {
        Self::new(target, &[SYNCHRONIZE_CACHE_10], &[], &[])
    }

    pub fn read(target: u8, block: u32, data: &[Buffer]) -> Self {
        Self::new(target, &transfer_cdb(READ_10, block, data), &[], data)
    }

    pub fn write(target: u8, block: u32, data: &[Buffer]) -> Self {
        Self::new(target, &transfer_cdb(WRITE_10, block, data), data, &[])
    }

    /// The whole request in an indirect table.
    pub fn indirect(&self) -> Descriptor {
        let mut chain = self.chain.clone();
        link(&mut chain, 0);
        Descriptor::indirect(&chain)
    }

    /// The transport's response code, the SCSI status and the bytes not moved.
    pub fn outcome(&self) -> (u8, u8, u32) {
        let at = self.response.address;
        (
            read(at + RESPONSE_CODE),
            read(at + RESPONSE_STATUS),
            read(at + RESPONSE_RESIDUAL),
        )
    }

    pub fn succeeded(&self) -> bool {
        self.outcome() == (0, 0, 0)
    }

    pub fn sense_key(&self) -> u8 {
        read::<u8>(self.response.address + RESPONSE_SENSE_KEY) & 0xf
    }

    #[track_caller]
    pub fn assert_succeeded(&self) {
        assert!(
            self.succeeded(),
            "command {:#x}: (response, status, residual) {:?}, sense key {}",
            read::<u8>(self.header.address + HEADER_CDB as u64),
            self.outcome(),
            self.sense_key(),
        );
    }
}

fn transfer_cdb(opcode: u8, block: u32, data: &[Buffer]) -> [u8; 10] {
    let blocks = data.iter().map(|buffer| buffer.length).sum::<u32>() / BLOCK;
    let mut cdb = [opcode, 0, 0, 0, 0, 0, 0, 0, 0, 0];
    cdb[2..6].copy_from_slice(&block.to_be_bytes());
    cdb[7..9].copy_from_slice(&(blocks as u16).to_be_bytes());
    cdb
}

#[derive(Clone, Copy)]
pub struct Options {
    pub ring_size: u16,
    pub event_index: bool,
    /// Gives queue N the MSI-X table entry N + 1, as Windows does. The caller sets the table up.
    pub msix: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            ring_size: 128,
            event_index: false,
            msix: false,
        }
    }
}

#[derive(Clone)]
pub struct Controller {
    pub transport: Transport,
    /// The request queues.
    pub queues: Vec<Queue>,
}

impl Controller {
    /// The first, or the one that `scsi-slot=` names.
    pub fn function() -> Function {
        let function = match boot::option::<usize>("scsi-slot") {
            Some(slot) => Function::all().nth(slot * 8),
            None => Function::find(0x1af4, 0x1048),
        };
        function.expect("a virtio-scsi controller")
    }

    /// The MSI-X table entry of a request queue.
    pub fn msix_entry(&self, queue: usize) -> u16 {
        self.queues[queue].index + 1
    }

    /// Resets and starts the controller, and readies target 0.
    pub fn start(options: Options) -> Self {
        let mut controller = Self::start_with(options, |_| {});
        controller.ready(0);
        controller
    }

    /// With the event index, and the first request queue's interrupts on the calling CPU's `vector`.
    pub fn start_interrupting(vector: u8) -> Self {
        let function = Self::function();
        function.enable();
        let msix = Msix::of(function);
        msix.enable(true);
        let controller = Self::start(Options {
            event_index: true,
            msix: true,
            ..Options::default()
        });
        msix.route(controller.msix_entry(0), apic::id(), vector);
        controller
    }

    /// Resets and starts the controller. `alter` sees each request queue before the device does.
    pub fn start_with(options: Options, alter: impl Fn(&mut Queue)) -> Self {
        let transport = Transport::locate(Self::function());
        let event_index = if options.event_index {
            FEATURE_EVENT_INDEX
        } else {
            0
        };
        transport.negotiate(FEATURE_INDIRECT | event_index);
        let request_queues = transport.device_config::<u32>(CONFIG_REQUEST_QUEUES) as u16;
        let mut queues = Vec::new();
        for index in 0..FIRST_REQUEST_QUEUE + request_queues {
            let size = options.ring_size.min(transport.queue_size(index));
            let mut queue = Queue::new(index, size, options.event_index);
            let entry = options.msix.then_some(index + 1);
            if index < FIRST_REQUEST_QUEUE {
                transport.enable_queue(&mut queue, entry);
            } else {
                // The device gets the altered addresses, while the driver keeps real memory.
                let rings = (queue.descriptors, queue.available, queue.used, queue.size);
                alter(&mut queue);
                transport.enable_queue(&mut queue, entry);
                (queue.descriptors, queue.available, queue.used, queue.size) = rings;
                queues.push(queue);
            }
        }
        transport.start();
        Self { transport, queues }
    }

    /// Consumes the unit attention that may follow a reset.
    pub fn ready(&mut self, target: u8) {
        self.ready_with(target, |controller| controller.complete(0));
    }

    /// Like [`ready`](Self::ready), with the caller's way to wait on queue 0.
    pub fn ready_with(&mut self, target: u8, complete: impl Fn(&mut Self) -> Used) {
        let request = Request::test_unit_ready(target);
        for _ in 0..4 {
            self.queues[0].interrupt_after(1);
            self.submit(0, 0, &request);
            complete(self);
            if request.succeeded() || request.sense_key() != UNIT_ATTENTION {
                break;
            }
        }
        request.assert_succeeded();
    }

    /// Offers a request in the ring's descriptor `head`, and notifies only if the device asks.
    pub fn submit(&mut self, queue: usize, head: u16, request: &Request) {
        let queue = &mut self.queues[queue];
        queue.store(head, &[request.indirect()]);
        if queue.offer(head) {
            self.transport.notify(queue);
        }
    }

    /// Polls for the next completion.
    #[track_caller]
    pub fn complete(&mut self, queue: usize) -> Used {
        let mut used = None;
        time::wait_until("a request to complete", || {
            used = self.queues[queue].take_used();
            used.is_some()
        });
        used.expect("the wait ended")
    }

    /// Halts until `vector` announces a completion.
    #[track_caller]
    pub fn complete_by_interrupt(&mut self, queue: usize, vector: u8) -> Used {
        interrupts::expect(vector, || ());
        let used = self.queues[queue].take_used();
        used.expect("an interrupt came before its completion")
    }

    /// Runs one request, which must succeed.
    #[track_caller]
    pub fn run(&mut self, queue: usize, request: &Request) -> Used {
        self.submit(queue, 0, request);
        let used = self.complete(queue);
        request.assert_succeeded();
        used
    }
}
