//! Checkpoints of the running VM.
