//! What the guests make of their samples.

use core::fmt;

/// The answer to `end`.
pub struct Summary {
    percentiles: [u32; 3],
    overhead: u32,
}

impl Summary {
    /// The first half of `buffer` has the samples, and the second as many that timed nothing.
    pub fn of(buffer: &mut [u32]) -> Self {
        let (samples, blanks) = buffer.split_at_mut(buffer.len() / 2);
        let [overhead, ..] = percentiles(blanks);
        Self {
            percentiles: percentiles(samples).map(|cycles| cycles.saturating_sub(overhead)),
            overhead,
        }
    }
}

/// p50, p99 and p99.9, by nearest rank.
fn percentiles(samples: &mut [u32]) -> [u32; 3] {
    samples.sort_unstable();
    [500, 990, 999].map(|permille| samples[(samples.len() * permille).div_ceil(1000) - 1])
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let [p50, p99, p999] = self.percentiles;
        write!(f, "{p50} {p99} {p999} {}", self.overhead)
    }
}
