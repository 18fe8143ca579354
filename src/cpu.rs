//! Finding a processor that a guest can take from host to host, as `stent cpu` does.
//!
//! Only [`Host::this`] needs KVM, so a cluster's dumps can be compared anywhere.
//!
//! ```no_run
//! use stent::cpu::{self, Host};
//!
//! let hosts = [Host::this()?, Host::load("node2.json")?];
//! let shared = cpu::baseline(&hosts)?;
//! for host in &hosts {
//!     if let Some(options) = host.fit(&shared)?.boot_options {
//!         println!("{} is faster if it boots with {options}", host.name());
//!     }
//! }
//! let config = stent::Config::load("ehr1")?.into_builder().cpu(shared).build();
//! # Ok::<(), stent::Error>(())
//! ```

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::str::FromStr;

use stent_cpu::{Dump, Plan, PlanError, Wishes};
use stent_vmm::Explain;

use crate::{Cpu, Error};

/// Many times the size of a dump, even in UTF-16.
const SIZE_LIMIT: u64 = 1 << 20;

/// What a host's processor and KVM offer. It parses from a dump that any release has made.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Host(Dump);

/// A named processor, which looks the same on every host that can run it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Model {
    /// As the `cpu` setting has it.
    pub name: String,
    /// What the guest calls it.
    pub brand: String,
    /// Such as `GenuineIntel`.
    pub vendor: String,
    /// Under the names that the `cpu` setting takes.
    pub features: Vec<&'static str>,
    /// The setting that asks for exactly this.
    pub cpu: Cpu,
}

/// Whether a host can run a [`Model`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Support {
    /// It can.
    Runs,
    /// Its processor is another vendor's.
    OtherVendor,
    /// Only with `phys-bits` of at most this.
    NeedsPhysBits(u8),
    /// Not without dropping these features.
    Lacks(Vec<&'static str>),
}

/// How a processor that a host can run suits it. Each exit costs more where the XCR0s differ.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Fit {
    /// The state components that the host enables.
    pub host_xcr0: u64,
    /// Those that a guest may.
    pub guest_xcr0: u64,
    /// Whether the host enables any that the guest can't.
    pub is_mismatched: bool,
    /// What on the host's kernel command line would end a mismatch, if anything.
    pub boot_options: Option<String>,
}

/// Every model, each vendor's oldest first.
pub fn models() -> Vec<Model> {
    let describe = |model: stent_cpu::Model| Model {
        features: model.feature_names(),
        cpu: model.setting(),
        name: model.name,
        brand: model.brand,
        vendor: model.vendor,
    };
    stent_cpu::Model::all().into_iter().map(describe).collect()
}

/// The richest processor that all `hosts` can give: the model that fits best, less what any lacks,
/// plus the mitigations that all have and the flaws that any has.
pub fn baseline(hosts: &[Host]) -> Result<Cpu, Error> {
    let dumps = Vec::from_iter(hosts.iter().map(|host| host.0.clone()));
    stent_cpu::baseline(&dumps).map_err(Error::config)
}

impl Host {
    /// Asks this host's KVM.
    pub fn this() -> Result<Self, Error> {
        let dump = stent_host::open_kvm().and_then(|kvm| stent_host::cpu_dump(&kvm));
        dump.map(Self).map_err(Explain::explain)
    }

    /// Reads a dump from a file or a pipe.
    pub fn load(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        let refuse = |why: &str| Error::config(format_args!("{} {why}", path.display()));
        let remedy = "name a file that `stent cpu dump` wrote";
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(SIZE_LIMIT + 1).read_to_end(&mut bytes))
            .map_err(|error| refuse(&format!("can't be read: {}; {remedy}", error.kind())))?;
        if bytes.len() as u64 > SIZE_LIMIT {
            return Err(refuse(&format!("is too large for a CPU dump; {remedy}")));
        }
        let text = stent_host::text::decode(&bytes)
            .map_err(|error| refuse(&format!("{error}; {remedy}")))?;
        Dump::from_json(&text)
            .map(Self)
            .map_err(|error| refuse(&error.to_string()))
    }

    /// The JSON that `stent cpu dump` prints.
    pub fn dump(&self) -> String {
        self.0.to_json()
    }

    /// The host's name, as its dump has it.
    pub fn name(&self) -> &str {
        &self.0.host
    }

    /// Whether it can run `model`, and if not, why.
    pub fn support(&self, model: &Model) -> Support {
        match self.plan(&model.cpu) {
            Ok(_) => Support::Runs,
            Err(PlanError::Vendor { .. }) => Support::OtherVendor,
            Err(PlanError::AddressWidth { most, .. }) => Support::NeedsPhysBits(most),
            Err(PlanError::Features { names, .. }) => Support::Lacks(names),
            Err(_) => Support::Lacks(Vec::new()),
        }
    }

    /// Fails as a VM's start there would, if it can't give `cpu`.
    pub fn fit(&self, cpu: &Cpu) -> Result<Fit, Error> {
        let plan = self.plan(cpu).map_err(Error::config)?;
        Ok(Fit {
            host_xcr0: self.0.facts.xcr0,
            guest_xcr0: plan.xcr0(),
            is_mismatched: plan.mismatch().is_some(),
            boot_options: plan.mismatch().and_then(|it| it.boot_options.clone()),
        })
    }

    fn plan(&self, cpu: &Cpu) -> Result<Plan, PlanError> {
        let wishes = Wishes {
            cpu: cpu.clone(),
            ..Wishes::default()
        };
        Plan::new(&self.0.facts, &wishes)
    }
}

impl FromStr for Host {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let dump = Dump::from_json(text).map(Self);
        dump.map_err(|why| Error::config(format_args!("the text {why}")))
    }
}
