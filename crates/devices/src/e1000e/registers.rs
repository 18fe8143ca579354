//! The registers' places, bits and power-on values (82574 datasheet, section 10.2).

use std::collections::BTreeMap;
use std::ops::{Index, IndexMut};

use serde::{Deserialize, Serialize};

pub const CTRL: u32 = 0x0000;
pub const STATUS: u32 = 0x0008;
pub const EERD: u32 = 0x0014;
pub const CTRL_EXT: u32 = 0x0018;
pub const FLA: u32 = 0x001C;
pub const MDIC: u32 = 0x0020;
pub const VET: u32 = 0x0038;
pub const ICR: u32 = 0x00C0;
pub const ITR: u32 = 0x00C4;
pub const ICS: u32 = 0x00C8;
pub const IMS: u32 = 0x00D0;
pub const IMC: u32 = 0x00D8;
pub const EIAC: u32 = 0x00DC;
pub const IAM: u32 = 0x00E0;
pub const IVAR: u32 = 0x00E4;
pub const EITR: u32 = 0x00E8;
pub const RCTL: u32 = 0x0100;
pub const TCTL: u32 = 0x0400;
pub const PBA: u32 = 0x1000;
pub const PBS: u32 = 0x1008;
pub const EEWR: u32 = 0x102C;
pub const PSRCTL: u32 = 0x2170;
pub const RSRPD: u32 = 0x2C00;
pub const RXCSUM: u32 = 0x5000;
pub const RFCTL: u32 = 0x5008;
pub const MTA: u32 = 0x5200;
pub const RA: u32 = 0x5400;
pub const VFTA: u32 = 0x5600;
pub const MRQC: u32 = 0x5818;
pub const SWSM: u32 = 0x5B50;
pub const RETA: u32 = 0x5C00;
pub const RSSRK: u32 = 0x5C80;

/// Each queue's registers, and their places there.
pub const RX: [u32; 2] = [0x2800, 0x2900];
pub const TX: [u32; 2] = [0x3800, 0x3900];
pub const BASE_LOW: u32 = 0x00;
pub const BASE_HIGH: u32 = 0x04;
pub const LENGTH: u32 = 0x08;
pub const HEAD: u32 = 0x10;
pub const TAIL: u32 = 0x18;
pub const TARC: u32 = 0x40;

pub const STATISTICS: u32 = 0x4000;
pub const STATISTICS_END: u32 = 0x4128;

pub const ADDRESSES: u32 = 16;
pub const VECTORS: usize = 5;

pub mod ctrl {
    pub const FULL_DUPLEX: u32 = 1 << 0;
    pub const MASTER_DISABLE: u32 = 1 << 2;
    pub const SPEED_SHIFT: u32 = 8;
    pub const FORCE_SPEED: u32 = 1 << 11;
    pub const FORCE_DUPLEX: u32 = 1 << 12;
    pub const RESET: u32 = 1 << 26;
    pub const FLOW_CONTROL: u32 = 3 << 27;
    pub const VLAN_MODE: u32 = 1 << 30;
    pub const PHY_RESET: u32 = 1 << 31;
}

pub mod status {
    pub const FULL_DUPLEX: u32 = 1 << 0;
    pub const LINK_UP: u32 = 1 << 1;
    pub const SPEED_SHIFT: u32 = 6;
    pub const GIGABIT: u32 = 2;
    pub const PHY_WAS_RESET: u32 = 1 << 10;
    pub const MASTER_ENABLED: u32 = 1 << 19;
}

pub mod ctrl_ext {
    /// Speed detection and reloading the NVM, which take no time.
    pub const SELF_CLEARING: u32 = 3 << 12;
    pub const SPEED_BYPASS: u32 = 1 << 15;
    pub const MASK_ON_MESSAGE: u32 = 1 << 24;
    pub const MASK_ON_ACKNOWLEDGE: u32 = 1 << 27;
}

