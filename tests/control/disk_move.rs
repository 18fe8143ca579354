//! Moving a disk.
