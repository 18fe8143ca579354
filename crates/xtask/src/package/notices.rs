//! The licenses of the crates in the program, most of which ask that their notice goes with it.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::Value;

use super::library::crates_in;
use crate::{process, workspace};

const FILE_NAMES: [&str; 4] = ["LICENSE", "COPYING", "COPYRIGHT", "NOTICE"];

/// Each text comes once, under the crates that have it.
pub fn of_linked_crates() -> Result<String> {
    let linked = crates_in(workspace::cargo().args([
        "tree",
        "--package=stent",
        "--edges=normal,no-proc-macro",
    ]))?;
    let metadata = process::output(
        workspace::cargo()
            .args(["metadata", "--format-version=1"])
            .arg("--filter-platform=x86_64-unknown-linux-gnu"),
    )?;
    let metadata: Value = serde_json::from_str(&metadata)?;
    let packages = metadata["packages"].as_array().context("no packages")?;

    let mut texts = BTreeMap::<String, Vec<String>>::new();
    for package in packages.iter().filter(|it| !it["source"].is_null()) {
        let field = |name: &str| package[name].as_str().unwrap_or_default();
        if !linked.contains(&(field("name").into(), field("version").into())) {
            continue;
        }
        let heading = format!(
            "{} {}: {}",
            field("name"),
            field("version"),
            field("license")
        );
        let mut found = texts_in(&Path::new(field("manifest_path")).with_file_name(""))?;
        if found.is_empty() {
            found.push("The crate names its license, and has no file of it.".into());
        }
        for text in found {
            texts.entry(text).or_default().push(heading.clone());
        }
    }
    let rule = "=".repeat(80);
    let section = |(text, crates): (String, Vec<String>)| {
        format!("{rule}\n{}\n{rule}\n\n{text}\n\n", crates.join("\n"))
    };
    Ok(texts.into_iter().map(section).collect())
}

fn texts_in(directory: &Path) -> Result<Vec<String>> {
    let mut texts = Vec::new();
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().to_uppercase();
        if FILE_NAMES.iter().any(|start| name.starts_with(start)) && entry.path().is_file() {
            let text = fs::read(entry.path())?;
            texts.push(String::from_utf8_lossy(&text).trim_end().into());
        }
    }
    Ok(texts)
}
