//! How each request changes the reservations (SPC-4, 5.13.3 and 5.13.7 to 5.13.11).

use super::decode::{Request, Step};
use super::{
    Change, Initiator, Kind, MAX_REGISTRATIONS, News, Registration, Reservation, Reservations,
};
use crate::{Refusal, Sense};

type Checked<T = ()> = Result<T, Refusal>;

impl Reservations {
    /// Gives the new reservations, and the initiators whose writes must have ended before the
    /// change is answered.
    pub fn changed(&self, by: Initiator, change: Change) -> Checked<(Self, Vec<Initiator>)> {
        let (mut next, mut aborted) = (self.clone(), Vec::new());
        match change.0 {
            Request::ResetUnit => {
                if let Some(holder) = next.legacy_holder.take().filter(|&holder| holder != by) {
                    next.tell(holder, News::Reset);
                }
            }
            // An initiator that the persistent reservation includes has what it asks for.
            Request::LegacyReserve | Request::LegacyRelease if self.includes(by) => {}
            Request::LegacyReserve | Request::LegacyRelease if !self.registrations.is_empty() => {
                return Err(Refusal::Conflict);
            }
            Request::LegacyRelease => _ = next.legacy_holder.take_if(|holder| *holder == by),
            Request::LegacyReserve if self.legacy_holder.is_none_or(|holder| holder == by) => {
                next.legacy_holder = Some(by);
            }
            Request::Register {
                key,
                new_key,
                persist,
            } if self.legacy_holder.is_none()
                && key.is_none_or(|key| key == self.key_of(by).unwrap_or(0)) =>
            {
                next.register(by, new_key, persist)?;
            }
            Request::Registered { key, step } if self.key_of(by) == Some(key) => {
                aborted = next.take_step(by, step)?;
            }
            _ => return Err(Refusal::Conflict),
        }
        Ok((next, aborted))
    }

    fn take_step(&mut self, by: Initiator, step: Step) -> Checked<Vec<Initiator>> {
        let mut aborted = Vec::new();
        match step {
            Step::Reserve(kind) => return self.reserve(by, kind).map(|()| aborted),
            Step::Release(kind) => return self.release(by, kind).map(|()| aborted),
            Step::Clear => {
                self.tell_other_registrants(by, News::Cleared);
                self.registrations.clear();
                self.reservation = None;
            }
            Step::Preempt {
                victim,
                kind,
                abort,
            } => {
                let preempted = self.preempt(by, victim, kind)?;
                if abort {
                    aborted = preempted;
                }
            }
            Step::Move {
                heir,
                heir_key,
                unregister,
                persist,
            } => {
                self.hand_over(by, heir, heir_key)?;
                if unregister {
                    self.unregister(by);
                }
                self.persists = persist;
            }
        }
        self.generation = self.generation.wrapping_add(1);
        Ok(aborted)
    }

    fn register(&mut self, by: Initiator, key: u64, persist: bool) -> Checked {
        self.generation = self.generation.wrapping_add(1);
        match (self.key_of(by), key) {
            (None, 0) => return Ok(()),
            (Some(_), 0) => self.unregister(by),
            _ => self.set_key(by, key)?,
        }
        self.persists = persist;
        Ok(())
    }

    fn set_key(&mut self, initiator: Initiator, key: u64) -> Checked {
        let is_full = self.registrations.len() >= MAX_REGISTRATIONS;
        let mut registrations = self.registrations.iter_mut();
        match registrations.find(|it| it.initiator == initiator) {
            Some(registration) => registration.key = key,
            None if is_full => return Err(Sense::NO_ROOM_TO_REGISTER.into()),
            None => self.registrations.push(Registration { initiator, key }),
        }
        Ok(())
    }

    /// A reservation ends with the registration of its last holder.
    fn unregister(&mut self, initiator: Initiator) {
        let held = self.held_by(initiator);
        self.registrations.retain(|it| it.initiator != initiator);
        if held.is_some_and(|it| !it.kind.is_held_by_all() || self.registrations.is_empty()) {
            self.end_reservation(initiator);
        }
    }

    fn reserve(&mut self, by: Initiator, kind: Kind) -> Checked {
        if self.reservation.is_none() {
            self.reservation = Some(Reservation { holder: by, kind });
        }
        match self.held_by(by) {
            Some(held) if held.kind == kind => Ok(()),
            _ => Err(Refusal::Conflict),
        }
    }

    fn release(&mut self, by: Initiator, kind: Option<Kind>) -> Checked {
        match self.held_by(by) {
            Some(held) if Some(held.kind) == kind => self.end_reservation(by),
            Some(_) => return Err(Sense::INVALID_RELEASE.into()),
            None => {}
        }
        Ok(())
    }

    fn end_reservation(&mut self, by: Initiator) {
        let ended = self.reservation.take();
        if ended.is_some_and(|it| it.kind.admits_registrants()) {
            self.tell_other_registrants(by, News::Released);
        }
    }

    /// Returns the others who lost their registration.
    fn preempt(&mut self, by: Initiator, key: u64, kind: Option<Kind>) -> Checked<Vec<Initiator>> {
        // A reservation that all registrants hold goes by the key 0.
        let taken = self
            .reservation
            .filter(|it| match it.kind.is_held_by_all() {
                true => key == 0,
                false => self.key_of(it.holder) == Some(key),
            });
        if taken.is_none() && key == 0 {
            return Err(Sense::INVALID_FIELD_IN_PARAMETERS.into());
        }
        let mut victims: Vec<_> = (self.registrations.iter())
            .filter(|it| key == 0 || it.key == key)
            .map(|it| it.initiator)
            .collect();
        if victims.is_empty() {
            return Err(Refusal::Conflict);
        }
        let names_itself = victims.contains(&by);
        victims.retain(|&victim| victim != by);
        for &victim in &victims {
            self.registrations.retain(|it| it.initiator != victim);
            self.tell(victim, News::Preempted);
        }
        if let Some(taken) = taken {
            let kind = kind.ok_or(Sense::invalid_field_at(2))?;
            self.reservation = Some(Reservation { holder: by, kind });
            if kind != taken.kind {
                self.tell_other_registrants(by, News::Released);
            }
        } else if names_itself {
            self.unregister(by);
        }
        Ok(victims)
    }

    fn hand_over(&mut self, by: Initiator, heir: Initiator, key: u64) -> Checked {
        let held = self.held_by(by).filter(|it| !it.kind.is_held_by_all());
        let Reservation { kind, .. } = held.ok_or(Refusal::Conflict)?;
        if heir == by {
            return Err(Sense::INVALID_FIELD_IN_PARAMETERS.into());
        }
        if self.key_of(heir).is_none() {
            self.set_key(heir, key)?;
        }
        self.reservation = Some(Reservation { holder: heir, kind });
        Ok(())
    }

    fn tell_other_registrants(&mut self, by: Initiator, news: News) {
        for Registration { initiator, .. } in self.registrations.clone() {
            if initiator != by {
                self.tell(initiator, news);
            }
        }
    }
}
