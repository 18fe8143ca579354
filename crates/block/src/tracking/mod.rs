//! Noting which blocks of a disk are written.
