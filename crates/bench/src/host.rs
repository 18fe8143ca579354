//! What about a host bears on its results.

use std::arch::x86_64::__cpuid;
use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::thread::available_parallelism;

use serde::{Deserialize, Serialize};
use stent_cpu::HostFacts;
use stent_host::Unsupported;

const HYPERVISOR_BIT: u32 = 1 << 31;
const HYPERVISOR_LEAF: u32 = 0x4000_0000;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Host {
    pub cpu: String,
    pub microcode: String,
    /// Those that the run could use.
    pub cpus: usize,
    pub tsc_khz: u32,
    pub xcr0: u64,
    pub kernel: String,
    /// The hypervisor under the host, if it is a VM itself.
    pub nested_on: Option<String>,
    /// As on a KVM that works without VT-x or AMD-V.
    pub emulates_ring0: bool,
    pub mitigations: BTreeMap<String, String>,
    /// Of each KVM module, as `module.parameter`.
    pub parameters: BTreeMap<String, String>,
}

impl Host {
    pub(crate) fn this_one(facts: &HostFacts, tsc_khz: u32) -> Self {
        let cpuinfo = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let field = |key| {
            let mut fields = cpuinfo.lines().filter_map(|line| line.split_once(':'));
            let found = fields.find(|(name, _)| name.trim() == key);
            found.map_or(String::new(), |(_, value)| value.trim().into())
        };
        let mut parameters = BTreeMap::new();
        for module in names_in("/sys/module").filter(|name| name.starts_with("kvm")) {
            let own = files_in(&format!("/sys/module/{module}/parameters"));
            parameters.extend(
                own.into_iter()
                    .map(|it| (format!("{module}.{}", it.0), it.1)),
            );
        }
        Self {
            cpu: field("model name"),
            microcode: field("microcode"),
            cpus: available_parallelism().map_or(1, usize::from),
            tsc_khz,
            xcr0: facts.xcr0,
            kernel: rustix::system::uname().release().to_string_lossy().into(),
            nested_on: hypervisor(),
            emulates_ring0: matches!(stent_host::stock_kernel_support(), Err(Unsupported::Ring0)),
            mitigations: files_in("/sys/devices/system/cpu/vulnerabilities"),
            parameters,
        }
    }

    fn is_on(&self, parameter: &str) -> bool {
        let value = self.parameters.get(parameter);
        value.is_some_and(|value| value == "Y" || value == "1")
    }

    pub fn has_virtual_apic(&self) -> bool {
        self.is_on("kvm_intel.enable_apicv") || self.is_on("kvm_amd.avic")
    }

    pub(crate) fn has_virtual_ipis(&self) -> bool {
        self.is_on("kvm_intel.enable_ipiv") || self.is_on("kvm_amd.avic")
    }

    pub fn nanoseconds(&self, cycles: f64) -> f64 {
        cycles * 1e6 / f64::from(self.tsc_khz.max(1))
    }

    /// One line, for a heading.
    pub fn summary(&self) -> String {
        let mut text = format!("{}, Linux {}", self.cpu, self.kernel);
        if let Some(hypervisor) = &self.nested_on {
            text += &format!(", nested on {hypervisor}");
        }
        if self.emulates_ring0 {
            text += ", a KVM that emulates ring 0";
        }
        text
    }
}

fn hypervisor() -> Option<String> {
    (__cpuid(1).ecx & HYPERVISOR_BIT != 0).then(|| {
        let leaf = __cpuid(HYPERVISOR_LEAF);
        let bytes = [leaf.ebx, leaf.ecx, leaf.edx].map(u32::to_le_bytes);
        String::from_utf8_lossy(bytes.as_flattened()).replace('\0', "")
    })
}

pub(crate) fn names_in(directory: &str) -> impl Iterator<Item = String> + use<> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().into_string().ok())
}

/// Those that can be read and have one line, as a setting does.
fn files_in(directory: &str) -> BTreeMap<String, String> {
    let read = |name: String| {
        let text = fs::read_to_string(Path::new(directory).join(&name)).ok()?;
        (!text.trim().contains('\n')).then(|| (name, text.trim().into()))
    };
    names_in(directory).filter_map(read).collect()
}
