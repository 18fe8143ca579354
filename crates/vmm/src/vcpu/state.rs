//! A processor's registers at power-on.

#![expect(unsafe_code, reason = "the size of the XSAVE area depends on the host")]

use std::io;

use kvm_bindings::*;
use kvm_ioctls::{Cap, VcpuFd, VmFd};

const MTRR_DEFAULT_TYPE: u32 = 0x2FF;
const MTRRS_ON_AND_WRITE_BACK: u64 = 0x806;

/// MSRs that a reset clears, where the processor has them (Intel SDM volume 4).
const CLEARED_MSRS: &[std::ops::RangeInclusive<u32>] = &[
    0x34..=0x34,   // SMI count
    0x3B..=0x3B,   // TSC adjust
    0x48..=0x48,   // speculation control
    0x140..=0x140, // CPUID faulting
    0x174..=0x176, // SYSENTER
    0x17A..=0x17A, // machine check status
    0x186..=0x18D, // Intel's performance event selectors
    0x1C4..=0x1C5, // XFD
    0x1D9..=0x1D9, // debug control
    0x200..=0x20F, // variable MTRRs
    0x250..=0x250, // fixed MTRRs
    0x258..=0x259, //
    0x268..=0x26F, //
    MTRR_DEFAULT_TYPE..=MTRR_DEFAULT_TYPE,
    0x38D..=0x38D,             // Intel's fixed performance counters
    0x3F1..=0x3F1,             // precise sampling, which writes to memory
    0x6A0..=0x6A8,             // control-flow enforcement
    0x6E0..=0x6E0,             // TSC deadline
    0xDA0..=0xDA0,             // XSS
    0xC000_0081..=0xC000_0084, // SYSCALL
    0xC000_0102..=0xC000_0103, // kernel GS base, TSC_AUX
    0xC001_0000..=0xC001_0003, // AMD's older performance event selectors
    0xC001_011F..=0xC001_011F, // AMD's virtual speculation control
    0xC001_0200..=0xC001_020B, // AMD's performance counters
];
/// The page attribute table and SMBASE.
const PRESET_MSRS: [(u32, u64); 2] = [(0x277, 0x0007_0406_0007_0406), (0x9E, 0x3_0000)];

/// What KVM gave a new vCPU. It has no request that resets one.
pub(super) struct PowerOnState {
    regs: kvm_regs,
    sregs: kvm_sregs,
    debug: kvm_debugregs,
    xsave: Xsave,
    /// A KVM that offers no XSAVE has none.
    xcrs: Option<kvm_xcrs>,
    lapic: kvm_lapic_state,
    events: kvm_vcpu_events,
    mp_state: kvm_mp_state,
}

impl PowerOnState {
    pub fn capture(vm: &VmFd, vcpu: &VcpuFd) -> io::Result<Self> {
        Ok(Self {
            regs: vcpu.get_regs()?,
            sregs: vcpu.get_sregs()?,
            debug: vcpu.get_debug_regs()?,
            xsave: get_xsave(vm, vcpu)?,
            xcrs: vcpu.get_xcrs().ok().filter(|xcrs| xcrs.nr_xcrs > 0),
            lapic: vcpu.get_lapic()?,
            events: vcpu.get_vcpu_events()?,
            mp_state: vcpu.get_mp_state()?,
        })
    }

    /// An area of the size that KVM reads and writes on this host.
    pub fn xsave_area(&self) -> Xsave {
        self.xsave.clone()
    }

    pub fn restore(&self, vcpu: &VcpuFd, planned_msrs: &[(u32, u64)]) -> io::Result<()> {
        // Only a read turns an SMI that is on its way into an event that the write below drops.
        vcpu.get_vcpu_events()?;
        // First out of system management mode, and then out of x2APIC mode.
        let mut with_init = self.events;
        with_init.smi.latched_init = 1;
        vcpu.set_vcpu_events(&with_init)?;
        // This takes the INIT. Before Linux 6.12.122, nothing else that we can ask for wakes an
        // Intel processor from a HLT that caused no exit.
        vcpu.get_mp_state()?;
        vcpu.set_vcpu_events(&self.events)?;
        vcpu.set_sregs(&self.sregs)?;
        vcpu.set_regs(&self.regs)?;
        vcpu.set_debug_regs(&self.debug)?;
        // SAFETY: `get_xsave` sized the area, and a VM's size doesn't change once it has a vCPU.
        unsafe { vcpu.set_xsave2(&self.xsave) }?;
        if let Some(xcrs) = &self.xcrs {
            vcpu.set_xcrs(xcrs)?;
        }
        let cleared = CLEARED_MSRS.iter().cloned().flatten().map(|msr| (msr, 0));
        for msr in cleared.chain(PRESET_MSRS) {
            _ = stent_host::set_msrs(vcpu, &[msr]);
        }
        // Before the APIC, as these stop the synthetic timers that would interrupt it.
        stent_host::set_msrs(vcpu, planned_msrs)?;
        vcpu.set_lapic(&self.lapic)?;
        Ok(vcpu.set_mp_state(self.mp_state)?)
    }
}

