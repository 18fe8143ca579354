//! Why KVM doesn't use APICv or AVIC for a VM. Only a KVM with stent's patches tells.

use std::borrow::Cow;

use crate::Snapshot;

/// `enum kvm_apicv_inhibit` in Linux 6.12, which the patches are for.
const REASONS: [&str; 12] = [
    "disabled",
    "auto-eoi",
    "no-irqchip",
    "debugger",
    "apic-id-aliased",
    "apic-id-changed",
    "apic-base-moved",
    "nested",
    "irq-window",
    "pit-reinjection",
    "sev",
    "logical-id-aliased",
];

impl Snapshot {
    /// A name for each bit of KVM's mask, so none while APICv is active.
    pub fn apicv_inhibits(&self) -> Option<Vec<Cow<'static, str>>> {
        let mask = self.vm.get("apicv_inhibits")?;
        let name = |bit: u32| match REASONS.get(bit as usize) {
            Some(&name) => name.into(),
            None => format!("bit-{bit}").into(),
        };
        let bits = (0..u64::BITS).filter(|bit| mask >> bit & 1 != 0);
        Some(bits.map(name).collect())
    }
}
