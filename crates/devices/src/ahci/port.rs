//! A port's registers, and how frames from its drive change them (AHCI 1.3.1, 3.3 and 5.3).

use serde::{Deserialize, Serialize};
use vm_memory::{Bytes, GuestAddress};

use super::ata::Drive;
use super::fis::{STATUS_BUSY, TaskFile};
use crate::memory::Memory;
use crate::registers::{DwordWrite, half_of};
use crate::storage::Unit;

pub(super) const SLOTS: usize = 32;

const LIST_BASE: u64 = 0x00;
const LIST_BASE_HIGH: u64 = 0x04;
const RECEIVE_BASE: u64 = 0x08;
const RECEIVE_BASE_HIGH: u64 = 0x0C;
const INTERRUPT_STATUS: u64 = 0x10;
const INTERRUPT_ENABLE: u64 = 0x14;
const COMMAND: u64 = 0x18;
const TASK_FILE: u64 = 0x20;
const SIGNATURE: u64 = 0x24;
const LINK_STATUS: u64 = 0x28;
const LINK_CONTROL: u64 = 0x2C;
const ACTIVE_TAGS: u64 = 0x34;
const ISSUED_SLOTS: u64 = 0x38;

const LIST_ALIGNMENT: u64 = 1024;
const RECEIVE_ALIGNMENT: u64 = 256;
/// Places in the receive area.
const RECEIVED_PIO_SETUP: u64 = 0x20;
const RECEIVED_REGISTERS: u64 = 0x40;
const RECEIVED_DEVICE_BITS: u64 = 0x58;

const START: u32 = 1 << 0;
const SPUN_UP_AND_POWERED: u32 = 3 << 1;
const RECEIVE: u32 = 1 << 4;
const CURRENT_SLOT_SHIFT: u32 = 8;
const RECEIVING: u32 = 1 << 14;
const RUNNING: u32 = 1 << 15;
const ATAPI_AND_ITS_LIGHT: u32 = 3 << 24;

/// Causes of an interrupt.
pub(super) mod cause {
    pub const REGISTERS: u32 = 1 << 0;
    pub const PIO_SETUP: u32 = 1 << 1;
    pub const DEVICE_BITS: u32 = 1 << 3;
    pub const OVERFLOW: u32 = 1 << 24;
    pub const HOST_BUS_FATAL: u32 = 1 << 29;
    pub const TASK_FILE_ERROR: u32 = 1 << 30;
    pub const DEFINED: u32 = 0xFDC0_00FF;
}

const NO_TASK_FILE: u32 = 0x7F;
const NO_SIGNATURE: u32 = u32::MAX;
/// Active, at 1.5 Gbit/s, and in touch with a drive.
const LINK_UP: u32 = 0x113;
const LINK_CONTROL_FIELDS: u32 = 0xFFF;
const DETECTION: u32 = 0xF;
const DETECTION_RESET: u32 = 1;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Port {
    pub drive: Option<Drive>,
    pub list_base: u64,
    receive_base: u64,
    interrupt_status: u32,
    interrupt_enable: u32,
    command: u32,
    task_file: u32,
    signature: u32,
    link_control: u32,
    active_tags: u32,
    issued_slots: u32,
    current_slot: u32,
    /// Slots take turns, from this one on.
    next_slot: u32,
    /// The drive has been reset, and its signature waits for the receive area.
    owes_signature: bool,
    in_software_reset: bool,
    /// By an error, until the driver stops the port.
    is_halted: bool,
    #[serde(skip)]
    io: Io,
    /// The host has failed a command, so none starts until the machine has paused and resumed.
    #[serde(skip)]
    pub is_held: bool,
    /// An enabled cause has arisen since the last message.
    #[serde(skip)]
    has_news: bool,
}

/// The host's I/O. There is none while the controller is quiesced.
#[derive(Default)]
struct Io {
    slots: u32,
    /// It is for a command that is not queued, so no other may start.
    is_exclusive: bool,
    /// The port has stopped or halted since it began, so the driver won't hear of its end.
    is_abandoned: bool,
}

impl Port {
    pub fn new(unit: Option<&Unit>) -> Self {
        let mut port = Self {
            drive: unit.map(Drive::new),
            ..Self::default()
        };
        port.reset();
        port
    }

    /// Whether a port with this unit could be in this state.
    pub fn is_possible(&self, unit: Option<&Unit>) -> bool {
        self.drive.as_ref().map(Drive::is_atapi) == unit.map(Unit::is_cdrom)
            && (self.current_slot.max(self.next_slot) as usize) < SLOTS
            && self.receive_base.is_multiple_of(RECEIVE_ALIGNMENT)
            && self.list_base.is_multiple_of(LIST_ALIGNMENT)
    }

