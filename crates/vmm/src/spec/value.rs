//! Values that read the same from a flag and from `vm.toml`.

use std::fmt::Display;
use std::str::FromStr;

use serde::de::{Deserialize, Deserializer, Error as _};
use toml::Value;
use uuid::Uuid;

use crate::Error;

/// Picks by name, in any case.
pub(super) fn choice<T: Copy>(text: &str, choices: &[(&str, T)]) -> Result<T, Error> {
    let chosen = choices
        .iter()
        .find(|(name, _)| name.eq_ignore_ascii_case(text.trim()));
    chosen.map(|&(_, value)| value).ok_or_else(|| {
        let names: Vec<_> = choices
            .iter()
            .map(|(name, _)| format!("`{name}`"))
            .collect();
        Error::config(format_args!(
            "`{text}` is not a choice here; use {}",
            names.join(" or ")
        ))
    })
}

/// Parses a value from the text that its flag would have. A list is joined with commas, and a table
/// becomes `key=value` pairs.
pub(super) fn parsed<'de, D, T>(deserializer: D) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: FromStr<Err: Display>,
{
    flag_text(&Value::deserialize(deserializer)?)
        .parse()
        .map_err(D::Error::custom)
}

pub(super) fn some_parsed<'de, D, T>(deserializer: D) -> Result<Option<T>, D::Error>
where
    D: Deserializer<'de>,
    T: FromStr<Err: Display>,
{
    parsed(deserializer).map(Some)
}

pub(super) fn switch<'de, D: Deserializer<'de>>(deserializer: D) -> Result<bool, D::Error> {
    match parsed::<D, String>(deserializer)?
        .to_ascii_lowercase()
        .as_str()
    {
        "true" | "on" | "yes" => Ok(true),
        "false" | "off" | "no" => Ok(false),
        other => Err(D::Error::custom(format_args!(
            "`{other}` is not a switch's position; use `true` or `false`"
        ))),
    }
}

pub(super) fn uuid<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Uuid>, D::Error> {
    let text: String = parsed(deserializer)?;
    text.trim().parse().map(Some).map_err(|_| {
        D::Error::custom(format_args!(
            "`{text}` is not a UUID; make one with `uuidgen`"
        ))
    })
}

/// Like [`parsed`], for a list of values, one value, or several joined with commas.
pub(super) fn each_parsed<'de, D, T>(deserializer: D) -> Result<Vec<T>, D::Error>
where
    D: Deserializer<'de>,
    T: FromStr<Err: Display>,
{
    let text: String = parsed(deserializer)?;
    let items = text.split_terminator(',').map(|item| item.trim().parse());
    items.collect::<Result<_, _>>().map_err(D::Error::custom)
}

fn flag_text(value: &Value) -> String {
    let parts: Vec<_> = match value {
        Value::String(text) => return text.clone(),
        Value::Array(items) => items.iter().map(flag_text).collect(),
        Value::Table(table) => {
            let pair = |(key, value)| format!("{key}={}", flag_text(value));
            table.iter().map(pair).collect()
        }
        other => return other.to_string(),
    };
    parts.join(",")
}

/// The key that serde complains of, if it doesn't know it.
pub(super) fn unknown_key(complaint: &str) -> Option<&str> {
    complaint.strip_prefix("unknown field `")?.split('`').next()
}

/// Rewords serde's complaint so that it names a remedy.
pub(super) fn reword(complaint: &str) -> String {
    let mut quoted = complaint.split('`').skip(1).step_by(2);
    if complaint.starts_with("missing field") {
        return format!("`{}` is missing; add it", quoted.next().unwrap_or_default());
    }
    if complaint.starts_with("duplicate ") {
        return format!("{}; keep one", complaint.replace("field", "key"));
    }
    if complaint.starts_with("invalid type: map, expected a sequence") {
        return "there may be several of these; put the name in double brackets".into();
    }
    let Some(unknown) = unknown_key(complaint) else {
        return complaint.into();
    };
    let known: Vec<_> = quoted.skip(1).filter(|key| !key.contains('_')).collect();
    const MOST_SLIPS: usize = 2;
    let slips = |key: &str| strsim::damerau_levenshtein(&unknown.to_lowercase(), key);
    let nearest = known
        .iter()
        .filter(|key| unknown.len() <= key.len() + MOST_SLIPS)
        .map(|key| (slips(key), key))
        .min_by_key(|&(slips, _)| slips);
    match nearest.filter(|&(slips, _)| slips <= MOST_SLIPS) {
        Some((_, key)) => format!("unknown key `{unknown}`; did you mean `{key}`?"),
        None => format!("unknown key `{unknown}`; use one of {}", known.join(", ")),
    }
}
