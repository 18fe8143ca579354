//! Who may use a shared disk: persistent reservations (SPC-4, 5.13), and SPC-2's RESERVE and RELEASE.
//!
//! An initiator registers a key, and a registered one can reserve the disk for itself or for all
//! that are registered. Any of them can take another's key away, and with it the reservation. That
//! is how a cluster shuts out a node that it has given up on.
//!
//! [`Reservations`] is a plain value. Whoever shares it between initiators applies each [`Change`]
//! under a lock of its own.

mod access;
mod change;
mod decode;
mod report;

use serde::{Deserialize, Serialize};

use crate::Sense;
pub use decode::Change;
pub use report::Query;

/// The most initiators that can be registered.
const MAX_REGISTRATIONS: usize = 64;
/// The oldest notices make room, as their initiators may be gone for good.
const MAX_NOTICES: usize = 2 * MAX_REGISTRATIONS;

/// A TransportID (SPC-4, 7.6.4.7): the protocol, and at this offset the address.
const TRANSPORT_ID_LENGTH: usize = 24;
const TRANSPORT_ID_ADDRESS: std::ops::Range<usize> = 4..12;
const PROTOCOL_SAS: u8 = 6;
/// The relative number of the disk's only port.
const TARGET_PORT: u64 = 1;

/// Who sends a command, by SAS address, which is the bus that Windows takes virtio-scsi for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Initiator(pub u64);

impl Initiator {
    /// The initiator with this lasting name.
    pub fn named(name: &str) -> Self {
        Self(crate::inquiry::naa_name(name))
    }
}

/// All that the initiators of one disk share. The default has nobody registered.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reservations {
    /// Counts the changes to the registrations.
    generation: u32,
    registrations: Vec<Registration>,
    reservation: Option<Reservation>,
    /// Whether the last registration had APTPL, so that all of them outlast a loss of power.
    persists: bool,
    /// Who holds the disk by SPC-2's RESERVE.
    legacy_holder: Option<Initiator>,
    /// Unit attentions, oldest first.
    notices: Vec<Notice>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Registration {
    initiator: Initiator,
    key: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Reservation {
    /// Means nothing if every registrant holds it.
    holder: Initiator,
    kind: Kind,
}

/// A reservation's type, with its code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Kind {
    WriteExclusive = 1,
    ExclusiveAccess = 3,
    WriteExclusiveRegistrantsOnly = 5,
    ExclusiveAccessRegistrantsOnly = 6,
    WriteExclusiveAllRegistrants = 7,
    ExclusiveAccessAllRegistrants = 8,
}

impl Kind {
    const ALL: [Self; 6] = [
        Self::WriteExclusive,
        Self::ExclusiveAccess,
        Self::WriteExclusiveRegistrantsOnly,
        Self::ExclusiveAccessRegistrantsOnly,
        Self::WriteExclusiveAllRegistrants,
        Self::ExclusiveAccessAllRegistrants,
    ];

    fn lets_anyone_read(self) -> bool {
        matches!(
            self,
            Self::WriteExclusive
                | Self::WriteExclusiveRegistrantsOnly
                | Self::WriteExclusiveAllRegistrants
        )
    }

    fn admits_registrants(self) -> bool {
        !matches!(self, Self::WriteExclusive | Self::ExclusiveAccess)
    }

    fn is_held_by_all(self) -> bool {
        matches!(
            self,
            Self::WriteExclusiveAllRegistrants | Self::ExclusiveAccessAllRegistrants
        )
    }
}

/// Each initiator remembers the last number that it has heard, so hearing changes nothing here.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Notice {
    number: u64,
    initiator: Initiator,
    news: News,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum News {
    Cleared,
    Released,
    Preempted,
    Reset,
}

impl Reservations {
    /// Whether a reset of the unit would change these.
    pub fn have_legacy_holder(&self) -> bool {
        self.legacy_holder.is_some()
    }

    /// What is left after a loss of power.
    pub fn after_power_loss(self) -> Self {
        match self.persists {
            true => Self {
                generation: 0,
                legacy_holder: None,
                notices: Vec::new(),
                ..self
            },
            false => Self::default(),
        }
    }

    pub(crate) fn last_notice(&self) -> u64 {
        self.notices.last().map_or(0, |notice| notice.number)
    }

    /// The unit attentions for `initiator` that came after notice number `heard`.
    pub(crate) fn news(&self, initiator: Initiator, heard: u64) -> impl Iterator<Item = Sense> {
        self.notices
            .iter()
            .filter(move |notice| notice.initiator == initiator && notice.number > heard)
            .map(|notice| match notice.news {
                News::Cleared => Sense::RESERVATIONS_PREEMPTED,
                News::Released => Sense::RESERVATIONS_RELEASED,
                News::Preempted => Sense::REGISTRATIONS_PREEMPTED,
                News::Reset => Sense::UNIT_WAS_RESET,
            })
    }

    fn tell(&mut self, initiator: Initiator, news: News) {
        let number = self.last_notice().saturating_add(1);
        self.notices
            .retain(|notice| (notice.initiator, notice.news) != (initiator, news));
        if self.notices.len() >= MAX_NOTICES {
            self.notices.remove(0);
        }
        self.notices.push(Notice {
            number,
            initiator,
            news,
        });
    }

    fn key_of(&self, initiator: Initiator) -> Option<u64> {
        let mut registrations = self.registrations.iter();
        let found = registrations.find(|it| it.initiator == initiator);
        found.map(|registration| registration.key)
    }

    /// The reservation, if `initiator` holds it.
    fn held_by(&self, initiator: Initiator) -> Option<Reservation> {
        self.reservation
            .filter(|it| match it.kind.is_held_by_all() {
                true => self.key_of(initiator).is_some(),
                false => it.holder == initiator,
            })
    }

    /// Whether there is a persistent reservation, and it leaves `initiator` free to write.
    fn includes(&self, initiator: Initiator) -> bool {
        self.reservation
            .is_some_and(|it| match it.kind.admits_registrants() {
                true => self.key_of(initiator).is_some(),
                false => it.holder == initiator,
            })
    }
}
