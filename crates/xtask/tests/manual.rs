//! The manual's links, its length, and the tests that it names.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use pulldown_cmark::{Event, Options, Parser, Tag, TagEnd};

#[derive(Default)]
struct Page {
    anchors: Vec<String>,
    links: Vec<String>,
    /// Each piece of inline code, with the anchor of its section.
    code: Vec<(String, String)>,
}

fn read(path: &Path) -> Page {
    let text = fs::read_to_string(path).unwrap();
    let (mut page, mut words) = (Page::default(), String::new());
    for event in Parser::new_ext(&text, Options::ENABLE_TABLES) {
        match event {
            Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) => {
                page.links.push(dest_url.into_string());
            }
            Event::Start(Tag::Heading { .. }) => words.clear(),
            Event::Text(text) => words += &text,
            Event::Code(code) => {
                words += &code;
                let section = page.anchors.last().cloned().unwrap_or_default();
                page.code.push((section, code.into_string()));
            }
            Event::End(TagEnd::Heading(_)) => page.anchors.push(anchor(&words)),
            _ => {}
        }
    }
    page
}

/// As the code hosts make it.
fn anchor(heading: &str) -> String {
    let mut anchor = heading.to_lowercase().replace(' ', "-");
    anchor.retain(|letter| letter.is_alphanumeric() || "-_".contains(letter));
    anchor
}

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

fn pages() -> Vec<PathBuf> {
    let files = fs::read_dir(root().join("docs")).unwrap();
    let files = files.map(|entry| entry.unwrap().path());
    let pages = Vec::from_iter(files.filter(|path| path.extension() == Some("md".as_ref())));
    assert!(!pages.is_empty());
    pages
}

fn readme_and_pages() -> Vec<PathBuf> {
    [vec![root().join("README.md")], pages()].concat()
}

/// Adds the name of each `#[test]` function in a directory's Rust files.
fn find_tests(directory: &Path, names: &mut BTreeSet<String>) {
    for entry in fs::read_dir(directory).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            find_tests(&path, names);
        } else if path.extension() == Some("rs".as_ref()) {
            let source = fs::read_to_string(path).unwrap();
            let tests = source.split("#[test]").skip(1);
            let signatures = tests.filter_map(|test| test.split_once("fn ")?.1.split_once('('));
            names.extend(signatures.map(|(name, _)| name.to_owned()));
        }
    }
}

#[test]
fn every_relative_link_and_anchor_resolves() {
    let mut broken = Vec::new();
    for path in [readme_and_pages(), vec![root().join("CHANGELOG.md")]].concat() {
        for link in read(&path).links.iter().filter(|it| !it.contains("://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = match file {
                "" => path.clone(),
                _ => path.with_file_name(file),
            };
            let has_anchor = || read(&target).anchors.contains(&anchor.into());
            if !target.exists() || !anchor.is_empty() && !has_anchor() {
                broken.push(format!("{}: {link}", path.file_name().unwrap().display()));
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}

#[test]
fn the_readme_links_to_every_page() {
    let links = read(&root().join("README.md")).links;
    for page in pages() {
        let link = format!("docs/{}", page.file_name().unwrap().display());
        assert!(links.contains(&link), "the README lacks {link}");
    }
}

#[test]
fn the_table_of_promises_names_real_tests_and_no_other_place_names_any() {
    let mut tests = BTreeSet::new();
    for directory in ["crates", "src", "tests"] {
        find_tests(&root().join(directory), &mut tests);
    }
    let mut named = 0;
    for path in readme_and_pages() {
        for (section, code) in read(&path).code {
            let is_in_table = section == "promises-and-their-tests";
            // A test with a short name may share it with a key or a call.
            if is_in_table || code.matches('_').count() > 2 {
                let page = path.file_name().unwrap().display();
                let is_test = tests.contains(&code);
                assert!(is_test || !is_in_table, "{page}: no test is called {code}");
                assert!(is_in_table || !is_test, "{page}: move {code} to the table");
            }
            named += usize::from(is_in_table);
        }
    }
    assert!(named > 0, "the table is missing");
}

#[test]
fn the_manual_stays_short() {
    let paths = readme_and_pages();
    let count = |path| fs::read_to_string(path).unwrap().split_whitespace().count();
    let words: usize = paths.iter().map(count).sum();
    assert!(pages().len() < 20, "it has {} pages", pages().len());
    assert!(words < 28_000, "it has {words} words");
}
