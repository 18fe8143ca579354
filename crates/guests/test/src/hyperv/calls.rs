//! Hypercalls.

#![expect(unsafe_code, reason = "calls the hypercall page")]

use core::arch::naked_asm;
use core::sync::atomic::{AtomicU32, Ordering::SeqCst};

use runtime::hyperv::{self, IN_REGISTERS, SEND_IPI, VP_INDEX};
use runtime::io::write;
use runtime::ring0::{self, read_msr};
use runtime::{acpi, interrupts, memory, smp, time};

use super::VECTOR;

const FLUSH_SPACE: u64 = 0x02;
const FLUSH_LIST: u64 = 0x03;
const LONG_SPIN_WAIT: u64 = 0x08;
const FLUSH_SPACE_IN_SET: u64 = 0x13;
const SEND_IPI_TO_SET: u64 = 0x15;
const POST_MESSAGE: u64 = 0x5c;
const ONE_BANK: u64 = 1 << 17;
const ONE_REPETITION: u64 = 1 << 32;

pub const SUCCESS: u64 = 0;
const INVALID_CODE: u64 = 2;

const ALL_ADDRESS_SPACES: u64 = 1 << 1;
const BOTH_CPUS: u64 = 0b11;
const SPARSE_SET: u64 = 0;

/// Each call gives its result, or nothing if it faults.
#[derive(Clone, Copy)]
pub struct Hypercalls {
    code: u64,
    input: u64,
}

impl Hypercalls {
    pub fn enable() -> Self {
        Self {
            code: hyperv::enable_hypercalls(),
            input: memory::allocate(memory::PAGE),
        }
    }

    fn by_memory(self, control: u64, words: &[u64]) -> Option<u64> {
        for (address, &word) in (self.input..).step_by(8).zip(words) {
            write(address, word);
        }
        self.call(control, [self.input, 0, 0])
    }

    fn call(self, control: u64, [rdx, r8, third]: [u64; 3]) -> Option<u64> {
        #[unsafe(naked)]
        unsafe extern "C" fn routine(code: u64, registers: u64) -> u64 {
            naked_asm!(
                "mov rcx, [rsi]",
                "mov rdx, [rsi + 8]",
                "mov r8, [rsi + 16]",
                "movups xmm0, [rsi + 24]",
                "jmp rdi",
            )
        }
        let registers = [control, rdx, r8, third, 0];
        // SAFETY: none of these hypercalls has an output in memory.
        unsafe { ring0::try_call(routine, self.code, registers.as_ptr() as u64) }
    }

    pub fn flush_all(self) -> Option<u64> {
        self.by_memory(FLUSH_SPACE, &[0, ALL_ADDRESS_SPACES, BOTH_CPUS])
    }

    pub fn flush_all_by_registers(self) -> Option<u64> {
        self.call(
            FLUSH_SPACE | IN_REGISTERS,
            [0, ALL_ADDRESS_SPACES, BOTH_CPUS],
        )
    }

    pub fn interrupt(self, processors: u64) -> Option<u64> {
        self.interrupt_with(VECTOR.into(), processors)
    }

    pub fn interrupt_with(self, vector: u64, processors: u64) -> Option<u64> {
        self.call(SEND_IPI | IN_REGISTERS, [vector, processors, 0])
    }

    pub fn report_spinning(self) -> Option<u64> {
        self.call(LONG_SPIN_WAIT | IN_REGISTERS, [1, 0, 0])
    }
}

pub fn use_each(calls: Hypercalls) {
    static RECEIVED: AtomicU32 = AtomicU32::new(0);
    assert_eq!(read_msr(VP_INDEX), 0);
    smp::start(acpi::apic_ids().nth(1).expect("a second CPU"), || {
        assert_eq!(read_msr(VP_INDEX), 1);
        RECEIVED.store(1, SeqCst);
        for _ in 0..2 {
            interrupts::expect(VECTOR, || RECEIVED.fetch_add(1, SeqCst));
        }
    });
    let await_count = |count| time::wait_until("the other CPU", || RECEIVED.load(SeqCst) == count);
    await_count(1);
    assert_eq!(calls.interrupt(0b10), Some(SUCCESS));
    await_count(2);
    let to_second = [VECTOR.into(), SPARSE_SET, 1, 0b10];
    assert_eq!(
        calls.by_memory(SEND_IPI_TO_SET | ONE_BANK, &to_second),
        Some(SUCCESS)
    );
    await_count(3);
    interrupts::expect_none();

    let in_set = [0, ALL_ADDRESS_SPACES, SPARSE_SET, 1, BOTH_CPUS];
    assert_eq!(
        calls.by_memory(FLUSH_SPACE_IN_SET | ONE_BANK, &in_set),
        Some(SUCCESS)
    );
    let one_page = [0, ALL_ADDRESS_SPACES, BOTH_CPUS, calls.input];
    assert_eq!(
        calls.by_memory(FLUSH_LIST | ONE_REPETITION, &one_page),
        Some(ONE_REPETITION)
    );
    assert_eq!(calls.flush_all(), Some(SUCCESS));
    assert_eq!(calls.flush_all_by_registers(), Some(SUCCESS));
    assert_eq!(calls.report_spinning(), Some(SUCCESS));
    // KVM hands this one to the VMM, which has no VMBus.
    assert_eq!(calls.by_memory(POST_MESSAGE, &[1, 1]), Some(INVALID_CODE));
}
