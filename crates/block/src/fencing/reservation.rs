//! Taking, handing over and releasing a LUN's reservation.
//!
//! Only a privileged process can read a LUN's keys. So each step is a command that succeeds only if
//! the keys are as it expects, and a reservation counts as held once `Reserve` has succeeded.

use std::fs;

use uuid::Uuid;

use super::FencingError;
use super::ioctl::Command::{Clear, Preempt, Register, Release, Reregister, Reserve};
use super::ioctl::{Kind, Target};
use super::topology::Lun;

/// A key that is used for one migration, so that the LUN is never without a reservation.
///
/// The source leaves the reservation under this key, and whichever side changes it first has the
/// LUN. A destination that gives up before it has run the guest leaves it under a second key. So a
/// source that finds either knows that the guest has not run elsewhere, and now can't.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ticket {
    Source(u64),
    Destination(u64),
}

impl Ticket {
    /// A number for both sides' tickets.
    pub fn draw() -> u64 {
        random_key()
    }

    fn keys(self) -> [u64; 2] {
        let (Self::Source(number) | Self::Destination(number)) = self;
        // Neither is zero, whatever a peer has sent.
        [number & !3 | 1, number & !3 | 2]
    }

    fn redeems(self) -> Vec<u64> {
        match (self, self.keys()) {
            (Self::Source(_), both) => both.into(),
            (Self::Destination(_), [offered, _]) => vec![offered],
        }
    }

    fn leaves(self) -> u64 {
        match (self, self.keys()) {
            (Self::Source(_), [key, _]) | (Self::Destination(_), [_, key]) => key,
        }
    }
}

#[derive(Debug)]
pub(super) struct Reservation {
    key: u64,
    kind: Kind,
    is_held: bool,
    /// A renewal has failed, and dm-multipath then unregisters every path.
    has_lapsed: bool,
    pub ticket: Option<Ticket>,
}

impl Reservation {
    pub fn new(lun: &Lun) -> Self {
        Self::with_key(host_key(lun), lun.kind)
    }

    pub fn with_key(key: u64, kind: Kind) -> Self {
        Self {
            key,
            kind,
            is_held: false,
            has_lapsed: false,
            ticket: None,
        }
    }

    /// Whether another user on this host has reserved the LUN already.
    pub fn join(&mut self, lun: &impl Target) -> bool {
        self.is_held = self.reserve(lun, self.key).unwrap_or(false);
        self.is_held
    }

    pub fn take(&mut self, lun: &impl Target, takes_over: bool) -> Result<(), FencingError> {
        // Only on the way, as preempting one's own key would unregister this host.
        let passing = random_key();
        let (taken, refusal) = match self.ticket {
            Some(ticket) => (self.redeem(lun, ticket, passing), FencingError::Taken),
            None => (self.claim(lun, passing, takes_over), FencingError::Reserved),
        };
        self.is_held = matches!(taken, Ok(true));
        if self.is_held {
            return Ok(());
        }
        // A host that stayed registered could write to another's LUN.
        for old in [passing, self.key] {
            _ = lun.send(Register { old, new: 0 });
        }
        Err(taken.err().unwrap_or(refusal))
    }

    fn claim(
        &self,
        lun: &impl Target,
        passing: u64,
        takes_over: bool,
    ) -> Result<bool, FencingError> {
        // This also resumes a reservation that a killed process has left.
        if lun.send(Reregister { key: self.key })? && self.reserve(lun, self.key)? {
            return Ok(true);
        }
        // After a reboot, this host may look like another to the LUN, but its key is the same.
        if self.seize(lun, passing, self.key)? {
            return Ok(true);
        }
        if !takes_over {
            return Ok(false);
        }
        if let Some(holder) = lun.holder()
            && self.seize(lun, passing, holder)?
        {
            return Ok(true);
        }
        // Without the holder's key, all must go. It can write until ours is made, and never after.
        Ok(lun.send(Reregister { key: passing })?
            && lun.send(Clear { key: passing })?
            && lun.send(Reregister { key: self.key })?
            && self.reserve(lun, self.key)?)
    }

