//! Serving a backup over NBD.
