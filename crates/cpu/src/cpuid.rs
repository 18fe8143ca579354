//! CPUID as a table.
//!
//! The instruction takes a leaf in EAX and, for some leaves, a subleaf in ECX, and answers in four
//! registers (Intel SDM volume 2A, "CPUID"; AMD APM volume 3, appendix E). KVM answers from a table
//! that the VMM gives each vCPU, with zeros for a leaf that is in range but not in the table.

use serde::{Deserialize, Serialize};

use crate::dump;

/// The leaves that the plan reads or writes.
pub(crate) mod leaf {
    pub const VENDOR: u32 = 0;
    pub const FEATURES: u32 = 1;
    pub const INTEL_DESCRIPTORS: u32 = 2;
    pub const INTEL_CACHES: u32 = 4;
    pub const MONITOR: u32 = 5;
    pub const POWER: u32 = 6;
    pub const MORE_FEATURES: u32 = 7;
    pub const INTEL_PMU: u32 = 0xa;
    pub const TOPOLOGY: u32 = 0xb;
    pub const XSAVE: u32 = 0xd;
    pub const SGX: u32 = 0x12;
    pub const PROCESSOR_TRACE: u32 = 0x14;
    pub const LAST_BRANCH_RECORDS: u32 = 0x1c;
    pub const AMX_TILES: u32 = 0x1d;
    pub const AMX_MULTIPLIER: u32 = 0x1e;
    pub const TOPOLOGY_V2: u32 = 0x1f;
    pub const INTEL_PMU_EXTENDED: u32 = 0x23;
    pub const AVX10: u32 = 0x24;
    pub const HYPERVISOR: u32 = 0x4000_0000;
    pub const HYPERVISOR_LAST: u32 = 0x4fff_ffff;
    pub const EXTENDED: u32 = 0x8000_0000;
    pub const EXTENDED_FEATURES: u32 = 0x8000_0001;
    pub const BRAND: [u32; 3] = [0x8000_0002, 0x8000_0003, 0x8000_0004];
    pub const AMD_L1: u32 = 0x8000_0005;
    pub const AMD_L2_L3: u32 = 0x8000_0006;
    pub const EXTENDED_POWER: u32 = 0x8000_0007;
    pub const CAPACITY: u32 = 0x8000_0008;
    pub const SVM: u32 = 0x8000_000a;
    pub const AMD_IBS: u32 = 0x8000_001b;
    pub const AMD_CACHES: u32 = 0x8000_001d;
    pub const AMD_TOPOLOGY: u32 = 0x8000_001e;
    pub const AMD_ENCRYPTION: u32 = 0x8000_001f;
    pub const AMD_MORE_FEATURES: u32 = 0x8000_0021;
    pub const AMD_PMU: u32 = 0x8000_0022;
    pub const AMD_TOPOLOGY_V2: u32 = 0x8000_0026;
    /// No leaf, but that MSR in EDX and EAX, kept here so that its bits are features like any other.
    pub const ARCH_CAPABILITIES: u32 = u32::MAX;
}

/// What CPUID answers for one leaf or subleaf.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(from = "dump::Leaf", into = "dump::Leaf")]
pub struct CpuidEntry {
    /// The leaf.
    pub function: u32,
    /// The subleaf.
    pub index: u32,
    /// Whether the leaf has subleaves. If not, this entry answers whatever ECX holds.
    pub indexed: bool,
    pub eax: u32,
    pub ebx: u32,
    pub ecx: u32,
    pub edx: u32,
}

impl CpuidEntry {
    /// A leaf without subleaves, answering EAX, EBX, ECX and EDX.
    pub const fn leaf(function: u32, [eax, ebx, ecx, edx]: [u32; 4]) -> Self {
        Self {
            function,
            index: 0,
            indexed: false,
            eax,
            ebx,
            ecx,
            edx,
        }
    }

    /// One subleaf, answering EAX, EBX, ECX and EDX.
    pub const fn subleaf(function: u32, index: u32, registers: [u32; 4]) -> Self {
        Self {
            index,
            indexed: true,
            ..Self::leaf(function, registers)
        }
    }

    /// EAX, EBX, ECX and EDX.
    pub fn registers(&self) -> [u32; 4] {
        [self.eax, self.ebx, self.ecx, self.edx]
    }

    fn answers(&self, function: u32, index: u32) -> bool {
        self.function == function && (!self.indexed || self.index == index)
    }

