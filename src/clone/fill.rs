//! Making the clones' files, all or none.
//!
//! The first clone's disks are made from the original's. The others' are copies of those files, so
//! no image is parsed twice, and a file system that shares blocks stores them once.

use std::fs::File;
use std::io;
use std::ops::ControlFlow;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread;

use stent_block::{BackingFile, Image, LinkedClone, MakeError, NewImage, OpenOptions};
use stent_sandbox::Rights;
use stent_vmm::{Explain, Relay, confined};

use super::copy::copy;
use super::plan::{Plan, PlannedDisk, Way};
use super::settings::Member;
use crate::new_vm::Draft;
use crate::{Error, ErrorKind};

/// Most of the time goes in waiting for flushes, which a file system's journal takes together.
const THREADS: usize = 8;
/// What a clone's small files count for in the progress.
const SMALL_FILES: u64 = 1 << 20;

struct Filler<'a> {
    plan: &'a Plan<'a>,
    /// The first clone's directory.
    first: &'a Path,
    relay: &'a Relay,
    done: AtomicU64,
    total: u64,
}

/// The first made the directories above the others, so it goes last.
struct Drafts<'a>(Vec<Draft<'a>>);

impl Drop for Drafts<'_> {
    fn drop(&mut self) {
        while self.0.pop().is_some() {}
    }
}

pub(super) fn fill(plan: &Plan, members: &[Member], relay: &Relay) -> Result<(), Error> {
    let copied = plan.disks.iter().filter(|disk| disk.way != Way::Overlay);
    let each = copied.fold(SMALL_FILES, |sum, disk| {
        sum.saturating_add(disk.original.image.size())
    });
    let filler = Filler {
        plan,
        first: &members[0].directory.path,
        relay,
        done: 0.into(),
        total: each.saturating_mul(members.len() as u64),
    };
    filler.advance(0)?;
    let mut drafts = Drafts(Vec::new());
    for member in members {
        drafts.0.push(member.directory.begin()?);
    }
    let mut all = Vec::from_iter(members.iter().zip(&mut drafts.0));
    // No clone is a VM until the others have been copied from the first.
    for disk in &plan.disks {
        filler.make_disk(disk, all[0].1)?;
    }
    side_by_side(&mut all, |(member, draft)| filler.add_files(member, draft))?;
    side_by_side(&mut all, |(member, draft)| draft.seal(&member.text))?;
    filler.advance(0)?;
    drafts.0.drain(..).for_each(Draft::keep);
    // A pool that is made anew each night would pile up records.
    for disk in plan.disks.iter().filter(|disk| disk.way == Way::Overlay) {
        _ = real_path(&disk.original.image).map(|base| LinkedClone::forget_the_gone(&base));
    }
    Ok(())
}

/// A failure keeps the rest from being started.
fn side_by_side<T: Send>(
    items: &mut [T],
    work: impl Fn(&mut T) -> Result<(), Error> + Sync,
) -> Result<(), Error> {
    let has_failed = AtomicBool::new(false);
    let run = |share: &mut [T]| {
        let mut wanted = share.iter_mut().take_while(|_| !has_failed.load(Relaxed));
        (wanted.try_for_each(&work)).inspect_err(|_| has_failed.store(true, Relaxed))
    };
    thread::scope(|scope| {
        let shares = items.chunks_mut(items.len().div_ceil(THREADS));
        let start = |share| {
            thread::Builder::new()
                .name("file-work".into())
                .spawn_scoped(scope, || run(share))
        };
        let threads = shares
            .map(start)
            .collect::<io::Result<Vec<_>>>()
            .map_err(|error| {
                let message =
                    format_args!("cannot start a thread: {error}; raise the limit on them");
                Error::new(ErrorKind::Host, message)
            })?;
        let outcomes = Vec::from_iter(threads.into_iter().map(|it| it.join()));
        (outcomes.into_iter())
            .try_for_each(|it| it.unwrap_or_else(|it| std::panic::resume_unwind(it)))
    })
}

