//! The `hyperv` setting.

use std::fmt;
use std::str::FromStr;

use thiserror::Error;

use super::enlightenments::{Enlightenment, Set, TABLE};

/// Which Hyper-V enlightenments a guest gets. It parses from, and prints as, one of:
///
/// - `auto`, the default: all that the host offers and that help this VM.
/// - `minimal`: see [`Hyperv::minimal`].
/// - Either of those with changes, such as `auto,-tlbflush,+apicv`: `-` drops an enlightenment and
///   all that depend on it, and `+` requires one.
/// - A list such as `relaxed,vpindex,time`: exactly these, all required.
/// - `off`: none, so that the guest sees KVM's own interface.
///
/// A VM does not start on a host that lacks a required enlightenment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hyperv {
    preset: Option<Preset>,
    pub(super) required: Set,
    refused: Set,
}

/// Enlightenments that are taken where the host has them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString)]
#[strum(serialize_all = "lowercase")]
enum Preset {
    Auto,
    Minimal,
}

impl Preset {
    fn members(self) -> Set {
        use Enlightenment::{Relaxed, Time, VpIndex};
        match self {
            Self::Auto => Set::all(),
            Self::Minimal => Set::from_iter([Relaxed, VpIndex, Time]),
        }
    }
}

/// Why a `hyperv` setting is refused, whatever the host. Each message gives the remedy.
#[derive(Clone, Debug, Error, PartialEq, Eq)]
#[non_exhaustive]
pub enum HypervError {
    /// The setting names nothing.
    #[error("the hyperv setting is empty; use `auto`, `minimal`, `off` or a list")]
    Empty,
    /// No enlightenment has this name.
    #[error(
        "`{0}` is not a Hyper-V enlightenment; use `auto`, `minimal`, `off`, or a list from: {names}",
        names = Set::all().names().join(", ")
    )]
    Unknown(String),
    /// `auto`, `minimal` or `off` stands where an enlightenment should.
    #[error(
        "`{0}` can't stand there; give `off` alone, or `auto` or `minimal` first, as in \
         `auto,-tlbflush`"
    )]
    Misplaced(String),
    /// An item of an exact list has a sign.
    #[error("`{0}` adjusts `auto` or `minimal`; start the list with one, as in `auto,{0}`")]
    SignWithoutPreset(String),
    /// An item after `auto` or `minimal` has no sign.
    #[error("`{0}` needs a sign here; write `+{0}` to require it or `-{0}` to drop it")]
    MissingSign(String),
    /// An enlightenment has both signs.
    #[error("the Hyper-V enlightenment {0} is both required and dropped; keep one")]
    Contradiction(&'static str),
    /// A required enlightenment depends on one that the setting leaves out.
    #[error(
        "the Hyper-V enlightenment {name} needs {needs}, which this setting leaves out; allow \
         {needs} too, or drop {name}"
    )]
    Dependency {
        /// The required enlightenment.
        name: &'static str,
        /// What it lacks.
        needs: String,
    },
}

impl Hyperv {
    /// The fewest enlightenments with which Windows behaves well, each taken only if the host offers
    /// it: `relaxed` (no watchdog stops on a busy host), `vpindex` (without which Windows ignores the
    /// rest) and `time` (a steady clock that needs no exit).
    pub fn minimal() -> Self {
        Self::starting_from(Some(Preset::Minimal))
    }

    fn starting_from(preset: Option<Preset>) -> Self {
        Self {
            preset,
            required: Set::default(),
            refused: Set::default(),
        }
    }

    /// All that the guest may get.
    pub(super) fn allowed(&self) -> Set {
        let preset = self.preset.map(Preset::members).unwrap_or_default();
        TABLE
            .iter()
            .map(|row| row.id)
            .filter(|&id| self.required.has(id) || preset.has(id))
            .filter(|&id| !self.refused.has(id))
            .collect()
    }

    fn add(&mut self, item: &str) -> Result<(), HypervError> {
        let name = item.strip_prefix(['+', '-']).unwrap_or(item);
        let id = find(name)?;
        match (self.preset, name != item) {
            (Some(_), false) => return Err(HypervError::MissingSign(item.to_owned())),
            (None, true) => return Err(HypervError::SignWithoutPreset(item.to_owned())),
            _ if item.starts_with('-') => self.refused.insert(id),
            _ => self.required.insert(id),
        }
        Ok(())
    }

    fn check(&self) -> Result<(), HypervError> {
        for row in self.required.rows() {
            if self.refused.has(row.id) {
                return Err(HypervError::Contradiction(row.name));
            }
            let lacking = row.lacks(self.allowed());
            if !lacking.is_empty() {
                return Err(HypervError::Dependency {
                    name: row.name,
                    needs: lacking.names().join(" and "),
                });
            }
        }
        Ok(())
    }
}

const OFF: &str = "off";

fn find(name: &str) -> Result<Enlightenment, HypervError> {
    match TABLE.iter().find(|row| row.name == name) {
        Some(row) => Ok(row.id),
        None if name == OFF || Preset::from_str(name).is_ok() => {
            Err(HypervError::Misplaced(name.to_owned()))
        }
        None => Err(HypervError::Unknown(name.to_owned())),
    }
}

impl Default for Hyperv {
    fn default() -> Self {
        Self::starting_from(Some(Preset::Auto))
    }
}

impl FromStr for Hyperv {
    type Err = HypervError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let items = text.split(',').map(str::trim);
        let items: Vec<_> = items.filter(|item| !item.is_empty()).collect();
        let (first, rest) = match items[..] {
            [] => return Err(HypervError::Empty),
            [OFF] => return Ok(Self::starting_from(None)),
            [first, ref rest @ ..] => (first, rest),
        };
        let preset = first.parse().ok();
        let mut wish = Self::starting_from(preset);
        let changes = if preset.is_some() { rest } else { &items };
        changes.iter().try_for_each(|item| wish.add(item))?;
        wish.check()?;
        Ok(wish)
    }
}

impl fmt::Display for Hyperv {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.preset {
            Some(preset) => {
                write!(f, "{preset}")?;
                for (sign, set) in [('-', self.refused), ('+', self.required)] {
                    set.rows()
                        .try_for_each(|row| write!(f, ",{sign}{}", row.name))?;
                }
                Ok(())
            }
            None if self.required.is_empty() => f.write_str(OFF),
            None => f.write_str(&self.required.names().join(",")),
        }
    }
}
