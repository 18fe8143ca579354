//! A machine description in, boot data out.
//!
//! [`layout`] says where RAM and the PCI windows lie, and [`acpi`] and [`smbios`] describe the
//! machine to the guest. [`firmware`] hands that description to OVMF or SeaBIOS, and [`linux`] to a
//! kernel that starts without firmware. Nothing here knows of KVM or of the devices.

pub mod acpi;
mod e820;
pub mod firmware;
pub mod layout;
mod linker;
pub mod linux;
pub mod smbios;
