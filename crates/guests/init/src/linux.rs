//! Linux's x86-64 system calls, without a C library.

#![expect(unsafe_code, reason = "system calls and start-up code")]

use core::arch::x86_64::{_mm_lfence, _rdtsc};
use core::arch::{asm, global_asm};
use core::ptr;

const READ: usize = 0;
const WRITE: usize = 1;
const IOCTL: usize = 16;
const PIPE: usize = 22;
const FORK: usize = 57;
const EXIT: usize = 60;
const SCHED_SETAFFINITY: usize = 203;
const CLOCK_GETRES: usize = 229;
const TIMERFD_CREATE: usize = 283;
const TIMERFD_SETTIME: usize = 286;

const CLOCK_MONOTONIC: usize = 1;
const TCGETS: usize = 0x5401;
const TCSETS: usize = 0x5402;
/// Words of `struct termios`.
const OUTPUT_MODES: usize = 1;
const LOCAL_MODES: usize = 3;
const ECHO: u32 = 1 << 3;

global_asm!(
    include_str!("../../runtime/src/builtins.s"),
    ".global _start",
    "_start: call {main}",
    main = sym crate::main,
    options(att_syntax),
);

/// Every pointer that this module passes is to as much memory as its call uses.
#[track_caller]
fn call(number: usize, [first, second, third]: [usize; 3]) -> usize {
    let result: isize;
    // SAFETY: see above.
    unsafe {
        asm!("syscall", inout("rax") number => result, in("rdi") first, in("rsi") second,
            in("rdx") third, in("r10") 0, out("rcx") _, out("r11") _);
    }
    let result = usize::try_from(result).map_err(|_| -result);
    result.unwrap_or_else(|errno| panic!("system call {number} failed with error {errno}"))
}

fn address<T: ?Sized>(value: &mut T) -> usize {
    ptr::from_mut(value).cast::<u8>().expose_provenance()
}

pub fn cycles() -> u64 {
    // SAFETY: every x86-64 CPU has both instructions.
    unsafe {
        _mm_lfence();
        _rdtsc()
    }
}

pub fn has_high_resolution_timers() -> bool {
    let mut resolution = [0u64; 2];
    call(CLOCK_GETRES, [CLOCK_MONOTONIC, address(&mut resolution), 0]);
    resolution == [0, 1]
}

pub fn exit() -> ! {
    call(EXIT, [1, 0, 0]);
    unreachable!()
}

/// Returns true in the child.
pub fn fork() -> bool {
    call(FORK, [0; 3]) == 0
}

pub fn stay_on(cpu: u32) {
    let mut mask = 1u64 << cpu;
    call(SCHED_SETAFFINITY, [0, size_of::<u64>(), address(&mut mask)]);
}

#[derive(Clone, Copy)]
pub struct File(usize);

impl File {
    pub const CONSOLE: Self = Self(0);

    /// The ends to read and to write.
    pub fn pipe() -> [Self; 2] {
        let mut ends = [0u32; 2];
        call(PIPE, [address(&mut ends), 0, 0]);
        ends.map(|end| Self(end as usize))
    }

    pub fn timer() -> Self {
        Self(call(TIMERFD_CREATE, [CLOCK_MONOTONIC, 0, 0]))
    }

    /// Zero stops the timer.
    pub fn set_timer(self, nanoseconds: u64) {
        let mut setting = [0, 0, 0, nanoseconds];
        call(TIMERFD_SETTIME, [self.0, 0, address(&mut setting)]);
    }

    /// Makes a terminal neither echo nor add carriage returns.
    pub fn be_plain(self) {
        let mut termios = [0u32; 9];
        call(IOCTL, [self.0, TCGETS, address(&mut termios)]);
        termios[OUTPUT_MODES] = 0;
        termios[LOCAL_MODES] &= !ECHO;
        call(IOCTL, [self.0, TCSETS, address(&mut termios)]);
    }

    pub fn read(self, buffer: &mut [u8]) -> &[u8] {
        let count = call(READ, [self.0, address(buffer), buffer.len()]);
        &buffer[..count]
    }

    pub fn write(self, bytes: &[u8]) {
        let address = bytes.as_ptr().expose_provenance();
        assert_eq!(call(WRITE, [self.0, address, bytes.len()]), bytes.len());
    }
}

/// Lends out the memory for the samples. Call it once.
pub fn buffer() -> &'static mut [u32] {
    const MOST: usize = 2_000_000;
    static mut SAMPLES: [u32; MOST] = [0; MOST];
    // SAFETY: nothing else names the array.
    unsafe { core::slice::from_raw_parts_mut((&raw mut SAMPLES).cast(), MOST) }
}
