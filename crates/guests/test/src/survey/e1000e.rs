//! Intel's 82574L: its registers at rest, under writes, and as a driver uses them.

use alloc::format;
use alloc::vec::Vec;
use core::ops::Range;

use runtime::io::{input, output, read, write};
use runtime::memory::{self, Buffer};
use runtime::msix::Msix;
use runtime::pci::{self, Function};
use runtime::time::wait_until;

use super::{Report, platform};

const CTRL: u64 = 0x0000;
const STATUS: u64 = 0x0008;
const EERD: u64 = 0x0014;
const CTRL_EXT: u64 = 0x0018;
const MDIC: u64 = 0x0020;
const ICR: u64 = 0x00c0;
const ICS: u64 = 0x00c8;
const IMS: u64 = 0x00d0;
const EIAC: u64 = 0x00dc;
const IAM: u64 = 0x00e0;
const IVAR: u64 = 0x00e4;
const RCTL: u64 = 0x0100;
const TCTL: u64 = 0x0400;
const EEWR: u64 = 0x102c;
const RX: u64 = 0x2800;
const TX: u64 = 0x3800;
const STATISTICS: Range<u64> = 0x4000..0x4128;
const RXCSUM: u64 = 0x5000;
const RFCTL: u64 = 0x5008;
const RA: u64 = 0x5400;
const MRQC: u64 = 0x5818;
const RSSRK: u64 = 0x5c80;
const REGISTERS: Range<u64> = 0..0xb700;
/// A write to these does more than change them. The second is `CTRL` again.
const COMMANDS: [u64; 8] = [CTRL, 4, ICS, EERD, EEWR, MDIC, RCTL, TCTL];

/// A ring's registers.
const LENGTH: u64 = 0x08;
const HEAD: u64 = 0x10;
const TAIL: u64 = 0x18;

const FLOW_CONTROL: u32 = 3 << 27;
const VLAN_MODE: u32 = 1 << 30;
const LINK_UP: u32 = 1 << 1;
const ENABLE: u32 = 1 << 1;
const STRIP_CRC: u32 = 1 << 26;
const PHY_READ: u32 = 1 << 27;
const PHY_WRITE: u32 = 1 << 26;
const PHY_PAGE: u32 = 22;
const PORTS: u16 = 0xd000;

/// A TCP segment of 192.0.2.1's with only the seed of its checksum, after the two addresses.
const PACKET: &[u8] = b"\x08\x00\x45\x00\x00\x3c\x12\x34\x40\x00\x40\x06\x00\x00\xc0\x00\x02\x01\
    \xc0\x00\x02\x02\x30\x39\x00\x50\x00\x00\x00\x01\x00\x00\x00\x02\x50\x18\x10\x00\x84\x32\x00\x00\
    twenty bytes of data";
/// Offsets for both checksums, and then the command of a context for TCP over IPv4.
const CONTEXT: [u64; 2] = [0x0000_3222_0021_180e, 0x2300_0000];
/// A packet's only descriptor, with a report, both checksums and a tag for VLAN 5.
const DATA: u64 = 0x0005_0300_6b10_0000;

struct Card(u64);

pub(super) fn describe(report: &mut Report) {
    let function = Function::find(0x8086, 0x10d3).expect("an 82574L");
    platform::configuration(report, function);
    report.registers("e1000e extended", function.ecam(), 0x100..0x150);
    let card = Card(function.bar(0).map(REGISTERS.end));
    report.number("e1000e control", card.read(CTRL) & !FLOW_CONTROL);
    // First, as QEMU starts one by itself. Its release 7.2 ignores a driver's reset, so none is used.
    card.phy(PHY_WRITE, 0, 0x1340);
    wait_until("the link", || card.read(STATUS) & LINK_UP != 0);
    card.dump(report, "at rest", REGISTERS);
    card.describe_phy(report);
    for word in 0..64 {
        card.write(EERD, word << 2 | 1);
        report.number(format!("e1000e nvm {word}"), card.read(EERD));
    }

    function.write(pci::BAR0 + 8, u32::from(PORTS));
    function.set_bits(pci::COMMAND, 1, true);
    output(PORTS, RA as u32);
    report.number("e1000e window address", input::<u32>(PORTS));
    report.number("e1000e window data", input::<u32>(PORTS + 4));

    card.loop_back(report, "legacy", &[], 0);
    card.loop_back(report, "extended", &[(RFCTL, 1 << 15)], 0);
    let hashing = [
        (RFCTL, 1 << 15),
        (RXCSUM, 0x2300),
        (RSSRK + 4, 0x6d5a_56da),
        (MRQC, 0x3_0001),
    ];
    card.loop_back(report, "split", &hashing, 1 << 10);
    // It stays on, as QEMU 7.2 aborts if MSI-X goes off just after a message.
    card.describe_vectors(report, function);

    // These are left for the machine's reset to undo.
    card.write(RCTL, 0);
    card.write(TCTL, 0);
    for offset in REGISTERS.step_by(4).filter(|it| !COMMANDS.contains(it)) {
        card.write(offset, u32::MAX);
    }
    card.dump(report, "ones", REGISTERS);
}

