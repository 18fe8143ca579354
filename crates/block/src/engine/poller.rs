//! Waiting for doorbells without io_uring.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::Errno;

use super::Wake;

const EVENTS_PER_TURN: usize = 64;

pub(super) struct Poller(OwnedFd);

impl Poller {
    pub fn new() -> io::Result<Self> {
        Ok(Self(epoll::create(CreateFlags::CLOEXEC)?))
    }

    pub fn watch(&self, eventfd: &OwnedFd, index: usize) -> io::Result<()> {
        // Every write to an eventfd is an edge, whatever its count.
        let flags = EventFlags::IN | EventFlags::ET;
        Ok(epoll::add(
            &self.0,
            eventfd,
            EventData::new_u64(index as u64),
            flags,
        )?)
    }

    pub fn turn(&self, timeout: Option<Duration>, wakes: &mut Vec<Wake>) -> io::Result<()> {
        let mut buffer = [MaybeUninit::<epoll::Event>::uninit(); EVENTS_PER_TURN];
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        match epoll::wait(&self.0, &mut buffer, timeout.as_ref()) {
            Ok((ready, _)) => {
                wakes.extend(
                    ready
                        .iter()
                        .map(|event| Wake::Doorbell({ event.data }.u64() as usize)),
                );
                Ok(())
            }
            Err(Errno::INTR) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }
}
