//! Reading and writing one table of `vm.toml`, by its declared keys.

use std::ffi::OsStr;
use std::path::PathBuf;

use toml::{Table, Value};

use super::Flag;
use super::boot::is_firmware_word;
use super::field::{Field, List, Mistake};
use super::value::is_not;
use crate::Error;

/// The VM's own keys, or those of one drive or card.
pub(super) trait Section: Clone + Default {
    const KEYS: &[&str];
    const FLAGS: &[Flag];

    fn fields(&mut self) -> Vec<(&'static str, &mut dyn Field)>;

    /// Takes one key's value, with any descriptor that stands for it.
    fn copy(&mut self, key: &str, from: &Self);

    fn field(&mut self, written: &str) -> Result<&mut dyn Field, Error> {
        let mut fields = self.fields().into_iter();
        let found = fields.find(|(key, _)| is_spelling(written, key));
        Ok(found.ok_or_else(|| unknown(written, Self::KEYS))?.1)
    }

    fn read(table: &Table) -> Result<Self, Mistake> {
        let mut this = Self::default();
        for (key, value) in table {
            let field = this.field(key).map_err(|error| Mistake {
                is_unknown_key: true,
                ..error.into()
            });
            let usual = key.replace('_', "-");
            let read = field.and_then(|field| match usual != *key && table.contains_key(&usual) {
                true => Err(twice(&usual).into()),
                false => field.read(value),
            });
            read.map_err(|mistake| mistake.within(key))?;
        }
        match needs_path::<Self>() && !table.contains_key(PATH) {
            true => Err(Error::config("`path` is missing; add it").into()),
            false => Ok(this),
        }
    }

    /// The keys that differ from their defaults.
    fn write(&self) -> Table {
        let (mut this, mut defaults) = (self.clone(), Self::default());
        let pairs = this.fields().into_iter().zip(defaults.fields());
        let chosen = pairs.filter_map(|((key, field), (_, default))| {
            let is_chosen = |value: &Value| key == PATH || default.write().as_ref() != Some(value);
            Some((key.to_owned(), field.write().filter(is_chosen)?))
        });
        chosen.collect()
    }

    /// Each with its key or, within a table such as `disk`, the table's.
    fn paths(&mut self) -> Vec<(&'static str, &mut PathBuf)> {
        let mut all = Vec::new();
        for (key, field) in self.fields() {
            all.extend(field.paths().into_iter().map(|path| (key, path)));
        }
        // It is a word there.
        all.retain(|(key, path)| *key != "firmware" || !is_firmware_word(path));
        all
    }

    /// `key` may lead into a list, as `disk.0.path` does.
    fn get(&mut self, key: &str) -> Result<Option<Value>, Error> {
        match key.split_once('.') {
            Some((list, rest)) => self.list(list)?.get(rest),
            None => Ok(self.field(key)?.write()),
        }
    }

    /// Without `text`, the key returns to its default. After an error, its value may be lost.
    fn change(&mut self, key: &str, text: Option<&OsStr>) -> Result<(), Error> {
        if let Some((list, rest)) = key.split_once('.') {
            return self.list(list)?.change(rest, text);
        }
        if text.is_none() && key == PATH && needs_path::<Self>() {
            return Err(Error::config(
                "it needs its `path`; remove all of it instead",
            ));
        }
        // A flag adds to a list, and replaces anything else.
        if self.field(key)?.list().is_none() || text.is_none() {
            self.copy(&key.replace('_', "-"), &Self::default());
        }
        text.map_or(Ok(()), |text| self.field(key)?.set(text))
    }

    fn list(&mut self, key: &str) -> Result<&mut dyn List, Error> {
        let list = self.field(key)?.list();
        list.ok_or_else(|| {
            is_not(
                key,
                "a list of drives or cards; leave out the dot and the rest",
            )
        })
    }
}

const PATH: &str = "path";

/// Whether it has a path that can't be unset.
fn needs_path<T: Section>() -> bool {
    T::KEYS.contains(&PATH) && matches!(T::default().get(PATH), Ok(Some(_)))
}

/// Any key may have `_` for `-`.
pub(super) fn is_spelling(written: &str, key: &str) -> bool {
    let usual = |byte| if byte == b'_' { b'-' } else { byte };
    written.bytes().map(usual).eq(key.bytes())
}

pub(super) fn twice(key: &str) -> Error {
    Error::config(format_args!("`{key}` comes twice; keep one"))
}

fn unknown(written: &str, known: &[&str]) -> Error {
    const MOST_SLIPS: usize = 2;
    let slips = |key: &str| strsim::damerau_levenshtein(&written.to_lowercase(), key);
    let nearest = known
        .iter()
        .filter(|key| written.len() <= key.len() + MOST_SLIPS)
        .map(|key| (slips(key), key))
        .min_by_key(|&(slips, _)| slips);
    let remedy = match nearest.filter(|&(slips, _)| slips <= MOST_SLIPS) {
        Some((_, key)) => format!("did you mean `{key}`?"),
        None => format!("use one of {}", known.join(", ")),
    };
    Error::config(format_args!("unknown key `{written}`; {remedy}"))
}
