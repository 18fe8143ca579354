//! The keys of a flat definition. A reader takes those that it carries, and the rest are listed.

use std::collections::BTreeMap;

use crate::remedy::NO_COUNTERPART;
use crate::{Definition, Refusal, value};

/// Patterns, parted by spaces, in which a `*` stands for any text. Each set has its remedy, or none if
/// its keys mean nothing to a guest.
pub type Remedies = [(&'static str, Option<&'static str>)];

/// Names are in lower case. Of two lines with one name, the later counts.
#[derive(Default)]
pub struct Keys(BTreeMap<String, String>);

impl Keys {
    pub fn insert(&mut self, name: &str, value: impl Into<String>) {
        self.0.insert(name.trim().to_lowercase(), value.into());
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&String, &String)> {
        self.0.iter()
    }

    /// An empty value is none.
    pub fn take(&mut self, name: &str) -> Option<String> {
        self.0.remove(name).filter(|it| !it.trim().is_empty())
    }

    pub fn parse<T>(
        &mut self,
        name: &str,
        parse: impl FnOnce(&str, &str) -> Result<T, Refusal>,
    ) -> Result<Option<T>, Refusal> {
        let value = self.take(name);
        (value.map(|value| parse(&format!("`{name}`"), &value))).transpose()
    }

    pub fn switch(&mut self, name: &str) -> Result<Option<bool>, Refusal> {
        self.parse(name, value::switch)
    }

    pub fn is_on(&mut self, name: &str) -> Result<bool, Refusal> {
        Ok(self.switch(name)? == Some(true))
    }

    /// Removes those that start with `prefix`, which they then lack.
    pub fn split_off(&mut self, prefix: &str) -> Self {
        let end = format!("{prefix}{}", char::MAX);
        let taken = self.0.extract_if(prefix.to_owned()..end, |_, _| true);
        let shortened = taken.map(|(name, value)| (name[prefix.len()..].to_owned(), value));
        Self(shortened.collect())
    }

    /// Lists each key that is left and turns something on. Values stay out, as some are secrets.
    pub fn omit_rest(self, owner: &str, remedies: &Remedies, definition: &mut Definition) {
        for (name, text) in self.0 {
            let mut sets = remedies.iter();
            let set = sets.find(|(patterns, _)| patterns.split(' ').any(|it| matches(it, &name)));
            let remedy = set.map_or(Some(NO_COUNTERPART), |(_, remedy)| *remedy);
            let is_off = value::switch("", &text).is_ok_and(|is_on| !is_on);
            if let Some(remedy) = remedy.filter(|_| !is_off) {
                definition.omit(format_args!("`{owner}{name}`"), remedy);
            }
        }
    }
}

fn matches(pattern: &str, name: &str) -> bool {
    match pattern.split_once('*') {
        Some((start, end)) => name.strip_prefix(start).is_some_and(|it| it.ends_with(end)),
        None => pattern == name,
    }
}
