//! What can be checked of every command line and every `vm.toml` without running it.

use std::fs;
use std::process::Command;

use tempfile::TempDir;

use crate::host::STENT;
use crate::manual::all_code;

/// Splits a script into commands, and those into words. It expands nothing.
fn commands(script: &str) -> Vec<Vec<String>> {
    let (mut commands, mut words, mut word) = (Vec::new(), Vec::new(), String::new());
    let (mut quote, mut in_comment) = (None, false);
    for letter in script.replace("\\\n", " ").chars().chain(['\n']) {
        match letter {
            _ if in_comment && letter != '\n' => {}
            _ if quote == Some(letter) => quote = None,
            _ if quote.is_some() => word.push(letter),
            '\'' | '"' => quote = Some(letter),
            '#' if word.is_empty() => in_comment = true,
            ' ' | '\n' | ';' | '|' | '&' | '<' | '>' => {
                words.extend(Some(std::mem::take(&mut word)).filter(|it| !it.is_empty()));
                if letter != ' ' {
                    commands.push(std::mem::take(&mut words));
                }
                in_comment = false;
            }
            _ => word.push(letter),
        }
    }
    commands
}

/// What follows `stent`, where that is a program and not the user.
fn stents_arguments(words: &[String]) -> Option<&[String]> {
    let is_program = |&at: &usize| {
        let is_user = at > 0 && ["-u", "-o", "user"].contains(&&*words[at - 1]);
        !is_user && ["stent", "target/debug/stent"].contains(&&*words[at])
    };
    let arguments = &words[(0..words.len()).find(is_program)? + 1..];
    Some(arguments).filter(|it| !it.is_empty() && it[0] != "COMMAND")
}

/// clap reads the arguments in order, so it reaches `--help` only if all before it are right.
fn complaint_about(arguments: &[String]) -> Option<String> {
    let mut command = Command::new(STENT);
    let output = command.args(arguments).arg("--help").output().unwrap();
    (!output.status.success()).then(|| String::from_utf8_lossy(&output.stderr).into())
}

#[test]
fn every_command_line_parses() {
    let (mut count, mut faults) = (0, Vec::new());
    for code in all_code() {
        if code.language.is_some_and(|it| it != "sh") {
            continue;
        }
        let commands = commands(&code.text);
        for arguments in commands.iter().filter_map(|it| stents_arguments(it)) {
            count += 1;
            let fault = complaint_about(arguments);
            faults.extend(fault.map(|it| format!("{}: {arguments:?}: {it}", code.page)));
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
    assert!(count > 100, "only {count} were found");
}

#[test]
fn a_wrong_subcommand_flag_or_value_would_be_noticed() {
    for line in [
        "sudo -u stent stent disk shrink ehr1",
        "stent save ehr1 'a b' \\\n --keep # stent status",
        "true; stent run ehr1 --memory lots >log",
    ] {
        let commands = commands(line);
        let found = Vec::from_iter(commands.iter().filter_map(|it| stents_arguments(it)));
        assert_eq!(found.len(), 1, "{line}");
        assert!(complaint_about(found[0]).is_some(), "{line}");
    }
}

#[test]
fn every_block_of_settings_loads() {
    let mut blocks = all_code();
    blocks.retain(|it| it.language.as_deref() == Some("toml"));
    assert!(!blocks.is_empty());
    for block in blocks {
        let directory = TempDir::new().unwrap();
        fs::write(directory.path().join("vm.toml"), &block.text).unwrap();
        if let Err(error) = stent::Config::load(directory.path()) {
            panic!("{}, {:?}: {error}", block.page, block.heading);
        }
    }
}
