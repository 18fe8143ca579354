//! USB: an xHCI controller, and the high-speed devices that plug into it (USB 2.0, chapter 9).

mod tablet;
#[cfg(test)]
mod tests;
mod xhci;

use std::sync::Arc;
use std::time::Duration;

use crate::state::{Saved, StateError};
pub use tablet::Tablet;
pub use xhci::Xhci;

/// Asks the controller to look at a device again. The device calls it under none of its locks.
pub type Attention = Arc<dyn Fn() + Send + Sync>;

/// A high-speed device with control and interrupt-IN endpoints. Every call returns at once.
pub trait UsbDevice: Send {
    /// Called once, as the device is plugged in.
    fn connect(&self, attention: Attention);

    /// A reset of its port.
    fn reset(&self);

    /// Takes a request with the data that it sends, and returns the data that it asks for. The
    /// controller cuts that to the request's length.
    fn control(&self, setup: Setup, data: &[u8]) -> Result<Vec<u8>, Stall>;

    /// Offers an interrupt-IN endpoint a transfer, at a time of the machine's clock.
    fn poll(&self, endpoint: u8, now: Duration) -> Result<Poll, Stall>;

    /// Whether the device, if suspended, would signal a remote wake-up.
    fn wants_to_wake(&self) -> bool;

    fn save(&self) -> Result<Saved, StateError>;

    /// `now` is the time of the machine's clock.
    fn restore(&self, saved: &Saved, now: Duration) -> Result<(), StateError>;
}

/// A device's refusal of a request or a transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stall;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Poll {
    Data(Vec<u8>),
    /// There is nothing until the device asks for [`Attention`], or until this time.
    Later(Option<Duration>),
}

/// The packet that opens a control transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Setup {
    /// `bmRequestType` in the high byte, and `bRequest` in the low.
    pub request: u16,
    pub value: u16,
    pub index: u16,
    pub length: u16,
}

impl Setup {
    /// From its eight bytes, as a little-endian number.
    fn parse(packet: u64) -> Self {
        Self {
            request: (packet as u16).swap_bytes(),
            value: (packet >> 16) as u16,
            index: (packet >> 32) as u16,
            length: (packet >> 48) as u16,
        }
    }

    fn reads(self) -> bool {
        self.request & 0x8000 != 0
    }
}

/// The standard requests, as in [`Setup::request`].
mod request {
    pub const GET_DEVICE_STATUS: u16 = 0x8000;
    pub const GET_INTERFACE_STATUS: u16 = 0x8100;
    pub const GET_ENDPOINT_STATUS: u16 = 0x8200;
    pub const CLEAR_DEVICE_FEATURE: u16 = 0x0001;
    pub const CLEAR_ENDPOINT_FEATURE: u16 = 0x0201;
    pub const SET_DEVICE_FEATURE: u16 = 0x0003;
    pub const SET_ENDPOINT_FEATURE: u16 = 0x0203;
    pub const SET_ADDRESS: u16 = 0x0005;
    pub const GET_DESCRIPTOR: u16 = 0x8006;
    pub const GET_INTERFACE_DESCRIPTOR: u16 = 0x8106;
    pub const GET_CONFIGURATION: u16 = 0x8008;
    pub const SET_CONFIGURATION: u16 = 0x0009;
    pub const GET_INTERFACE: u16 = 0x810A;
    pub const SET_INTERFACE: u16 = 0x010B;
}