    /// The controller's reset, which spares the addresses and the drive's settings.
    pub fn reset(&mut self) {
        *self = Self {
            drive: self.drive.take(),
            list_base: self.list_base,
            receive_base: self.receive_base,
            ..Self::default()
        };
        self.reset_drive();
    }

    fn reset_drive(&mut self) {
        (self.task_file, self.signature) = (NO_TASK_FILE, NO_SIGNATURE);
        (self.owes_signature, self.in_software_reset) = (true, false);
    }

    fn link_is_up(&self) -> bool {
        self.drive.is_some() && self.link_control & DETECTION == 0
    }

    pub fn read(&self, offset: u64) -> u32 {
        let bit = |bit, is_set| if is_set { bit } else { 0 };
        match offset {
            LIST_BASE | LIST_BASE_HIGH => half_of(self.list_base, offset),
            RECEIVE_BASE | RECEIVE_BASE_HIGH => half_of(self.receive_base, offset),
            INTERRUPT_STATUS => self.interrupt_status,
            INTERRUPT_ENABLE => self.interrupt_enable,
            COMMAND => {
                self.command
                    | SPUN_UP_AND_POWERED
                    | self.current_slot << CURRENT_SLOT_SHIFT
                    | bit(RECEIVING, self.command & RECEIVE != 0)
                    | bit(RUNNING, self.is_started() || self.has_io())
            }
            TASK_FILE => self.task_file,
            SIGNATURE => self.signature,
            LINK_STATUS => bit(LINK_UP, self.link_is_up()),
            LINK_CONTROL => self.link_control,
            ACTIVE_TAGS => self.active_tags,
            ISSUED_SLOTS => self.issued_slots,
            _ => 0,
        }
    }

    /// Whether a write starts a COMRESET.
    pub fn is_link_reset(offset: u64, write: DwordWrite) -> bool {
        offset == LINK_CONTROL && write.value & DETECTION == DETECTION_RESET
    }

    /// Returns whether there are new commands.
    pub fn write(&mut self, offset: u64, write: DwordWrite, dma: Option<&Memory>) -> bool {
        match offset {
            LIST_BASE | LIST_BASE_HIGH => {
                write.apply_to_half(&mut self.list_base, offset);
                self.list_base &= !(LIST_ALIGNMENT - 1);
            }
            RECEIVE_BASE | RECEIVE_BASE_HIGH => {
                write.apply_to_half(&mut self.receive_base, offset);
                self.receive_base &= !(RECEIVE_ALIGNMENT - 1);
            }
            INTERRUPT_STATUS => self.interrupt_status &= !write.value,
            INTERRUPT_ENABLE => {
                self.has_news |= self.interrupt_status & write.value & !self.interrupt_enable != 0;
                write.apply(&mut self.interrupt_enable, cause::DEFINED);
            }
            COMMAND => {
                write.apply(&mut self.command, START | RECEIVE | ATAPI_AND_ITS_LIGHT);
                if !self.is_started() {
                    self.stop();
                }
                self.receive_signature(dma);
            }
            LINK_CONTROL => {
                write.apply(&mut self.link_control, LINK_CONTROL_FIELDS);
                if !self.link_is_up() {
                    self.reset_drive();
                }
                self.receive_signature(dma);
            }
            ACTIVE_TAGS if self.is_started() => self.active_tags |= write.value,
            ISSUED_SLOTS if self.is_started() => {
                self.issued_slots |= write.value;
                return write.value != 0;
            }
            _ => {}
        }
        false
    }

    fn is_started(&self) -> bool {
        self.command & START != 0
    }

    /// Forgets all commands. The port reads as running until their I/O is over.
    pub fn stop(&mut self) {
        self.command &= !START;
        (self.issued_slots, self.active_tags) = (0, 0);
        (self.current_slot, self.next_slot) = (0, 0);
        (self.is_halted, self.is_held) = (false, false);
        self.io.is_abandoned = self.has_io();
    }

    pub fn halt(&mut self, cause: u32) {
        self.raise(cause);
        self.is_halted = true;
        self.io.is_abandoned = self.has_io();
    }

    pub fn raise(&mut self, cause: u32) {
        self.interrupt_status |= cause;
        self.has_news |= cause & self.interrupt_enable != 0;
    }

    pub fn is_interrupting(&self) -> bool {
        self.interrupt_status & self.interrupt_enable != 0
    }

    pub fn take_news(&mut self) -> bool {
        std::mem::take(&mut self.has_news)
    }

    pub fn has_commands(&self) -> bool {
        self.issued_slots != 0
    }

