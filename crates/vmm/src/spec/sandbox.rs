//! How closely a VM's threads are confined.

use std::fmt;
use std::str::FromStr;

use stent_sandbox::Policy;

use super::value::choice;
use super::{Config, ConfigBuilder};
use crate::Error;

/// What becomes of a system call that a VM's thread has no need of. It parses from `on`, `strict`
/// and `off`.
///
/// Only the threads that stent starts are confined. Your allocator, `tracing` subscriber and panic
/// hook run on them too, and there they can write to what is open but open nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Sandbox {
    /// It fails, and the kernel logs it. This is the command's default.
    On,
    /// The whole process dies of `SIGSYS`.
    Strict,
    /// It runs. This is the library's default.
    Off,
}

impl FromStr for Sandbox {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let named = [
            ("on", Self::On),
            ("strict", Self::Strict),
            ("off", Self::Off),
        ];
        let (yes, no) = (Self::On, Self::Off);
        let switches = [("true", yes), ("yes", yes), ("false", no), ("no", no)];
        choice(text, &switches).or_else(|_| choice(text, &named))
    }
}

impl fmt::Display for Sandbox {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::On => "on",
            Self::Strict => "strict",
            Self::Off => "off",
        })
    }
}

/// No method of [`Sandbox`], as the policy is no part of the public interface.
pub fn sandbox_policy(sandbox: Sandbox) -> Policy {
    match sandbox {
        Sandbox::On => Policy::Refuse,
        Sandbox::Strict => Policy::Kill,
        Sandbox::Off => Policy::Allow,
    }
}

impl Config {
    /// The sandbox, if the settings choose one.
    pub fn sandbox(&self) -> Option<Sandbox> {
        self.spec.sandbox
    }
}

impl ConfigBuilder {
    /// Confines the VM's threads with seccomp and Landlock. The caller's own stay as they are.
    pub fn sandbox(mut self, sandbox: Sandbox) -> Self {
        self.0.spec.sandbox = Some(sandbox);
        self
    }

    /// Turns off speculative store bypass in the VM's threads. Exits then cost more.
    pub fn force_ssbd(mut self, on: bool) -> Self {
        self.0.spec.force_ssbd = on;
        self
    }

    /// Keeps a core's other thread from steering the VM's indirect branches. Exits then cost more.
    pub fn force_stibp(mut self, on: bool) -> Self {
        self.0.spec.force_stibp = on;
        self
    }
}
