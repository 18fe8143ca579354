//! Where the checkout and its build products are.

use std::env;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use serde_json::Value;

use crate::process;

/// The top of the checkout.
pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .ancestors()
        .nth(2)
        .expect("this crate is two levels down")
}

/// The running xtask, which cargo built as `TARGET/debug/xtask`.
pub fn xtask() -> Result<PathBuf> {
    // Unlike `current_exe`, this stays right when cargo replaces the file during a long run.
    let path = env::args_os().next().context("xtask has no name")?;
    Path::new(&path)
        .canonicalize()
        .context("xtask can't find itself; start it with `cargo xtask`")
}

/// Cargo's target directory, however it was configured.
pub fn target() -> Result<PathBuf> {
    let xtask = xtask()?;
    let target = xtask.ancestors().nth(2);
    Ok(target
        .context("xtask is not in a target directory; start it with `cargo xtask`")?
        .to_owned())
}

/// The cargo that started xtask, at the top of the checkout.
pub fn cargo() -> Command {
    builder(env::var_os("CARGO").unwrap_or("cargo".into()))
}

/// A cargo, or a program that starts one, at the top of the checkout.
pub fn builder(program: impl AsRef<OsStr>) -> Command {
    let mut cargo = Command::new(program);
    cargo.current_dir(root());
    // `cargo run` describes xtask's package in these. A build script that watches one of them would
    // run again whenever a build by xtask follows a build by hand.
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            cargo.env_remove(name);
        }
    }
    cargo
}

/// Test programs that cargo has built, to be run by other means.
pub struct TestPrograms {
    messages: String,
}

impl TestPrograms {
    /// `targets` are cargo's flags, such as `--test=lab`.
    pub fn build(targets: &[String]) -> Result<Self> {
        let messages = process::output(
            cargo()
                .args(["test", "--workspace", "--no-run"])
                .arg("--message-format=json-render-diagnostics")
                .args(targets)
                .stderr(Stdio::inherit()),
        )?;
        Ok(Self { messages })
    }

    pub fn path(&self, name: &str) -> Result<String> {
        self.messages
            .lines()
            .filter_map(|line| serde_json::from_str::<Value>(line).ok())
            .filter(|message| message["target"]["name"] == name)
            .find_map(|message| message["executable"].as_str().map(String::from))
            .with_context(|| format!("cargo built no test called {name}"))
    }
}
