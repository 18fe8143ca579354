//! What a check has to say.

use serde::Serialize;
use strum::Display;

/// From the most pressing to the least.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Display, Serialize)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum Verdict {
    /// Stock guests won't run.
    Fail,
    /// It slows or endangers guests, and has a remedy.
    Warn,
    /// It has a cost that no sensible setting of this host ends.
    Note,
    /// What would decide it can't be read.
    Unknown,
    /// There is nothing to do.
    Ok,
    /// The check means nothing on this host.
    #[serde(rename = "n/a")]
    #[strum(to_string = "n/a")]
    NotApplicable,
}

/// What one check has to say. Its sentences are for people, and may change between releases.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// The check's name, such as `apicv`.
    pub check: &'static str,
    /// How pressing it is.
    pub verdict: Verdict,
    /// What was found.
    pub seen: String,
    /// What that costs guests.
    pub cost: Option<String>,
    /// What to do about it.
    pub remedy: Option<String>,
    /// The protection that the remedy gives up.
    pub weakens: Option<&'static str>,
}

impl Finding {
    fn new(verdict: Verdict, seen: impl Into<String>) -> Self {
        Self {
            check: "",
            verdict,
            seen: seen.into(),
            cost: None,
            remedy: None,
            weakens: None,
        }
    }

    pub(super) fn ok(seen: impl Into<String>) -> Self {
        Self::new(Verdict::Ok, seen)
    }

    pub(super) fn not_applicable(seen: impl Into<String>) -> Self {
        Self::new(Verdict::NotApplicable, seen)
    }

    pub(super) fn unknown(seen: impl Into<String>) -> Self {
        Self::new(Verdict::Unknown, seen)
    }

    pub(super) fn warn(
        seen: impl Into<String>,
        cost: impl Into<String>,
        remedy: impl Into<String>,
    ) -> Self {
        Self {
            cost: Some(cost.into()),
            remedy: Some(remedy.into()),
            ..Self::new(Verdict::Warn, seen)
        }
    }

    pub(super) fn note(
        seen: impl Into<String>,
        cost: impl Into<String>,
        remedy: impl Into<String>,
    ) -> Self {
        Self {
            verdict: Verdict::Note,
            ..Self::warn(seen, cost, remedy)
        }
    }

    pub(super) fn weakening(self, protection: &'static str) -> Self {
        Self {
            weakens: Some(protection),
            ..self
        }
    }
}

/// Why a fact is missing. A check that meets one ends as [`Verdict::Unknown`].
#[derive(Clone, Debug)]
pub(super) struct Unreadable(pub String);

pub(super) type Known<T> = Result<T, Unreadable>;
