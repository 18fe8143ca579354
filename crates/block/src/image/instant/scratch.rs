//! The file that takes the old data for which memory has no room, and the thread that writes it.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::Duration;

use super::state::{CopyState, InMemory, State};
use super::{Backlog, CHUNK};

/// How often it looks whether others need the space that it has.
const WATCH_INTERVAL: Duration = Duration::from_millis(100);

/// Only threads that may hang have this.
#[derive(Default)]
pub(super) struct Scratch(OnceLock<File>);

impl Scratch {
    /// The thread ends with the copy.
    pub fn start(shared: &Arc<CopyState>) -> io::Result<Arc<Self>> {
        let this = Arc::<Self>::default();
        let (scratch, shared) = (this.clone(), shared.clone());
        let serve = move || {
            if let Err(error) = scratch.serve(&shared) {
                shared.fail(explain(&error, &shared.backlog));
            }
            // The copy's own thread may hang, and keep the file open.
            if let Some(file) = scratch.0.get() {
                _ = file.set_len(0);
            }
        };
        thread::Builder::new().name("scratch".into()).spawn(serve)?;
        Ok(this)
    }

    /// Reads from the chunk in `slot`, starting at the disk's `offset`.
    pub fn read(
        &self,
        slot: u32,
        offset: u64,
        bytes: &mut [u8],
        backlog: &Backlog,
    ) -> io::Result<()> {
        let file = self.0.get().expect("the slot has been written");
        (file.read_exact_at(bytes, u64::from(slot) * CHUNK + offset % CHUNK))
            .map_err(|error| io::Error::other(explain(&error, backlog)))
    }

    fn serve(&self, shared: &CopyState) -> io::Result<()> {
        let backlog = &shared.backlog;
        let overflows = |state: &State| state.overflows(backlog);
        let is_idle = |state: &mut State| state.failure.is_none() && !overflows(state);
        let mut slots = 0u32;
        loop {
            let mut state = shared.state.lock();
            match slots {
                0 => shared.overflowed.wait_while(&mut state, is_idle),
                _ => _ = (shared.overflowed).wait_while_for(&mut state, is_idle, WATCH_INTERVAL),
            }
            if state.failure.is_some() {
                return Ok(());
            }
            let is_unused = state.free_slots.len() == slots as usize;
            let old = (state.in_memory.front().cloned()).filter(|_| overflows(&state));
            let Some(old) = old else {
                if is_unused {
                    (slots, state.free_slots) = Default::default();
                }
                drop(state);
                let file = self.file(backlog)?;
                match is_unused {
                    true => file.set_len(0)?,
                    false => check_room(file, slots, backlog)?,
                }
                continue;
            };
            let slot = state.free_slots.pop().unwrap_or(slots);
            drop(state);
            slots = slots.max(slot + 1);
            let file = self.file(backlog)?;
            check_room(file, slots, backlog)?;
            file.write_all_at(&old.bytes, u64::from(slot) * CHUNK)?;
            settle(shared, &old, slot);
        }
    }

    fn file(&self, backlog: &Backlog) -> io::Result<&File> {
        if let Some(file) = self.0.get() {
            return Ok(file);
        }
        let file = tempfile::tempfile_in(&backlog.directory)?;
        Ok(self.0.get_or_init(|| file))
    }
}

/// Moves a chunk that has been written, unless the copy has taken it from memory meanwhile.
fn settle(shared: &CopyState, old: &Arc<InMemory>, slot: u32) {
    let mut state = shared.state.lock();
    match state.in_memory.pop_front_if(|it| Arc::ptr_eq(it, old)) {
        Some(_) => _ = state.disks[old.disk].in_scratch.insert(old.offset, slot),
        None => state.free_slots.push(slot),
    }
    shared.changed.notify_all();
}

/// The guest's own disks may be on this file system, and it would pause if they couldn't grow.
fn check_room(file: &File, slots: u32, backlog: &Backlog) -> io::Result<()> {
    let (used, figures) = (u64::from(slots) * CHUNK, rustix::fs::fstatvfs(file)?);
    let free = figures.f_bavail.saturating_mul(figures.f_frsize);
    let [used_mib, free_mib] = [used, free].map(|bytes| bytes >> 20);
    if used > backlog.scratch {
        Err(io::Error::other(format!("it is full, at {used_mib} MiB")))
    } else if free < backlog.reserve.max(used) {
        Err(io::Error::other(format!(
            "it has {used_mib} MiB, and the {free_mib} MiB that are free there are left to the guest"
        )))
    } else {
        Ok(())
    }
}

fn explain(error: &io::Error, backlog: &Backlog) -> String {
    format!(
        "the guest overwrote data that the backup still needed, and the scratch file in {} could \
         not keep that: {error}; check the destination, make room there, or try when the guest \
         writes less",
        backlog.directory.display()
    )
}
