//! Which blocks of each disk have changed since each of its backups.
