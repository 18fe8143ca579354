//! Medians and their 95% confidence intervals, from ranks alone, as timings follow no tidy
//! distribution.

use std::fmt;

use serde::{Deserialize, Serialize};

const TAIL: f64 = 0.025;
/// The normal distribution has [`TAIL`] beyond this many deviations.
const DEVIATIONS: f64 = 1.96;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Estimate {
    pub median: f64,
    /// Missing if there are too few samples.
    pub interval: Option<[f64; 2]>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    #[strum(to_string = "met")]
    Met,
    /// The interval lies around the target, or there is none.
    #[strum(to_string = "undecided; try more boots or a quieter machine")]
    Undecided,
    #[strum(to_string = "MISSED")]
    Missed,
}

fn sorted(values: impl Iterator<Item = f64>) -> Vec<f64> {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values
}

/// There must be a value.
pub fn median(values: &[f64]) -> f64 {
    Estimate::between_ranks(&sorted(values.iter().copied()), 0).median
}

impl Estimate {
    /// The median of independent samples. The interval inverts the sign test, and needs six.
    pub fn of(samples: &[f64]) -> Self {
        let count = samples.len();
        let (mut chance, mut total, mut rank) = (0.5f64.powf(count as f64), 0.0, 0);
        while rank < count / 2 && total + chance <= TAIL {
            total += chance;
            chance *= (count - rank) as f64 / (rank + 1) as f64;
            rank += 1;
        }
        Self::between_ranks(&sorted(samples.iter().copied()), rank)
    }

    /// How many times larger `second`'s positive samples are than `first`'s, when they don't come in
    /// pairs. This is Hodges and Lehmann's estimate, whose interval inverts the rank-sum test and
    /// needs about four of each.
    pub fn of_ratio(first: &[f64], second: &[f64]) -> Self {
        let ratios = first.iter().flat_map(|a| second.iter().map(move |b| b / a));
        let ratios = sorted(ratios);
        let pairs = ratios.len() as f64;
        let deviation = (pairs * (first.len() + second.len() + 1) as f64 / 12.0).sqrt();
        let bound = pairs / 2.0 - DEVIATIONS * deviation;
        let rank = (1..ratios.len()).take_while(|&rank| rank as f64 <= bound);
        Self::between_ranks(&ratios, rank.count())
    }

    /// `rank` counts from each end, and from 1.
    fn between_ranks(sorted: &[f64], rank: usize) -> Self {
        let count = sorted.len();
        Self {
            median: sorted[(count - 1) / 2].midpoint(sorted[count / 2]),
            interval: (rank > 0).then(|| [sorted[rank - 1], sorted[count - rank]]),
        }
    }

    pub fn at_most(&self, target: f64) -> Verdict {
        match self.interval {
            Some([_, high]) if high <= target => Verdict::Met,
            Some([low, _]) if low > target => Verdict::Missed,
            _ => Verdict::Undecided,
        }
    }

    pub fn at_least(&self, target: f64) -> Verdict {
        match self.interval {
            Some([low, _]) if low >= target => Verdict::Met,
            Some([_, high]) if high < target => Verdict::Missed,
            _ => Verdict::Undecided,
        }
    }
}

impl fmt::Display for Estimate {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (median, digits) = (self.median, f.precision().unwrap_or(3));
        write!(f, "{median:.digits$}")?;
        match self.interval {
            Some([low, high]) => write!(f, " (95% CI {low:.digits$} to {high:.digits$})"),
            None => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn ranks(count: u32) -> Vec<f64> {
        (1..=count).rev().map(f64::from).collect()
    }

    #[test]
    fn a_median_s_interval_has_the_sign_test_s_ranks() {
        for (count, interval) in [
            (1, None),
            (5, None),
            (6, Some([1.0, 6.0])),
            (11, Some([2.0, 10.0])),
            (17, Some([5.0, 13.0])),
            (100, Some([40.0, 61.0])),
        ] {
            let median = f64::from(count + 1) / 2.0;
            assert_eq!(Estimate::of(&ranks(count)), Estimate { median, interval });
        }
    }

    /// Were both sets alike, every way to deal the ranks out would be as likely.
    #[test]
    fn a_ratio_s_interval_holds_the_truth_95_times_in_100() {
        for (total, size) in [(6, 3), (8, 4), (10, 5), (12, 3), (14, 7)] {
            let deals = (0u32..1 << total).filter(|deal| deal.count_ones() == size);
            let misses = deals.clone().filter(|deal| {
                let all = (0..total).map(|rank| (deal >> rank & 1, f64::from(rank + 1)));
                let hand =
                    |side| Vec::from_iter(all.clone().filter(|it| it.0 == side).map(|it| it.1));
                let interval = Estimate::of_ratio(&hand(0), &hand(1)).interval;
                interval.is_some_and(|[low, high]| !(low..=high).contains(&1.0))
            });
            let share = misses.count() as f64 / deals.count() as f64;
            assert!(
                share <= 0.05 && (share > 0.01 || total == 6),
                "{total}: {share}"
            );
        }
    }

    #[test]
    fn a_verdict_needs_the_whole_interval() {
        let estimate = Estimate::of(&ranks(6));
        let expected = [Verdict::Missed, Verdict::Undecided, Verdict::Met];
        assert_eq!([0.9, 3.5, 6.0].map(|it| estimate.at_most(it)), expected);
        assert_eq!([6.1, 3.5, 1.0].map(|it| estimate.at_least(it)), expected);
        assert_eq!(Estimate::of(&[1.0]).at_most(2.0), Verdict::Undecided);
    }

    proptest! {
        #![proptest_config(stent_testkit::seeded(64))]

        #[test]
        fn scaling_the_samples_is_found_exactly(
            samples in prop::collection::vec(1.0..1e6f64, 4..20),
            factor in 0.1..10.0f64,
        ) {
            let scaled: Vec<_> = samples.iter().map(|it| it * factor).collect();
            let Estimate { median, interval } = Estimate::of_ratio(&samples, &scaled);
            let [low, high] = interval.unwrap();
            prop_assert!((median / factor - 1.0).abs() < 1e-9 && low <= median && median <= high);
        }
    }
}