/// The causes of interrupts.
pub mod cause {
    pub const TX_WRITTEN: u32 = 1 << 0;
    pub const TX_EMPTY: u32 = 1 << 1;
    pub const LINK: u32 = 1 << 2;
    pub const RX_LOW: u32 = 1 << 4;
    pub const RX_OVERRUN: u32 = 1 << 6;
    pub const RX_WRITTEN: u32 = 1 << 7;
    pub const MDIO_DONE: u32 = 1 << 9;
    pub const SMALL_PACKET: u32 = 1 << 16;
    pub const ACK: u32 = 1 << 17;
    pub const MANAGEMENT: u32 = 1 << 18;
    /// With MSI-X. The second queue's follows the first's.
    pub const RX_QUEUE: u32 = 1 << 20;
    pub const TX_QUEUE: u32 = 1 << 22;
    pub const OTHER: u32 = 1 << 24;
    pub const OTHERS: u32 = LINK | RX_OVERRUN | MDIO_DONE | SMALL_PACKET | ACK | MANAGEMENT;
    /// With the reserved bits that `ethtool -t` raises.
    pub const ALL: u32 = 0x01F7_83FF;
    pub const ASSERTED: u32 = 1 << 31;
}

pub mod rctl {
    pub const ENABLE: u32 = 1 << 1;
    pub const STORE_BAD: u32 = 1 << 2;
    pub const ALL_UNICAST: u32 = 1 << 3;
    pub const ALL_MULTICAST: u32 = 1 << 4;
    pub const LONG_PACKETS: u32 = 1 << 5;
    pub const LOOPBACK: u32 = 1 << 6;
    pub const THRESHOLD_SHIFT: u32 = 8;
    pub const SPLIT: u32 = 1 << 10;
    pub const MULTICAST_SHIFT: u32 = 12;
    pub const BROADCAST: u32 = 1 << 15;
    pub const SIZE_SHIFT: u32 = 16;
    pub const VLAN_FILTER: u32 = 1 << 18;
    pub const CFI_FILTER: u32 = 1 << 19;
    pub const CFI: u32 = 1 << 20;
    pub const SIZE_EXTENSION: u32 = 1 << 25;
    pub const STRIP_CRC: u32 = 1 << 26;
    pub const KILOBYTES_SHIFT: u32 = 27;
}

pub mod rxcsum {
    pub const IP: u32 = 1 << 8;
    pub const TRANSPORT: u32 = 1 << 9;
    /// A descriptor has the hash in place of the IP id.
    pub const HASH: u32 = 1 << 13;
}

pub mod rfctl {
    pub const NO_IPV6: u32 = 1 << 10;
    pub const NO_IPV6_CHECKSUM: u32 = 1 << 11;
    pub const NO_ACK_INTERRUPT: u32 = 1 << 12;
    pub const NO_FRAGMENT_SPLIT: u32 = 1 << 14;
    pub const EXTENDED: u32 = 1 << 15;
    pub const NO_IPV6_EXTENSIONS: u32 = 1 << 16;
}

pub const TCTL_ENABLE: u32 = 1 << 1;
pub const TARC_ENABLE: u32 = 1 << 10;
pub const IVAR_EVERY_WRITE: u32 = 1 << 31;
pub const ADDRESS_VALID: u32 = 1 << 31;
pub const SWSM_TAKEN: u32 = 1 << 0;

const ALL: u32 = u32::MAX;
/// The last two bytes of an address, which of a frame's it is for, and whether it is valid.
const ADDRESS_HIGH: u32 = ADDRESS_VALID | 0x3_FFFF;

