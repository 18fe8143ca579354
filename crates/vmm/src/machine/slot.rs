//! Where each device sits on the PCI bus. Guests remember, so these hold for all of `machine = 1`.

use stent_devices::pci::Address;

pub(super) const VGA: Address = Address::new(1, 0);
pub(super) const SCSI: Address = Address::new(2, 0);
pub(super) const XHCI: Address = Address::new(3, 0);
pub(super) const RNG: Address = Address::new(4, 0);
pub(super) const AGENT: Address = Address::new(5, 0);
pub(super) const BALLOON: Address = Address::new(6, 0);
pub(super) const MAX_NETS: usize = 16;
pub(super) const MAX_VHOST_USER: usize = 4;

pub(super) fn vhost_user(index: usize) -> Address {
    Address::new(24 + index as u8, 0)
}

pub(super) fn net(index: usize) -> Address {
    Address::new(8 + index as u8, 0)
}
