//! One boot of one case, and the series of samples that it gives.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::time::Duration;

use crate::catalogue::{Exit, Need};
use crate::vmm::{Counters, Guest};
use crate::{Case, Condition, Host};

/// The counters of KVM's that are no counts of events.
const NOT_COUNTS: [&str; 2] = ["blocking", "guest_mode"];
/// Longer than a guest's own, so that its report is the one that shows.
const PATIENCE: Duration = Duration::from_secs(120);
const PATIENCE_PER_SAMPLE: Duration = Duration::from_millis(50);
/// An operation does a thing if more than this share of them do. The host's own interrupts blur the
/// count of a short series.
const MOST: f64 = 0.5;

/// Why a case has no result.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Stop {
    /// This host or VMM can't run it.
    Skipped(String),
    Failed(String),
}

impl Stop {
    pub(crate) fn skip(reason: impl Display) -> Self {
        Self::Skipped(reason.to_string())
    }
}

impl<E: std::error::Error> From<E> for Stop {
    fn from(error: E) -> Self {
        Self::Failed(error.to_string())
    }
}

/// All is per operation.
#[derive(Clone, Debug)]
pub struct Series {
    /// p50, p99 and p99.9.
    pub cycles: [f64; 3],
    /// What timing a sample cost, which has been taken off.
    pub(crate) overhead: f64,
    pub(crate) counters: BTreeMap<String, f64>,
}

pub struct Session {
    guest: Box<dyn Guest>,
    case: Case,
}

impl Session {
    pub(crate) fn prepare(guest: Box<dyn Guest>, case: &Case, request: &str) -> Result<Self, Stop> {
        let case = case.clone();
        let mut this = Self { guest, case };
        this.ask(request, 0)?;
        Ok(this)
    }

    fn ask(&mut self, request: &str, samples: u32) -> Result<String, Stop> {
        let patience = PATIENCE + PATIENCE_PER_SAMPLE * samples;
        let answer = self.guest.request(request, patience)?;
        match answer.strip_prefix("skip ") {
            Some(reason) => Err(Stop::skip(reason)),
            None if answer.contains("PANIC") => Err(Stop::Failed(answer)),
            None => Ok(answer),
        }
    }

    pub fn measure(&mut self, samples: u32) -> Result<Series, Stop> {
        self.ask(&format!("begin {samples}"), 0)?;
        let mut start = self.counters()?;
        self.ask("run 0", 0)?;
        let idle = self.counters()?;
        // The host's interrupts are no part of a request, and could hide a short series' exits.
        let interrupts = |counters: &Counters| counters.get("irq_exits").copied().unwrap_or(0);
        let stray = interrupts(&idle).saturating_sub(interrupts(&start));
        for name in ["exits", "irq_exits"] {
            start.entry(name.into()).and_modify(|count| *count += stray);
        }
        self.ask("run 1", samples)?;
        let busy = self.counters()?;
        let answer = self.ask("end", 0)?;

        let numbers = answer.split(' ').map(|word| word.parse::<u32>());
        let Ok(&[p50, p99, p999, overhead]) = numbers.collect::<Result<Vec<_>, _>>().as_deref()
        else {
            return Err(Stop::Failed(format!("the guest answered {answer:?}")));
        };
        let burst = f64::from(self.case.kind.burst);
        let per_operation = |(name, &last): (&String, &u64)| {
            let (first, middle) = (*start.get(name)?, *idle.get(name)?);
            let count = last
                .saturating_sub(middle)
                .saturating_sub(middle.saturating_sub(first));
            Some((name.clone(), count as f64 / f64::from(samples) / burst))
        };
        Ok(Series {
            cycles: [p50, p99, p999].map(|cycles| f64::from(cycles) / burst),
            overhead: overhead.into(),
            counters: busy.iter().filter_map(per_operation).collect(),
        })
    }

