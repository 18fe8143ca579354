//! Keeping the record up to date while a VM runs.

use std::iter;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use stent_vmm::{Event, Exit};

use super::crash_camera::CrashCamera;
use super::{CRASH_SCREEN, LAST_SCREEN, RECORD, Record, VERSION, replace};
use crate::http::to_json;
use crate::socket::SocketFile;
use crate::subject::Subject;

/// The least time between writes, however fast a guest crashes or reboots.
const TICK: Duration = Duration::from_millis(500);
/// The directory's storage may hang.
const FINISH_PATIENCE: Duration = Duration::from_secs(10);
const MAX_EVENTS_PER_TICK: usize = 1024;

pub struct Recorder {
    subject: Arc<Subject>,
    directory: PathBuf,
    arguments: Vec<String>,
    /// `None` once the run is over, as the directory may then be another's.
    tenancy: Mutex<Option<Tenancy>>,
    is_finished: Mutex<bool>,
    finished: Condvar,
}

struct Tenancy {
    /// The next run waits for it to go.
    _socket: Option<SocketFile>,
    has_warned: bool,
}

impl Recorder {
    /// Replaces what an earlier run left.
    pub fn new(
        subject: Arc<Subject>,
        directory: PathBuf,
        arguments: Vec<String>,
        socket: Option<SocketFile>,
    ) -> Self {
        let tenancy = Tenancy {
            has_warned: socket.is_none(),
            _socket: socket,
        };
        let recorder = Self {
            subject,
            directory,
            arguments,
            tenancy: Mutex::new(Some(tenancy)),
            is_finished: Mutex::default(),
            finished: Condvar::new(),
        };
        recorder.save(&[(CRASH_SCREEN, None), (LAST_SCREEN, None)]);
        recorder
    }

    /// Reads the VM's events until it ends.
    pub fn follow(&self) {
        let vm = &self.subject.vm;
        let (mut camera, mut events) = (CrashCamera::default(), vm.events());
        loop {
            let patience = match camera.is_active() {
                true => Duration::ZERO,
                false => Duration::MAX,
            };
            let first = events.next_timeout(patience);
            let rest = iter::from_fn(|| events.next_timeout(Duration::ZERO));
            let mut crashed = false;
            for notice in first.into_iter().chain(rest).take(MAX_EVENTS_PER_TICK) {
                match notice.event {
                    Event::Crashed(_) => {
                        crashed = true;
                        camera.crashed();
                    }
                    Event::Rebooted => camera.rebooted(),
                    _ => {}
                }
            }
            match camera.tick(|| vm.screenshot().ok()) {
                Some(picture) => self.save(&[(CRASH_SCREEN, Some(&picture))]),
                // The picture on disk is of an earlier crash.
                None if crashed && !camera.is_active() => self.save(&[(CRASH_SCREEN, None)]),
                None => self.save(&[]),
            }
            if self.subject.ends_within(TICK) {
                return self.finish();
            }
        }
    }

    /// Waits for the VM to end, writes how it did, and removes the socket. Any thread may.
    pub fn finish(&self) {
        let vm = &self.subject.vm;
        let outcome = vm.wait();
        let mut guard = self.tenancy.lock();
        let Some(mut tenancy) = guard.take() else {
            return;
        };
        if matches!(outcome, Ok(Exit::PoweredOff | Exit::Migrated)) {
            self.write(&mut tenancy, &[(CRASH_SCREEN, None), (LAST_SCREEN, None)]);
        } else {
            let picture = vm.screenshot().ok();
            self.write(&mut tenancy, &[(LAST_SCREEN, picture.as_deref())]);
        }
        drop(tenancy);
        *self.is_finished.lock() = true;
        self.finished.notify_all();
    }

    /// The VM has ended, so [`Self::follow`] is about to finish.
    pub fn wait_for_the_finish(&self) {
        let mut is_finished = self.is_finished.lock();
        (self.finished).wait_while_for(&mut is_finished, |it| !*it, FINISH_PATIENCE);
    }

    fn save(&self, pictures: &[(&str, Option<&[u8]>)]) {
        if let Some(tenancy) = &mut *self.tenancy.lock() {
            self.write(tenancy, pictures);
        }
    }

    fn write(&self, tenancy: &mut Tenancy, pictures: &[(&str, Option<&[u8]>)]) {
        let record = to_json(&Record {
            version: VERSION,
            arguments: self.arguments.clone(),
            status: self.subject.status(),
            unclaimed: self.subject.unclaimed(),
        });
        for &(name, contents) in pictures.iter().chain(&[(RECORD, Some(&record[..]))]) {
            if let Err(error) = replace(&self.directory, name, contents)
                && !std::mem::replace(&mut tenancy.has_warned, true)
            {
                tracing::warn!(
                    "cannot update {}: {error}; `stent status` and `stent report` need a directory \
                     that is writable and has room",
                    self.directory.join(name).display()
                );
            }
        }
    }
}
