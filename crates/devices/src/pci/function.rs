//! What all PCI functions do alike: configuration space, BARs and interrupts.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::config::{command, msi, register, status};
use super::msix::{self, Msix};
use super::{Address, Bar, Builder};
use crate::bus::{Doorbell, Window};
use crate::irq::{IrqLine, Message, MessageSender};
use crate::registers::{read_bytes, value_of, write_bytes};
use crate::state::{StateError, require};

pub(super) struct MappedBar {
    pub index: usize,
    pub bar: Bar,
    pub window: Window,
}

/// Configuration space as the guest reads it.
struct ConfigSpace(Vec<u8>);

impl ConfigSpace {
    fn value(&self, offset: usize, width: usize) -> u64 {
        value_of(&self.0[offset..offset + width])
    }

    fn word(&self, offset: usize) -> u16 {
        self.value(offset, 2) as u16
    }

    fn bar_address(&self, mapped: &MappedBar) -> u64 {
        self.value(register::bar(mapped.index), mapped.bar.width()) & !(mapped.bar.size() - 1)
    }
}

#[derive(Serialize, Deserialize)]
pub struct FunctionState {
    #[serde(with = "serde_bytes")]
    config: Vec<u8>,
    msix: Vec<msix::MsixEntry>,
}

/// Any thread may call any method, under any of its device's locks.
pub struct Function {
    pub(super) address: Address,
    pub(super) bars: Vec<MappedBar>,
    pub(super) msix: Option<Msix>,
    config: Mutex<ConfigSpace>,
    power_on: Vec<u8>,
    writable: Vec<u8>,
    intx: IrqLine,
    msi: Option<(usize, Mutex<Box<dyn MessageSender>>)>,
    // These mirror `config` for I/O threads.
    bus_master: AtomicBool,
    sends_messages: AtomicBool,
}

impl Function {
    pub(super) fn new(parts: Builder<'_>) -> Self {
        let sender = || Mutex::new(parts.platform.interrupts.clone().message_sender());
        Self {
            address: parts.address,
            msi: parts.msi.map(|offset| (offset, sender())),
            intx: parts.platform.pirqs.line(parts.address),
            bars: parts.bars,
            msix: parts.msix,
            config: Mutex::new(ConfigSpace(parts.power_on.clone())),
            power_on: parts.power_on,
            writable: parts.writable,
            bus_master: AtomicBool::new(false),
            sends_messages: AtomicBool::new(false),
        }
    }

    pub fn read_config(&self, offset: usize, data: &mut [u8]) {
        read_bytes(&self.config.lock().0, offset as u64, data);
    }

    pub(super) fn config_size(&self) -> usize {
        self.power_on.len()
    }

    /// The value of `width` bytes of configuration space.
    pub fn config_value(&self, offset: usize, width: usize) -> u64 {
        self.config.lock().value(offset, width)
    }

    /// Takes a guest's write.
    pub fn write_config(&self, offset: usize, data: &[u8]) {
        let mut config = self.config.lock();
        let targets = config.0.iter_mut().zip(&self.writable).skip(offset);
        for ((byte, writable), new) in targets.zip(data) {
            *byte = *byte & !writable | new & writable;
        }
        self.apply(&config);
    }

    /// Changes configuration space from the device's side, read-only bits included.
    pub fn set_config(&self, offset: usize, data: &[u8]) {
        let mut config = self.config.lock();
        write_bytes(&mut config.0, offset as u64, data);
        self.apply(&config);
    }

    pub fn reset(&self) {
        if let Some(msix) = &self.msix {
            msix.reset();
        }
        self.set_config(0, &self.power_on);
    }

    pub fn address(&self) -> Address {
        self.address
    }

    pub fn save(&self) -> FunctionState {
        FunctionState {
            config: self.config.lock().0.clone(),
            msix: self.msix.as_ref().map_or(Vec::new(), Msix::save),
        }
    }