/// Each run of registers in order: its offset, their number, their power-on value, and the bits that
/// a write changes. Those of flash, wake-up, management and time stamps only hold their values.
#[rustfmt::skip]
const TABLE: &[(u32, u32, u32, u32)] = &[
    (CTRL, 1, 0x0014_0241, !ctrl::RESET),
    (STATUS, 1, 0x200, 0),
    (0x0010, 1, 0x300, !0x7B00),               // EECD
    (EERD, 1, 2, 0),
    (CTRL_EXT, 1, 0, !ctrl_ext::SELF_CLEARING),
    (FLA, 1, 0, ALL),
    (MDIC, 1, 0, 0),
    (0x0028, 1, 0, ALL),                       // FCAL
    (0x002C, 2, 0, 0xFFFF),                    // FCAH, FCT
    (VET, 1, 0x8100, 0xFFFF),
    (ICR, 1, 0, 0),
    (ITR, 1, 0, 0xFFFF),
    (IMS, 1, 0, 0),
    (EIAC, 3, 0, ALL),                         // and IAM, IVAR
    (EITR, VECTORS as u32, 0, 0xFFFF),
    (RCTL, 1, 0, ALL),
    (0x0170, 1, 0, 0xFFFF),                    // FCTTV
    (0x0178, 1, 0, 0xC000_FFFF),               // TXCW
    (TCTL, 1, 0, ALL),
    (0x0410, 1, 0x0060_2008, ALL),             // TIPG
    (0x0458, 1, 0, 0xFFFF),                    // AIT
    (0x0E00, 1, 0x0006_8302, ALL),             // LEDCTL
    (0x0F00, 1, 8, ALL),                       // EXTCNF_CTRL, with the MDIO semaphore
    (0x0F08, 1, 0, ALL),                       // EXTCNF_SIZE
    (0x0F10, 1, 0x30D, ALL),                   // POEMB
    (PBA, 1, 0x0014_0014, ALL),
    (PBS, 1, 0x28, 0x3F),
    (0x1010, 1, 1 << 31, ALL),                 // EEMNGCTL
    (0x1028, 1, 2, 0xFFFF),                    // FLASHT
    (EEWR, 1, 2, 0),
    (0x1030, 1, 0xC000_0000, ALL),             // FLSWCTL
    (0x1034, 3, 0, ALL),                       // FLSWDATA, FLSWCNT, FLOP
    (0x1050, 1, 1, ALL),                       // FLOL
    (0x2160, 1, 0, 0x8000_FFF8),               // FCRTL
    (0x2168, 1, 0, 0xFFF8),                    // FCRTH
    (PSRCTL, 1, 0x0004_0402, ALL),
    (0x2410, 1, 0, 0x1FFF),                    // The receive FIFO's pointers
    (0x2418, 1, 0, 0x1FFF),
    (0x2420, 1, 0, 0x1FFF),
    (0x2428, 1, 0, 0x1FFF),
    (0x2430, 1, 0, 0x1FFF),
    (RX[0] + BASE_LOW, 1, 0, !0xF),
    (RX[0] + BASE_HIGH, 1, 0, ALL),
    (RX[0] + LENGTH, 1, 0, 0xF_FF80),
    (RX[0] + HEAD, 1, 0, 0xFFFF),
    (RX[0] + TAIL, 1, 0, 0xFFFF),
    (0x2820, 1, 0, 0xFFFF),                    // RDTR
    (0x2828, 1, 1 << 16, ALL),                 // RXDCTL
    (0x282C, 1, 0, 0xFFFF),                    // RADV
    (RX[1] + BASE_LOW, 1, 0, !0xF),
    (RX[1] + BASE_HIGH, 1, 0, ALL),
    (RX[1] + LENGTH, 1, 0, 0xF_FF80),
    (RX[1] + HEAD, 1, 0, 0xFFFF),
    (RX[1] + TAIL, 1, 0, 0xFFFF),
    (0x2928, 1, 1 << 16, ALL),                 // RXDCTL1
    (RSRPD, 1, 0, 0xFFF),
    (0x2C08, 1, 0, 0xFFFF),                    // RAID
    (0x3410, 1, 0x600, 0x1FFF),                // The transmit FIFO's pointers
    (0x3418, 1, 0x600, 0x1FFF),
    (0x3420, 1, 0x600, 0x1FFF),
    (0x3428, 1, 0x600, 0x1FFF),
    (0x3430, 1, 0, 0x1FFF),
    (TX[0] + BASE_LOW, 1, 0, !0xF),
    (TX[0] + BASE_HIGH, 1, 0, ALL),
    (TX[0] + LENGTH, 1, 0, 0xF_FF80),
    (TX[0] + HEAD, 1, 0, 0xFFFF),
    (TX[0] + TAIL, 1, 0, 0xFFFF),
    (0x3820, 1, 0, 0xFFFF),                    // TIDV
    (0x3828, 1, 0, ALL),                       // TXDCTL
    (0x382C, 1, 0, 0xFFFF),                    // TADV
    (TX[0] + TARC, 1, 0x403, 0x7800_07FF),
    (TX[1] + BASE_LOW, 1, 0, !0xF),
    (TX[1] + BASE_HIGH, 1, 0, ALL),
    (TX[1] + LENGTH, 1, 0, 0xF_FF80),
    (TX[1] + HEAD, 1, 0, 0xFFFF),
    (TX[1] + TAIL, 1, 0, 0xFFFF),
    (0x3928, 1, 0, ALL),                       // TXDCTL1
    (TX[1] + TARC, 1, 0x403, 0x7800_07FF),
    (STATISTICS, (STATISTICS_END - STATISTICS) / 4, 0, 0),
    (RXCSUM, 1, rxcsum::IP | rxcsum::TRANSPORT, ALL),
    (RFCTL, 1, 0, ALL),
    (0x5010, 4, 0, ALL),                       // MAVTV
    (MTA, 128, 0, ALL),
    (RA, 2 * ADDRESSES, 0, ALL),
    (VFTA, 128, 0, ALL),
    (0x5800, 1, 0, ALL),                       // WUC
    (0x5808, 1, 0, ALL),                       // WUFC
    (0x5810, 1, 0, 0),                         // WUS
    (MRQC, 1, 0, ALL),
    (0x5820, 1, 1 << 28, ALL),                 // MANC
    (0x5824, 2, 0, ALL),                       // MFVAL, MFUTP01
    (0x5830, 1, 0, ALL),                       // MFUTP23
    (0x5838, 1, 0, ALL),                       // IPAV
    (0x5840, 7, 0, ALL),                       // IP4AT
    (0x5860, 1, 0, ALL),                       // MANC2H
    (0x5880, 12, 0, ALL),                      // IP6AT, MDEF
    (0x5A00, 32, 0, ALL),                      // WUPM
    (0x5B00, 1, 0x0680_0200, !0x0680_0000),    // GCR
    (0x5B08, 1, 0, ALL),                       // FUNCTAG
    (0x5B10, 8, 0, ALL),                       // GSCL, GSCN
    (0x5B30, 1, 0x2000_0004, ALL),             // FACTPS
    (SWSM, 1, SWSM_TAKEN, ALL),
    (0x5B64, 1, 0, ALL),                       // GCR2
    (0x5B68, 1, 0, 0x1F),                      // PBACLR
    (RETA, 32, 0, ALL),
    (RSSRK, 10, 0, ALL),
    (0x5F00, 11, 0, 0x7FF),                    // FFLT
    (0x5F40, 1, 0, 0xFFFF),                    // FCRTV
    (0x9000, 255, 0, 0xF),                     // FFMT
    (0x9400, 255, 0, ALL),                     // FTFT
    (0x9800, 255, 0, ALL),                     // FFVT
    (0xB600, 13, 0, ALL),                      // SYSTIML to RXSATRH
    (0xB634, 1, 0x88F7, ALL),                  // RXCFGL
    (0xB638, 1, 0x319, ALL),                   // RXUDP
];
const END: u32 = 0xB63C;

