//! Running the endpoints' rings (sections 4.8.3 and 4.10).
//!
//! A descriptor stays on its ring until the device has an answer, so no transfer is ever half done.

use super::context::{CONTROL_ENDPOINT, Endpoint, EndpointState, Slot};
use super::controller::{Controller, TRB_BUDGET};
use super::descriptor::{Descriptor, TransferEvent, completions, failure};
use super::ring::Fault;
use super::trb::{Code, kind};
use crate::usb::{Poll, Setup, Stall};

/// The ids of a slot and of an endpoint that it has.
#[derive(Clone, Copy)]
struct Pipe {
    slot: u8,
    endpoint: u8,
}

enum TransferOutcome {
    Moved(usize),
    /// With the index of the TRB to blame.
    Failed(Code, usize),
    NotYet,
}

impl Controller {
    fn slot(&mut self, pipe: Pipe) -> &mut Slot {
        let slot = self.state.slots.get_mut(&pipe.slot);
        slot.expect("a pipe's slot exists")
    }

    fn endpoint(&mut self, pipe: Pipe) -> &mut Endpoint {
        let endpoint = self.slot(pipe).endpoints.get_mut(&pipe.endpoint);
        endpoint.expect("a pipe's endpoint exists")
    }

    fn set_endpoint(&mut self, pipe: Pipe, state: EndpointState) -> Result<(), Fault> {
        let dequeue = self.endpoint(pipe).dequeue;
        self.state.slots.get_mut(&pipe.slot).map_or(Ok(()), |slot| {
            slot.set_endpoint(&self.dma, pipe.endpoint, state, dequeue)
        })
    }

    fn report(&mut self, pipe: Pipe, (event, cause): TransferEvent) -> Result<(), Fault> {
        self.post(cause.interrupter(), event.about(pipe.slot, pipe.endpoint))
    }

    pub fn ring_endpoint(&mut self, slot: u8, endpoint: u8) {
        if let Some(slot) = self.state.slots.get_mut(&slot)
            && let Some(endpoint) = slot.endpoints.get_mut(&endpoint)
        {
            endpoint.rung = matches!(
                endpoint.state,
                EndpointState::Running | EndpointState::Stopped
            );
        }
    }

    /// Stops a running endpoint, and tells the driver which transfer was waiting there.
    pub fn stop_endpoint(&mut self, slot: u8, endpoint: u8) -> Result<Code, Fault> {
        let pipe = Pipe { slot, endpoint };
        let Endpoint { rung, dequeue, .. } = *self.endpoint(pipe);
        if rung && let Some(waiting) = Descriptor::fetch(&self.dma, dequeue)? {
            self.endpoint(pipe).dequeue = waiting.entries[0].0;
            self.report(pipe, failure(waiting.entries[0], Code::Stopped))?;
        }
        self.set_endpoint(pipe, EndpointState::Stopped)?;
        Ok(Code::Success)
    }

    pub fn run_transfers(&mut self) -> Result<(), Fault> {
        let mut pipes = Vec::new();
        for (&slot, Slot { endpoints, .. }) in &self.state.slots {
            let rung = endpoints.iter().filter(|(_, endpoint)| endpoint.rung);
            pipes.extend(rung.map(|(&endpoint, _)| Pipe { slot, endpoint }));
        }
        pipes.into_iter().try_for_each(|pipe| self.run(pipe))
    }

    fn run(&mut self, pipe: Pipe) -> Result<(), Fault> {
        if self.endpoint(pipe).state == EndpointState::Stopped {
            self.set_endpoint(pipe, EndpointState::Running)?;
            self.endpoint(pipe).rung = true;
        }
        let mut consumed = 0;
        while consumed < TRB_BUDGET && !self.is_blocked() {
            let dequeue = self.endpoint(pipe).dequeue;
            let Some(descriptor) = Descriptor::fetch(&self.dma, dequeue)? else {
                self.endpoint(pipe).rung = false;
                break;
            };
            let entries = &descriptor.entries;
            match self.attempt(pipe, &descriptor)? {
                TransferOutcome::NotYet => break,
                TransferOutcome::Moved(bytes) => {
                    self.endpoint(pipe).dequeue = descriptor.end;
                    for event in completions(entries, bytes) {
                        self.report(pipe, event)?;
                    }
                }
                TransferOutcome::Failed(code, index) => {
                    // The driver reads the context as soon as it sees the event.
                    self.endpoint(pipe).dequeue = entries[index].0;
                    let (state, done) = match code {
                        Code::TrbError => (EndpointState::Error, 0),
                        _ => (EndpointState::Halted, index),
                    };
                    self.set_endpoint(pipe, state)?;
                    for event in completions(&entries[..done], 0) {
                        self.report(pipe, event)?;
                    }
                    return self.report(pipe, failure(entries[index], code));
                }
            }
            consumed += entries.len();
        }
        Ok(())
    }

    fn attempt(&mut self, pipe: Pipe, descriptor: &Descriptor) -> Result<TransferOutcome, Fault> {
        let first = descriptor.entries[0].1;
        let setup = (first.kind() == kind::SETUP).then(|| Setup::parse(first.parameter));
        let reads = setup.map_or(pipe.endpoint % 2 == 1, Setup::reads);
        if let Some(index) = descriptor.first_error(pipe.endpoint == CONTROL_ENDPOINT, reads) {
            return Ok(TransferOutcome::Failed(Code::TrbError, index));
        }
        if !descriptor.is_transfer() {
            return Ok(TransferOutcome::Moved(0));
        }
        let index = self.slot(pipe).port;
        let port = &self.state.ports[index];
        let Some(device) = self.devices.at(index).filter(|_| port.is_enabled()) else {
            return Ok(TransferOutcome::Failed(Code::TransactionError, 0));
        };
        if port.is_asleep() {
            return Ok(TransferOutcome::NotYet);
        }
        let answer = match setup {
            Some(setup) if reads => device.control(setup, &[]).map(|mut data| {
                data.truncate(setup.length.into());
                data
            }),
            Some(setup) => {
                let sent = descriptor.gather(&self.dma, setup.length.into())?;
                match device.control(setup, &sent) {
                    Ok(_) => return Ok(TransferOutcome::Moved(sent.len())),
                    refusal => refusal,
                }
            }
            None if reads => match device.poll(pipe.endpoint / 2, self.now) {
                Ok(Poll::Data(data)) => Ok(data),
                Ok(Poll::Later(time)) => {
                    self.look_again_at(time);
                    return Ok(TransferOutcome::NotYet);
                }
                Err(Stall) => Err(Stall),
            },
            // No device has an OUT endpoint to answer.
            None => return Ok(TransferOutcome::Failed(Code::TransactionError, 0)),
        };
        let blamed = descriptor.first_refusable();
        Ok(match answer {
            Err(Stall) => TransferOutcome::Failed(Code::Stall, blamed),
            Ok(data) if data.len() > descriptor.capacity() => {
                TransferOutcome::Failed(Code::Babble, blamed)
            }
            Ok(data) => {
                descriptor.scatter(&self.dma, &data)?;
                TransferOutcome::Moved(data.len())
            }
        })
    }
}
