//! `vm.toml`.

use std::fmt::Display;
use std::path::{self, Path};

use serde::Deserialize;

use super::value::{reword, some_parsed, unknown_key};
use super::{Config, Spec, nesting, paths};
use crate::Error;
use crate::files::{line_at, read_text};

pub(crate) const FILE_NAME: &str = "vm.toml";
/// The newest layout of the file, and the newest virtual hardware. A file that names neither has 1.
pub(super) const VERSION: u64 = 1;
pub(super) const MACHINE: u64 = 1;

#[derive(Deserialize)]
struct Versions {
    #[serde(default, deserialize_with = "some_parsed")]
    version: Option<u64>,
    #[serde(default, deserialize_with = "some_parsed")]
    machine: Option<u64>,
}

pub(super) fn load(path: &Path) -> Result<Config, Error> {
    let path = match path.is_dir() {
        true => path.join(FILE_NAME),
        false => path.into(),
    };
    let from_notepad = path.with_added_extension("txt");
    if !path.exists() && from_notepad.exists() {
        return Err(Error::config(format_args!(
            "{} has been saved with `.txt` added to its name; rename it",
            from_notepad.display()
        )));
    }
    settings_from(&read_settings(&path)?, &path)
}

pub(crate) fn read_settings(path: &Path) -> Result<String, Error> {
    read_text("VM's settings", path)
}

/// The settings of a file at `path` that has this text.
pub(crate) fn settings_from(text: &str, path: &Path) -> Result<Config, Error> {
    let mut settings = parse(text, path)?;
    paths::check(&settings, text, path)?;
    // The process may change its directory before the VM starts.
    let mut directory =
        path::absolute(path).map_err(|error| Error::unreadable("VM's settings", path, &error))?;
    let source = Some(directory.clone());
    directory.pop();
    settings.map_paths(|_, path| directory.join(path));
    Ok(Config {
        directory: Some(directory),
        source,
        ..Config::of(settings)
    })
}

/// A valid `vm.toml`, as it is written.
fn read_table(path: &Path) -> Result<toml::Table, Error> {
    let text = read_settings(path)?;
    parse(&text, path)?;
    text.parse().map_err(Error::config)
}

/// A valid `vm.toml` without the two places where people keep passwords: its comments, and the
/// kernel's command line.
pub fn shareable_settings(path: &Path) -> Result<String, Error> {
    let mut table = read_table(path)?;
    if let Some(cmdline) = table.get_mut("cmdline") {
        *cmdline = "(left out)".into();
    }
    Ok(table.to_string())
}

pub(super) fn at_line(path: &Path, line: usize, complaint: impl Display) -> Error {
    Error::config(format_args!("{}, line {line}: {complaint}", path.display()))
}

/// The settings with their paths as they are written.
pub(crate) fn parse(text: &str, path: &Path) -> Result<Spec, Error> {
    if let Some(offset) = nesting::excess(text) {
        let limit = nesting::LIMIT;
        let complaint = format!("it nests more than {limit} deep; check its brackets and quotes");
        return Err(at_line(path, line_at(text, offset), complaint));
    }
    let line_of = |error: &toml::de::Error| line_at(text, error.span().map_or(0, |it| it.start));
    if let Err(error) = text.parse::<toml::Table>() {
        let number = line_of(&error);
        let line = text.lines().nth(number - 1).unwrap_or_default();
        return Err(at_line(path, number, explain_syntax(line, error.message())));
    }
    let explain = |error| at_line(path, line_of(&error), explain_setting(error.message()));

    // A newer file's new keys must not be reported as typing mistakes.
    let versions: Versions = toml::from_str(text).map_err(explain)?;
    for (key, found, newest) in [
        ("version", versions.version, VERSION),
        ("machine", versions.machine, MACHINE),
    ] {
        if let Some(found) = found.filter(|found| !(1..=newest).contains(found)) {
            return Err(Error::config(format_args!(
                "{} has `{key} = {found}`, and this stent knows only {newest}; upgrade stent",
                path.display()
            )));
        }
    }
    toml::from_str(text).map_err(explain)
}

fn explain_setting(complaint: &str) -> String {
    let is_the_vms = |key: &&str| match toml::from_str::<Spec>(&format!("{key} = 0")) {
        Ok(_) => true,
        Err(error) => unknown_key(error.message()).is_none(),
    };
    let is_word = |key: &&str| {
        key.chars()
            .all(|it| it.is_ascii_alphabetic() || "-_".contains(it))
    };
    let key = unknown_key(complaint).filter(|key| !key.is_empty());
    match key.filter(is_word).filter(is_the_vms) {
        // A line that is added at the end of a file belongs to its last table.
        Some(key) => format!("`{key}` is not a key of this table; move it above the first table"),
        None => shorten_quotations(&reword(complaint)),
    }
}

/// A value may be as long as the file.
fn shorten_quotations(complaint: &str) -> String {
    const MOST_QUOTATIONS: usize = 8;
    const LONGEST_PART: usize = 1000;
    let parts = complaint.splitn(2 * MOST_QUOTATIONS + 1, '`');
    Vec::from_iter(parts.map(|part| stent_host::text::shorten(part, LONGEST_PART))).join("`")
}

/// What a web page or a word processor leaves in pasted text can't be seen in an editor.
fn explain_syntax(line: &str, complaint: &str) -> String {
    let is_invisible = |letter: &char| {
        let is_zero_width = matches!(letter, '\u{200B}'..='\u{200F}' | '\u{2060}' | '\u{FEFF}');
        is_zero_width || letter.is_control() && *letter != '\t'
    };
    if line.contains(|letter: char| letter.is_whitespace() && !letter.is_ascii()) {
        "it has a no-break space; type the line again".into()
    } else if let Some(letter) = line.chars().find(is_invisible) {
        let code = u32::from(letter);
        format!("it has the invisible character U+{code:04X}; type the line again")
    } else if line.contains(['“', '”', '‘', '’']) {
        "it has curly quotation marks; type plain ones".into()
    } else if line.contains('\\') {
        format!("{}, or keep it in single quotes", paths::BACKSLASH)
    } else {
        let complaint = complaint.trim_end();
        format!("{complaint}; write each setting once, as `key = \"value\"`")
    }
}
