//! The least that starts a guest: KVM, two vCPUs with their interrupt controllers, and 4 GiB.
//!
//! It uses no crate, so that loading it costs no more than it must. The offsets are those of
//! `linux/kvm.h`.

#![expect(unsafe_code, reason = "KVM's interface, with nothing in between")]

use std::fs::File;
use std::os::fd::AsRawFd;
use std::ptr::null_mut;

const CREATE_VM: u64 = 0xAE01;
const CREATE_VCPU: u64 = 0xAE41;
const SET_USER_MEMORY_REGION: u64 = 0x4020_AE46;
const CREATE_IRQCHIP: u64 = 0xAE60;
const RUN: u64 = 0xAE80;
const SET_REGS: u64 = 0x4090_AE82;
const GET_SREGS: u64 = 0x8138_AE83;
const SET_SREGS: u64 = 0x4138_AE84;

const READ_WRITE: i32 = 3;
const PRIVATE_ANONYMOUS_UNRESERVED: i32 = 0x4022;
const MADV_HUGEPAGE: i32 = 14;
/// RAM lies on either side of the hole below 4 GiB.
const HALF: usize = 2 << 30;
const OUT: [u8; 2] = [0xE6, 0xE9];

unsafe extern "C" {
    fn ioctl(descriptor: i32, request: u64, ...) -> i32;
    fn mmap(at: *mut u8, size: usize, access: i32, flags: i32, file: i32, offset: i64) -> *mut u8;
    fn madvise(at: *mut u8, size: usize, advice: i32) -> i32;
}

fn main() {
    let kvm = File::options()
        .read(true)
        .write(true)
        .open("/dev/kvm")
        .unwrap();
    let (mut system, mut general) = ([0u64; 39], [0u64; 18]);
    // SAFETY: Each request gets a structure of the size that its number gives, and the mappings last
    // as long as the process.
    unsafe {
        let call = |descriptor, request, argument: usize| {
            let result = ioctl(descriptor, request, argument);
            assert!(result >= 0, "request {request:#x} failed");
            result
        };
        let vm = call(kvm.as_raw_fd(), CREATE_VM, 0);
        for slot in 0..2 {
            let ram = mmap(
                null_mut(),
                HALF,
                READ_WRITE,
                PRIVATE_ANONYMOUS_UNRESERVED,
                -1,
                0,
            );
            madvise(ram, HALF, MADV_HUGEPAGE);
            let region = [slot, slot * 2 * HALF, HALF, ram as usize];
            call(vm, SET_USER_MEMORY_REGION, region.as_ptr() as usize);
            if slot == 0 {
                ram.cast::<[u8; 2]>().write(OUT);
            }
        }
        call(vm, CREATE_IRQCHIP, 0);
        let [first, _] = [0, 1].map(|id| call(vm, CREATE_VCPU, id));
        call(first, GET_SREGS, system.as_mut_ptr() as usize);
        // The base of CS, and the flag that is always set.
        (system[0], general[17]) = (0, 2);
        call(first, SET_SREGS, system.as_ptr() as usize);
        call(first, SET_REGS, general.as_ptr() as usize);
        call(first, RUN, 0);
    }
    println!();
}
