//! The PS/2 controller, with a keyboard and a mouse (IBM PS/2 Hardware Interface Technical
//! Reference, "Keyboard and Auxiliary Device Controller").
//!
//! Port 0x64 takes the controller's commands and gives its status. Port 0x60 takes their
//! parameters and the keyboard's commands, and gives the replies and keystrokes, one byte and one
//! interrupt at a time. The mouse answers a driver, but never moves: the pointer is the USB tablet.

mod controller;
mod keyboard;
mod mouse;
mod scan_codes;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use parking_lot::Mutex;

use crate::bus::{Access, BusDevice};
use crate::irq::IrqLine;
use crate::state::{Outline, Saved, StateError};
use crate::{Device, Platform, Power, PowerRequest};
use controller::{Controller, Ps2Port};
pub use keyboard::Leds;

const DATA_PORT: u64 = 0x60;
const COMMAND_PORT: u64 = 0x64;
const KEYBOARD_IRQ: u8 = 1;
const MOUSE_IRQ: u8 = 12;

pub struct I8042 {
    controller: Mutex<Controller>,
    keyboard_irq: IrqLine,
    mouse_irq: IrqLine,
    power: Arc<dyn Power>,
}

impl I8042 {
    pub fn new(platform: &Platform) -> Arc<Self> {
        let this = Arc::new(Self {
            controller: Mutex::default(),
            keyboard_irq: platform.irq(KEYBOARD_IRQ),
            mouse_irq: platform.irq(MOUSE_IRQ),
            power: platform.power.clone(),
        });
        let ports = &platform.ports;
        ports.map(DATA_PORT, 1, Arc::new(DataPort(this.clone())));
        ports.map(COMMAND_PORT, 1, Arc::new(CommandPort(this.clone())));
        this
    }

    /// Presses or releases a key. A held key repeats only if the caller presses it again.
    ///
    /// `code` is a make code of set 1, with 0xE0 in its high byte for an extended key. 0xE046 is
    /// Pause and 0xE037 is Print Screen. The keystroke is dropped if no key has that code, if the
    /// guest has stopped the keyboard, or if hundreds of keystrokes are already waiting.
    pub fn key(&self, code: u16, down: bool) {
        self.change(|controller| controller.keyboard.key(code, down));
    }

    /// How many bytes of keystrokes the guest has yet to read. Firmware takes all that wait and
    /// keeps only a few, so a typist should wait for zero between keys.
    pub fn pending_bytes(&self) -> usize {
        self.controller.lock().keyboard.pending_bytes()
    }

    /// Whether a keystroke would reach the data port now, as it would at power-on.
    pub fn is_scanning(&self) -> bool {
        self.controller.lock().is_scanning()
    }

    pub fn leds(&self) -> Leds {
        self.controller.lock().keyboard.leds()
    }

    fn change(&self, edit: impl FnOnce(&mut Controller)) {
        let mut controller = self.controller.lock();
        edit(&mut controller);
        self.interrupt(controller.interrupting());
    }

    fn interrupt(&self, channel: Option<Ps2Port>) {
        self.keyboard_irq.set(channel == Some(Ps2Port::Keyboard));
        self.mouse_irq.set(channel == Some(Ps2Port::Mouse));
    }

    fn write(&self, data: &[u8], take: fn(&mut Controller, u8) -> Option<PowerRequest>) {
        let mut request = None;
        self.change(|controller| request = take(controller, data[0]));
        if let Some(request) = request {
            self.power.request(request);
        }
    }
}

impl Device for I8042 {
    fn reset(&self) {
        self.change(|controller| *controller = Controller::default());
    }

    fn outline(&self) -> Option<Outline> {
        Some(Outline::new("PS/2 controller"))
    }

    fn save(&self) -> Result<Saved, StateError> {
        Saved::of(&*self.controller.lock())
    }

    fn restore(&self, saved: &Saved) -> Result<(), StateError> {
        let mut new: Controller = saved.read()?;
        // Whoever held a key is no longer at this keyboard.
        new.keyboard.release_all();
        self.change(|controller| *controller = new);
        Ok(())
    }
}

struct DataPort(Arc<I8042>);

impl BusDevice for DataPort {
    fn read(&self, _: Access, data: &mut [u8]) {
        self.0.change(|controller| {
            data[0] = controller.read_data();
            // The next byte needs an edge of its own.
            self.0.interrupt(None);
        });
    }

    fn write(&self, _: Access, data: &[u8]) {
        self.0.write(data, Controller::write_data);
    }
}

struct CommandPort(Arc<I8042>);

impl BusDevice for CommandPort {
    fn read(&self, _: Access, data: &mut [u8]) {
        data[0] = self.0.controller.lock().status();
    }

    fn write(&self, _: Access, data: &[u8]) {
        self.0.write(data, Controller::write_command);
    }
}
