//! What a guest reaches without an exit to stent: memory slots and ioeventfds.

#![expect(unsafe_code, reason = "KVM takes host memory and eventfds by number")]

use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, FromRawFd};
use std::sync::Arc;

use kvm_bindings::{KVM_MEM_LOG_DIRTY_PAGES, KVM_MEM_READONLY, kvm_userspace_memory_region};
use kvm_ioctls::{IoEventAddress, NoDatamatch, VmFd};
use parking_lot::Mutex;
use stent_devices::bus::{Accelerator, Backing, Doorbell};
use stent_devices::memory::Memory;
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion};
use vmm_sys_util::eventfd::EventFd;

/// KVM keeps a second set of slots for vCPUs in system management mode.
const NORMAL_SPACE: u32 = 0;
const SMM_SPACE: u32 = 1 << 16;

/// Every vCPU holds this through its buses, so no slot outlasts its memory while a guest can run.
pub(crate) struct Slots {
    pub(super) vm: Arc<VmFd>,
    smm: bool,
    /// By slot number: the guest address, and what lies there.
    slots: Mutex<Vec<Option<(u64, Backing)>>>,
}

impl Slots {
    pub fn new(vm: &Arc<VmFd>, ram: &Memory, smm: bool) -> io::Result<Arc<Self>> {
        let this = Self {
            vm: vm.clone(),
            smm,
            slots: Mutex::default(),
        };
        for region in ram.iter() {
            let backing = Backing {
                memory: region.get_mmap().bitmap().host_memory().clone(),
                read_only: false,
                smm_only: false,
            };
            this.add_memory(region.start_addr().0, &backing)?;
        }
        Ok(Arc::new(this))
    }

    /// The regions of RAM have the first slots, in order, in each address space.
    pub(super) fn numbers_of_ram(&self, index: usize) -> impl Iterator<Item = u32> {
        let spaces = [Some(NORMAL_SPACE), self.smm.then_some(SMM_SPACE)];
        (spaces.into_iter().flatten()).map(move |space| space | index as u32)
    }

    pub(super) fn log_writes(&self, index: usize, is_on: bool) -> io::Result<()> {
        let slots = self.slots.lock();
        let (address, backing) = slots[index].as_ref().ok_or(io::ErrorKind::NotFound)?;
        let (size, flags) = (
            backing.memory.size(),
            u32::from(is_on) * KVM_MEM_LOG_DIRTY_PAGES,
        );
        (self.numbers_of_ram(index))
            .try_for_each(|slot| self.set_with_flags(slot, *address, backing, size, flags))
    }

    /// A size of zero deletes the slot.
    fn set(&self, slot: usize, address: u64, backing: &Backing, size: usize) -> io::Result<()> {
        let spaces = [(NORMAL_SPACE, !backing.smm_only), (SMM_SPACE, self.smm)];
        let mut outcome = Ok(());
        for (space, _) in spaces.into_iter().filter(|&(_, wanted)| wanted) {
            outcome = outcome.and(self.set_one(space | slot as u32, address, backing, size));
        }
        outcome
    }

    fn set_one(&self, slot: u32, address: u64, backing: &Backing, size: usize) -> io::Result<()> {
        let flags = u32::from(backing.read_only) * KVM_MEM_READONLY;
        self.set_with_flags(slot, address, backing, size, flags)
    }

    fn set_with_flags(
        &self,
        slot: u32,
        address: u64,
        backing: &Backing,
        size: usize,
        flags: u32,
    ) -> io::Result<()> {
        let region = kvm_userspace_memory_region {
            slot,
            flags,
            guest_phys_addr: address,
            memory_size: size as u64,
            userspace_addr: backing.memory.as_ptr().addr() as u64,
        };
        // SAFETY: The memory is at least this long, and `slots` holds it until the slot is gone or
        // no vCPU is left to use it.
        Ok(unsafe { self.vm.set_user_memory_region(region) }?)
    }
}

impl Accelerator for Slots {
    // With no data to match, KVM handles the write without decoding the instruction.
    fn add_doorbell(&self, address: u64, doorbell: &Doorbell) -> io::Result<()> {
        let address = IoEventAddress::Mmio(address);
        Ok(self
            .vm
            .register_ioevent(&as_eventfd(doorbell), &address, NoDatamatch)?)
    }

    fn remove_doorbell(&self, address: u64, doorbell: &Doorbell) {
        let address = IoEventAddress::Mmio(address);
        _ = self
            .vm
            .unregister_ioevent(&as_eventfd(doorbell), &address, NoDatamatch);
    }

    fn add_memory(&self, address: u64, backing: &Backing) -> io::Result<()> {
        let mut slots = self.slots.lock();
        let free = slots.iter().position(Option::is_none).unwrap_or_else(|| {
            slots.push(None);
            slots.len() - 1
        });
        self.set(free, address, backing, backing.memory.size())
            .inspect_err(|_| _ = self.set(free, address, backing, 0))?;
        slots[free] = Some((address, backing.clone()));
        Ok(())
    }

    fn remove_memory(&self, address: u64) {
        for (slot, entry) in self.slots.lock().iter_mut().enumerate() {
            entry.take_if(|(start, backing)| {
                *start == address && self.set(slot, address, backing, 0).is_ok()
            });
        }
    }

    fn set_smm_only(&self, address: u64, smm_only: bool) -> io::Result<()> {
        for (slot, entry) in self.slots.lock().iter_mut().enumerate() {
            if let Some((_, backing)) = entry.as_mut().filter(|(start, _)| *start == address) {
                let size = if smm_only { 0 } else { backing.memory.size() };
                self.set_one(NORMAL_SPACE | slot as u32, address, backing, size)?;
                backing.smm_only = smm_only;
            }
        }
        Ok(())
    }
}

/// The result must not outlive `doorbell`.
pub(super) fn as_eventfd(doorbell: &Doorbell) -> ManuallyDrop<EventFd> {
    // SAFETY: The descriptor is an open eventfd, and is not closed through this copy. Each caller
    // uses the copy for one call, during which it borrows `doorbell`.
    ManuallyDrop::new(unsafe { EventFd::from_raw_fd(doorbell.as_fd().as_raw_fd()) })
}
