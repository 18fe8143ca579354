//! The steps of a move, which are the same whether or not the VM runs.
//!
//! The disk changes hands when `vm.toml` is replaced. Until then the old image has every write, and
//! by then so has the new one, durably.

use std::io;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::time::Duration;

use stent_block::{Image, Mirror, MirrorScope, RunningMirror};

use super::DiskMove;
use super::destination::Destination;
use super::device::{self, Headless};
use super::source::Source;
use crate::operations::drives::saving::{Draft, SettingsFile};
use crate::operations::move_note::{self, DiskLocation, MoveNote, NotedFile};
use crate::progress::{detached, within};
use crate::{Error, ErrorKind, MovedDisk, Progress};

const TICK: Duration = Duration::from_millis(100);
/// How long storage may go without an answer.
const PATIENCE: Duration = Duration::from_secs(60);
/// The same, while the guest stands still.
const HELD_PATIENCE: Duration = Duration::from_secs(10);
/// More than is copied in a tick.
const RESERVE: u64 = 1 << 30;

/// Dropping it calls the move off, unless it has been [committed](Self::commit).
pub(super) struct Mover {
    request: DiskMove,
    source: Source,
    /// The `vm.toml` that names the disk, if one does.
    settings: Option<PathBuf>,
    doomed: Result<NotedFile, Option<&'static str>>,
    mirror: Option<RunningMirror>,
    /// It is lent to threads that may hang.
    destination: Option<Destination>,
    draft: Option<Draft>,
    notes: Vec<String>,
}

/// The disk is the destination now.
#[must_use]
pub(super) enum Commitment {
    Durable,
    /// With what to tell. The guest must not write yet, and the old file must stay.
    Unsynced(String),
}

