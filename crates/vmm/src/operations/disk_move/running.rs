//! Moving a disk while its guest runs.

use std::ops::ControlFlow;
use std::path::PathBuf;
use std::time::Instant;

use super::DiskMove;
use super::mover::{Commitment, Mover};
use super::source::{Source, check_movable};
use crate::instance::Instance;
use crate::jobs::{Callback, PendingJob};
use crate::lifecycle::Hold;
use crate::{Error, ErrorKind, Job, JobKind, MovedDisk, Progress, Vm};

impl Vm {
    /// Copies a disk to a new file or a device while the guest runs, and switches to that in a short
    /// pause. It then names the new place in the `vm.toml` that has the disk, and deletes the old
    /// file. The guest sees no change, and one that writes faster than the copy is slowed.
    ///
    /// The copy keeps holes, and has no backing file. After a failure or a cancellation, the VM
    /// still uses the old image, and no new file is left. A device, a read-only file and one with
    /// internal snapshots are never deleted. It refuses a disk that is shared or has checkpoints.
    ///
    /// ```no_run
    /// use std::ops::ControlFlow;
    /// use stent::{DiskMove, Size};
    ///
    /// # let vm = stent::Vm::start(stent::Config::load("ehr1")?)?;
    /// let request = DiskMove::new("logs", "/fast/logs.qcow2").bandwidth(Size::from_bytes(200 << 20));
    /// let moved = vm.move_disk(&request, |_| ControlFlow::Continue(()))?;
    /// println!("the guest stood still for {:?}", moved.downtime);
    /// # Ok::<(), stent::Error>(())
    /// ```
    pub fn move_disk(
        &self,
        request: &DiskMove,
        progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<MovedDisk, Error> {
        let request = request.anchored()?;
        let job = self.begin_disk_move(&request)?;
        job.run(progress, |it| self.run_disk_move(request, it))
    }

    /// Like [`Vm::start_backup`], for a [`Vm::move_disk`].
    pub fn start_disk_move(&self, request: &DiskMove) -> Result<Job, Error> {
        let (vm, request) = (self.share()?, request.anchored()?);
        let job = self.begin_disk_move(&request)?;
        job.spawn(move |progress| vm.run_disk_move(request, progress))
    }

    fn begin_disk_move(&self, request: &DiskMove) -> Result<PendingJob, Error> {
        (self.jobs).begin(JobKind::DiskMove, request.path.display().to_string(), None)
    }

    fn run_disk_move(
        &self,
        request: DiskMove,
        mut progress: Callback<'_>,
    ) -> Result<MovedDisk, Error> {
        let serial = request.serial.clone();
        let (image, spec, sectors) = self.ask(move |instance| {
            instance.lifecycle.check_settled()?;
            let (drive, image) = instance.resources.drives.find_disk(&serial)?;
            let found = drive.disk().cloned().zip(drive.unit.sectors());
            let (spec, sectors) = found.expect("it is a disk");
            Ok((image, spec, sectors))
        })?;
        check_movable(&spec)?;
        let source = Source::new(&image, spec, sectors)?;
        let (home, settings) = (self.directory().map(PathBuf::from), self.config().source);
        let serial = request.serial.clone();
        let mut mover = Mover::prepare(request, source, home, settings, &mut progress)?;
        mover.copy(&image, |step, done, total| match self.is_ending() {
            true => Err(Error::new(
                ErrorKind::Ended,
                "the VM ended during the move, so the disk stays where it was",
            )),
            false => Progress::tell(&mut progress, step, done, total),
        })?;
        // Clearing up and closing the old image may take long, so both come back to this thread.
        let (outcome, _mover) = self.ask(move |instance| {
            let outcome = switch(instance, &serial, &mut mover);
            Ok((outcome, mover))
        })?;
        outcome
    }
}

fn switch(instance: &mut Instance, serial: &str, mover: &mut Mover) -> Result<MovedDisk, Error> {
    let (began, mut switched) = (Instant::now(), None);
    let released = instance.holding(Hold::Instant, |held| {
        let instance = held?;
        let (_, old) = instance.resources.drives.find_disk(serial)?;
        let commitment = mover.commit(&old)?;
        let new = mover.destination();
        let outcome = instance.switch_disk(serial, &new.image, new.spec.clone());
        outcome.expect("the mirror and the destination have checked the size");
        if let Commitment::Unsynced(problem) = commitment {
            return Err(instance.pause_until_mended(problem));
        }
        switched = Some(mover.retire_source());
        Ok(())
    });
    match switched {
        Some(kept_source) => Ok(mover.outcome(kept_source, began.elapsed())),
        None => released.and(Err(Error::ended())),
    }
}
