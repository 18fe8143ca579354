//! The drives or cards of one kind, as a field of the spec.

use std::ffi::OsStr;
use std::path::PathBuf;

use toml::Value;

use super::field::{Field, List, Mistake};
use super::section::Section;
use super::value::{is_not, utf8};
use crate::Error;

/// A table of which a VM may have several.
pub(super) trait Device: Section {
    fn from_flag(text: &str) -> Result<Self, Error>;
}

impl<T: Device> Field for Vec<T> {
    fn read(&mut self, value: &Value) -> Result<(), Mistake> {
        let remedy = "there may be several of these; put the name in double brackets";
        let items = value.as_array().ok_or_else(|| Error::config(remedy))?;
        for (index, item) in items.iter().enumerate() {
            let table = item.as_table().ok_or_else(|| Error::config(remedy))?;
            self.push(T::read(table).map_err(|mistake| mistake.within(index))?);
        }
        Ok(())
    }

    fn write(&self) -> Option<Value> {
        (!self.is_empty()).then(|| Vec::from_iter(self.iter().map(T::write)).into())
    }

    fn set(&mut self, text: &OsStr) -> Result<(), Error> {
        T::from_flag(utf8(text)?).map(|device| self.push(device))
    }

    fn paths(&mut self) -> Vec<&mut PathBuf> {
        let paths = self.iter_mut().flat_map(T::paths);
        paths.map(|(_, path)| path).collect()
    }

    fn list(&mut self) -> Option<&mut dyn List> {
        Some(self)
    }
}

impl<T: Device> List for Vec<T> {
    fn count(&self) -> usize {
        self.len()
    }

    fn get(&mut self, key: &str) -> Result<Option<Value>, Error> {
        match position(key, self.len())? {
            (index, Some(key)) => self[index].get(key),
            (index, None) => Ok(Some(self[index].write().into())),
        }
    }

    fn change(&mut self, key: &str, text: Option<&OsStr>) -> Result<(), Error> {
        match (position(key, self.len())?, text) {
            ((index, Some(key)), _) => self[index].change(key, text)?,
            ((index, None), Some(text)) => self[index] = T::from_flag(utf8(text)?)?,
            ((index, None), None) => _ = self.remove(index),
        }
        Ok(())
    }
}

fn position(key: &str, count: usize) -> Result<(usize, Option<&str>), Error> {
    let mut parts = key.splitn(2, '.');
    let first = parts.next().unwrap_or_default();
    let index = first.parse().ok().filter(|&index| index < count);
    let remedy = format!("a position; count from 0, among the {count} that the VM has");
    Ok((index.ok_or_else(|| is_not(first, &remedy))?, parts.next()))
}
