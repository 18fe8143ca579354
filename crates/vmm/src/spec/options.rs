//! A device as a flag spells it, `FIRST[,key=value]...`, read as the table that `vm.toml` has.

use toml::{Table, Value};

use super::section::{Section, twice};
use crate::Error;

/// Keys that need no value.
const SWITCHES: [&str; 3] = ["readonly", "direct", "shared"];
/// The key that may come several times.
const LIST: &str = "forward";

/// Reads `PATH[,key=value]...`. The path may have commas, if no `key=` follows one.
pub(super) fn after_path<T: Section>(text: &str) -> Result<T, Error> {
    let (mut path, mut options) = (text, Vec::new());
    while let Some((rest, last)) = path.rsplit_once(',')
        && let Some(option) = option(last)
    {
        path = rest;
        options.push(option);
    }
    if path.is_empty() {
        return Err(Error::config("the path is missing; put it first"));
    }
    from_pairs(options.into_iter().chain([("path", path)]))
}

/// Reads `key=value[,key=value]...`.
pub(super) fn from_list<T: Section>(text: &str) -> Result<T, Error> {
    let pairs = text.split_terminator(',').map(|part| {
        option(part)
            .ok_or_else(|| Error::config(format_args!("`{part}` has no value; write `key=value`")))
    });
    from_pairs(pairs.collect::<Result<Vec<_>, _>>()?.into_iter())
}

fn option(text: &str) -> Option<(&str, &str)> {
    if SWITCHES.contains(&text) {
        return Some((text, "true"));
    }
    let is_key = |key: &str| {
        key.chars()
            .all(|letter| letter.is_ascii_alphabetic() || "-_".contains(letter))
    };
    text.split_once('=').filter(|(key, _)| is_key(key))
}

fn from_pairs<'a, T: Section>(pairs: impl Iterator<Item = (&'a str, &'a str)>) -> Result<T, Error> {
    let mut table = Table::new();
    for (key, value) in pairs {
        if let (LIST, Some(Value::String(list))) = (key, table.get_mut(key)) {
            *list = format!("{list},{value}");
        } else if table.insert(key.into(), Value::from(value)).is_some() {
            return Err(twice(key));
        }
    }
    T::read(&table).map_err(|mistake| mistake.error)
}
