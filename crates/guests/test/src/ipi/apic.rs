//! The local APIC's registers and commands that the game needs, and its two MSRs for an IPI (Intel
//! SDM volume 3, "Issuing Interprocessor Interrupts", and Hyper-V's specification).

pub use runtime::apic::{ID, LOGICAL, LOGICAL_ID, SPURIOUS, TO_SELF, end_of_interrupt, set};
use runtime::{apic, hyperv, msr};

pub const FORMAT: u64 = apic::LOCAL_BASE + 0xe0;
pub const FLAT: u32 = u32::MAX;
pub const CLUSTERED: u32 = u32::MAX >> 4;
pub const ENABLED: u32 = 0x1ff;
pub const DISABLED: u32 = 0xff;

pub const LOWEST_PRIORITY: u32 = 1 << 8;
pub const RESERVED: u32 = 1 << 13;
pub const TO_ALL: u32 = 2 << 18;
pub const TO_OTHERS: u32 = 3 << 18;

#[derive(Clone, Copy)]
pub struct Apic {
    pub x2: bool,
}

impl Apic {
    pub fn broadcast(self) -> u32 {
        if self.x2 { u32::MAX } else { u8::MAX.into() }
    }

    /// Returns false if the write faults.
    pub fn send(self, destination: u32, command: u32) -> bool {
        if self.x2 {
            return msr::write(apic::msr(apic::ICR_LOW), self.icr(destination, command));
        }
        apic::send_ipi(destination, command);
        true
    }

    /// The same through Hyper-V's register.
    pub fn send_by_hyperv(self, destination: u32, command: u32) -> bool {
        msr::write(hyperv::ICR, self.icr(destination, command))
    }

    fn icr(self, destination: u32, command: u32) -> u64 {
        u64::from(destination) << if self.x2 { 32 } else { 56 } | u64::from(command)
    }
}