/// Where the 82542 had some registers, which still answer there: that offset, the size, and today's.
const ALIASES: [(u32, u32, u32); 13] = [
    (0x0004, 4, CTRL),
    (0x0040, 8 * ADDRESSES, RA),
    (0x0108, 4, 0x2820),
    (0x0110, 0x1C, RX[0]),
    (0x0160, 4, 0x2168),
    (0x0168, 4, 0x2160),
    (0x0420, 0x1C, TX[0]),
    (0x0440, 4, 0x3820),
    (0x0600, 0x200, VFTA),
    (0x8000, 4, 0x2410),
    (0x8008, 4, 0x2418),
    (0x8010, 4, 0x3410),
    (0x8018, 4, 0x3418),
];

pub fn resolve_alias(offset: u32) -> u32 {
    let resolve = |&(old, size, new): &(u32, u32, u32)| {
        (old..old + size)
            .contains(&offset)
            .then(|| offset - old + new)
    };
    ALIASES.iter().find_map(resolve).unwrap_or(offset)
}

/// Whether it is a ring's base, length, head or tail.
pub fn is_of_ring(offset: u32) -> bool {
    (RX.iter().chain(&TX)).any(|&queue| (queue..=queue + TAIL).contains(&offset))
}

/// The bits that a write changes, if there is a register at `offset`.
pub fn writable(offset: u32) -> Option<u32> {
    let runs_before = TABLE.partition_point(|&(start, ..)| start <= offset);
    let &(start, count, _, writable) = TABLE[..runs_before].last()?;
    let is_address_high = start == RA && offset % 8 == 4;
    (offset < start + 4 * count).then_some(if is_address_high {
        ADDRESS_HIGH
    } else {
        writable
    })
}

