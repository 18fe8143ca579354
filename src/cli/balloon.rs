//! `stent balloon`.

use indicatif::HumanBytes;
use stent::Size;
use stent::control::api::Balloon;

use crate::control::Question;
use crate::failure::Failure;
use crate::status::row;

/// Show how much of its memory a guest keeps, or ask it to keep less
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    question: Question,
    /// Ask the guest to keep this much, such as 2G. Its whole `memory` empties the balloon
    #[arg(long, value_name = "SIZE")]
    to: Option<Size>,
}

pub fn run(Arguments { question, to }: Arguments) -> Result<(), Failure> {
    let vm = question.target.client()?;
    to.map_or(Ok(()), |target| vm.set_balloon(target))?;
    let balloon = vm.balloon()?;
    if !balloon.has_driver {
        tracing::warn!(
            "the guest has no driver for the balloon yet, so it keeps all its memory; load \
             virtio_balloon, or install virtio-win's Balloon"
        );
    }
    question.answer(balloon, &describe(&balloon))
}

fn describe(balloon: &Balloon) -> String {
    let rows = [
        ("Memory", Some(balloon.memory_bytes)),
        ("Target", Some(balloon.target_bytes)),
        ("Kept", Some(balloon.actual_bytes)),
        ("Available", balloon.available_bytes),
        ("Free", balloon.free_bytes),
        ("Reported free", Some(balloon.reported_bytes)),
    ];
    let size = |bytes: Option<u64>| bytes.map_or("unknown".into(), |it| HumanBytes(it).to_string());
    rows.map(|(label, bytes)| row(label, size(bytes))).concat()
}
