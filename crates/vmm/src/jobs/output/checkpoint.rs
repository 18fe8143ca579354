//! What taking or deleting a checkpoint gives.

use std::time::SystemTime;

use super::Consistency;

/// A named point to which a VM can go back.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Checkpoint {
    /// As its maker gave it.
    pub name: String,
    /// When it was taken.
    pub time: SystemTime,
    /// The checkpoint that the VM had gone on from.
    pub parent: Option<String>,
    /// What state the guest's data is in, without its memory.
    pub consistency: Consistency,
    /// Whether the guest resumes after a revert, instead of booting.
    pub has_memory: bool,
    /// Whether the VM has gone on from it.
    pub is_current: bool,
    /// Whether its deletion has begun and not ended. The VM can't go back to it.
    pub is_deleting: bool,
    /// For one that has just been taken: why it is not frozen, a sentence each.
    pub notes: Vec<String>,
}
