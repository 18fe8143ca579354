//! PowerShell parses each script, and runs those for Windows among stand-ins.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, bail};

use crate::test::sources;
use crate::{cache, process, transcript, workspace};

const PACKAGE: &str = "powershell";

pub fn check() -> Result<()> {
    refuse_embedded_scripts()?;
    let pwsh = pwsh()?;
    let run = |script: &str, arguments: &[String]| {
        transcript::run(
            Command::new(&pwsh)
                .args(["-NoProfile", "-NonInteractive", "-File", script])
                .args(arguments)
                .env("POWERSHELL_TELEMETRY_OPTOUT", "1")
                .env("POWERSHELL_UPDATECHECK", "Off")
                .current_dir(workspace::root()),
        )
    };
    run("tests/powershell/parse.ps1", &sources(&["*.ps1", "*.md"])?)?;
    run("tests/powershell/run.ps1", &[])?;
    run("tests/powershell/hyper-v.ps1", &[])
}

/// Quoting would hide such a script from the parser.
fn refuse_embedded_scripts() -> Result<()> {
    for file in sources(&["*.xml", "*.rs", "*.cmd"])? {
        let text = fs::read_to_string(workspace::root().join(&file))?;
        if text.lines().any(embeds_script) {
            bail!("{file} has PowerShell on a command line; put it in a .ps1 file, and use -File");
        }
    }
    Ok(())
}

fn embeds_script(line: &str) -> bool {
    let line = line.to_lowercase();
    let has_arguments = |rest: &&str| {
        let rest = rest.trim_start_matches(".exe");
        [" -", " \"", " &quot;"]
            .iter()
            .any(|it| rest.starts_with(it))
    };
    let mut calls = line.split(PACKAGE).skip(1).filter(has_arguments);
    calls.any(|arguments| !arguments.contains(" -file "))
}

fn pwsh() -> Result<PathBuf> {
    let is_installed = |program| process::output(Command::new(program).arg("--version")).is_ok();
    if is_installed("pwsh") {
        return Ok("pwsh".into());
    }
    let entry = cache::entry(PACKAGE, (), "installing PowerShell", |entry| {
        process::output(
            Command::new("micromamba")
                .args([
                    "create",
                    "--yes",
                    "--channel=conda-forge",
                    PACKAGE,
                    "--prefix",
                ])
                .arg(entry.join("prefix")),
        )
        .map(drop)
        .context("there is no `pwsh`; install PowerShell, or micromamba, which then fetches it")
    })?;
    Ok(entry.join("prefix/bin/pwsh"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_script_in_a_file_passes() {
        let embeds = |arguments| embeds_script(&format!("<Path>{PACKAGE}{arguments}</Path>"));
        assert!(embeds(".exe -NoProfile -Command Get-Date") && embeds(" &quot;Get-Date&quot;"));
        assert!(!embeds(".exe -NoProfile -File a.ps1") && !embeds(" parses this"));
    }
}
