//! Checking the user's answer file, and making the copy that Setup reads.
//!
//! Messages give line numbers and never values, as the file may hold passwords.

use std::fs::{self};
use std::io;
use std::ops::Range;
use std::path::Path;

use roxmltree::{Document, Node};
use stent_host::text::{NotText, decode_as};

use super::Report;
use super::commands::{self, Command};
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
    drivers: &[&str],
    commands: &[Command],
    report: &mut Report,
) -> Result<String, Error> {
    let mut text = match path {
        Some(path) => load(path, drivers, report)?,
        None => format!("{DECLARATION}\n{}", commands::blank()),
    };
    let has_first_pass = |document: Document<'_>| has_x64_settings(&passes(&document, FIRST_PASS));
    let refuse = |error| {
        Error::config(format_args!(
            "cannot add to the answer file: {error}; simplify it"
        ))
    };
    if !Document::parse(&text).is_ok_and(has_first_pass) {
        commands::add_first_pass(&mut text).map_err(refuse)?;
    }
    for command in commands {
        commands::add(&mut text, command).map_err(refuse)?;
    }
    Ok(text)
}

fn load(path: &Path, drivers: &[&str], report: &mut Report) -> Result<String, Error> {
    let name = path.display();
    let refuse = |why: &str| Error::config(format_args!("the answer file {name} {why}"));
    let bytes = read(path).map_err(|error| {
        refuse(&format!(
            "can't be read: {error}; check its path and its permissions"
        ))
    })?;
    let mut text = decode(&bytes).map_err(|error| refuse(&format!("{error}; save it as UTF-8")))?;
    let document = Document::parse(&text)
        .map_err(|error| refuse(&format!("is not well-formed XML: {error}; mend it")))?;
    check(&document).map_err(|why| refuse(&why))?;

    let first_pass = passes(&document, FIRST_PASS);
    for doubt in doubts(&document, &first_pass, drivers) {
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

fn read(path: &Path) -> io::Result<Vec<u8>> {
    // A pipe is welcome: it keeps a password off the disk.
    if fs::metadata(path)?.is_dir() {
        return Err(io::Error::other("it is a directory"));
    }
    let bytes = stent_host::read_at_most(path, SIZE_LIMIT + 1)?;
    match bytes.len() as u64 > SIZE_LIMIT {
        true => Err(io::Error::other("it is larger than 4 MiB")),
        false => Ok(bytes),
    }
}

/// The text declares UTF-8, whatever the file did.
fn decode(bytes: &[u8]) -> Result<String, NotText> {
    let text = decode_as(bytes, declared_encoding(bytes).unwrap_or("utf-8"))?;
    let body = match text.trim_start().strip_prefix("<?xml ") {
        Some(rest) => rest.split_once("?>").map_or(&*text, |(_, body)| body),
        None => &text,
    };
    Ok(format!("{DECLARATION}{body}"))
}

fn declared_encoding(bytes: &[u8]) -> Option<&str> {
    let start = bytes.utf8_chunks().next()?.valid();
    let (_, rest) = start.split_once("?>")?.0.split_once("encoding")?;
    rest.split(['"', '\'']).nth(1)
}

fn named<'a>(within: Node<'a, 'a>, name: &'static str) -> impl Iterator<Item = Node<'a, 'a>> {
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

fn has_x64_settings(passes: &[Node<'_, '_>]) -> bool {
    (passes.iter()).any(|&pass| named(pass, "component").any(is_for_x64))
}

fn is_for_x64(component: Node<'_, '_>) -> bool {
    component
        .attribute("processorArchitecture")
        .is_some_and(|architecture| architecture.eq_ignore_ascii_case("amd64"))
}

fn doubts(
    document: &Document<'_>,
    first_pass: &[Node<'_, '_>],
    drivers: &[&str],
) -> Vec<&'static str> {
    let all = |name| first_pass.iter().flat_map(move |&pass| named(pass, name));
    let lowercase = |node: Node<'_, '_>| node.text().unwrap_or_default().trim().to_lowercase();
    let mut doubts = Vec::new();
    if !has_x64_settings(first_pass) {
        doubts.push(
            "has nothing for the windowsPE pass, so Setup will ask its first questions; add that \
             pass to install unattended",
        );
    }
    if all("CreatePartition").count() != 0 && !all("Type").any(|kind| lowercase(kind) == "efi") {
        doubts.push(
            "makes partitions for a BIOS, and stent has only UEFI; add one of type EFI, or Setup \
             will refuse the disk",
        );
    }
    let loads_ours = |path| lowercase(path).contains("drvload") && names_any(path, drivers);
    if all("Path").any(loads_ours) {
        doubts.push(
            "loads a driver that stent supplies with drvload, and Setup may stop with 0x80070103 \
             when it finds that again; remove the command",
        );
    }
    let root = document.root_element();
    let is_on_floppy = |command| {
        let line = lowercase(command);
        let mut words = line.split([' ', '"', '\'']);
        words.any(|word| word.starts_with("a:\\") || word.starts_with("a:/"))
    };
    if (named(root, "Path").chain(named(root, "CommandLine"))).any(is_on_floppy) {
        doubts.push(
            "names a file on A:, and the VM has no floppy drive; give its directory to \
             `--add-files`, and look for it on the CD drives",
        );
    }
    let is_pasted = |node: Node<'_, '_>| {
        let parent = node.parent().map(|it| it.tag_name().name());
        let is_free_text = matches!(parent, Some("Value" | "Description"));
        node.is_text() && !is_free_text && node.text().is_some_and(|it| it.contains('\u{A0}'))
    };
    if root.descendants().any(is_pasted) {
        doubts.push(
            "has no-break spaces, as text from a web page does, which Windows doesn't take for \
             spaces; replace each U+00A0",
        );
    }
    if named(root, "settings").any(|it| it.attribute("wasPassProcessed") == Some("true")) {
        doubts.push(
            "has passes that Setup has marked as done, and may skip; remove each `wasPassProcessed`",
        );
    }
    doubts
}

fn names_any(path: Node<'_, '_>, drivers: &[&str]) -> bool {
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