    /// The slot whose command is next, unless it has to wait.
    pub fn waiting_slot(&self) -> Option<usize> {
        let waiting = self.issued_slots & !self.io.slots;
        let is_blocked =
            self.is_halted || self.is_held || self.io.is_exclusive || self.io.is_abandoned;
        let distance = waiting.rotate_right(self.next_slot).trailing_zeros();
        (waiting != 0 && !is_blocked && self.link_is_up())
            .then_some((self.next_slot + distance) as usize % SLOTS)
    }

    pub fn select(&mut self, slot: usize) {
        self.current_slot = slot as u32;
        self.next_slot = ((slot + 1) % SLOTS) as u32;
    }

    pub fn has_io(&self) -> bool {
        self.io.slots != 0
    }

    pub fn begin_io(&mut self, slot: usize, is_exclusive: bool) {
        self.io.slots |= 1 << slot;
        self.io.is_exclusive = is_exclusive;
    }

    /// Returns whether the driver still waits for the command.
    pub fn end_io(&mut self, slot: usize) -> bool {
        let is_awaited = !self.io.is_abandoned;
        self.io.slots &= !(1 << slot);
        if !self.has_io() {
            self.io = Io::default();
        }
        is_awaited
    }

    /// Puts a command back in its slot. A queued one's tag has stayed active, so the driver is
    /// still waiting for it.
    pub fn hold(&mut self, slot: usize) {
        self.issued_slots |= 1 << slot;
        self.is_held = true;
    }

    /// Takes either half of a software reset from the current slot.
    pub fn set_software_reset(&mut self, level: bool, dma: Option<&Memory>) {
        self.issued_slots &= !(1 << self.current_slot);
        if level {
            (self.in_software_reset, self.task_file) = (true, STATUS_BUSY.into());
        } else if self.in_software_reset {
            self.reset_drive();
            self.receive_signature(dma);
        }
    }

    fn receive_signature(&mut self, dma: Option<&Memory>) {
        let is_due = self.owes_signature && self.command & RECEIVE != 0 && self.link_is_up();
        if is_due && let Some(drive) = &self.drive {
            let signature = drive.signature();
            self.owes_signature = false;
            self.signature = (signature.lba as u32) << 8 | u32::from(signature.count);
            self.receive(RECEIVED_REGISTERS, &signature.register_fis(false), dma);
        }
    }

    pub fn receive_pio_setup(&mut self, fis: &[u8], interrupts: bool, dma: Option<&Memory>) {
        self.receive(RECEIVED_PIO_SETUP, fis, dma);
        if interrupts {
            self.raise(cause::PIO_SETUP);
        }
    }

    /// Ends the command in the current slot. One that failed stays there, for the driver to find.
    pub fn complete(&mut self, result: TaskFile, dma: Option<&Memory>) {
        self.receive(RECEIVED_REGISTERS, &result.register_fis(true), dma);
        if result.has_failed() {
            // As an ICH does. SeaBIOS waits for the frame's own cause, even after an error.
            return self.halt(cause::TASK_FILE_ERROR | cause::REGISTERS);
        }
        self.issued_slots &= !(1 << self.current_slot);
        self.raise(cause::REGISTERS);
    }

    /// The drive has put the current slot's command in its queue.
    pub fn accept_queued(&mut self, result: TaskFile, dma: Option<&Memory>) {
        self.receive(RECEIVED_REGISTERS, &result.register_fis(false), dma);
        self.issued_slots &= !(1 << self.current_slot);
    }

    /// Ends a queued command. A failure leaves its tag active, and aborts the rest of the queue.
    pub fn complete_queued(&mut self, tag: u8, result: TaskFile, dma: Option<&Memory>) {
        let tags = u32::from(!result.has_failed()) << tag;
        self.receive(RECEIVED_DEVICE_BITS, &result.set_device_bits_fis(tags), dma);
        self.active_tags &= !tags;
        self.raise(cause::DEVICE_BITS);
        if let Some(drive) = self.drive.as_mut().filter(|_| result.has_failed()) {
            drive.log_queued_error(tag, result);
            self.halt(cause::TASK_FILE_ERROR);
        }
    }

    /// Every kind of frame has the status and the error in its third and fourth bytes.
    fn receive(&mut self, place: u64, fis: &[u8], dma: Option<&Memory>) {
        self.task_file = u16::from_le_bytes([fis[2], fis[3]]).into();
        if let Some(memory) = dma.filter(|_| self.command & RECEIVE != 0) {
            // As on a PCI bus, a write to nowhere is lost in silence.
            _ = memory.write_slice(fis, GuestAddress(self.receive_base + place));
        }
    }
}
