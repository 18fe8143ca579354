//! Waiting for doorbells, in a server that has nothing else to wait for.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::event::epoll;
use rustix::io::retry_on_intr;

use super::Doorbells;

pub(super) struct Sleeper(OwnedFd);

impl Sleeper {
    pub fn new(doorbells: &Doorbells<'_>, own: Option<BorrowedFd<'_>>) -> io::Result<Self> {
        let poller = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let edge = epoll::EventFlags::IN | epoll::EventFlags::ET;
        for doorbell in doorbells.kicks.iter().chain([&doorbells.stop]).chain(&own) {
            epoll::add(&poller, doorbell, epoll::EventData::new_u64(0), edge)?;
        }
        Ok(Self(poller))
    }

    /// Returns once any has rung since the last call.
    pub fn sleep(&self) -> io::Result<()> {
        let mut events = [MaybeUninit::uninit(); 8];
        Ok(retry_on_intr(|| {
            epoll::wait(&self.0, &mut events, None).map(drop)
        })?)
    }
}
