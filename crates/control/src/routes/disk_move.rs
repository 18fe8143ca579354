//! Moving a disk of the running VM.
