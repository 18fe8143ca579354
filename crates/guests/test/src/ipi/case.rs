//! What the host can ask for, and whom each of its pings should reach.

use core::sync::atomic::{AtomicU32, Ordering::SeqCst};

use super::apic::{self, Apic};
use super::{Cpu, PLAYERS};

const EVERYONE: u32 = (1 << PLAYERS) - 1;
/// Neither an APIC's id nor a virtual processor's index.
const NOBODY: u32 = 60;

/// An enumeration that the host spells by name, and the CPUs share as a number.
macro_rules! choice {
    ($name:ident: $($variant:ident),+) => {
        #[derive(Clone, Copy, PartialEq)]
        pub enum $name { $($variant),+ }

        impl $name {
            const ALL: &[Self] = &[$(Self::$variant),+];

            fn number_of(word: Option<&str>) -> u8 {
                let names = [$(stringify!($variant)),+];
                names.iter().position(|&name| Some(name) == word).expect(stringify!($name)) as u8
            }
        }
    };
}

choice!(Route: Icr, HypervIcr, Hypercall);
choice!(Mode: Physical, Flat, Cluster, Lowest, Myself, All, Others, Broadcast, LogicalBroadcast,
    Invalid, Filtered);
choice!(Scene: Halted, Running, Churn);

static CURRENT: AtomicU32 = AtomicU32::new(0);

#[derive(Clone, Copy)]
pub struct Case {
    pub route: Route,
    pub mode: Mode,
    pub scene: Scene,
}

/// One IPI.
pub struct Ping {
    /// For the hypercall, a set of virtual processors.
    pub destination: u64,
    pub flags: u32,
    /// The players that must get it, as bits.
    pub reaches: u32,
}

impl Case {
    /// Makes the case that these words name the current one.
    pub fn choose<'a>(words: &mut impl Iterator<Item = &'a str>) {
        let route = Route::number_of(words.next());
        let mode = Mode::number_of(words.next());
        let scene = Scene::number_of(words.next());
        CURRENT.store(u32::from_ne_bytes([route, mode, scene, 0]), SeqCst);
    }

    /// Lets every CPU halt.
    pub fn rest() {
        CURRENT.store(0, SeqCst);
    }

    pub fn current() -> Self {
        let [route, mode, scene, _] = CURRENT.load(SeqCst).to_ne_bytes().map(usize::from);
        Self {
            route: Route::ALL[route],
            mode: Mode::ALL[mode],
            scene: Scene::ALL[scene],
        }
    }

    /// A player's logical id in xAPIC mode. It has two, and `moved` picks one.
    pub fn logical_id(self, player: usize, moved: bool) -> u32 {
        let moved = usize::from(moved);
        match self.mode {
            Mode::Cluster => ((1 + player / 2 + 2 * moved) << 4 | 1 << (player % 2)) as u32,
            _ => 1 << (player + PLAYERS * moved),
        }
    }

    /// The rounds go through every set of players that the mode can name, the empty one included.
    pub fn ping(self, round: u32, apic: Apic, cpus: &[Cpu], moved: u32) -> Ping {
        let ping = |destination: u32, flags, reaches| Ping {
            destination: destination.into(),
            flags,
            reaches,
        };
        let logical = |set| self.logical_destination(set, apic, cpus, moved);
        let set = round & EVERYONE;
        match self.mode {
            Mode::Physical if self.route == Route::Hypercall => Ping {
                destination: members(set)
                    .fold(u64::from(round >> PLAYERS & 1) << NOBODY, |all, player| {
                        all | 1 << cpus[player].index
                    }),
                flags: 0,
                reaches: set,
            },
            Mode::Physical => match round as usize % (PLAYERS + 1) {
                PLAYERS => ping(NOBODY, 0, 0),
                player => ping(cpus[player].id, 0, 1 << player),
            },
            Mode::Flat | Mode::Cluster => {
                let (destination, reaches) = logical(set);
                ping(destination, apic::LOGICAL, reaches)
            }
            Mode::Lowest => {
                let (destination, reaches) = logical(1 << (round as usize % PLAYERS));
                ping(destination, apic::LOGICAL | apic::LOWEST_PRIORITY, reaches)
            }
            // A shorthand overrides the destination.
            Mode::Myself => ping(cpus[1].id, apic::TO_SELF, 1),
            Mode::All => ping(cpus[1].id, apic::TO_ALL, EVERYONE),
            Mode::Others => ping(cpus[0].id, apic::TO_OTHERS, EVERYONE & !1),
            Mode::Broadcast => ping(apic.broadcast(), 0, EVERYONE),
            Mode::LogicalBroadcast => ping(apic.broadcast(), apic::LOGICAL, EVERYONE),
            Mode::Invalid if self.route == Route::Hypercall => {
                ping(1 << cpus[1].index, apic::RESERVED, 0)
            }
            Mode::Invalid => ping(cpus[1].id, apic::RESERVED, 0),
            Mode::Filtered => ping(cpus[1].id, 0, 0),
        }
    }

    /// Names those of `set` that share a cluster with its first member, and says which they are.
    fn logical_destination(self, set: u32, apic: Apic, cpus: &[Cpu], moved: u32) -> (u32, u32) {
        let id = |player: usize| match apic.x2 {
            true => cpus[player].id >> 4 << 16 | 1 << (cpus[player].id & 15),
            false => self.logical_id(player, moved >> player & 1 != 0),
        };
        let cluster = |player| match (apic.x2, self.mode) {
            (true, _) => id(player) >> 16,
            (false, Mode::Cluster) => id(player) >> 4,
            _ => 0,
        };
        let first = members(set).next().map(cluster);
        let named = members(set).filter(|&player| Some(cluster(player)) == first);
        named.fold((0, 0), |(all, set), player| {
            (all | id(player), set | 1 << player)
        })
    }
}

pub fn members(set: u32) -> impl Iterator<Item = usize> {
    (0..PLAYERS).filter(move |player| set >> player & 1 != 0)
}
