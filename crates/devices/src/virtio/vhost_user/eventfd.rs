//! Eventfds that a backend holds too. It can make them block, and fill or empty them at any time.

#![expect(unsafe_code, reason = "the vhost crate takes its own type of eventfd")]

use std::io::{self, IoSliceMut};
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{ReadWriteFlags, preadv2};
use vmm_sys_util::eventfd::EventFd;

const CURRENT_OFFSET: u64 = u64::MAX;

pub(super) struct SharedEventFd(OwnedFd);

impl SharedEventFd {
    pub fn of(eventfd: impl AsFd) -> io::Result<Self> {
        eventfd.as_fd().try_clone_to_owned().map(Self)
    }

    pub fn to_send(&self) -> io::Result<EventFd> {
        let copy = self.0.try_clone()?.into_raw_fd();
        // SAFETY: The descriptor is an open eventfd that nothing else owns.
        Ok(unsafe { EventFd::from_raw_fd(copy) })
    }

    /// Whether it was signalled since the last call.
    pub fn take(&self) -> bool {
        let mut count = [0; 8];
        let buffers = &mut [IoSliceMut::new(&mut count)];
        preadv2(&self.0, buffers, CURRENT_OFFSET, ReadWriteFlags::NOWAIT).is_ok()
    }

    pub fn signal(&self) {
        let watched = &mut [PollFd::new(&self.0, PollFlags::OUT)];
        if poll(watched, Some(&Timespec::default())).is_ok()
            && watched[0].revents().contains(PollFlags::OUT)
        {
            _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
        }
    }
}

impl AsFd for SharedEventFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
