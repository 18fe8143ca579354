//! Matching the drives or cards of two specs.

/// For each of `wanted` things, the one of those `offered` that stands for it. Each of the `rules`
/// in turn pairs those that are left, by their positions.
pub(crate) fn pair(
    wanted: usize,
    offered: usize,
    rules: &[&dyn Fn(usize, usize) -> bool],
) -> Vec<Option<usize>> {
    let mut pairs = vec![None; wanted];
    let mut free = Vec::from_iter(0..offered);
    for rule in rules {
        for (index, pair) in pairs.iter_mut().enumerate().filter(|(_, it)| it.is_none()) {
            let found = free.iter().position(|&other| rule(index, other));
            *pair = found.map(|position| free.remove(position));
        }
    }
    pairs
}
