//! `cargo xtask fuzz`: builds the fuzz targets with cargo-fuzz, and runs each for a while.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use crate::{cache, debian, process, workspace};

/// A C++ compiler for libFuzzer, a symboliser for its reports, and what makes the samples.
const PACKAGES: &[&str] = &["g++", "llvm", "openssl", "qemu-utils"];
const BUILD: &str = "run nightly cargo fuzz build --debug-assertions --codegen-units=16";
const TRIPLE: &str = "x86_64-unknown-linux-gnu";
/// With so many edges to an input, the entropic schedule would take most of the time. A look for
/// leaks after each input would too, so there is only one, at the end.
const FLAGS: &str = "-max_len=4096 -len_control=0 -entropic=0 -detect_leaks=0 -timeout=60 \
    -malloc_limit_mb=512 -print_final_stats=1";
const SANITIZER: &str = "detect_odr_violation=0:detect_stack_use_after_return=0:\
    quarantine_size_mb=32:malloc_context_size=8";
const PROGRESS_INTERVAL: Duration = Duration::from_secs(15);

#[derive(clap::Args)]
pub struct Options {
    /// The targets to run, one after another [default: all]
    #[arg(value_name = "TARGET")]
    targets: Vec<String>,
    /// How long to run each
    #[arg(long, value_name = "N", default_value = "10", value_parser = minutes)]
    minutes: Duration,
}

fn minutes(text: &str) -> Result<Duration> {
    let time = Duration::try_from_secs_f64(60.0 * text.parse::<f64>()?)?;
    // libFuzzer takes no seconds for no limit.
    Ok(time.max(Duration::from_secs(1)))
}

#[derive(Debug, Default, PartialEq)]
struct Counts {
    executions: u64,
    edges: u64,
}

impl Counts {
    /// Takes in a line of libFuzzer's log.
    fn note(&mut self, line: &str) {
        let number = |label| {
            let (_, rest) = line.split_once(label)?;
            rest.split_whitespace().next()?.parse().ok()
        };
        if let (Some(executions), Some(edges)) = (number("#"), number(" cov:")) {
            *self = Self { executions, edges };
        }
    }
}

pub fn run(options: &Options) -> Result<()> {
    let known = known_targets()?;
    let targets = match &options.targets[..] {
        [] => &known,
        chosen => chosen,
    };
    for target in targets {
        ensure!(
            known.contains(target),
            "there is no fuzz target `{target}`; use one of {}",
            known.join(", ")
        );
    }
    let home = workspace::target()?.join("fuzz");
    build(&home, targets)?;

    let mut faulty = Vec::new();
    for target in targets {
        let (counts, is_clean) = fuzz(&home, target, options.minutes)?;
        let Counts { executions, edges } = counts;
        let verdict = if is_clean { "ok" } else { "FAILED" };
        println!("{target:<12} {verdict:<6} {executions:>9} executions {edges:>6} edges");
        faulty.extend((!is_clean).then_some(target.as_str()));
    }
    ensure!(faulty.is_empty(), "faults in: {}", faulty.join(", "));
    Ok(())
}

fn known_targets() -> Result<Vec<String>> {
    let files = fs::read_dir(workspace::root().join("fuzz/fuzz_targets"))?.flatten();
    let name = |path: PathBuf| Some(path.file_stem()?.to_str()?.to_owned());
    let mut names: Vec<_> = files.filter_map(|file| name(file.path())).collect();
    names.sort();
    Ok(names)
}

fn build(home: &Path, targets: &[String]) -> Result<()> {
    debian::install(PACKAGES)?;
    let rustup = |arguments: &str| {
        let mut rustup = workspace::builder("rustup");
        rustup.args(arguments.split_whitespace());
        rustup
    };
    if process::output(&mut rustup("run nightly rustc --version")).is_err() {
        process::run(&mut rustup("toolchain install nightly --profile=minimal"))
            .context("AddressSanitizer needs nightly Rust; install rustup")?;
    }
    let mut path = cache::program("cargo-fuzz", "--version=0.13.2 --locked")?;
    path.pop();
    let mut path = path.into_os_string();
    path.extend([":".into(), std::env::var_os("PATH").unwrap_or_default()]);
    targets.iter().try_for_each(|target| {
        process::run(
            rustup(BUILD)
                .args([target, "--target", TRIPLE, "--target-dir"])
                .arg(home)
                .env("PATH", &path)
                // It names the stable cargo that started xtask.
                .env_remove("CARGO")
                // With sanitisers, more takes longer to build than it saves in ten minutes.
                .env("CARGO_PROFILE_RELEASE_OPT_LEVEL", "1")
                .env("CARGO_PROFILE_RELEASE_LTO", "false")
                .env("CARGO_INCREMENTAL", "1"),
        )
    })
}

/// Also returns whether the run ended without a fault. The corpus lasts from one run to the next.
fn fuzz(home: &Path, target: &str, time: Duration) -> Result<(Counts, bool)> {
    let directory = home.join("runs").join(target);
    let (corpus, log_path) = (directory.join("corpus"), directory.join("log"));
    fs::create_dir_all(&corpus)?;
    let mut log = File::create(&log_path)?;
    // A fault leaves the harness's files behind.
    let scratch = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir())?;
    let mut fuzzer = Command::new(home.join(TRIPLE).join("release").join(target))
        .arg(&corpus)
        .args(FLAGS.split_whitespace())
        .arg(format!("-max_total_time={}", time.as_secs()))
        .arg(format!("-artifact_prefix={}/", directory.display()))
        .env("ASAN_OPTIONS", SANITIZER)
        .env("STENT_FUZZ_SEEDS", &corpus)
        .env("TMPDIR", scratch.path())
        .stdin(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()
        .with_context(|| format!("can't start the fuzz target {target}"))?;

    eprintln!("xtask: fuzzing {target} for {} s", time.as_secs());
    let (start, mut next_report, mut counts) =
        (Instant::now(), PROGRESS_INTERVAL, Counts::default());
    for line in BufReader::new(fuzzer.stderr.take().context("no log")?).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).into_owned();
        writeln!(log, "{line}")?;
        counts.note(&line);
        if start.elapsed() >= next_report {
            next_report = start.elapsed() + PROGRESS_INTERVAL;
            let (Counts { executions, edges }, seconds) = (&counts, start.elapsed().as_secs());
            eprintln!("xtask: {target}: {executions} executions, {edges} edges ({seconds} s)");
        }
    }
    let is_clean = fuzzer.wait()?.success();
    if !is_clean {
        let (tail, log_path) = (process::tail_of(&log_path), log_path.display());
        eprintln!("{tail}\nxtask: the whole report is in {log_path}, with the input beside it");
    }
    Ok((counts, is_clean))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_status_lines_count() {
        let mut counts = Counts::default();
        counts.note("#2739\tREDUCE cov: 7274 ft: 25699 corp: 444/151Kb");
        counts.note("    #0 0x55d0 in main");
        assert_eq!((counts.executions, counts.edges), (2739, 7274));
    }
}
