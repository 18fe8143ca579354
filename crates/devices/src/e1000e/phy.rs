//! The PHY, which a driver reaches through `MDIC` (section 10.2.11). Its partner is a gigabit switch.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Drivers start a negotiation before they unmask the interrupt that says it is over.
const NEGOTIATION: Duration = Duration::from_millis(500);

/// Fields of `MDIC`.
const DATA: u32 = 0xFFFF;
const REGISTER_SHIFT: u32 = 16;
const ADDRESS_SHIFT: u32 = 21;
const OWN_ADDRESS: u32 = 1;
const WRITE: u32 = 1 << 26;
const READ: u32 = 1 << 27;
const READY: u32 = 1 << 28;
pub const INTERRUPT: u32 = 1 << 29;
const ERROR: u32 = 1 << 30;

const CONTROL: u16 = 0;
const STATUS: u16 = 1;
const PARTNER: u16 = 5;
const COPPER_STATUS: u16 = 17;
const PAGE: u16 = 22;
const OEM_BITS: u16 = 25;
/// These and [`PAGE`] are the same on every page.
const STANDARD: u16 = 16;

const RESTART: u16 = 1 << 9;
const NEGOTIATES: u16 = 1 << 12;
const LOOPBACK: u16 = 1 << 14;
const OEM_RESTART: u16 = 1 << 10;
const HAS_LINK: u16 = 1 << 2;
const HAS_NEGOTIATED: u16 = 1 << 5;
const ACKNOWLEDGED: u16 = 1 << 14;
const COPPER_LINK: u16 = 1 << 3 | 1 << 10;

const ALL: u16 = u16::MAX;

/// Each register's page, number, power-on value and writable bits.
#[rustfmt::skip]
const TABLE: [(u16, u16, u16, u16); 34] = [
    // A reset and a restart clear themselves.
    (0, CONTROL, 0x1140, 0x7DC0),
    (0, STATUS, 0x7949, 0),
    // The id.
    (0, 2, 0x0141, 0), (0, 3, 0x0CB1, 0),
    // What each side advertises, and next pages.
    (0, 4, 0x0DE1, ALL), (0, PARTNER, 0x07E0, 0), (0, 6, 0x0005, 0), (0, 7, 0x2001, ALL), (0, 8, 0, 0),
    // 1000BASE-T.
    (0, 9, 0x0F00, ALL), (0, 10, 0x3C00, 0), (0, 15, 0x3000, 0),
    // The copper side.
    (0, 16, 0x3360, ALL), (0, COPPER_STATUS, 0xA800, 0), (0, 18, 0, ALL), (0, 19, 0, 0),
    (0, 20, 0, ALL), (0, 21, 0, 0), (0, 26, 0, ALL), (0, 29, 0, ALL), (0, 30, 0, ALL),
    (0, PAGE, 0, 0x7F),
    (0, OEM_BITS, 0, !OEM_RESTART),
    // The MAC's side.
    (2, 16, 0x0088, ALL), (2, 18, 0, ALL), (2, 19, 0, 0), (2, 21, 0x1046, ALL),
    // The LEDs.
    (3, 16, 0, ALL), (3, 17, 0, ALL), (3, 18, 0x4005, ALL), (3, 19, 0, ALL),
    // The pairs' skew and swap, and the count of bad frames.
    (5, 20, 0, 0), (5, 21, 0, 0), (6, 17, 0, 0),
];

#[derive(Clone, Serialize, Deserialize)]
pub struct Phy {
    /// In the order of [`TABLE`].
    values: Vec<u16>,
    /// When the negotiation that is under way ends.
    pub negotiation: Option<Duration>,
}

impl Phy {
    pub fn new() -> Self {
        Self {
            values: TABLE.iter().map(|&(_, _, value, _)| value).collect(),
            negotiation: None,
        }
    }

    pub fn reset(&mut self) {
        for (value, (_, _, initial, _)) in self.values.iter_mut().zip(TABLE) {
            *value = initial;
        }
        self.negotiation = None;
    }

    pub fn is_valid(&self, now: Duration) -> bool {
        let is_in_time = |end: Duration| end <= now.saturating_add(NEGOTIATION);
        self.values.len() == TABLE.len() && self.negotiation.is_none_or(is_in_time)
    }

    pub fn loops_back(&self) -> bool {
        self.values[0] & LOOPBACK != 0
    }

    pub fn negotiates(&self) -> bool {
        self.values[0] & NEGOTIATES != 0
    }

    /// Takes a write to `MDIC`, and gives what that then holds.
    pub fn access(&mut self, request: u32, has_link: bool, now: Duration) -> u32 {
        let (register, data) = ((request >> REGISTER_SHIFT & 0x1F) as u16, request as u16);
        let page = match register {
            ..STANDARD | PAGE => 0,
            _ => find(0, PAGE).map_or(0, |index| self.values[index]),
        };
        let is_ours = request >> ADDRESS_SHIFT & 0x1F == OWN_ADDRESS;
        let Some(index) = find(page, register).filter(|_| is_ours) else {
            return request | READY | ERROR;
        };
        let (value, writable) = (self.values[index], TABLE[index].3);
        if request & READ != 0 {
            let has_negotiated = has_link && self.negotiates();
            let news = match (page, register) {
                (0, STATUS) if has_negotiated => HAS_LINK | HAS_NEGOTIATED,
                (0, STATUS) if has_link => HAS_LINK,
                (0, PARTNER) if has_negotiated => ACKNOWLEDGED,
                (0, COPPER_STATUS) if has_link => COPPER_LINK,
                _ => 0,
            };
            return request & !DATA | u32::from(value | news) | READY;
        }
        if request & WRITE != 0 {
            self.values[index] = value & !writable | data & writable;
            let restarts = match (page, register) {
                (0, CONTROL) => data & RESTART != 0 && self.negotiates(),
                (0, OEM_BITS) => data & OEM_RESTART != 0,
                _ => false,
            };
            if restarts {
                self.negotiation = Some(now.saturating_add(NEGOTIATION));
            }
        }
        request | READY
    }
}

fn find(page: u16, register: u16) -> Option<usize> {
    (TABLE.iter()).position(|it| (it.0, it.1) == (page, register))
}
