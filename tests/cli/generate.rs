//! `stent generate`. `cargo xtask package --check` gives its output to man and to the shells.

use std::fs;
use std::path::Path;
use std::process::Command;

use stent_testkit::output;

fn stent(words: &[&str]) -> String {
    output(Command::new(env!("CARGO_BIN_EXE_stent")).args(words))
}

/// Checks the page of this command and those of its subcommands, and counts them.
fn check_pages(directory: &Path, words: &[&str]) -> usize {
    let name = [&["stent"], words].concat().join("-");
    let page = fs::read_to_string(directory.join(format!("{name}.1"))).expect(&name);
    let page = page.replace("\\-", "-");
    let help = stent(&[words, &["-h"]].concat());
    let first_words = help.lines().filter_map(|it| it.split_whitespace().next());
    for flag in first_words.filter(|word| word.starts_with("--")) {
        let flag = flag.split(['[', '=']).next().unwrap();
        assert!(page.contains(flag), "{name} lacks {flag}");
    }
    let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let subcommands = listed.map_while(|line| line.split_whitespace().next());
    let below = subcommands.filter(|word| *word != "help");
    let below = below.map(|word| check_pages(directory, &[words, &[word]].concat()));
    1 + below.sum::<usize>()
}

#[test]
fn every_command_has_a_man_page_with_its_flags() {
    let root = tempfile::tempdir().unwrap();
    let directory = root.path().join("man/man1");
    stent(&["generate", "man", directory.to_str().unwrap()]);
    let pages = check_pages(&directory, &[]);
    assert_eq!(pages, fs::read_dir(&directory).unwrap().count());
    assert!(directory.join("stent-disk-convert.1").exists());
}
