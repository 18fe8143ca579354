//! Finding running VMs in the registry.

use std::path::Path;
use std::time::Duration;

use stent_registry::{Running, Silent, Survey};

use crate::failure::{Failure, Status};

/// How long a VM may take to answer a command that asks only once or twice.
pub const PATIENCE: Duration = Duration::from_secs(10);

pub fn survey(patience: Duration) -> Survey {
    stent_registry::survey(&stent_registry::visible_directories(), patience)
}

/// The VMs that `wanted` means: a directory, or else a name or a pid.
pub fn find<'a>(survey: &'a Survey, wanted: &Path) -> Result<Vec<&'a Running>, Failure> {
    let those = |test: &dyn Fn(&Running) -> bool| {
        let found = Vec::from_iter(survey.running.iter().filter(|vm| test(vm)));
        (!found.is_empty()).then_some(found)
    };
    let text = wanted.to_string_lossy();
    let place = wanted.canonicalize().ok().map(|mut place| {
        if place.ends_with("vm.toml") {
            place.pop();
        }
        place.to_string_lossy().into_owned()
    });
    // A stopped VM's directory must not stand for a running VM elsewhere with the same name.
    let is_a_vms = wanted.join("vm.toml").exists();
    those(&|vm| place.is_some() && vm.snapshot.description.directory == place)
        .or_else(|| those(&|vm| !is_a_vms && vm.snapshot.description.name == text))
        .or_else(|| those(&|vm| text.parse() == Ok(vm.snapshot.pid)))
        .ok_or_else(|| {
            survey.silent.iter().for_each(warn_of);
            let message = format_args!(
                "no running VM has the directory, name or pid `{text}`; `stent top --once` lists \
                 yours, and root's lists everyone's"
            );
            Failure::new(Status::NotRunning, message)
        })
}

pub fn warn_of(silent: &Silent) {
    tracing::warn!("{}", describe_silence(silent));
}

pub fn describe_silence(Silent { pid, reason }: &Silent) -> String {
    format!("a VM of process {pid} is left out, as {reason}")
}

/// For clap: a number of seconds, with or without a fraction.
pub fn seconds(text: &str) -> Result<Duration, String> {
    let number = text.trim().trim_end_matches('s').parse().ok();
    let number = number.filter(|number| (0.1..=3600.0).contains(number));
    let remedy = "give a number of seconds from 0.1 to 3600";
    number.map(Duration::from_secs_f64).ok_or(remedy.into())
}
