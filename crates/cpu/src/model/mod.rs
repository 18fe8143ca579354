//! Named processors, each an allow-list in `resources/cpu`, and the `cpu` setting that picks one.

mod leaves;
mod resolve;
mod wish;

use serde::{Deserialize, Deserializer, de};

use crate::features::{self, Features};

pub(crate) use leaves::fit_limits;
pub(crate) use resolve::resolve;
pub use wish::{Cpu, CpuError};

macro_rules! files {
    ($($name:literal),* $(,)?) => {
        &[$(($name, include_str!(concat!("../../../../resources/cpu/", $name, ".toml")))),*]
    };
}

/// Each vendor's come oldest first.
const FILES: &[(&str, &str)] = files![
    "skylake-sp-v1",
    "cascade-lake-v1",
    "ice-lake-v1",
    "sapphire-rapids-v1",
    "emerald-rapids-v1",
    "granite-rapids-v1",
    "epyc-rome-v1",
    "epyc-milan-v1",
    "epyc-genoa-v1",
];

/// A processor that looks the same on every host that can run it.
#[derive(Clone, Debug, Deserialize, PartialEq, Eq)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Model {
    pub name: String,
    pub brand: String,
    pub vendor: String,
    family: u32,
    model: u32,
    stepping: u32,
    pub(crate) phys_bits: u8,
    #[serde(deserialize_with = "feature_list")]
    pub(crate) features: Features,
    caches: Caches,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Eq)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
struct Caches {
    l1_data: Cache,
    l1_code: Cache,
    l2: Cache,
    l3: Cache,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
#[serde(deny_unknown_fields)]
struct Cache {
    kib: u32,
    ways: u32,
}

fn feature_list<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Features, D::Error> {
    let find = |name| features::find(name).ok_or_else(|| de::Error::custom(name));
    let names = String::deserialize(deserializer)?;
    names.split_whitespace().map(find).collect()
}

impl Model {
    /// Every model, each vendor's oldest first.
    pub fn all() -> Vec<Self> {
        FILES.iter().map(|(_, text)| Self::parse(text)).collect()
    }

    /// The `cpu` setting that asks for exactly this.
    pub fn setting(&self) -> Cpu {
        Cpu::of(Some(self.clone()))
    }

    pub fn feature_names(&self) -> Vec<&'static str> {
        features::names(&self.features)
    }

    /// A name without a version means version 1 for good, so that no upgrade changes a guest.
    fn find(name: &str) -> Option<Self> {
        let letters = |name: &str| name.replace(['-', '_', ' '], "").to_ascii_lowercase();
        let spellings = [letters(name), letters(name) + "v1"];
        let mut files = FILES.iter();
        let (_, text) = files.find(|(known, _)| spellings.contains(&letters(known)))?;
        Some(Self::parse(text))
    }

    fn parse(text: &str) -> Self {
        toml::from_str(text).expect("the built-in models are tested")
    }
}
