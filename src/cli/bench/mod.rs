//! `stent bench`.

mod plot;

use std::fmt::Display;
use std::fs::File;
use std::path::{Path, PathBuf};

use clap::{Subcommand, value_parser};
use serde::Serialize;
use stent_bench::{Bench, Case, Catalogue, Comparison, MOST_BOOTS, MOST_SAMPLES, Options, Report};

use crate::failure::{Failure, Status, bail, failure};
use crate::progress::Bar;
use crate::{output, svg};

const LARGEST_REPORT: u64 = 16 << 20;

/// Measure what VM exits cost on this host
///
/// A built-in guest times each case in a fresh VM, under stent and under QEMU if it is installed.
/// The exit status is 3 if a case fails under stent.
#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Arguments {
    #[command(subcommand)]
    action: Option<Action>,
    /// Run only these, such as `cpuid`, `ipi-*` or `ipi-xapic+spec-ctrl`
    #[arg(long = "case", value_name = "CASES", value_delimiter = ',')]
    cases: Vec<String>,
    /// How many operations to time in each boot
    #[arg(long, value_name = "N", default_value_t = Options::default().samples,
        value_parser = value_parser!(u32).range(1..=i64::from(MOST_SAMPLES)))]
    samples: u32,
    /// How often to boot each case; a confidence interval needs 6
    #[arg(long, value_name = "N", default_value_t = Options::default().boots,
        value_parser = value_parser!(u32).range(1..=i64::from(MOST_BOOTS)))]
    boots: u32,
    /// The kernel for the Linux cases [default: the host's, from /boot]
    #[arg(long, value_name = "FILE")]
    kernel: Option<PathBuf>,
    /// Leave QEMU out
    #[arg(long)]
    no_qemu: bool,
    #[command(flatten)]
    form: Form,
}

#[derive(Subcommand)]
enum Action {
    /// List the cases and their conditions
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Show a run that `--json` saved
    Show {
        #[arg(value_name = "FILE.json")]
        report: PathBuf,
        #[command(flatten)]
        form: Form,
    },
    /// Compare two runs that `--json` saved, with confidence intervals
    Compare {
        #[arg(value_name = "A.json")]
        first: PathBuf,
        #[arg(value_name = "B.json")]
        second: PathBuf,
        #[command(flatten)]
        form: Form,
    },
}

#[derive(clap::Args)]
struct Form {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Also draw the results
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,
}

impl Form {
    fn check(&self) -> Result<(), Failure> {
        self.plot.as_deref().map_or(Ok(()), svg::check_output)
    }

    fn present(
        &self,
        results: &(impl Display + Serialize),
        draw: impl FnOnce() -> String,
    ) -> Result<(), Failure> {
        let text = match self.json {
            true => serde_json::to_string_pretty(results).expect("all keys are strings") + "\n",
            false => results.to_string(),
        };
        output::print(&text)?;
        if let Some(path) = &self.plot {
            svg::write(path, &draw())?;
            tracing::info!("wrote {}", path.display());
        }
        Ok(())
    }
}

pub fn run(arguments: Arguments) -> Result<(), Failure> {
    match &arguments.action {
        None => measure(arguments),
        Some(Action::List { json }) => {
            let catalogue = Catalogue::default();
            output::answer(*json, &catalogue, &catalogue.to_string())
        }
        Some(Action::Show { report, form }) => {
            form.check()?;
            let report = read(report)?;
            form.present(&report, || plot::of_report(&report))
        }
        Some(Action::Compare {
            first,
            second,
            form,
        }) => {
            form.check()?;
            let comparison = Comparison::of([&read(first)?, &read(second)?]);
            let names = [first, second].map(|path| path.to_string_lossy());
            let draw = || plot::of_comparison(&comparison, [&names[0], &names[1]]);
            form.present(&comparison, draw)
        }
    }
}

fn measure(arguments: Arguments) -> Result<(), Failure> {
    let cases = choose(&arguments.cases)?;
    arguments.form.check()?;
    if let Some(path) = &arguments.kernel
        && (!path.is_file() || File::open(path).is_err())
    {
        let (path, remedy) = (path.display(), "name a kernel such as /boot/vmlinuz-*");
        bail!(Usage, "{path} is not a file that you can read; {remedy}");
    }
    let options = Options {
        samples: arguments.samples,
        boots: arguments.boots,
        kernel: arguments.kernel,
        qemu: !arguments.no_qemu,
    };
    let bench = Bench::new(options).map_err(|error| Failure::new(Status::Host, error))?;
    let mut bar = Bar::of_items();
    let report = bench.run(&cases, move |case, done, due| {
        bar.show(&case.to_string(), done, due);
    });
    arguments
        .form
        .present(&report, || plot::of_report(&report))?;
    let failures = Vec::from_iter(report.failures().map(|entry| &*entry.case)).join(", ");
    if !failures.is_empty() {
        bail!(Host, "{failures} failed; the results say why");
    }
    Ok(())
}

fn choose(patterns: &[String]) -> Result<Vec<Case>, Failure> {
    let mut cases = Vec::new();
    for pattern in patterns {
        for case in Case::select(pattern).map_err(|error| Failure::new(Status::Usage, error))? {
            if !cases.contains(&case) {
                cases.push(case);
            }
        }
    }
    Ok(if cases.is_empty() { Case::all() } else { cases })
}

/// A pipe will do, as in `<(ssh host stent bench --json)`.
fn read(path: &Path) -> Result<Report, Failure> {
    let refuse = |why: String| failure!(Usage, "cannot read {}: {why}", path.display());
    let remedy = "name a file that `stent bench --json` printed";
    let bytes = stent_host::read_at_most(path, LARGEST_REPORT);
    let bytes = bytes.map_err(|error| refuse(format!("{}; {remedy}", error.kind())))?;
    let text = stent_host::text::decode(&bytes).unwrap_or_default();
    Report::parse(&text).map_err(|error| refuse(error.to_string()))
}
