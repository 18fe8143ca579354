//! The vCPUs' threads. They last as long as the VM, so that pinning survives a reboot.

use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};

use stent_devices::Platform;

use super::exits::ExitHandler;
use super::smm::SmmCalls;
use super::{Halter, Vcpu, poison};
use crate::event::Events;
use crate::lifecycle::Halt;
use crate::{Error, UnknownMsrs};

/// What a thread does with its vCPU instead of running it.
type Errand = Box<dyn FnOnce(&Vcpu) + Send>;
type Loan = (Vcpu, Option<Errand>);

/// Holds the vCPUs while they are out of the guest, and lends each to its thread to run.
pub(crate) struct Threads {
    pub vcpus: Vec<Vcpu>,
    pub halter: Arc<Halter>,
    smm: Arc<SmmCalls>,
    channels: Vec<(Sender<Loan>, Receiver<Vcpu>)>,
}

impl Threads {
    /// The threads start and confine themselves while `create` makes their `count` vCPUs.
    pub fn spawn(
        count: usize,
        create: impl FnOnce() -> Result<Vec<Vcpu>, Error>,
        halter: &Arc<Halter>,
        platform: &Platform,
        events: &Arc<Events>,
        unknown_msrs: UnknownMsrs,
    ) -> Result<Self, Error> {
        let mut this = Self {
            smm: Arc::new(SmmCalls::new(count)),
            vcpus: Vec::new(),
            halter: halter.clone(),
            channels: Vec::new(),
        };
        let (mut starts, mut channels) = (Vec::new(), Vec::new());
        for index in 0..count {
            let smm = this.smm.clone();
            let (lend, lent) = mpsc::channel::<Loan>();
            let (give_back, returned) = mpsc::channel();
            let mut handler = ExitHandler::new(index, platform, events.clone(), smm, unknown_msrs);
            let (own, activity) = (halter.clone(), platform.activity.clone());
            let work = move || {
                activity.enlist_this_thread();
                poison::watch_this_thread();
                for (mut vcpu, errand) in lent {
                    let run = AssertUnwindSafe(|| match errand {
                        Some(errand) => {
                            errand(&vcpu);
                            Ok(())
                        }
                        None => handler.run(&mut vcpu, &own),
                    });
                    if let Err(error) =
                        panic::catch_unwind(run).unwrap_or_else(|_| Err(Error::panicked()))
                    {
                        own.halt(Halt::Failure(error));
                    }
                    _ = give_back.send(vcpu);
                }
            };
            starts.push(halter.spawn(format!("vcpu{index}"), work));
            channels.push((lend, returned));
        }
        (this.vcpus, this.channels) = (create()?, channels);
        for (started, vcpu) in starts.into_iter().zip(&this.vcpus) {
            started(vcpu.page.brake()).map_err(Error::host("start a thread"))?;
        }

        Ok(this)
    }

    /// For a guest that comes from elsewhere, which may be in the middle of one.
    pub fn assume_call_into_smm(&self) {
        self.smm.count_one();
    }

    /// Lets the guest run, and returns at once.
    pub fn enter(&mut self) {
        if self.vcpus.is_empty() {
            return;
        }
        self.halter.release();
        for (vcpu, (lend, _)) in self.vcpus.drain(..).zip(&self.channels) {
            _ = lend.send((vcpu, None));
        }
    }

    /// Brings the vCPUs back, each between two instructions.
    pub fn leave(&mut self) {
        if !self.vcpus.is_empty() {
            return;
        }
        self.halter.brake();
        self.take_back();
    }

    /// Does `work` for all the vCPUs at once, each on its own thread. They must be out.
    pub fn on_each<T: Send + 'static>(
        &mut self,
        work: impl Fn(usize, &Vcpu) -> T + Send + Sync + 'static,
    ) -> Result<Vec<T>, Error> {
        assert!(!self.vcpus.is_empty(), "the machine is not paused");
        let (work, mut answers) = (Arc::new(work), Vec::new());
        for (index, (vcpu, (lend, _))) in self.vcpus.drain(..).zip(&self.channels).enumerate() {
            let ((answer, answered), work) = (mpsc::channel(), work.clone());
            let errand = move |vcpu: &Vcpu| _ = answer.send(work(index, vcpu));
            _ = lend.send((vcpu, Some(Box::new(errand))));
            answers.push(answered);
        }
        self.take_back();
        let answers = answers.iter().map(Receiver::recv);
        answers
            .collect::<Result<_, _>>()
            .map_err(|_| Error::panicked())
    }

    fn take_back(&mut self) {
        let returned = self.channels.iter().map(|(_, returned)| returned.recv());
        self.vcpus.extend(returned.flatten());
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.leave();
        self.channels.clear();
        self.halter.join();
    }
}
