//! A read-only NBD server, with block status.
