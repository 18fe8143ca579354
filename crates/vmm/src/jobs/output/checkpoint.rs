//! What taking or deleting a checkpoint gives.

/// A named point to which a VM can go back.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Checkpoint {
    /// As its maker gave it.
    pub name: String,
}
