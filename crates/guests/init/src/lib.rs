//! The benchmarks inside a Linux guest. `stent_guests::BENCH_INIT` describes the program.

#![cfg(not(test))]
#![no_std]
#![no_main]

mod linux;
#[path = "../../bench/src/exits/summary.rs"]
mod summary;

use core::fmt::{self, Write};
use core::panic::PanicInfo;
use core::str;

use linux::File;
use summary::Summary;

/// Sooner than the next tick, mostly, so that Linux has to move the CPU's timer.
const TIMER_NANOSECONDS: u64 = 100_000;
const WARM_UP_SAMPLES: usize = 8;

impl Write for File {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.write(text.as_bytes());
        Ok(())
    }
}

fn say(line: impl fmt::Display) {
    _ = writeln!({ File::CONSOLE }, "{line}");
}

#[panic_handler]
fn panic(info: &PanicInfo) -> ! {
    say(format_args!("PANIC: {}", info.message()));
    linux::exit()
}

/// The first word of the console's next line, and the rest.
fn request(buffer: &mut [u8]) -> (&str, &str) {
    let line = str::from_utf8(File::CONSOLE.read(buffer)).expect("a UTF-8 line");
    let line = line.trim_end();
    line.split_once(' ').unwrap_or((line, ""))
}

extern "C" fn main() -> ! {
    File::CONSOLE.be_plain();
    linux::stay_on(0);
    say("\nready");
    match request(&mut [0; 80]) {
        ("case", "hrtimer") => hrtimer(),
        ("case", "pipe") => pipe(),
        other => panic!("unknown request {other:?}"),
    }
}

/// Starts a high-resolution timer and stops it.
fn hrtimer() -> ! {
    let timer = File::timer();
    let operation = || {
        timer.set_timer(TIMER_NANOSECONDS);
        timer.set_timer(0);
    };
    timer.set_timer(TIMER_NANOSECONDS);
    assert_eq!(timer.read(&mut [0; 8]), 1u64.to_ne_bytes(), "expiries");
    if !linux::has_high_resolution_timers() {
        say("skip this kernel runs without high-resolution timers");
        loop {
            request(&mut [0; 80]);
        }
    }
    serve(operation)
}

/// Sends a byte to a process on the other CPU, and waits for it to come back.
fn pipe() -> ! {
    let ([from_us, to_them], [from_them, to_us]) = (File::pipe(), File::pipe());
    if linux::fork() {
        linux::stay_on(1);
        loop {
            to_us.write(from_us.read(&mut [0]));
        }
    }
    let mut byte = 0u8;
    serve(|| {
        byte = byte.wrapping_add(1);
        to_them.write(&[byte]);
        assert_eq!(from_them.read(&mut [0]), [byte], "the echo");
    })
}

fn time(mut operation: impl FnMut()) -> u32 {
    let start = linux::cycles();
    operation();
    u32::try_from(linux::cycles().wrapping_sub(start)).unwrap_or(u32::MAX)
}

fn serve(mut operation: impl FnMut()) -> ! {
    let (buffer, mut count) = (linux::buffer(), 0);
    (0..WARM_UP_SAMPLES).for_each(|_| operation());
    say("ok");
    loop {
        match request(&mut [0; 80]) {
            ("begin", number) => {
                count = number.parse().expect("a count");
                buffer[..2 * count].fill(0);
            }
            ("run", "0") => {}
            ("run", _) => {
                for index in 0..count {
                    buffer[count + index] = time(|| ());
                    buffer[index] = time(&mut operation);
                }
            }
            ("end", _) => {
                say(Summary::of(&mut buffer[..2 * count]));
                continue;
            }
            other => panic!("unknown request {other:?}"),
        }
        say("ok");
    }
}
