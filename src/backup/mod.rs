//! Restoring and pruning backups, as `stent restore` and `stent prune` do.
//! [`Backup::verify`](crate::Backup::verify) checks one.
//!
//! A backup may come from anyone, so each call takes a [`Sandbox`](crate::Sandbox). Under one, the
//! backup is read on a thread that can start no program, reach no network, and write only where the
//! result goes.
//!
//! ```no_run
//! use std::ops::ControlFlow;
//!
//! use stent::backup::{Identities, Prune, Restore};
//!
//! let mut restore = Restore::new("/backups/tuesday");
//! restore.keys = Some(Identities::from_file("key.txt")?);
//! restore.vm("ehr1-restored", |_| ControlFlow::Continue(()))?;
//!
//! Prune::new("/backups", 14.try_into()?).run(|_| ControlFlow::Continue(()))?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod prune;
mod restore;

pub use prune::{Fate, Prune, Verdict};
pub use restore::{Restore, Restored, RestoredDisk};
pub use stent_backup::{Identities, Recipients};