    /// Takes only the bits that can change. The BARs' windows follow, with their doorbells and
    /// memory, and each vector gets its route when it next fires.
    pub fn restore(&self, state: &FunctionState) -> Result<(), StateError> {
        let fits = state.config.len() == self.config_size();
        require(fits, "PCI configuration space")?;
        if let Some(msix) = &self.msix {
            msix.restore(&state.msix)?;
        }
        self.write_config(0, &state.config);
        self.set_intx(state.config[register::STATUS] & status::INTERRUPT != 0);
        Ok(())
    }

    /// Whether the device may touch guest memory.
    pub fn is_bus_master(&self) -> bool {
        self.bus_master.load(Ordering::Acquire)
    }

    /// The window of a BAR that was added to the builder, for doorbells and backing memory.
    pub fn window(&self, bar: usize) -> &Window {
        let mapped = self.bars.iter().find(|mapped| mapped.index == bar);
        &mapped.expect("the function has this BAR").window
    }

    /// Where the guest has put the memory BARs, whether they answer or not.
    pub fn memory_ranges(&self) -> Vec<Range<u64>> {
        let config = self.config.lock();
        self.bars
            .iter()
            .filter(|mapped| mapped.bar.enable_bit() == command::MEMORY)
            .map(|mapped| (config.bar_address(mapped), mapped.bar.size()))
            .filter(|&(base, _)| base != 0)
            .map(|(base, size)| base..base.saturating_add(size))
            .collect()
    }

    /// Sets the level of the interrupt pin, which is silent while the function sends messages.
    pub fn set_intx(&self, level: bool) {
        let mut config = self.config.lock();
        let status = &mut config.0[register::STATUS];
        *status = *status & !status::INTERRUPT | if level { status::INTERRUPT } else { 0 };
        self.drive_intx(&config);
    }

    /// Whether the guest has enabled MSI or MSI-X.
    pub fn sends_messages(&self) -> bool {
        self.sends_messages.load(Ordering::Acquire)
    }

    /// Signals a vector, or leaves it pending while it is masked. One that doesn't exist is ignored.
    pub fn send_message(&self, vector: u16) {
        if let Some(msix) = self.msix.as_ref().filter(|msix| msix.is_enabled()) {
            return msix.send(vector);
        }
        let config = self.config.lock();
        if let Some((offset, sender)) = &self.msi
            && self.msi_is_enabled(&config)
        {
            sender.lock().send(Message {
                address: config.value(offset + msi::ADDRESS, 8),
                data: config.word(offset + msi::DATA).into(),
            });
        }
    }

    /// Has `doorbell` trigger the MSI-X vector `to` instead of `from`. Either may not exist.
    pub fn move_trigger(&self, doorbell: &Arc<Doorbell>, from: u16, to: u16) {
        if let Some(msix) = &self.msix {
            msix.move_trigger(doorbell, from, to);
        }
    }

    fn msi_is_enabled(&self, config: &ConfigSpace) -> bool {
        self.msi
            .as_ref()
            .is_some_and(|(offset, _)| config.0[offset + msi::CONTROL] & msi::ENABLE != 0)
    }

    /// Makes the function act as its configuration now says.
    fn apply(&self, config: &ConfigSpace) {
        let command = config.word(register::COMMAND);
        for mapped in &self.bars {
            let base = config.bar_address(mapped);
            // By convention, zero is a BAR that has no place yet.
            let answers = command & mapped.bar.enable_bit() != 0 && base != 0;
            mapped.window.place(answers.then_some(base));
        }
        self.bus_master
            .store(command & command::BUS_MASTER != 0, Ordering::Release);

        let mut sends_messages = self.msi_is_enabled(config);
        if let Some(msix) = &self.msix {
            msix.set_control(config.word(msix.capability + msix::CONTROL));
            sends_messages |= msix.is_enabled();
        }
        self.sends_messages.store(sends_messages, Ordering::Release);
        self.drive_intx(config);
    }

    fn drive_intx(&self, config: &ConfigSpace) {
        self.intx.set(
            config.0[register::STATUS] & status::INTERRUPT != 0
                && config.word(register::COMMAND) & command::INTX_DISABLE == 0
                && !self.sends_messages(),
        );
    }
}
