//! Checking the user's answer file, and making the copy that Setup reads.
//!
//! Messages give line numbers and never values, as the file may hold passwords.

use std::fmt::Display;
use std::ops::Range;
use std::path::Path;

use roxmltree::{Document, Node};
use stent_host::xml;

use super::Report;
use super::commands::{self, Command};
use super::doubts::{self, Machine};
use crate::Error;

/// Setup looks for this name at the top of every removable drive.
pub(super) const NAME: &str = "autounattend.xml";
pub(super) const NAMESPACE: &str = "urn:schemas-microsoft-com:unattend";
const FIRST_PASS: &str = "windowsPE";
const PASSES: [&str; 7] = [
    FIRST_PASS,
    "offlineServicing",
    "generalize",
    "specialize",
    "auditSystem",
    "auditUser",
    "oobeSystem",
];
/// The password in `resources/windows/autounattend.xml`.
const PLACEHOLDER: &str = "CHANGE-THIS-PASSWORD";
const DECLARATION: &str = r#"<?xml version="1.0" encoding="utf-8"?>"#;
const SIZE_LIMIT: u64 = 4 << 20;

/// The user's file, or else a blank one, in UTF-8 and with our `commands`. Setup gets `drivers`
/// from us.
pub(super) fn prepare(
    path: Option<&Path>,
    machine: Machine,
    drivers: &[&str],
    commands: &[Command],
    report: &mut Report,
) -> Result<String, Error> {
    let mut text = load(path, Some(machine), drivers, report)?;
    let has_first_pass = |document: Document<'_>| has_x64_settings(&passes(&document, FIRST_PASS));
    if !Document::parse(&text).is_ok_and(has_first_pass) {
        commands::add_first_pass(&mut text).map_err(cannot_add)?;
    }
    for command in commands {
        commands::add(&mut text, command).map_err(cannot_add)?;
    }
    Ok(text)
}

/// For a Windows that Sysprep has prepared, which goes on from the specialize pass.
pub(super) fn for_sysprep(path: Option<&Path>, report: &mut Report) -> Result<String, Error> {
    load(path, None, &[], report)
}

/// In place of any name that the file gives.
pub(super) fn with_computer_name(text: &str, name: &str) -> Result<String, Error> {
    let document = xml::parse(text).map_err(cannot_add)?;
    let is_the_setting = |node: &Node<'_, '_>| {
        let component = node.parent().and_then(|it| it.attribute("name"));
        component.is_some_and(|it| it.eq_ignore_ascii_case(commands::SHELL_SETUP))
    };
    let (mut rest, mut start) = (String::new(), 0);
    for old in named(document.root_element(), "ComputerName").filter(is_the_setting) {
        // One that is nested in another has gone with it.
        rest += text.get(start..old.range().start).unwrap_or_default();
        start = start.max(old.range().end);
    }
    rest += &text[start..];
    commands::add_computer_name(&mut rest, name).map_err(cannot_add)?;
    Ok(rest)
}

fn cannot_add(error: impl Display) -> Error {
    Error::config(format_args!(
        "cannot add to the answer file: {error}; simplify it"
    ))
}

/// `machine` is the one that the file is to install Windows on, if it is.
fn load(
    path: Option<&Path>,
    machine: Option<Machine>,
    drivers: &[&str],
    report: &mut Report,
) -> Result<String, Error> {
    let Some(path) = path else {
        return Ok(format!("{DECLARATION}\n{}", commands::blank()));
    };
    let name = path.display();
    let refuse = |why: &str| Error::config(format_args!("the answer file {name} {why}"));
    let bytes = read(path).map_err(|why| refuse(&why))?;
    let body =
        xml::decode(&bytes).map_err(|error| refuse(&format!("{error}; save it as UTF-8")))?;
    let mut text = format!("{DECLARATION}{body}");
    let document = xml::parse(&text).map_err(|error| refuse(&format!("{error}; mend it")))?;
    check(&document).map_err(|why| refuse(&why))?;

    let first_pass = passes(&document, FIRST_PASS);
    for doubt in doubts::all(&document, &first_pass, machine, drivers) {
        report.warn(format!("the answer file {name} {doubt}"));
    }
    let repeats = repeated_drivers(&first_pass, drivers);
    if !repeats.is_empty() {
        for range in repeats.into_iter().rev() {
            text.replace_range(range, "");
        }
        report.note(format!(
            "the VM's copy of {name} leaves out its `DriverPaths` to drivers that stent supplies, \
             as Setup may stop if it is offered a driver twice"
        ));
    }
    Ok(text)
}

