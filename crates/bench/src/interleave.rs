//! Compares contenders in a way that a drifting, noisy host can't bias.
//!
//! They take short turns, in rotating order, and each cost is divided by another contender's in the
//! same round. Turns in one VM share its luck in memory placement, so only whole boots count as
//! independent samples.

use crate::{Estimate, median};

/// What one contender gave in each turn of each boot.
pub struct Turns<T>(pub Vec<Vec<T>>);

/// `start` boots the same contenders each time, and the results come in that order.
pub fn interleave<C, T, E>(
    boots: usize,
    turns: usize,
    mut start: impl FnMut() -> Result<Vec<C>, E>,
    mut measure: impl FnMut(&mut C) -> Result<T, E>,
) -> Result<Vec<Turns<T>>, E> {
    let mut results = Vec::new();
    for boot in 0..boots {
        let mut contenders = start()?;
        let count = contenders.len();
        results.resize_with(count, || Turns(Vec::new()));
        results.iter_mut().for_each(|it| it.0.push(Vec::new()));
        for round in 0..turns {
            for index in (0..count).map(|turn| (boot + round + turn) % count) {
                results[index].0[boot].push(measure(&mut contenders[index])?);
            }
        }
    }
    Ok(results)
}

impl<T> Turns<T> {
    /// The median cost in each boot.
    pub fn per_boot(&self, cost: impl Fn(&T) -> f64) -> Vec<f64> {
        let of_boot = |turns: &Vec<T>| median(&Vec::from_iter(turns.iter().map(&cost)));
        self.0.iter().map(of_boot).collect()
    }

    pub fn median(&self, cost: impl Fn(&T) -> f64) -> f64 {
        median(&self.per_boot(cost))
    }

    pub fn ratio_to(&self, floor: &Self, cost: impl Fn(&T) -> f64) -> Estimate {
        let boots = self.0.iter().zip(&floor.0);
        let pairs = Turns(boots.map(|(a, b)| a.iter().zip(b).collect()).collect());
        Estimate::of(&pairs.per_boot(|(ours, floor)| cost(ours) / cost(floor)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_that_slows_down_biases_no_ratio() {
        let mut slowness = 1.0;
        let cost = |contender: &mut f64| {
            slowness *= 1.001;
            Ok::<_, ()>(*contender * slowness)
        };
        let results = interleave(6, 40, || Ok(vec![10.0, 15.0]), cost).unwrap();
        let costs = results[0].per_boot(|&cost| cost);
        assert!(costs[5] > 1.4 * costs[0]);
        let ratio = results[1].ratio_to(&results[0], |&cost| cost);
        assert!(
            ratio
                .interval
                .unwrap()
                .iter()
                .all(|end| (end - 1.5).abs() < 1e-5)
        );
    }
}
