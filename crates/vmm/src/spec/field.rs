//! What a spec keeps for a key: a value, an optional value, or a [`List`].

use std::ffi::OsStr;
use std::path::PathBuf;

use toml::Value;

use super::value::Scalar;
use crate::Error;

/// What is wrong in a table, and where.
pub(super) struct Mistake {
    pub error: Error,
    /// The keys and positions that lead to it, as they are written.
    pub place: Vec<String>,
    /// The last of those is no key of its table.
    pub is_unknown_key: bool,
}

impl From<Error> for Mistake {
    fn from(error: Error) -> Self {
        Self {
            error,
            place: Vec::new(),
            is_unknown_key: false,
        }
    }
}

impl Mistake {
    pub fn within(mut self, step: impl ToString) -> Self {
        self.place.insert(0, step.to_string());
        self
    }
}

pub(super) trait Field {
    fn read(&mut self, value: &Value) -> Result<(), Mistake>;

    /// Gives nothing if it is unset.
    fn write(&self) -> Option<Value>;

    /// Does what its flag does.
    fn set(&mut self, text: &OsStr) -> Result<(), Error>;

    fn paths(&mut self) -> Vec<&mut PathBuf>;

    fn list(&mut self) -> Option<&mut dyn List> {
        None
    }
}

/// A field that a builder's method can give a value.
pub(super) trait Assign {
    type Value;

    fn assign(&mut self, value: impl Into<Self::Value>);
}

impl<T: Scalar> Assign for T {
    type Value = T;

    fn assign(&mut self, value: impl Into<T>) {
        *self = value.into();
    }
}

impl<T: Scalar> Assign for Option<T> {
    type Value = T;

    fn assign(&mut self, value: impl Into<T>) {
        *self = Some(value.into()).filter(|value| !value.is_automatic());
    }
}

impl<T: Scalar> Field for T {
    fn read(&mut self, value: &Value) -> Result<(), Mistake> {
        Ok(T::from_value(value).map(|value| *self = value)?)
    }

    fn write(&self) -> Option<Value> {
        Some(self.to_value())
    }

    fn set(&mut self, text: &OsStr) -> Result<(), Error> {
        T::from_flag(text).map(|value| *self = value)
    }

    fn paths(&mut self) -> Vec<&mut PathBuf> {
        Vec::from_iter(self.path())
    }
}

impl<T: Scalar> Field for Option<T> {
    fn read(&mut self, value: &Value) -> Result<(), Mistake> {
        Ok(T::from_value(value).map(|value| self.assign(value))?)
    }

    fn write(&self) -> Option<Value> {
        self.as_ref().map(T::to_value)
    }

    fn set(&mut self, text: &OsStr) -> Result<(), Error> {
        T::from_flag(text).map(|value| self.assign(value))
    }

    fn paths(&mut self) -> Vec<&mut PathBuf> {
        Vec::from_iter(self.as_mut().and_then(T::path))
    }
}

/// The drives or cards of one kind. `key` follows the list's name, as in `0` or `0.path`.
pub(super) trait List {
    fn count(&self) -> usize;

    fn get(&mut self, key: &str) -> Result<Option<Value>, Error>;

    /// Without `text`, it removes the device or unsets its key.
    fn change(&mut self, key: &str, text: Option<&OsStr>) -> Result<(), Error>;
}
