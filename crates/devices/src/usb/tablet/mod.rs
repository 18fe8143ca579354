//! A pointer with absolute coordinates (Device Class Definition for HID 1.11).
//!
//! It calls itself a mouse, so every guest's own HID driver takes it. Each change is a six-byte
//! report on one interrupt endpoint.

mod descriptors;
mod reports;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{Attention, Poll, Setup, Stall, UsbDevice, request};
use crate::state::{Saved, StateError, require};
use descriptors::{CONFIGURATION_VALUE, REPORT_ENDPOINT, REPORT_ENDPOINT_ADDRESS};
use reports::{Report, Reports};

const GET_REPORT: u16 = 0xA101;
const GET_IDLE: u16 = 0xA102;
const SET_IDLE: u16 = 0x210A;
const INPUT_REPORT: u16 = 0x0100;
const IDLE_UNIT: Duration = Duration::from_millis(4);

const ENDPOINT_HALT: u16 = 0;
const REMOTE_WAKEUP: u16 = 1;

#[derive(Default, Serialize, Deserialize)]
struct State {
    configured: bool,
    may_wake: bool,
    halted: bool,
    /// How often to repeat an unchanged report, in [`IDLE_UNIT`]s. Zero is never.
    idle_rate: u8,
    last_report_time: Duration,
    reports: Reports,
}

/// Clones are handles to one tablet: give one to the controller, and keep one for input.
#[derive(Clone, Default)]
pub struct Tablet {
    state: Arc<Mutex<State>>,
    attention: Arc<OnceLock<Attention>>,
}

impl Tablet {
    pub fn new() -> Self {
        Self::default()
    }

    /// Tells the guest the pointer's state. Any thread may call it.
    ///
    /// `x` and `y` span the screen from 0 to 0x7FFF. Bits 0, 1 and 2 of `buttons` are left, right
    /// and middle. `wheel` counts notches, and up is positive. Moves that the guest has not read
    /// merge, while each click and scroll arrives in order, at its own position.
    pub fn pointer(&self, x: u16, y: u16, buttons: u8, wheel: i8) {
        let report = Report::new(x, y, buttons, wheel);
        self.state.lock().reports.push(report);
        if let Some(attention) = self.attention.get() {
            attention();
        }
    }
}

impl State {
    fn read(&self, setup: Setup) -> Option<Vec<u8>> {
        Some(match (setup.request, setup.value, setup.index) {
            (request::GET_DESCRIPTOR, value, _) => descriptors::of_device(value)?,
            (request::GET_INTERFACE_DESCRIPTOR, value, 0) => descriptors::of_interface(value)?,
            (request::GET_DEVICE_STATUS, ..) => vec![u8::from(self.may_wake) << 1, 0],
            (request::GET_INTERFACE_STATUS, _, 0) => vec![0, 0],
            (request::GET_ENDPOINT_STATUS, _, index) => {
                vec![u8::from(is_report_endpoint(index)? && self.halted), 0]
            }
            (request::GET_CONFIGURATION, ..) if self.configured => vec![CONFIGURATION_VALUE],
            (request::GET_CONFIGURATION, ..) | (request::GET_INTERFACE, _, 0) => vec![0],
            (GET_REPORT, INPUT_REPORT, 0) => self.reports.repeat().bytes(),
            (GET_IDLE, _, 0) => vec![self.idle_rate],
            _ => return None,
        })
    }

    fn write(&mut self, setup: Setup) -> Option<()> {
        match (setup.request, setup.value, setup.index) {
            // The controller routes by port, so the address has no use.
            (request::SET_ADDRESS, ..) => {}
            (request::SET_CONFIGURATION, value, _) if value <= CONFIGURATION_VALUE.into() => {
                (self.configured, self.halted) = (value != 0, false);
                // Clicks meant for an earlier driver must not land in this one.
                self.reports.skip_all();
            }
            (request::SET_INTERFACE, 0, 0) => self.halted = false,
            (request::SET_DEVICE_FEATURE, REMOTE_WAKEUP, _) => self.may_wake = true,
            (request::CLEAR_DEVICE_FEATURE, REMOTE_WAKEUP, _) => self.may_wake = false,
            (request::SET_ENDPOINT_FEATURE, ENDPOINT_HALT, index) => {
                self.halted |= is_report_endpoint(index)?;
            }
            (request::CLEAR_ENDPOINT_FEATURE, ENDPOINT_HALT, index) => {
                self.halted &= !is_report_endpoint(index)?;
            }
            (SET_IDLE, value, 0) => [self.idle_rate, _] = value.to_be_bytes(),
            _ => return None,
        }
        Some(())
    }
}

/// Whether an address names the report endpoint or the control endpoint, if either.
fn is_report_endpoint(address: u16) -> Option<bool> {
    match u8::try_from(address).ok()? {
        0x00 | 0x80 => Some(false),
        REPORT_ENDPOINT_ADDRESS => Some(true),
        _ => None,
    }
}

impl UsbDevice for Tablet {
    fn connect(&self, attention: Attention) {
        self.attention.get_or_init(|| attention);
    }

    fn reset(&self) {
        *self.state.lock() = State::default();
    }

    fn control(&self, setup: Setup, _: &[u8]) -> Result<Vec<u8>, Stall> {
        let mut state = self.state.lock();
        if setup.reads() {
            state.read(setup).ok_or(Stall)
        } else {
            state.write(setup).map(|()| Vec::new()).ok_or(Stall)
        }
    }

    fn poll(&self, endpoint: u8, now: Duration) -> Result<Poll, Stall> {
        let mut state = self.state.lock();
        if endpoint != REPORT_ENDPOINT || state.halted {
            return Err(Stall);
        }
        if !state.configured {
            return Ok(Poll::Later(None));
        }
        let idle_time = IDLE_UNIT * state.idle_rate.into();
        let repeat_at = (state.idle_rate != 0).then(|| state.last_report_time + idle_time);
        let report = match state.reports.take() {
            Some(report) => report,
            None if repeat_at.is_some_and(|time| time <= now) => state.reports.repeat(),
            None => return Ok(Poll::Later(repeat_at)),
        };
        state.last_report_time = now;
        Ok(Poll::Data(report.bytes()))
    }

    fn wants_to_wake(&self) -> bool {
        let state = self.state.lock();
        state.may_wake && !state.reports.is_empty()
    }

    fn save(&self) -> Result<Saved, StateError> {
        Saved::of(&*self.state.lock())
    }

    fn restore(&self, saved: &Saved, now: Duration) -> Result<(), StateError> {
        let new: State = saved.read()?;
        require(new.last_report_time <= now, "time")?;
        *self.state.lock() = new;
        Ok(())
    }
}