impl Mover {
    /// Whatever can be refused is refused here. `home` is the VM's directory, and is locked.
    pub fn prepare(
        request: DiskMove,
        source: Source,
        home: Option<PathBuf>,
        settings: Option<PathBuf>,
        progress: &mut dyn FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<Self, Error> {
        Progress::tell(progress, "opening files", 0, source.size)?;
        let place = request.path.clone();
        // A callback may break only once, and `detached` overlooks that if its work then succeeds.
        let mut flow = ControlFlow::Continue(());
        let mut heed = |now| {
            flow = progress(now);
            flow
        };
        let this = detached(&place, PATIENCE, &mut heed, move |_| {
            home.as_deref().into_iter().for_each(move_note::settle);
            let file = settings
                .as_deref()
                .map(SettingsFile::read_lasting)
                .transpose()?;
            let file = file.filter(|it| it.has_disk(&source.spec.path));
            let destination = Destination::create(&request, &source, home.as_deref())?;
            let settings = settings.filter(|_| file.is_some());
            let change = [(source.spec.path.as_path(), &destination.spec)];
            file.map(|it| it.with_images(&change)).transpose()?;
            Ok(Self {
                doomed: source.doomed_file(&request),
                request,
                source,
                settings,
                mirror: None,
                destination: Some(destination),
                draft: None,
                notes: Vec::new(),
            })
        })?;
        Progress::tell(&mut |_| flow, "opening files", 0, 0).map(|()| this)
    }

    pub fn destination(&self) -> &Destination {
        self.destination.as_ref().expect("only a failure loses it")
    }

    /// Returns once the copy keeps pace with the guest, and little is left for [`Self::commit`].
    pub fn copy(
        &mut self,
        image: &Image,
        mut report: impl FnMut(&'static str, u64, u64) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let target = self.destination().image.clone();
        let scope = match target.is_device() {
            true => MirrorScope::Everything,
            false => MirrorScope::Data,
        };
        let crowds_source = self.destination().is_beside_source;
        let mirror = Mirror::new(image, scope).map_err(uncopied)?;
        let handle = mirror.handle();
        handle.set_bandwidth(self.request.bandwidth);
        let mirror = match target.is_device() {
            true => mirror.spawn(Headless(target)),
            false => mirror.spawn(target),
        };
        let mirror = self.mirror.insert(mirror.map_err(uncopied)?);
        while !mirror.wait_until_ready(TICK).map_err(uncopied)? {
            let (done, total) = handle.progress();
            report("copying", done, total)?;
            if crowds_source {
                check_room(image)?;
            }
        }
        let (done, total) = handle.progress();
        report("switching", done, total)?;
        self.draft = self.draft_settings()?;
        Ok(())
    }

    /// The file is read afresh, as it may have been edited during the copy.
    fn draft_settings(&self) -> Result<Option<Draft>, Error> {
        let (Some(path), destination) = (&self.settings, self.destination()) else {
            return Ok(None);
        };
        let from = DiskLocation {
            path: self.source.spec.path.clone(),
            file: self.doomed.clone().ok(),
        };
        let change = [(self.source.spec.path.as_path(), &destination.spec)];
        let draft = SettingsFile::read_lasting(path)?.with_images(&change)?;
        let noted = MoveNote::write(path, from, destination.place());
        noted.map_err(|error| crate::spec::unwritten(path, &error))?;
        Ok(Some(draft))
    }

    /// No request may be in flight. If this succeeds, the disk is the destination, and the guest
    /// must never see the old image again.
    pub fn commit(&mut self, old: &Image) -> Result<Commitment, Error> {
        let mirror = self.mirror.take().expect("the copy comes first");
        mirror.finish(HELD_PATIENCE).map_err(uncopied)?;
        let mut destination = self.destination.take().expect("only a failure loses it");
        let head = destination
            .image
            .is_device()
            .then(|| device::read_head(old));
        let head = head
            .transpose()
            .map_err(|it| uncopied(io::Error::other(it)))?;
        let is_read_only = self.source.is_read_only;
        let publish = move || {
            destination.publish(&head.unwrap_or_default())?;
            if is_read_only {
                destination.make_read_only()?;
            }
            Ok(destination)
        };
        self.destination = Some(within(&self.request.path, HELD_PATIENCE, publish)?);
        let commitment = self.commit_settings()?;
        self.destination.iter_mut().for_each(Destination::keep);
        Ok(commitment)
    }

    fn commit_settings(&mut self) -> Result<Commitment, Error> {
        let (old, new) = (self.source.spec.path.display(), self.request.path.display());
        let Some((path, draft)) = self.settings.as_ref().zip(self.draft.take()) else {
            let note = format!("No vm.toml names {old}, so start the VM with {new} from now on.");
            self.notes.push(note);
            return Ok(Commitment::Durable);
        };
        let Err(error) = draft.commit() else {
            return Ok(Commitment::Durable);
        };
        let file = SettingsFile::read_lasting(path).ok();
        let Some(file) = file.filter(|it| it.has_disk(&self.request.path)) else {
            return Err(error);
        };
        // From the start, as a sync that has failed once may succeed without doing anything.
        let change = [(self.request.path.as_path(), &self.destination().spec)];
        Ok(match file.with_images(&change).and_then(Draft::commit) {
            Ok(()) => Commitment::Durable,
            Err(error) => Commitment::Unsynced(format!(
                "the disk has moved to {new}, but a power cut may undo that in the settings, so the \
                 old copy is not deleted: {error}"
            )),
        })
    }

    /// Deletes the old file, if it is to go. That is quick while it is still open, and must come
    /// before the guest's next write.
    pub fn retire_source(&mut self) -> Option<PathBuf> {
        let (source, path) = (self.source.clone(), self.source.spec.path.clone());
        let old = path.display();
        let real = match self.doomed.clone() {
            Ok(file) => file.path,
            Err(reason) => {
                let note = |reason| format!("The VM no longer uses {old}. It stays, as {reason}.");
                self.notes.extend(reason.map(note));
                return Some(path);
            }
        };
        let delete = move || source.delete(&real).map_err(Error::host("delete it"));
        if let Err(error) = within(&path, HELD_PATIENCE, delete) {
            self.notes.push(format!(
                "The VM no longer uses {old}, but it may be left, with `.unused` in its name: {error}."
            ));
        }
        None
    }

    pub fn outcome(&mut self, kept_source: Option<PathBuf>, downtime: Duration) -> MovedDisk {
        MovedDisk {
            serial: self.request.serial.clone(),
            path: self.request.path.clone(),
            kept_source,
            downtime,
            notes: std::mem::take(&mut self.notes),
        }
    }
}

impl Drop for Mover {
    fn drop(&mut self) {
        self.mirror = None;
        let destination = self.destination.take();
        _ = within(&self.request.path, HELD_PATIENCE, move || {
            drop(destination);
            Ok(())
        });
        if let Some(directory) = self.settings.as_deref().and_then(Path::parent) {
            move_note::settle(directory);
        }
    }
}

/// A copy that filled the source's own file system would pause the guest.
fn check_room(source: &Image) -> Result<(), Error> {
    let Ok(space) = rustix::fs::fstatvfs(source.descriptor()) else {
        return Ok(());
    };
    let [free, all] = [space.f_bavail, space.f_blocks].map(|it| it.saturating_mul(space.f_frsize));
    match free < RESERVE.min(all / 20) {
        true => Err(uncopied(io::Error::other(
            "the copy would fill the file system that the disk is on; free space, or choose another",
        ))),
        false => Ok(()),
    }
}

fn uncopied(error: io::Error) -> Error {
    let message = format_args!("the disk stays where it was: {error}");
    Error::new(ErrorKind::Host, message)
}
