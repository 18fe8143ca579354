//! Which pages of RAM have changed: KVM's log of the guest's writes, and the devices' of theirs.
//!
//! KVM's log is in manual mode (`KVM_CAP_MANUAL_DIRTY_LOG_PROTECT2`). It starts with every page set,
//! and a page is watched again only just before it is copied. So starting stalls no vCPU, and a
//! page that is written twice before its turn is copied once.

#![expect(unsafe_code, reason = "an ioctl that kvm-ioctls does not wrap")]

use std::io;
use std::sync::Arc;

use kvm_bindings::{
    KVM_CAP_MANUAL_DIRTY_LOG_PROTECT2, KVM_DIRTY_LOG_INITIALLY_SET,
    KVM_DIRTY_LOG_MANUAL_PROTECT_ENABLE, kvm_clear_dirty_log, kvm_enable_cap,
};
use stent_devices::memory::{Memory, PAGE_SIZE};
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion};
use vmm_sys_util::ioctl::ioctl_with_ref;

use super::Slots;

const PAGES_PER_WORD: usize = u64::BITS as usize;

mod request {
    use kvm_bindings::{KVMIO, kvm_clear_dirty_log};
    use vmm_sys_util::ioctl_iowr_nr;

    ioctl_iowr_nr!(KVM_CLEAR_DIRTY_LOG, KVMIO, 0xc0, kvm_clear_dirty_log);
}

/// Logs the writes to one region of RAM until it is dropped. Bitmaps have a bit for each page.
pub(crate) struct WriteLog {
    slots: Arc<Slots>,
    memory: Memory,
    /// The region's place in `memory`.
    index: usize,
}

impl WriteLog {
    pub fn start(slots: &Arc<Slots>, memory: &Memory, address: u64) -> io::Result<Self> {
        let mut regions = memory.iter().enumerate();
        let found = regions.find(|(_, region)| region.start_addr().0 == address);
        let (index, region) = found.ok_or(io::ErrorKind::NotFound)?;
        let mode = KVM_DIRTY_LOG_MANUAL_PROTECT_ENABLE | KVM_DIRTY_LOG_INITIALLY_SET;
        slots.vm.enable_cap(&kvm_enable_cap {
            cap: KVM_CAP_MANUAL_DIRTY_LOG_PROTECT2,
            args: [mode.into(), 0, 0, 0],
            ..Default::default()
        })?;
        region.get_mmap().bitmap().start();
        let this = Self {
            slots: slots.clone(),
            memory: memory.clone(),
            index,
        };
        slots.log_writes(index, true)?;
        Ok(this)
    }

    /// Adds the pages that have been written since they were last [watched](Self::watch).
    pub fn collect(&self, dirty: &mut [u64]) -> io::Result<()> {
        let mut add = |start: usize, words: Vec<u64>| {
            let dirty = dirty.iter_mut().skip(start / PAGE_SIZE / PAGES_PER_WORD);
            dirty.zip(words).for_each(|(a, b)| *a |= b);
        };
        for (slot, bytes) in self.slots.of_ram(self.index) {
            add(bytes.start, self.slots.vm.get_dirty_log(slot, bytes.len())?);
        }
        if let Some(region) = self.memory.iter().nth(self.index) {
            add(0, region.get_mmap().bitmap().start().get_and_reset());
        }
        Ok(())
    }

    /// Has KVM look out for the next write to the pages in `words`, which start at `first_word`.
    pub fn watch(&self, first_word: usize, words: &[u64]) -> io::Result<()> {
        let first_page = first_word * PAGES_PER_WORD;
        for (slot, bytes) in self.slots.of_ram(self.index) {
            let start = first_page.max(bytes.start / PAGE_SIZE);
            let end = (first_page + words.len() * PAGES_PER_WORD).min(bytes.end / PAGE_SIZE);
            if start >= end {
                continue;
            }
            let words = &words[(start - first_page) / PAGES_PER_WORD..];
            let mut clear = kvm_clear_dirty_log {
                slot,
                num_pages: (end - start) as u32,
                first_page: (start - bytes.start / PAGE_SIZE) as u64,
                ..Default::default()
            };
            clear.__bindgen_anon_1.dirty_bitmap = words.as_ptr().cast_mut().cast();
            let (vm, request) = (&*self.slots.vm, request::KVM_CLEAR_DIRTY_LOG());
            // SAFETY: KVM only reads the bitmap, which has a bit for each of the pages.
            if unsafe { ioctl_with_ref(vm, request, &clear) } < 0 {
                return Err(io::Error::last_os_error());
            }
        }
        Ok(())
    }
}

impl Drop for WriteLog {
    fn drop(&mut self) {
        _ = self.slots.log_writes(self.index, false);
    }
}