impl Card {
    fn read(&self, offset: u64) -> u32 {
        read(self.0 + offset)
    }

    fn write(&self, offset: u64, value: u32) {
        write(self.0 + offset, value);
    }

    /// Those that are not zero.
    fn dump(&self, report: &mut Report, when: &str, offsets: Range<u64>) {
        for (offset, value) in offsets.step_by(4).map(|it| (it, self.read(it))) {
            if value != 0 {
                report.number(format_args!("e1000e {when} {offset:#x}"), value);
            }
        }
    }

    fn phy(&self, operation: u32, register: u32, data: u32) -> u32 {
        self.write(MDIC, operation | 1 << 21 | register << 16 | data);
        self.read(MDIC)
    }

    fn describe_phy(&self, report: &mut Report) {
        for page in (0..8).rev() {
            self.phy(PHY_WRITE, PHY_PAGE, page);
            for register in if page == 0 { 0..32 } else { 16..32 } {
                let answer = self.phy(PHY_READ, register, 0);
                report.number(format_args!("e1000e phy {page}.{register}"), answer);
            }
        }
    }

    /// The vectors stay masked, so a message shows as a pending bit.
    fn describe_vectors(&self, report: &mut Report, function: Function) {
        const RX_AND_TX: u32 = 5 << 20;
        const OTHER_AND_LINK: u32 = 1 << 24 | 4;
        let msix = Msix::of(function);
        msix.enable(true);
        for (offset, value) in [
            (IVAR, 0xc_0a08),
            (EIAC, RX_AND_TX),
            (IAM, 0),
            (CTRL_EXT, 0),
            (IMS, RX_AND_TX | OTHER_AND_LINK),
            (ICS, 1 << 22 | 4),
        ] {
            self.write(offset, value);
        }
        wait_until("the last vector", || msix.is_pending(4));
        let pending = (0..msix.entries()).map(|vector| msix.is_pending(vector).into());
        report.bytes("e1000e msix pending", pending);
        report.number("e1000e msix causes", self.read(ICR));
        report.number("e1000e msix mask", self.read(IMS));
        self.write(ICR, 1 << 24);
        report.number("e1000e msix cleared", self.read(ICR) << 1);
    }

    /// Sends the card a packet of its own, with every offload but segmentation.
    fn loop_back(&self, report: &mut Report, name: &str, settings: &[(u64, u32)], control: u32) {
        self.write(RCTL, 0);
        self.write(TCTL, 0);
        self.phy(PHY_WRITE, 0, 0x4140);
        let own = [self.read(RA), self.read(RA + 4)].map(u32::to_le_bytes);
        let own = &own.as_flattened()[..6];
        let frame = Buffer::holding(&[own, own, PACKET].concat());
        let rooms = [(); 2].map(|()| Buffer::allocate(2048));
        let [sent, received] = [TX, RX].map(|ring| {
            let base = memory::allocate(4096);
            self.write(ring, base as u32);
            for (offset, value) in [(LENGTH, 128), (HEAD, 0), (TAIL, 0)] {
                self.write(ring + offset, value);
            }
            base
        });
        let length = (2 * own.len() + PACKET.len()) as u64;
        let data = [frame.addresses().start, DATA | length];
        let words = [CONTEXT, data].into_iter().flatten();
        for (index, word) in (0..).zip(words) {
            write(sent + 8 * index, word);
        }
        write(received, rooms[0].addresses().start);
        if control != 0 {
            write(received + 8, rooms[1].addresses().start);
        }
        for &(offset, value) in settings {
            self.write(offset, value);
        }
        self.write(CTRL, self.read(CTRL) | VLAN_MODE);
        self.write(RX + TAIL, 2);
        self.write(RCTL, ENABLE | STRIP_CRC | control);
        self.write(TCTL, ENABLE);
        self.read(ICR);
        self.write(TX + TAIL, 2);
        wait_until("the frame", || {
            self.read(RX + HEAD) != 0 && self.read(TX + HEAD) == 2
        });

        let key = format!("e1000e {name}");
        report.registers(format_args!("{key} sent"), sent, 0x18..0x20);
        let written = if settings.is_empty() { 8 } else { 0 }..0x20;
        report.registers(format_args!("{key} received"), received, written);
        let bytes: Vec<_> = rooms.iter().flat_map(|it| it.bytes().take(80)).collect();
        report.bytes(format_args!("{key} frame"), bytes);
        report.number(format_args!("{key} causes"), self.read(ICR));
        self.dump(report, name, STATISTICS);
    }
}
