//! `stent cpu list`.

use serde_json::json;
use stent::cpu::{self, Host, Support};

use super::table;
use crate::failure::Failure;
use crate::output;

/// The table names this many of the features that the host lacks.
const NAMED: usize = 4;

pub(super) fn run(as_json: bool) -> Result<(), Failure> {
    // The list is of use even without KVM.
    let host = Host::this().inspect_err(|error| tracing::warn!("{error}"));
    let mut rows = vec![["MODEL", "PROCESSOR", "ON THIS HOST"].map(String::from)];
    let mut models = Vec::new();
    for model in cpu::models() {
        let support = host.as_ref().ok().map(|host| host.support(&model));
        let lacks = match &support {
            Some(Support::Lacks(names)) => &names[..],
            _ => &[],
        };
        let verdict = match &support {
            None => "unknown".into(),
            Some(Support::Runs) => "runs".into(),
            Some(Support::OtherVendor) => "another vendor".into(),
            Some(Support::NeedsPhysBits(most)) => format!("needs phys-bits={most}"),
            Some(_) if lacks.len() > NAMED => {
                let (named, others) = lacks.split_at(NAMED);
                format!("lacks {} and {} more", named.join(", "), others.len())
            }
            Some(_) => format!("lacks {}", lacks.join(", ")),
        };
        models.push(json!({
            "name": model.name,
            "brand": model.brand,
            "vendor": model.vendor,
            "features": model.features,
            "runs": support.as_ref().map(|it| *it == Support::Runs),
            "lacks": lacks,
        }));
        rows.push([model.name, model.brand, verdict]);
    }
    output::answer(as_json, json!({ "models": models }), &table(&rows))
}
