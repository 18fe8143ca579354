//! Backups as they are stored: their chains, checksums and encryption.