fn get_xsave(vm: &VmFd, vcpu: &VcpuFd) -> io::Result<Xsave> {
    let size = usize::try_from(vm.check_extension_int(Cap::Xsave2)).unwrap_or(0);
    if size <= size_of::<kvm_xsave>() {
        return Xsave::from_header(vcpu.get_xsave()?.into()).map_err(io::Error::other);
    }
    let extra = (size - size_of::<kvm_xsave>()).div_ceil(size_of::<u32>());
    let mut xsave = Xsave::new(extra).map_err(io::Error::other)?;
    // SAFETY: The area has the size that KVM has just asked for.
    unsafe { vcpu.get_xsave2(&mut xsave) }?;
    Ok(xsave)
}

/// With the MTRRs off, all memory is uncached.
pub(super) fn enable_caches(vcpu: &VcpuFd) -> io::Result<()> {
    stent_host::set_msrs(vcpu, &[(MTRR_DEFAULT_TYPE, MTRRS_ON_AND_WRITE_BACK)])
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;
    use std::thread;
    use std::time::Duration;

    use kvm_ioctls::VcpuExit;
    use stent_devices::memory::{self, HostMemory};
    use vm_memory::{Bytes, GuestAddress};

    use super::*;
    use crate::vcpu::KickSignal;

    #[test]
    #[ignore = "needs a KVM with SMM; run it under `cargo xtask lab amd`"]
    fn a_reset_drops_an_smi_that_was_never_taken() {
        if !stent_testkit::require_kvm() {
            return;
        }
        let vm = crate::kvm::create_vm(&stent_host::open_kvm().unwrap()).unwrap();
        vm.create_irq_chip().unwrap();
        let vcpu = vm.create_vcpu(1).unwrap();
        let power_on = PowerOnState::capture(&vm, &vcpu).unwrap();
        vcpu.smi().unwrap();
        power_on.restore(&vcpu, &[]).unwrap();
        assert_eq!(vcpu.get_vcpu_events().unwrap().smi.pending, 0);
    }

    /// Only Intel's processors remember a HLT that caused no exit.
    #[test]
    #[ignore = "needs VT-x to show anything; run `cargo xtask lab-test --intel`"]
    fn a_reset_wakes_a_processor_that_has_halted_without_an_exit() {
        const HLT_FOR_EVER: [u8; 3] = [0xF4, 0xEB, 0xFD];
        const OUT: [u8; 2] = [0xE6, 0x80];
        let kvm = stent_host::open_kvm().unwrap();
        let vm = crate::kvm::create_vm(&kvm).unwrap();
        stent_host::IdleExits::available(&kvm).disable(&vm).unwrap();
        vm.create_irq_chip().unwrap();
        let last_page = 0xFFFF_F000..1 << 32;
        let memory = memory::allocate_with(&[last_page], HostMemory::new).unwrap();
        let _slots = crate::kvm::Slots::new(&vm, &memory, None, false).unwrap();
        let mut vcpu = vm.create_vcpu(0).unwrap();
        let power_on = PowerOnState::capture(&vm, &vcpu).unwrap();

        let signal = KickSignal::claim(None).unwrap();
        // SAFETY: It has no preconditions.
        let this_thread = unsafe { libc::pthread_self() };
        let mut exit_after = |code: &[u8], seconds| {
            memory.write_slice(code, GuestAddress(0xFFFF_FFF0)).unwrap();
            power_on.restore(&vcpu, &[]).unwrap();
            let (finish, finished) = mpsc::channel::<()>();
            thread::scope(|scope| {
                scope.spawn(move || {
                    let patience = Duration::from_secs(seconds);
                    while finished.recv_timeout(patience) == Err(mpsc::RecvTimeoutError::Timeout) {
                        // SAFETY: That thread waits for this scope.
                        unsafe { signal.send(this_thread) };
                    }
                });
                let exit = vcpu
                    .run()
                    .map(|exit| matches!(exit, VcpuExit::IoOut(0x80, _)));
                drop(finish);
                exit.map_err(|error| error.errno())
            })
        };
        assert_eq!(exit_after(&HLT_FOR_EVER, 1), Err(libc::EINTR));
        assert_eq!(exit_after(&OUT, 20), Ok(true));
    }
}