impl Filler<'_> {
    fn advance(&self, bytes: u64) -> Result<(), Error> {
        let done = self.done.fetch_add(bytes, Relaxed).saturating_add(bytes);
        (self.relay.tell("cloning", done.min(self.total), self.total)).map_err(|_| called_off())
    }

    fn make_disk(&self, disk: &PlannedDisk, draft: &mut Draft) -> Result<(), Error> {
        let image = &disk.original.image;
        if disk.way == Way::Copy {
            // The file that is locked, whatever has its name by now.
            let open = format!("/proc/self/fd/{}", image.descriptor().as_raw_fd());
            return self.copy(open.as_ref(), draft, &disk.name, image.size());
        }
        let rights = Rights {
            writable: &[self.first],
            fencing: true,
            ..Rights::default()
        };
        let mut new = NewImage {
            format: Some(disk.format),
            ..NewImage::default()
        };
        confined(self.plan.sandbox, rights, || {
            if disk.way == Way::Flatten {
                let mut told = 0;
                let tell = |done| match self.advance(done - std::mem::replace(&mut told, done)) {
                    Ok(()) => ControlFlow::Continue(()),
                    Err(_) => ControlFlow::Break(()),
                };
                let convert = |path: &Path| new.convert(image, path, tell).map_err(explain);
                return draft.made_by(&disk.name, convert).map(drop);
            }
            // By its whole path, so that a clone can be moved.
            new.backing = Some(BackingFile::new(real_path(image)?, Some(image.format())));
            draft.made_by(&disk.name, |path| new.create(path, None).map_err(explain))?;
            stamp(&self.first.join(&disk.name))
        })
    }

    fn add_files(&self, member: &Member, draft: &mut Draft) -> Result<(), Error> {
        let directory = &member.directory.path;
        for disk in &self.plan.disks {
            let (image, is_overlay) = (&disk.original.image, disk.way == Way::Overlay);
            if directory != self.first {
                let weight = if is_overlay { 0 } else { image.size() };
                self.copy(&self.first.join(&disk.name), draft, &disk.name, weight)?;
            }
            if is_overlay {
                let base = real_path(image)?;
                let records = LinkedClone::enrol(&base, &directory.join(&disk.name));
                draft.claim(records.map_err(|error| {
                    Error::config(format_args!(
                        "cannot record the clone beside {}: {error}; let this user write there, or \
                         leave out `--linked`",
                        base.display()
                    ))
                })?);
            }
        }
        for file in &self.plan.files {
            self.copy(&file.source, draft, &file.name, 0)?;
        }
        if let Some((seed, name)) = self
            .plan
            .seed
            .as_ref()
            .zip(member.cloned.guest_name.as_ref())
        {
            seed.write(&seed.files(name, member.uuid)?, draft)?;
        }
        self.advance(SMALL_FILES)
    }

    /// `weight` is what the file counts for in the progress.
    fn copy(&self, source: &Path, draft: &mut Draft, name: &str, weight: u64) -> Result<(), Error> {
        let unreadable = |why: &dyn std::fmt::Display| {
            let source = source.display();
            Error::config(format_args!(
                "cannot copy {source}: {why}; check it and its permissions"
            ))
        };
        // Opening a pipe would wait for its writer.
        if !source.is_file() {
            return Err(unreadable(&"it is not a regular file"));
        }
        let file = File::open(source).map_err(|error| unreadable(&error))?;
        let length = file.metadata().map_err(|error| unreadable(&error))?.len();
        let share =
            |bytes| (u128::from(bytes) * u128::from(weight) / u128::from(length.max(1))) as u64;
        draft.file(name, |target| {
            copy(&file, target, |bytes| match weight {
                0 => Ok(()),
                _ => self.advance(share(bytes)).map_err(io::Error::other),
            })
        })
    }
}

/// So that even a clone which has never run refuses a base that has changed.
fn stamp(overlay: &Path) -> Result<(), Error> {
    let options = OpenOptions {
        backing: true,
        ..OpenOptions::default()
    };
    let image = Image::open(overlay, &options).map_err(Explain::explain)?;
    (image.record_backing()).map_err(|error| Error::new(ErrorKind::Host, error))
}

fn real_path(image: &Image) -> Result<PathBuf, Error> {
    image.path().canonicalize().map_err(|error| {
        let path = image.path().display();
        Error::config(format_args!(
            "cannot find {path} again: {error}; leave it where it is"
        ))
    })
}

fn called_off() -> Error {
    Error::new(
        ErrorKind::Cancelled,
        "it was called off, and no clone was made",
    )
}

fn explain(error: MakeError) -> Error {
    match error {
        MakeError::Cancelled => called_off(),
        MakeError::Open(error) => error.explain(),
        MakeError::Refused { .. } => Error::config(error),
        _ => Error::new(ErrorKind::Host, error),
    }
}