    fn redeem(
        &self,
        lun: &impl Target,
        ticket: Ticket,
        passing: u64,
    ) -> Result<bool, FencingError> {
        // The key is this host's own if the other side is on it too, or has taken nothing.
        for old in ticket.redeems() {
            if lun.send(Register { old, new: self.key })? {
                return self.reserve(lun, self.key);
            }
        }
        for victim in ticket.redeems() {
            if self.seize(lun, passing, victim)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Takes the reservation, if it is held under the key `victim`.
    fn seize(&self, lun: &impl Target, key: u64, victim: u64) -> Result<bool, FencingError> {
        let (kind, new) = (self.kind, self.key);
        Ok(lun.send(Reregister { key })?
            && lun.send(Preempt { key, victim, kind })?
            && self.reserve(lun, key)?
            && lun.send(Register { old: key, new })?)
    }

    fn reserve(&self, lun: &impl Target, key: u64) -> Result<bool, FencingError> {
        let kind = self.kind;
        lun.send(Reserve { key, kind })
    }

    /// Leaves the reservation under the ticket, or else releases it. After a failure it is still
    /// held, unless another host has it.
    pub fn give(&mut self, lun: &impl Target) -> Result<(), FencingError> {
        match self.leave(lun) {
            Err(error @ FencingError::Failed(_)) => {
                // dm-multipath has unregistered the paths on which it had succeeded.
                _ = self.renew(lun);
                Err(error)
            }
            Ok(false) => Err(FencingError::Fenced),
            other => other.map(drop),
        }
    }

    /// Gives false, and changes nothing, if another host has taken the reservation.
    pub fn leave(&mut self, lun: &impl Target) -> Result<bool, FencingError> {
        if !self.is_held {
            return Ok(true);
        }
        let (key, kind) = (self.key, self.kind);
        let has_left = match self.ticket.map(Ticket::leaves) {
            Some(new) => lun.send(Register { old: key, new })?,
            None => {
                // A path that came late isn't registered, and fails this for all.
                let released = lun.send(Release { key, kind });
                lun.send(Register { old: key, new: 0 })? || released?
            }
        };
        self.is_held = !has_left;
        Ok(has_left)
    }

    /// Fails if this host has been preempted, even if the LUN has been released since.
    /// One that has lapsed is made again.
    pub fn check(&mut self, lun: &impl Target) -> Result<(), FencingError> {
        if self.has_lapsed {
            self.renew(lun)?;
        }
        let (old, new) = (self.key, self.key);
        // LIO fails a stranger's `Reserve` on a free LUN, where SPC has a conflict.
        let is_stranger = || matches!(lun.send(Register { old, new }), Ok(false));
        match self.is_held.then(|| self.reserve(lun, self.key)) {
            None | Some(Ok(true)) => Ok(()),
            Some(Err(error)) if !is_stranger() => Err(error),
            Some(_) => Err(FencingError::Fenced),
        }
    }

    /// Registers every path. No write may be in flight.
    pub fn renew(&mut self, lun: &impl Target) -> Result<(), FencingError> {
        if self.is_held && self.kind == Kind::Registrants {
            let key = self.key;
            let renewed = lun
                .send(Reregister { key })
                .and_then(|_| self.reserve(lun, key));
            self.has_lapsed = renewed.is_err();
            if !renewed.map_err(|cause| FencingError::Lapsed(cause.into()))? {
                _ = lun.send(Register { old: key, new: 0 });
                return Err(FencingError::Fenced);
            }
        }
        Ok(())
    }

    /// Whether no host has reserved the LUN. It also shows that this host could.
    pub fn is_vacant(&self, lun: &impl Target) -> Result<bool, FencingError> {
        let (key, kind) = (random_key(), self.kind);
        if !lun.send(Register { old: 0, new: key })? {
            return Ok(false);
        }
        let is_vacant = self.reserve(lun, key);
        if matches!(is_vacant, Ok(true)) {
            _ = lun.send(Release { key, kind });
        }
        lun.send(Register { old: key, new: 0 })?;
        is_vacant
    }
}

fn random_key() -> u64 {
    Uuid::new_v4().as_u64_pair().1
}

/// The same after a reboot, if the host's names on the fabric are known. A machine id alone won't
/// do, as cloned hosts share one.
fn host_key(lun: &Lun) -> u64 {
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    let name = match &lun.nexuses {
        Some(nexuses) => format!("{}{nexuses}", read("/etc/machine-id")),
        None => match read("/proc/sys/kernel/random/boot_id") {
            unknown if unknown.is_empty() => return random_key(),
            boot => boot,
        },
    };
    let hash = Uuid::new_v5(&Uuid::NAMESPACE_OID, name.as_bytes());
    hash.as_u64_pair().1
}
