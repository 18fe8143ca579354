//! Faults at the host writes of a real process.