/// A pipe is welcome: it keeps a password off the disk. A complaint follows the file's name.
pub(super) fn read(path: &Path) -> Result<Vec<u8>, String> {
    match stent_host::read_at_most(path, SIZE_LIMIT + 1) {
        Ok(bytes) if bytes.len() as u64 <= SIZE_LIMIT => Ok(bytes),
        Ok(_) => Err("is larger than 4 MiB; check its path".into()),
        Err(error) => Err(format!(
            "can't be read: {error}; check its path and its permissions"
        )),
    }
}

pub(super) fn named<'a>(
    within: Node<'a, 'a>,
    name: &'static str,
) -> impl Iterator<Item = Node<'a, 'a>> {
    within
        .descendants()
        .filter(move |node| node.has_tag_name((NAMESPACE, name)))
}

fn check(document: &Document<'_>) -> Result<(), String> {
    let root = document.root_element();
    let line = |node: Node<'_, '_>| document.text_pos_at(node.range().start).row;
    if !root.has_tag_name((NAMESPACE, "unattend")) {
        return Err(format!(
            "is not one for Windows Setup; its outer element must be <unattend xmlns=\"{NAMESPACE}\">"
        ));
    }
    let is_unknown = |&settings: &Node<'_, '_>| !PASSES.iter().any(|pass| is_pass(settings, pass));
    if let Some(settings) = named(root, "settings").find(is_unknown) {
        return Err(format!(
            "has an unknown `pass` on line {}; use one of {}",
            line(settings),
            PASSES.join(", ")
        ));
    }
    if !named(root, "component").any(is_for_x64) {
        return Err("has no settings for x64 Windows; give it components with \
             processorArchitecture=\"amd64\""
            .into());
    }
    match named(root, "Value").find(|value| value.text() == Some(PLACEHOLDER)) {
        Some(value) => Err(format!(
            "still has the example's password on line {}; replace each {PLACEHOLDER} with your own",
            line(value)
        )),
        None => Ok(()),
    }
}

fn is_pass(settings: Node<'_, '_>, name: &str) -> bool {
    settings
        .attribute("pass")
        .is_some_and(|pass| pass.eq_ignore_ascii_case(name))
}

fn passes<'a>(document: &'a Document<'a>, name: &str) -> Vec<Node<'a, 'a>> {
    let all = named(document.root_element(), "settings");
    all.filter(|settings| is_pass(*settings, name)).collect()
}

pub(super) fn has_x64_settings(passes: &[Node<'_, '_>]) -> bool {
    (passes.iter()).any(|&pass| named(pass, "component").any(is_for_x64))
}

fn is_for_x64(component: Node<'_, '_>) -> bool {
    component
        .attribute("processorArchitecture")
        .is_some_and(|architecture| architecture.eq_ignore_ascii_case("amd64"))
}

pub(super) fn names_any(path: Node<'_, '_>, drivers: &[&str]) -> bool {
    let text = path.text().unwrap_or_default().to_lowercase();
    drivers
        .iter()
        .any(|name| text.contains(&name.to_lowercase()))
}

/// The paths to our drivers, in order. A component that has no others goes as a whole.
fn repeated_drivers(first_pass: &[Node<'_, '_>], drivers: &[&str]) -> Vec<Range<usize>> {
    let mut ranges = Vec::new();
    for component in first_pass.iter().flat_map(|&pass| named(pass, "component")) {
        let (ours, others): (Vec<_>, Vec<_>) = named(component, "PathAndCredentials")
            .partition(|&entry| named(entry, "Path").any(|path| names_any(path, drivers)));
        match others.is_empty() && !ours.is_empty() {
            true => ranges.push(component.range()),
            false => ranges.extend(ours.iter().map(Node::range)),
        }
    }
    ranges.sort_by_key(|range| range.start);
    // One that is nested in another goes with it.
    ranges.dedup_by(|later, earlier| later.start < earlier.end);
    ranges
}
