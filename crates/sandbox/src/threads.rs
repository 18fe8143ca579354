//! Starting threads that confine themselves before they do anything else.

use std::cell::{Cell, RefCell};
use std::io;
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::thread::{self, JoinHandle};

use crate::launcher::launch_ahead;
use crate::{Policy, Role};

type Receipt = Receiver<io::Result<()>>;
type Start = Box<dyn FnOnce() -> io::Result<JoinHandle<()>> + Send>;

thread_local! {
    /// For the threads that this one starts.
    static POLICY: Cell<Policy> = const { Cell::new(Policy::Allow) };
    static BATCH: RefCell<Option<Outstanding>> = const { RefCell::new(None) };
}

#[derive(Default)]
struct Outstanding {
    receipts: Vec<Receipt>,
    put_off: Vec<Weak<Mutex<Stage>>>,
}

impl Policy {
    /// From now on, the threads that the calling one starts here are under this policy.
    pub fn adopt(self) {
        POLICY.set(self);
    }
}

/// Starts a thread that does `work` only if it could be confined. Outside a [`Batch`], it waits to
/// hear of that.
pub fn spawn(
    name: impl Into<String>,
    role: Role,
    work: impl FnOnce() + Send + 'static,
) -> io::Result<JoinHandle<()>> {
    spawn_ahead(name.into(), role, work)()
}

/// Like [`spawn`], but the caller goes on meanwhile, and gets the outcome from the function.
pub fn spawn_ahead(
    name: String,
    role: Role,
    work: impl FnOnce() + Send + 'static,
) -> impl FnOnce() -> io::Result<JoinHandle<()>> {
    let (policy, (report, receipt)) = (POLICY.get(), mpsc::channel());
    let confined = move || match policy.confine(role) {
        Ok(_confinement) => {
            _ = report.send(Ok(()));
            drop(report);
            work();
        }
        Err(error) => _ = report.send(Err(error)),
    };
    let started = launch_ahead(|| thread::Builder::new().name(name).spawn(confined));
    move || {
        let thread = started()?;
        BATCH.with_borrow_mut(|batch| match batch {
            Some(batch) => {
                batch.receipts.push(receipt);
                Ok(thread)
            }
            None => check(&receipt).map(|()| thread),
        })
    }
}

/// Like [`spawn`], but in a [`Batch`] the thread starts only when that closes. So its work must
/// keep until then, and its starter must not wait for it.
pub fn spawn_soon(
    name: impl Into<String>,
    role: Role,
    work: impl FnOnce() + Send + 'static,
) -> io::Result<Thread> {
    let name = name.into();
    let start = Box::new(move || spawn(name, role, work));
    let thread = Thread(Arc::new(Mutex::new(Stage::Waiting(start))));
    let put_off = |batch: &mut Outstanding| batch.put_off.push(Arc::downgrade(&thread.0));
    if BATCH.with_borrow_mut(|batch| batch.as_mut().map(put_off).is_none()) {
        lock(&thread.0).start()?;
    }
    Ok(thread)
}

fn check(receipt: &Receipt) -> io::Result<()> {
    receipt.recv().map_err(io::Error::other)?
}

/// A thread that may have yet to start.
pub struct Thread(Arc<Mutex<Stage>>);

enum Stage {
    Waiting(Start),
    Running(JoinHandle<()>),
    Over,
}

fn lock(stage: &Mutex<Stage>) -> MutexGuard<'_, Stage> {
    stage.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Stage {
    fn start(&mut self) -> io::Result<()> {
        if let Self::Waiting(start) = std::mem::replace(self, Self::Over) {
            *self = Self::Running(start()?);
        }
        Ok(())
    }
}

impl Thread {
    /// One that has not started never will, and one that drops its own owner is not waited for. A
    /// panic has been reported already.
    pub fn join(self) {
        let stage = std::mem::replace(&mut *lock(&self.0), Stage::Over);
        if let Stage::Running(thread) = stage
            && thread.thread().id() != thread::current().id()
        {
            _ = thread.join();
        }
    }
}

/// Keeps the starting and confining of threads out of the way of a guest's first instruction.
pub struct Batch(());

impl Batch {
    pub fn open() -> Self {
        BATCH.set(Some(Outstanding::default()));
        Self(())
    }

    /// Waits until the threads that have started are confined.
    pub fn wait(&self) -> io::Result<()> {
        let take = |batch: &mut Outstanding| std::mem::take(&mut batch.receipts);
        let receipts = BATCH.with_borrow_mut(|batch| batch.as_mut().map(take));
        receipts.iter().flatten().try_for_each(check)
    }

    /// Starts the threads that were put off, one by one so as to leave the guest a processor, and
    /// returns once all are confined. After an error the rest never start, and their work is dropped.
    pub fn close(self) -> io::Result<()> {
        let mut outcome = self.wait();
        let put_off = BATCH.take().unwrap_or_default().put_off;
        for stage in put_off.iter().filter_map(Weak::upgrade) {
            match outcome {
                Ok(()) => outcome = lock(&stage).start(),
                Err(_) => *lock(&stage) = Stage::Over,
            }
        }
        outcome
    }
}

impl Drop for Batch {
    fn drop(&mut self) {
        BATCH.take();
    }
}