    /// Over the vCPUs that do the case's work.
    fn counters(&mut self) -> Result<Counters, Stop> {
        let mut vcpus = self.guest.counters()?;
        vcpus.truncate(1 + usize::from(self.case.needs(Need::Partner)));
        let mut total = Counters::new();
        for (name, count) in vcpus.into_iter().flatten() {
            if !NOT_COUNTS.contains(&&*name) && !name.ends_with("_ns") {
                *total.entry(name).or_default() += count;
            }
        }
        match total.contains_key("exits") {
            true => Ok(total),
            false => Err(Stop::skip("KVM has no statistics before Linux 5.14")),
        }
    }
}

/// Refuses a time whose operations, by `counters`, did not do what the case is about.
pub(crate) fn judge(
    case: &Case,
    host: &Host,
    counters: &BTreeMap<String, f64>,
) -> Result<(), Stop> {
    let count = |name| counters.get(name).copied().unwrap_or(0.0);
    let expect = |name, wanted: bool, complaint| match (count(name) > MOST) == wanted {
        true => Ok(()),
        false => Err(Stop::Failed(format!(
            "{complaint}: KVM counted {:.2} {name} per operation",
            count(name)
        ))),
    };
    let exit = case.kind.exit;
    let may_stay_in = exit == Exit::Optional
        || exit == Exit::UnlessApicIsVirtual && host.has_virtual_apic()
        || exit == Exit::UnlessIpisAreVirtual && host.has_virtual_ipis();
    if !may_stay_in {
        expect("exits", true, "it did not exit")?;
    }
    match exit {
        Exit::Mmio => expect("mmio_exits", true, "it did not reach the VMM"),
        Exit::Doorbell => expect("mmio_exits", false, "it reached the VMM"),
        Exit::Halt => {
            expect("halt_exits", true, "the target did not halt")?;
            let polled = count("halt_successful_poll");
            if case.has(Condition::NoHaltPoll) {
                expect("halt_attempted_poll", false, "the target polled")
            } else if case.has(Condition::HaltPoll) && polled <= MOST {
                let share = polled * 100.0;
                Err(Stop::skip(format_args!(
                    "polling caught only {share:.0}% of the wake-ups; try a quieter machine"
                )))
            } else {
                Ok(())
            }
        }
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(case: &str, parameter: &str, counters: &[&str]) -> &'static str {
        let host = Host {
            parameters: [(parameter.into(), "Y".into())].into(),
            ..Host::default()
        };
        let counters = counters.iter().map(|&name| (name.into(), 1.0)).collect();
        match judge(&Case::select(case).unwrap()[0], &host, &counters) {
            Ok(()) => "ok",
            Err(Stop::Skipped(_)) => "skipped",
            Err(Stop::Failed(_)) => "failed",
        }
    }

    #[test]
    fn a_case_that_did_not_exit_can_t_pass_as_fast() {
        const APICV: &str = "kvm_intel.enable_apicv";
        let polled = [
            "exits",
            "halt_exits",
            "halt_attempted_poll",
            "halt_successful_poll",
        ];
        for (case, parameter, counters, expected) in [
            ("cpuid", "", &["exits"][..], "ok"),
            ("cpuid", APICV, &[], "failed"),
            ("cr8", "", &[], "ok"),
            ("eoi", "", &[], "failed"),
            ("eoi", APICV, &[], "ok"),
            ("ipi-xapic", APICV, &[], "failed"),
            ("ipi-xapic", "kvm_intel.enable_ipiv", &[], "ok"),
            ("ipi-hyperv-msr", "kvm_amd.avic", &[], "failed"),
            ("mmio", "", &["exits"], "failed"),
            ("ioeventfd", "", &["exits", "mmio_exits"], "failed"),
            ("hlt-wake+halt-poll", "", &polled, "ok"),
            ("hlt-wake+halt-poll", "", &polled[..3], "skipped"),
            ("hlt-wake+no-halt-poll", "", &polled, "failed"),
            ("hlt-wake+no-halt-poll", "", &polled[..1], "failed"),
        ] {
            assert_eq!(
                verdict(case, parameter, counters),
                expected,
                "{case} {counters:?}"
            );
        }
    }
}
