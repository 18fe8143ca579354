//! Start-up by the PVH boot protocol (Xen's `docs/misc/pvh.pandoc` and `start_info.h`).
//!
//! The loader enters in 32-bit protected mode with EBX pointing at `hvm_start_info`. `boot.s`
//! switches to long mode and ring 3.

#![expect(unsafe_code, reason = "start-up code")]

use core::arch::global_asm;
use core::str::{self, FromStr};
use core::sync::atomic::{AtomicU64, Ordering};

use crate::io::read;
use crate::{apic, interrupts, memory, pci, smp};

/// The bytes that each CPU needs for its TSS and stacks.
pub(crate) const CPU_AREA_SIZE: u64 = 64 << 10;

const START_INFO_MAGIC: u32 = 0x336e_c578;
const MODULE_COUNT: u64 = 12;
const MODULE_LIST: u64 = 16;
const COMMAND_LINE: u64 = 24;
const RSDP: u64 = 32;
const MEMORY_MAP: u64 = 40;
const MEMORY_MAP_ENTRIES: u64 = 48;
const MEMORY_MAP_ENTRY_SIZE: u64 = 24;
const MEMORY_TYPE_RAM: u32 = 1;

static START_INFO: AtomicU64 = AtomicU64::new(0);

global_asm!(
    include_str!("boot.s"),
    include_str!("builtins.s"),
    boot_cpu_main = sym boot_cpu_main,
    other_cpu_main = sym smp::other_cpu_main,
    starting_cpu_area = sym smp::STARTING_CPU_AREA,
    cpu_area_size = const CPU_AREA_SIZE,
    options(att_syntax),
);

unsafe extern "Rust" {
    safe fn guest_main() -> !;
}

/// Names the guest's `fn() -> !` that runs once the runtime is up.
#[macro_export]
macro_rules! entry {
    ($main:path) => {
        #[unsafe(no_mangle)]
        fn guest_main() -> ! {
            $main()
        }
    };
}

extern "C" fn boot_cpu_main(start_info: u64) -> ! {
    START_INFO.store(start_info, Ordering::Relaxed);
    interrupts::init();
    assert_eq!(read::<u32>(start_info), START_INFO_MAGIC);
    memory::init();
    apic::enable();
    if option("place-bars") == Some(true) {
        pci::place_bars();
    }
    guest_main()
}

fn field(offset: u64) -> u64 {
    START_INFO.load(Ordering::Relaxed) + offset
}

pub fn command_line() -> &'static str {
    let start = read::<u64>(field(COMMAND_LINE));
    if start == 0 {
        return "";
    }
    let length = (start..).take_while(|&at| read::<u8>(at) != 0).count();
    str::from_utf8(memory::constant_bytes(start, length)).expect("a UTF-8 command line")
}

/// The value of a `key=value` word on the command line.
pub fn option<T: FromStr>(key: &str) -> Option<T> {
    let value = command_line()
        .split(' ')
        .find_map(|word| word.strip_prefix(key)?.strip_prefix('='))?;
    let parsed = value.parse();
    Some(parsed.unwrap_or_else(|_| panic!("bad option {key}={value}")))
}

pub fn initrd() -> Option<&'static [u8]> {
    (read::<u32>(field(MODULE_COUNT)) > 0).then(|| {
        let module = read::<u64>(field(MODULE_LIST));
        memory::constant_bytes(read(module), read::<u64>(module + 8) as usize)
    })
}

pub(crate) fn rsdp() -> u64 {
    read(field(RSDP))
}

/// The usable RAM in the memory map.
pub fn ram() -> impl Iterator<Item = core::ops::Range<u64>> {
    let map = read::<u64>(field(MEMORY_MAP));
    (0..u64::from(read::<u32>(field(MEMORY_MAP_ENTRIES))))
        .map(move |index| map + index * MEMORY_MAP_ENTRY_SIZE)
        .filter(|entry| read::<u32>(entry + 16) == MEMORY_TYPE_RAM)
        .map(|entry| read(entry)..read::<u64>(entry) + read::<u64>(entry + 8))
}