    fn register(&mut self, register: Register) -> &mut u32 {
        match register {
            Register::Eax => &mut self.eax,
            Register::Ebx => &mut self.ebx,
            Register::Ecx => &mut self.ecx,
            Register::Edx => &mut self.edx,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Register {
    Eax,
    Ebx,
    Ecx,
    Edx,
}

/// One bit of CPUID.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, derive_more::Display)]
#[display("bit {} of {register:?} in CPUID {function:#x}.{index}", mask.ilog2())]
pub(crate) struct Feature {
    function: u32,
    index: u32,
    register: Register,
    mask: u32,
}

impl Feature {
    pub const fn new(function: u32, index: u32, register: Register, bit: u32) -> Self {
        Self {
            function,
            index,
            register,
            mask: 1 << bit,
        }
    }
}

/// A field of a register: its lowest bit and its width.
#[derive(Clone, Copy)]
pub(crate) struct Field(pub u32, pub u32);

impl Field {
    fn max(self) -> u32 {
        (1 << self.1) - 1
    }

    pub fn get(self, register: u32) -> u32 {
        register >> self.0 & self.max()
    }

    /// The value in this field's place. One that is too large saturates, as on real processors.
    pub fn of(self, value: u32) -> u32 {
        value.min(self.max()) << self.0
    }

    pub fn set(self, register: &mut u32, value: u32) {
        *register = *register & !self.of(u32::MAX) | self.of(value);
    }
}

/// A CPUID table being edited.
#[derive(Clone, Debug)]
pub(crate) struct Table(Vec<CpuidEntry>);

impl Table {
    pub fn new(entries: &[CpuidEntry]) -> Self {
        Self(entries.to_vec())
    }

    pub fn get(&self, function: u32, index: u32) -> Option<CpuidEntry> {
        self.0
            .iter()
            .find(|entry| entry.answers(function, index))
            .copied()
    }

    pub fn get_mut(&mut self, function: u32, index: u32) -> Option<&mut CpuidEntry> {
        self.0
            .iter_mut()
            .find(|entry| entry.answers(function, index))
    }

    /// The entry as a guest reads it: zeros if there is none.
    pub fn read(&self, function: u32, index: u32) -> CpuidEntry {
        self.get(function, index).unwrap_or_default()
    }

    pub fn entries(&self) -> impl Iterator<Item = &CpuidEntry> {
        self.0.iter()
    }

    pub fn subleaves_mut(&mut self, function: u32) -> impl Iterator<Item = &mut CpuidEntry> {
        self.0
            .iter_mut()
            .filter(move |entry| entry.function == function)
    }

    /// Adds an entry in place of any that answered for it.
    pub fn insert(&mut self, new: CpuidEntry) {
        self.retain(|old| {
            !old.answers(new.function, new.index) && !new.answers(old.function, old.index)
        });
        self.0.push(new);
    }

    pub fn set_leaf(&mut self, function: u32, registers: [u32; 4]) {
        self.insert(CpuidEntry::leaf(function, registers));
    }

    pub fn set_subleaf(&mut self, function: u32, index: u32, registers: [u32; 4]) {
        self.insert(CpuidEntry::subleaf(function, index, registers));
    }

    pub fn retain(&mut self, keep: impl FnMut(&CpuidEntry) -> bool) {
        self.0.retain(keep);
    }

    /// Makes a leaf and all its subleaves read as zeros.
    pub fn remove(&mut self, function: u32) {
        self.retain(|entry| entry.function != function);
    }

    pub fn has(&self, feature: Feature) -> bool {
        *self
            .read(feature.function, feature.index)
            .register(feature.register)
            & feature.mask
            != 0
    }

    /// Sets or clears a bit, if its leaf is in the table.
    pub fn set(&mut self, feature: Feature, on: bool) {
        if let Some(entry) = self.get_mut(feature.function, feature.index) {
            let register = entry.register(feature.register);
            *register = *register & !feature.mask | if on { feature.mask } else { 0 };
        }
    }

    pub fn hide(&mut self, features: &[Feature]) {
        for &feature in features {
            self.set(feature, false);
        }
    }

    pub fn vendor(&self) -> String {
        let CpuidEntry { ebx, ecx, edx, .. } = self.read(leaf::VENDOR, 0);
        text(&[ebx, edx, ecx])
    }

    /// Whether the vendor describes topology and caches in AMD's leaves rather than Intel's.
    pub fn is_amd(&self) -> bool {
        matches!(&*self.vendor(), "AuthenticAMD" | "HygonGenuine")
    }

    pub fn brand(&self) -> String {
        text(
            leaf::BRAND
                .map(|function| self.read(function, 0).registers())
                .as_flattened(),
        )
    }

    pub fn set_brand(&mut self, brand: &str) {
        let mut bytes = brand.bytes();
        for function in leaf::BRAND {
            let word = |()| u32::from_le_bytes([(); 4].map(|()| bytes.next().unwrap_or(0)));
            self.set_leaf(function, [(); 4].map(word));
        }
    }

    /// The width of the guest-physical addresses that KVM can map, which may be fewer bits than a
    /// page table holds.
    pub fn physical_address_bits(&self) -> u8 {
        /// What a 64-bit processor has if it does not say.
        const ARCHITECTURAL_MINIMUM: u8 = 36;
        match self.read(leaf::CAPACITY, 0).eax.to_le_bytes() {
            [0, ..] => ARCHITECTURAL_MINIMUM,
            [physical, _, 0, _] => physical,
            [physical, _, mappable, _] => physical.min(mappable),
        }
    }

    pub fn into_entries(mut self) -> Vec<CpuidEntry> {
        self.0.sort_by_key(|entry| (entry.function, entry.index));
        self.0
    }
}

fn text(registers: &[u32]) -> String {
    let bytes = registers.iter().flat_map(|register| register.to_le_bytes());
    let printable = bytes.filter(|byte| (b' '..=b'~').contains(byte));
    printable.map(char::from).collect::<String>().trim().into()
}

/// A vendor's name as three registers hold it.
pub(crate) fn signature(name: &[u8; 12]) -> [u32; 3] {
    let (words, _) = name.as_chunks();
    [0, 1, 2].map(|word| u32::from_le_bytes(words[word]))
}
