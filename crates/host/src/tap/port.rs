//! What a bridge knows of a tap: its VLANs, and what it may reach.

use std::collections::BTreeSet;
use std::fmt;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

pub const VLAN_IDS: RangeInclusive<u16> = 1..=4094;
/// Where a Linux bridge puts a new port.
const DEFAULT_VLAN: u16 = 1;
/// The flag that both kinds of bridge have.
pub(super) const ISOLATED: &str = "isolated";

/// Snapshots hold it, so a new field needs a default.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Port {
    /// Nothing without a bridge that knows of VLANs.
    pub vlans: Option<Vlans>,
    /// Those that are on, by their names in bridge(8).
    pub flags: BTreeSet<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Vlans {
    /// One VLAN, untagged. Either kind of bridge can give it.
    Access(u16),
    Linux(Vec<Run>),
    OpenVswitch(Columns),
    /// The port is Open vSwitch's, whose database is closed to this user.
    Hidden,
}

/// Consecutive VLANs of a Linux bridge's port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Run {
    pub first: u16,
    pub last: u16,
    pub is_pvid: bool,
    pub is_untagged: bool,
}

/// From the `Port` table of ovs-vswitchd.conf.db(5).
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Columns {
    pub tag: Option<u16>,
    pub trunks: Vec<u16>,
    pub cvlans: Vec<u16>,
    pub vlan_mode: Option<String>,
}

/// What a tap's port is to be like.
#[derive(Clone, Debug, Default)]
pub struct PortWish {
    /// The card's setting.
    pub vlan: Option<u16>,
    /// The port that the guest comes from. Its VLANs count before `vlan`.
    pub earlier: Port,
    pub conflict: Conflict,
}

/// What to do about a port that exists, and that its owner has put on other VLANs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Conflict {
    #[default]
    Replace,
    Keep,
    Refuse,
}

impl Port {
    pub(super) fn hidden() -> Self {
        Self {
            vlans: Some(Vlans::Hidden),
            ..Self::default()
        }
    }
}

impl Run {
    pub(super) fn access(id: u16) -> Self {
        Self {
            first: id,
            last: id,
            is_pvid: true,
            is_untagged: true,
        }
    }
}

impl Vlans {
    /// Whether a port is like this before anyone has chosen.
    pub fn is_default(&self) -> bool {
        [
            Self::Access(DEFAULT_VLAN),
            Self::OpenVswitch(Columns::default()),
        ]
        .contains(self)
    }

    /// Whether untagged frames go to and come from this VLAN alone.
    fn is_native(&self, id: u16) -> bool {
        match self {
            Self::Access(own) => *own == id,
            Self::Linux(runs) => {
                let native = runs.iter().filter(|run| run.is_pvid || run.is_untagged);
                native.eq([&Run::access(id)])
            }
            Self::OpenVswitch(columns) => {
                columns.tag == Some(id) && columns.vlan_mode.as_deref() == Some("native-untagged")
            }
            Self::Hidden => false,
        }
    }
}

impl PortWish {
    pub(super) fn is_empty(&self) -> bool {
        self.vlan.is_none() && self.earlier == Port::default()
    }

    /// What must change of the port `now`, or of a new one. An error describes the VLANs that
    /// are wanted, and those in their way.
    pub(super) fn change(&self, now: Option<&Port>) -> Result<Port, (String, String)> {
        let has = now.and_then(|port| port.vlans.as_ref());
        let vlans = match (&self.earlier.vlans, self.vlan) {
            // Whoever has made the port has also chosen its VLANs.
            (Some(Vlans::Hidden), _) if now.is_some() => None,
            (Some(_), None) if has == Some(&Vlans::Hidden) => None,
            (Some(Vlans::Hidden) | None, Some(id)) => {
                (!has.is_some_and(|has| has.is_native(id))).then_some(Vlans::Access(id))
            }
            (earlier, _) => earlier.clone().filter(|earlier| has != Some(earlier)),
        };
        let vlans = match (vlans, has.filter(|has| !has.is_default()), self.conflict) {
            (Some(_), Some(_), Conflict::Keep) => None,
            (Some(wanted), Some(has), Conflict::Refuse) => {
                return Err((wanted.to_string(), has.to_string()));
            }
            (vlans, ..) => vlans,
        };
        let lacks = |flag: &&String| !now.is_some_and(|port| port.flags.contains(*flag));
        let flags = self.earlier.flags.iter().filter(lacks).cloned().collect();
        Ok(Port { vlans, flags })
    }
}

/// As in "a port with ...".
impl fmt::Display for Port {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let flags = self
            .flags
            .iter()
            .map(|flag| format!("the flag `{:.20}`", flag.escape_debug().to_string()));
        let parts = self.vlans.iter().map(ToString::to_string).chain(flags);
        out.write_str(&Vec::from_iter(parts.take(SHOWN)).join(" and "))
    }
}

/// A trunk may have thousands.
const SHOWN: usize = 8;

impl fmt::Display for Vlans {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut parts: Vec<_> = match self {
            Self::Access(id) => return write!(out, "VLAN {id}"),
            Self::Hidden => return out.write_str("VLANs that Open vSwitch hid from its user"),
            Self::Linux(runs) => runs.iter().map(ToString::to_string).collect(),
            Self::OpenVswitch(Columns { tag, trunks, .. }) => {
                let trunks = trunks.iter().map(|id| format!("{id} tagged"));
                tag.iter().map(u16::to_string).chain(trunks).collect()
            }
        };
        if parts.len() > SHOWN {
            parts.splice(SHOWN.., ["...".into()]);
        }
        match parts.is_empty() {
            true => out.write_str("no VLAN of its own"),
            false => write!(out, "the VLANs {}", parts.join(", ")),
        }
    }
}

impl fmt::Display for Run {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}", self.first)?;
        if self.last != self.first {
            write!(out, "-{}", self.last)?;
        }
        out.write_str(if self.is_untagged { "" } else { " tagged" })
    }
}
