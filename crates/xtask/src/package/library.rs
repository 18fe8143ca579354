//! The library, as a crate that depends on it gets it.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::{process, workspace};

/// What only the command uses. Each must be in its tree, so that this list can't go stale.
const THE_COMMANDS: &[&str] = &[
    "clap",
    "clap_complete",
    "clap_mangen",
    "indicatif",
    "sd-notify",
    "signal-hook",
    "stent-bench",
    "stent-control",
    "stent-guests",
];

/// The names and versions that a `cargo tree` command lists.
pub fn crates_in(tree: &mut Command) -> Result<BTreeSet<(String, String)>> {
    let listing = process::output(tree.arg("--prefix=none"))?;
    let entries = listing.lines().filter_map(|line| {
        let (name, rest) = line.split_once(" v")?;
        Some((name.into(), rest.split(' ').next()?.into()))
    });
    Ok(entries.collect())
}

fn check_tree(tree: &mut Command) -> Result<()> {
    let names = |tree: &mut Command| -> Result<Vec<String>> {
        let crates = crates_in(tree.arg("--edges=normal,build"))?;
        Ok(crates.into_iter().map(|(name, _)| name).collect())
    };
    let library = names(tree)?;
    let command = names(workspace::cargo().args(["tree", "--package=stent"]))?;
    ensure!(
        library.contains(&"stent-vmm".into()),
        "that tree is not the library's"
    );
    for name in THE_COMMANDS.iter().map(ToString::to_string) {
        ensure!(command.contains(&name), "the command no longer uses {name}");
        ensure!(!library.contains(&name), "the library depends on {name}");
    }
    Ok(())
}

pub fn check_dependencies() -> Result<()> {
    check_tree(workspace::cargo().args(["tree", "--package=stent", "--no-default-features"]))
}

/// Builds a new crate that depends on the repository at `url`, and has it boot `guest`.
pub fn check_a_new_crate(url: &str, guest: &Path) -> Result<()> {
    let directory = tempfile::tempdir()?;
    let file = |name| directory.path().join(name);
    let manifest = format!(
        "[package]\nname = 'embedder'\nedition = '2024'\n\n\
         [dependencies]\nstent = {{ git = {url:?}, default-features = false }}\n\n\
         [profile.dev]\ndebug = false\nincremental = false\n"
    );
    fs::write(file("Cargo.toml"), manifest)?;
    fs::create_dir(file("src"))?;
    let program = include_str!("../../../../resources/package-check/embedder.rs");
    fs::write(file("src/main.rs"), program)?;
    // With the same versions, the dependencies that are already built will do.
    fs::copy(workspace::root().join("Cargo.lock"), file("Cargo.lock"))?;

    let target = workspace::target()?;
    let cargo = |subcommand| {
        let mut cargo = workspace::cargo();
        cargo.arg(subcommand).env("CARGO_TARGET_DIR", &target);
        cargo.current_dir(&directory);
        cargo
    };
    check_tree(&mut cargo("tree"))?;
    process::run(cargo("run").arg("--").arg(guest))?;
    let console = fs::read_to_string(file("serial.log"))?;
    ensure!(console.ends_with("PASS\n"), "its guest printed: {console}");
    Ok(())
}
