//! The richest model that a set of hosts shares.

use std::cmp::Reverse;

use thiserror::Error;

use crate::cpuid::{Feature, Table, leaf};
use crate::features::kinds::{AMD_MITIGATIONS, ESSENTIAL, FLAWS, INTEL_MITIGATIONS};
use crate::features::{self, Features};
use crate::{Cpu, Dump, Model};

/// Leaf 1, EAX: all but the stepping.
const FAMILY_AND_MODEL: u32 = !0xf;

/// Why hosts share no model. Each message gives the remedy.
#[derive(Debug, Error, PartialEq, Eq)]
pub enum BaselineError {
    #[error("no host is given; name a dump from each")]
    NoHost,
    #[error(
        "{} is {} and {} is {}, and no guest can move between vendors; give each vendor's hosts \
         a baseline of their own",
        hosts[0], vendors[0], hosts[1], vendors[1]
    )]
    Vendors {
        hosts: [String; 2],
        vendors: [String; 2],
    },
    #[error("there is no CPU model for {0:?} processors; set cpu to `host`")]
    NoModel(String),
    #[error("{host} lacks {name}, which every 64-bit guest needs; dump it again, or leave it out")]
    Unfit { host: String, name: &'static str },
}

/// The setting that gives the same processor on every host: the model that fits best, less what
/// some host lacks, plus the mitigations that all have and the flaws that any has.
pub fn baseline(dumps: &[Dump]) -> Result<Cpu, BaselineError> {
    let tables: Vec<_> = dumps.iter().map(|dump| dump.facts.available()).collect();
    let first = tables.first().ok_or(BaselineError::NoHost)?;
    for (dump, table) in dumps.iter().zip(&tables) {
        if table.vendor() != first.vendor() {
            return Err(BaselineError::Vendors {
                hosts: [dumps[0].host.clone(), dump.host.clone()],
                vendors: [first.vendor(), table.vendor()],
            });
        }
        if let Some(&feature) = ESSENTIAL.iter().find(|&&feature| !table.has(feature)) {
            let (host, name) = (dump.host.clone(), features::name(feature));
            return Err(BaselineError::Unfit { host, name });
        }
    }
    let mut shared = features::shown_by(first);
    shared.retain(|&feature| tables.iter().all(|table| table.has(feature)));
    shared.extend(FLAWS);

    let model =
        best_model(&tables, &shared).ok_or_else(|| BaselineError::NoModel(first.vendor()))?;
    let mitigations = if first.is_amd() {
        AMD_MITIGATIONS
    } else {
        INTEL_MITIGATIONS
    };
    let mut wanted = &model.features & &shared;
    let is_anywhere = |flaw: &&Feature| tables.iter().any(|table| table.has(**flaw));
    wanted.extend(mitigations.iter().filter(|it| shared.contains(it)));
    wanted.extend(FLAWS.iter().filter(is_anywhere));
    features::prune(&mut wanted);

    // A feature that goes with one it needs does not have to be named.
    let mut dropped = &model.features - &wanted;
    dropped.retain(|&feature| features::unmet_need(feature, &wanted).is_none());
    let narrowest = tables.iter().map(Table::physical_address_bits).min();
    Ok(Cpu {
        required: &wanted - &model.features,
        dropped,
        phys_bits: narrowest.filter(|&bits| bits < model.phys_bits),
        model: Some(model),
    })
}

/// A newer model wins if the hosts have most of what it adds. Among equals it is the hosts' own,
/// or else the oldest.
fn best_model(hosts: &[Table], shared: &Features) -> Option<Model> {
    let vendor = hosts.first()?.vendor();
    let models = Model::all()
        .into_iter()
        .filter(|model| model.vendor == vendor);
    models.min_by_key(|model| {
        let merits = model.features.iter().filter(|it| !FLAWS.contains(it));
        let points = |feature| if shared.contains(feature) { 1 } else { -1 };
        let score: i32 = merits.map(points).sum();
        let is_own = |host: &Table| {
            (host.read(leaf::FEATURES, 0).eax ^ model.signature()) & FAMILY_AND_MODEL == 0
        };
        Reverse((score, hosts.iter().all(is_own)))
    })
}
