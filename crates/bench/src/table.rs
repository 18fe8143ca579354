//! Results as text.

use std::fmt;

use serde::Serialize;
use stent_host::text::printable;

use crate::{Case, Comparison, Condition, Direction, Outcome, Report};

/// With thousands apart.
pub fn number(value: f64) -> String {
    let mut text = format!("{:.0}", value.max(0.0));
    for at in (1..text.len()).rev().skip(2).step_by(3) {
        text.insert(at, ',');
    }
    text
}

/// Columns as wide as their cells. Those in `numbers` are aligned to the right.
fn columns(
    f: &mut fmt::Formatter,
    rows: &[Vec<String>],
    numbers: std::ops::Range<usize>,
) -> fmt::Result {
    const WIDEST: usize = 100;
    let width = |column| {
        let cells = rows.iter().filter_map(|row| row.get(column));
        cells.map(|cell: &String| cell.chars().count()).max()
    };
    let widths: Vec<_> = (0..).map_while(width).map(|it| it.min(WIDEST)).collect();
    for row in rows {
        let cell = |(column, (cell, width))| match numbers.contains(&column) {
            true => format!("{cell:>width$}  "),
            false => format!("{cell:width$}  "),
        };
        let line: String = row
            .iter()
            .zip(widths.iter().copied())
            .enumerate()
            .map(cell)
            .collect();
        writeln!(f, "{}", printable(line.trim_end()))?;
    }
    Ok(())
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "{}", printable(&self.host.summary()))?;
        if self.debug_build {
            writeln!(
                f,
                "This is a debug build, so its exits to user space are slow."
            )?;
        }
        let headings = [
            &["", "", "Cycles", "", "", "ns", "", "", "Exits"][..],
            &[
                "Case",
                "VMM",
                "p50",
                "p99",
                "p99.9",
                "p50",
                "p99",
                "p99.9",
                "each",
                "Ratio of p50",
            ],
        ];
        let mut rows = Vec::from(headings.map(|row| row.iter().map(|&it| it.into()).collect()));
        let (mut targets, mut skipped, mut failed) = (Vec::new(), Vec::new(), Vec::new());
        for entry in &self.results {
            let mut row = vec![entry.case.clone(), entry.vmm.to_string()];
            match &entry.outcome {
                Outcome::Ok(figures) => {
                    let units = [figures.cycles, figures.nanoseconds];
                    let times = units.iter().flat_map(|it| [Some(it.p50), it.p99, it.p999]);
                    row.extend(times.map(|time| time.map_or("-".into(), number)));
                    row.push(format!("{:.2}", figures.exits_per_operation));
                    row.extend(
                        figures
                            .ratio
                            .map(|it| format!("{} to {}", it.estimate, it.to)),
                    );
                    rows.push(row);
                    if let Some((target, ratio)) = figures.target.zip(figures.ratio) {
                        let goal = format!("at most {} times {}", target.at_most, ratio.to);
                        targets.push(vec![entry.case.clone(), goal, target.verdict.to_string()]);
                    }
                }
                Outcome::Skipped { reason } => skipped.push([row, vec![reason.clone()]].concat()),
                Outcome::Failed { reason } => failed.push([row, vec![reason.clone()]].concat()),
            }
        }
        if rows.len() > headings.len() {
            writeln!(f)?;
            columns(f, &rows, 2..9)?;
        }
        section(f, "Targets", &targets)?;
        section(f, "Skipped", &skipped)?;
        section(f, "FAILED", &failed)
    }
}

fn section(f: &mut fmt::Formatter, heading: &str, rows: &[Vec<String>]) -> fmt::Result {
    if !rows.is_empty() {
        writeln!(f, "\n{heading}")?;
    }
    columns(f, rows, 0..0)
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let heading = [
            "Case", "VMM", "A, ns", "B, ns", "A, exits", "B, exits", "B over A",
        ];
        let mut rows = vec![Vec::from(heading.map(String::from))];
        for change in &self.changes {
            let mut row = vec![change.case.clone(), change.vmm.to_string()];
            row.extend(change.nanoseconds.map(number));
            row.extend(
                change
                    .exits_per_operation
                    .map(|exits| format!("{exits:.2}")),
            );
            row.push(change.ratio.to_string());
            row.push(String::from(match change.direction {
                Direction::Faster => "faster",
                Direction::Slower => "slower",
                Direction::Unclear => "",
                Direction::Unknown => "too few boots to tell",
            }));
            rows.push(row);
        }
        match self.changes.is_empty() {
            true => writeln!(f, "No case has a result in both.")?,
            false => columns(f, &rows, 2..6)?,
        }
        let unmatched = self.unmatched.iter();
        let unmatched =
            unmatched.map(|it| vec![it.case.clone(), it.vmm.to_string(), it.reason.clone()]);
        section(f, "Not compared", &Vec::from_iter(unmatched))?;
        let differences = self.differences.iter().map(|difference| {
            let [a, b] = difference
                .values
                .clone()
                .map(|it| it.unwrap_or("none".into()));
            vec![
                difference.name.clone(),
                format!("A: {a}"),
                format!("B: {b}"),
            ]
        });
        section(f, "The hosts differ", &Vec::from_iter(differences))
    }
}

/// The cases of a whole run, and the conditions.
#[derive(Serialize)]
pub struct Catalogue {
    cases: Vec<Item>,
    conditions: Vec<Item>,
}

#[derive(Serialize)]
struct Item {
    name: String,
    summary: &'static str,
}

impl Default for Catalogue {
    fn default() -> Self {
        let item = |name: String, summary| Item { name, summary };
        let case = |case: &Case| item(case.to_string(), case.kind.summary);
        Self {
            cases: Case::all().iter().map(case).collect(),
            conditions: Condition::ALL.map(|it| item(it.1.into(), it.2)).into(),
        }
    }
}

impl fmt::Display for Catalogue {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let row = |item: &Item| vec![item.name.clone(), item.summary.into()];
        let rows = |items: &[Item]| Vec::from_iter(items.iter().map(row));
        columns(f, &rows(&self.cases), 0..0)?;
        let heading = "Any case takes any of these, each after a +";
        section(f, heading, &rows(&self.conditions))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn thousands_are_set_apart() {
        let numbers = [0.2, 999.4, 999.6, 123_456.0, 1_234_567.0].map(number);
        assert_eq!(numbers, ["0", "999", "1,000", "123,456", "1,234,567"]);
    }
}
