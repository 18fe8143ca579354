//! Buses, PCI and emulated devices. Nothing here knows of KVM.
//!
//! A device is built on a [`Platform`], where it finds guest memory, interrupt lines and a clock,
//! and maps its own registers. It keeps none of the platform's buses alive: they own it.

pub mod activity;
pub mod ahci;
pub mod bus;
pub mod chipset;
pub mod display;
pub mod flash;
pub mod fw_cfg;
pub mod hpet;
pub mod i8042;
pub mod irq;
mod log_limit;
pub mod memory;
pub mod pci;
mod platform;
pub mod registers;
pub mod rtc;
pub mod sigbus;
pub mod state;
pub mod storage;
#[cfg(any(test, feature = "testing"))]
pub mod testing;
pub mod time;
pub mod tpm;
pub mod uart;
pub mod usb;
pub mod virtio;

pub use activity::Activity;
pub use log_limit::LogLimit;
pub use platform::{Device, Host, Platform, Power, PowerRequest};
