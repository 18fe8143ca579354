//! No write is lost and no guest is spoilt, whatever happens round a VM: on the real binary, with
//! loop devices for a SAN and frozen file systems for hung storage.

mod backups;
mod caches;
mod changed_disks;
mod handover;
mod hangs;
#[expect(dead_code, reason = "the migration tests use the rest")]
#[path = "../migration/harness.rs"]
mod harness;
#[expect(dead_code, reason = "the migration tests use the rest")]
#[path = "../migration/proxy.rs"]
mod proxy;
mod scene;
mod starts;
