//! Checks, restores and prunes backups.
