//! `cargo xtask kernel check`: whether the patches leave KVM correct.
//!
//! Each lab runs the ping-pong of `tests/ipi.rs`, and Linux's selftests on stock and patched modules.
//! On the debug kernel, the log must be silent and lockdep still on afterwards. A module then breaks three
//! rules on purpose, and the kernel must report each. Building that kernel takes 13 minutes of one core.

pub mod builds;
mod selftests;

use std::ffi::OsString;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

use crate::kernel::Kernel;
use crate::lab::Machine;
use crate::steps;
use crate::workspace::{self, TestPrograms};

const SCRIPT: &str = include_str!("../../../../resources/kernel-check/run.sh");

/// One part of the check.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Stage {
    /// The ping-pong across two processors, and the selftests on stock and patched kvm_amd
    Amd,
    /// The ping-pong with APICv, and the selftests on stock and patched kvm_intel
    Intel,
    /// The ping-pong and some selftests on kvm_amd, on a kernel with lockdep
    AmdLockdep,
    /// The same on kvm_intel
    IntelLockdep,
}

/// Runs the stages, or all if none is named, even after one has failed.
pub fn run(stages: &[Stage]) -> Result<()> {
    let ping_pong = PingPong::build()?;
    let all = Stage::value_variants().iter().copied();
    let chosen = all.filter(|stage| stages.is_empty() || stages.contains(stage));
    let run = |stage| steps::run(&name_of(stage), || run_stage(stage, &ping_pong));
    steps::conclude(&Vec::from_iter(chosen.map(run)))
}

/// Builds what the stages need, and boots no lab.
pub fn build() -> Result<()> {
    let (stock, with_lockdep) = (Kernel::stock()?, Kernel::with_lockdep()?);
    builds::canary(&with_lockdep)?;
    for &machine in Machine::value_variants() {
        with_lockdep.kvm_for(machine, true)?;
        stock.kvm_for(machine, false)?;
        stock.kvm_for(machine, true)?;
        selftests::programs(machine, false)?;
    }
    Ok(())
}

/// What `cargo xtask test` has time for: one boot of the patched Intel lab, which also shows
/// that `top` and `doctor` read the patches' counters.
pub fn short() -> Result<()> {
    let mut boot = Boot::new(Machine::Intel, &["--patched"]);
    boot.step("shell", PingPong::build()?.line("short_ping_pong", 0));
    // The test's build has built the command too.
    let diagnosis = workspace::root().join("resources/lab/diagnosis.sh");
    let stent = workspace::target()?.join("debug/stent");
    let line = format!("sh '{}' '{}'", diagnosis.display(), stent.display());
    boot.step("shell", line);
    boot.run().map(drop)
}

fn run_stage(stage: Stage, ping_pong: &PingPong) -> Result<()> {
    let full = |rounds| ping_pong.line("full_ping_pong", rounds);
    match stage {
        Stage::Amd => compare(Machine::Amd, &full(96)),
        Stage::Intel => compare(Machine::Intel, &full(32)),
        Stage::AmdLockdep => with_lockdep(Machine::Amd, &full(32)),
        Stage::IntelLockdep => with_lockdep(Machine::Intel, &full(16)),
    }
}

fn compare(machine: Machine, ping_pong: &str) -> Result<()> {
    let [mut stock, mut patched] = [&[][..], &["--patched"]].map(|flags| Boot::new(machine, flags));
    patched.step("shell", ping_pong);
    for program in selftests::programs(machine, false)? {
        stock.step("selftest", &program);
        patched.step("selftest", &program);
    }
    let patched = patched.run()?;
    selftests::compare(&stock.run()?, &patched)
}

fn with_lockdep(machine: Machine, ping_pong: &str) -> Result<()> {
    let mut boot = Boot::new(machine, &["--patched", "--lockdep"]);
    boot.step("shell", ping_pong);
    for program in selftests::programs(machine, true)? {
        boot.step("selftest", &program);
    }
    boot.step("canary", builds::canary(&Kernel::with_lockdep()?)?);
    selftests::expect_passes(&boot.run()?)
}

fn name_of(value: impl ValueEnum) -> String {
    let value = value.to_possible_value();
    value.map_or_else(String::new, |value| value.get_name().into())
}

/// The program of `tests/ipi.rs`.
struct PingPong(String);

impl PingPong {
    fn build() -> Result<Self> {
        let programs = TestPrograms::build(&["--test=ipi".into()])?;
        programs.path("ipi").map(Self)
    }

    fn line(&self, test: &str, rounds: u32) -> String {
        let program = &self.0;
        format!("STENT_ROUNDS={rounds} '{program}' --ignored --nocapture --exact {test}")
    }
}

/// One boot of a lab, and the steps of `run.sh` in it.
struct Boot(Vec<OsString>);

impl Boot {
    fn new(machine: Machine, flags: &[&str]) -> Self {
        let machine = name_of(machine);
        let words = [&["lab", &machine], flags, &["--", "sh", "-c", SCRIPT, "sh"]].concat();
        Self(words.into_iter().map(Into::into).collect())
    }

    fn step(&mut self, word: &str, argument: impl AsRef<Path>) {
        self.0.extend([word.into(), argument.as_ref().into()]);
    }

    /// Shows the output as it comes, and returns it too.
    fn run(self) -> Result<Vec<String>> {
        let mut lab = Command::new(workspace::xtask()?);
        lab.args(self.0).stdin(Stdio::null()).stdout(Stdio::piped());
        let mut lab = lab.spawn()?;
        let output = BufReader::new(lab.stdout.take().context("no pipe from the lab")?);
        let lines = output.split(b'\n').map_while(Result::ok);
        let lines = lines.map(|line| String::from_utf8_lossy(&line).into_owned());
        let lines = lines.inspect(|line| println!("{line}")).collect();
        ensure!(lab.wait()?.success(), "a step failed in the lab");
        Ok(lines)
    }
}
