//! The floor: a `KVM_RUN` loop with just enough of a UART for the benchmark guest.

#![expect(unsafe_code, reason = "gives KVM the guest's memory")]

use std::collections::VecDeque;
use std::fs::File;
use std::time::Duration;

use kvm_bindings::kvm_userspace_memory_region;
use kvm_ioctls::{VcpuExit, VcpuFd, VmFd};
use rustix::io::Errno;
use stent_boot::acpi::Machine;
use stent_boot::layout::{KVM_TSS, Layout};
use stent_boot::linux::Kernel;
use stent_cpu::Wishes;
use stent_host::KvmStats;
use vm_memory::{GuestAddress, GuestMemoryBackend, GuestMemoryMmap};

use super::{Boot, Counters, Guest};
use crate::Stop;

const MEMORY_BYTES: u64 = 64 << 20;
const ADDRESS_BITS: u8 = 36;

const UART_DATA: u16 = 0x3f8;
const UART_LINE_STATUS: u16 = UART_DATA + 5;
const UART_SCRATCH: u16 = UART_DATA + 7;
const UART_IRQ: u32 = 4;
const TRANSMITTER_READY: u8 = 1 << 5;

pub struct Bare {
    stats: Option<KvmStats>,
    vcpu: VcpuFd,
    vm: VmFd,
    /// Last, so that it outlives the VM.
    _memory: GuestMemoryMmap,
    input: VecDeque<u8>,
    scratch: u8,
}

impl Bare {
    /// The guest gets the CPUID that stent would give it.
    pub fn start(boot: &Boot) -> Result<Self, Stop> {
        let memory = GuestMemoryMmap::from_ranges(&[(GuestAddress(0), MEMORY_BYTES as usize)])?;
        let machine = Machine::new(Layout::new(MEMORY_BYTES, ADDRESS_BITS)?, vec![0]);
        let kernel = Kernel::new(File::open(&boot.kernel)?, None, "")?;
        let entry = kernel.load(&memory, &machine)?;

        let kvm = stent_host::open_kvm()?;
        let vm = kvm.create_vm()?;
        // As stent does. KVM has more to check on each entry of a vCPU with a PMU.
        let _ = stent_host::disable_pmu(&vm);
        vm.set_tss_address(KVM_TSS as usize)?;
        vm.create_irq_chip()?;
        let slot = kvm_userspace_memory_region {
            memory_size: MEMORY_BYTES,
            userspace_addr: memory.get_host_address(GuestAddress(0))? as u64,
            ..Default::default()
        };
        // SAFETY: the slot is exactly `memory`, which outlives the VM.
        unsafe { vm.set_user_memory_region(slot) }?;

        let facts = stent_host::cpu_facts(&kvm)?;
        let plan = stent_host::plan_cpu(&facts, &Wishes::default())?;
        let vcpu = vm.create_vcpu(0)?;
        stent_host::set_cpuid(&vcpu, &plan.cpuid(0))?;
        stent_vmm::enter_kernel(&vcpu, &entry)?;

        let mut bare = Self {
            stats: KvmStats::of_vcpu(&vcpu).ok(),
            vcpu,
            vm,
            _memory: memory,
            input: VecDeque::new(),
            scratch: 0,
        };
        bare.run_until_line()?;
        Ok(bare)
    }

    fn run_until_line(&mut self) -> Result<String, Stop> {
        let mut line = String::new();
        loop {
            let exit = match self.vcpu.run() {
                Err(error) if error.errno() == Errno::INTR.raw_os_error() => continue,
                exit => exit?,
            };
            match exit {
                VcpuExit::IoIn(UART_SCRATCH, [value]) => *value = self.scratch,
                VcpuExit::IoIn(UART_LINE_STATUS, [value]) => {
                    *value = TRANSMITTER_READY | u8::from(!self.input.is_empty());
                }
                VcpuExit::IoIn(UART_DATA, [value]) => *value = self.input.pop_front().unwrap_or(0),
                VcpuExit::IoOut(UART_SCRATCH, &[value]) => self.scratch = value,
                VcpuExit::IoOut(UART_DATA, b"\n") => return Ok(line),
                VcpuExit::IoOut(UART_DATA, &[byte]) => line.push(byte.into()),
                VcpuExit::IoOut(..) => {}
                exit => return Err(Stop::Failed(format!("unexpected {exit:?}"))),
            }
        }
    }
}

impl Guest for Bare {
    fn request(&mut self, line: &str, _: Duration) -> Result<String, Stop> {
        self.input.extend(line.bytes().chain([b'\n']));
        for level in [true, false] {
            self.vm.set_irq_line(UART_IRQ, level)?;
        }
        self.run_until_line()
    }

    fn counters(&mut self) -> Result<Vec<Counters>, Stop> {
        Ok(self
            .stats
            .iter()
            .map(KvmStats::read)
            .collect::<Result<_, _>>()?)
    }
}
