//! The host's end of the port.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::{Condvar, Mutex, MutexGuard};
use serde::{Deserialize, Serialize};

use crate::bus::Doorbell;
use crate::state::{Saved, StateError, require};

/// For what the guest has not read.
const MAX_UNREAD: usize = 16 << 10;
/// For a line from the guest.
pub(super) const MAX_LINE: usize = 1 << 20;

/// Lines to and from the program that has the port open.
pub struct Channel {
    port: Mutex<Port>,
    changed: Condvar,
    pub(super) doorbell: Doorbell,
}

#[derive(Default)]
pub(super) struct Port {
    pub state: State,
    /// What the guest sends while no one listens is dropped.
    inbox: Option<Inbox>,
    /// Counts the times that the port was closed.
    closings: u64,
}

#[derive(Default)]
struct Inbox {
    bytes: VecDeque<u8>,
    overflowed: bool,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct State {
    /// The control messages that wait for a buffer. They go in this order.
    pub owes_port: bool,
    pub owes_name: bool,
    pub owes_opening: bool,
    is_open: bool,
    pub unread: VecDeque<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ChannelError {
    /// No program has the port open, or it is not the same one.
    Closed,
    /// The guest has stopped reading.
    Full,
    TooLong,
    TimedOut,
}

impl Port {
    pub fn set_open(&mut self, is_open: bool) {
        self.state.is_open = is_open;
        if !is_open {
            // The next program must not obey what was meant for this one.
            self.state.unread.clear();
            self.closings += 1;
        }
    }

    pub fn receive(&mut self, bytes: &[u8]) {
        if let Some(inbox) = &mut self.inbox {
            inbox.overflowed |= inbox.bytes.len() + bytes.len() > MAX_LINE;
            if !inbox.overflowed {
                inbox.bytes.extend(bytes);
            }
        }
    }
}

impl Channel {
    pub fn new() -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            port: Mutex::default(),
            changed: Condvar::new(),
            doorbell: Doorbell::new()?,
        }))
    }

    pub fn is_open(&self) -> bool {
        self.port.lock().state.is_open
    }

    /// Starts to listen. The caller keeps two connections from overlapping.
    pub fn connect(&self) -> Result<Connection<'_>, ChannelError> {
        let mut port = self.port.lock();
        if !port.state.is_open {
            return Err(ChannelError::Closed);
        }
        port.inbox = Some(Inbox::default());
        Ok(Connection {
            channel: self,
            closings: port.closings,
        })
    }

    pub(super) fn change<T>(&self, edit: impl FnOnce(&mut Port) -> T) -> T {
        let result = edit(&mut self.port.lock());
        self.changed.notify_all();
        result
    }

    pub(super) fn reset(&self) {
        self.change(|port| {
            port.set_open(false);
            port.state = State::default();
        });
    }

    pub(super) fn save(&self) -> Result<Saved, StateError> {
        Saved::of(&self.port.lock().state)
    }

    pub(super) fn restore(&self, saved: &Saved) -> Result<(), StateError> {
        let state: State = saved.read()?;
        require(state.unread.len() <= MAX_UNREAD, "message to the agent")?;
        self.change(|port| port.state = state);
        Ok(())
    }
}

/// What was sent still reaches the guest after this is dropped.
pub struct Connection<'a> {
    channel: &'a Channel,
    closings: u64,
}

impl Connection<'_> {
    /// It never waits.
    pub fn send(&self, bytes: &[u8]) -> Result<(), ChannelError> {
        let mut port = self.channel.port.lock();
        self.check(&port)?;
        if port.state.unread.len() + bytes.len() > MAX_UNREAD {
            return Err(ChannelError::Full);
        }
        port.state.unread.extend(bytes);
        self.channel.doorbell.ring();
        Ok(())
    }

    pub fn read_line(&self, deadline: Instant) -> Result<Vec<u8>, ChannelError> {
        let (mut port, mut searched) = (self.channel.port.lock(), 0);
        // However many lines a guest sends, the deadline holds.
        while Instant::now() < deadline {
            let inbox = port.inbox.as_mut().ok_or(ChannelError::Closed)?;
            let end = inbox
                .bytes
                .range(searched..)
                .position(|&byte| byte == b'\n');
            match end {
                Some(end) => return Ok(inbox.bytes.drain(..=searched + end).collect()),
                None if inbox.overflowed => return Err(ChannelError::TooLong),
                None => searched = inbox.bytes.len(),
            }
            self.check(&port)?;
            self.channel.changed.wait_until(&mut port, deadline);
        }
        Err(ChannelError::TimedOut)
    }

    fn check(&self, port: &MutexGuard<'_, Port>) -> Result<(), ChannelError> {
        (port.closings == self.closings)
            .then_some(())
            .ok_or(ChannelError::Closed)
    }
}

impl Drop for Connection<'_> {
    fn drop(&mut self) {
        self.channel.port.lock().inbox = None;
    }
}