/// Indexed by offset. It is saved as the registers that are not zero.
#[derive(Clone, Serialize, Deserialize)]
#[serde(into = "BTreeMap<u32, u32>", try_from = "BTreeMap<u32, u32>")]
pub struct Registers(Vec<u32>);

impl Registers {
    pub fn new() -> Self {
        let mut this = Self(vec![0; END as usize / 4]);
        this.reset();
        this
    }

    pub fn reset(&mut self) {
        for &(start, count, value, _) in TABLE {
            self.0[start as usize / 4..][..count as usize].fill(value);
        }
    }

    /// What is at no register reads as zero.
    pub fn get(&self, offset: u32) -> u32 {
        self.0.get(offset as usize / 4).copied().unwrap_or(0)
    }

    /// Whether any of `bits` is set.
    pub fn has(&self, offset: u32, bits: u32) -> bool {
        self[offset] & bits != 0
    }

    /// A bit of a table that starts at `offset`.
    pub fn has_bit(&self, offset: u32, bit: u16) -> bool {
        self.has(offset + 4 * u32::from(bit / 32), 1 << (bit % 32))
    }

    /// The bytes of a table that starts at `offset`.
    pub fn bytes<const N: usize>(&self, offset: u32) -> [u8; N] {
        std::array::from_fn(|at| self[offset + at as u32].to_le_bytes()[at % 4])
    }
}

impl Index<u32> for Registers {
    type Output = u32;

    fn index(&self, offset: u32) -> &u32 {
        &self.0[offset as usize / 4]
    }
}

impl IndexMut<u32> for Registers {
    fn index_mut(&mut self, offset: u32) -> &mut u32 {
        &mut self.0[offset as usize / 4]
    }
}

impl From<Registers> for BTreeMap<u32, u32> {
    fn from(registers: Registers) -> Self {
        let all = (0..).step_by(4).zip(registers.0);
        all.filter(|&(_, value)| value != 0).collect()
    }
}

impl TryFrom<BTreeMap<u32, u32>> for Registers {
    type Error = &'static str;

    fn try_from(values: BTreeMap<u32, u32>) -> Result<Self, Self::Error> {
        let mut this = Self(vec![0; END as usize / 4]);
        for (offset, value) in values {
            // A ring's registers bound the work on it.
            match writable(offset) {
                Some(bits) if value & !bits == 0 || !is_of_ring(offset) => {
                    this[offset] = value;
                }
                _ => return Err("it has an impossible register"),
            }
        }
        Ok(this)
    }
}

#[cfg(test)]
#[test]
fn the_table_is_in_order_and_no_runs_overlap() {
    let ends = TABLE.iter().map(|(start, count, ..)| start + 4 * count);
    let starts = TABLE[1..].iter().map(|run| run.0).chain([END]);
    ends.zip(starts)
        .for_each(|(end, next)| assert!(end <= next, "{next:#x}"));
}
