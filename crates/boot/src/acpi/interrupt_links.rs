//! INTx routing (ACPI 6.5, section 6.2.13; the ICH9 datasheet's `PIRQ[n]_ROUT`).
//!
//! Each slot's four pins are wired to the eight lines PIRQA to PIRQH. A line always reaches its own
//! IOAPIC input, which the links `GSIA` to `GSIH` describe. It also reaches the 8259 input that a
//! register of the LPC bridge names, which `LNKA` to `LNKH` read and write. `_PRT` returns one set
//! or the other, as the operating system chose through `_PIC`.

use acpi_tables::aml::{
    Arg, CreateDWordField, FieldEntry, OpRegionSpace, PackageBuilder, Path, Return, Store,
};

use super::aml::{
    INTERRUPT_NUMBER_OFFSET, STATUS_HIDDEN, Term, and, device, method, name, package, pnp_id,
    region, resources, serialized_method, set_bits, shared_interrupt, when,
};

/// The 8259 inputs that a line may be routed to.
pub(super) const PIC_IRQS: [u8; 3] = [5, 10, 11];

const LINES: u8 = 8;
const FIRST_GSI: u8 = 16;
const SLOTS: u8 = 32;
const PINS: u8 = 4;
const ANY_FUNCTION: u32 = 0xFFFF;

/// Lines A to D have their registers here in configuration space, and E to H eight bytes on.
const ROUTE_REGISTERS: u8 = 0x60;
const ROUTE_REGISTERS_LENGTH: u8 = 12;
const ROUTE_DISABLED: u8 = 0x80;
const ROUTE_IRQ: u8 = 0x0F;

const STATUS_DISABLED: u8 = STATUS_HIDDEN & !(1 << 1);

/// Zero until the operating system turns from the 8259s to the IOAPIC.
const APIC_MODE: &str = "PICF";

fn line_of(slot: u8, pin: u8) -> u8 {
    match slot {
        0..=24 => 4 + (slot + pin) % PINS,
        30 => 4 + pin,
        _ => pin,
    }
}

fn line_name(prefix: &str, line: u8) -> String {
    format!("{prefix}{}", char::from(b'A' + line))
}

/// `_PIC`, for the root of the namespace.
pub(super) fn mode_switch() -> Term {
    Term::from_iter([
        name(APIC_MODE, &0u8),
        method("_PIC", 1, &[&Store::new(&Path::new(APIC_MODE), &Arg(0))]),
    ])
}

/// `_PRT`, for the root bridge.
pub(super) fn routing() -> Term {
    let table = |prefix| {
        let mut entries = PackageBuilder::new();
        for slot in 0..SLOTS {
            for pin in 0..PINS {
                let address = u32::from(slot) << 16 | ANY_FUNCTION;
                let link = Path::new(&line_name(prefix, line_of(slot, pin)));
                entries.add_element(&package(&[&address, &pin, &link, &0u8]));
            }
        }
        entries
    };
    let (pic, apic) = ("PRTP", "PRTA");
    Term::from_iter([
        name(pic, &table("LNK")),
        name(apic, &table("GSI")),
        method(
            "_PRT",
            0,
            &[
                &when(&Path::new(APIC_MODE), &[&Return::new(&Path::new(apic))]),
                &Return::new(&Path::new(pic)),
            ],
        ),
    ])
}

/// The route registers `PRQA` to `PRQH`, for the LPC bridge.
pub(super) fn route_registers() -> Term {
    let mut fields: Vec<_> = (b'A'..b'A' + LINES)
        .map(|letter| FieldEntry::Named([b'P', b'R', b'Q', letter], 8))
        .collect();
    fields.insert(4, FieldEntry::Reserved(32));
    let (start, length) = (&ROUTE_REGISTERS, &ROUTE_REGISTERS_LENGTH);
    region("PIRQ", OpRegionSpace::PCIConfig, (start, length), fields)
}

/// Both sets of links, for the system bus.
pub(super) fn devices() -> Term {
    (0..LINES)
        .map(pic_link)
        .chain((0..LINES).map(apic_link))
        .collect()
}

fn pic_link(line: u8) -> Term {
    let register = Path::new(&line_name("\\_SB_.PCI0.LPCB.PRQ", line));
    let (template, irq) = ("CRES", Path::new("IRQN"));
    device(
        &line_name("LNK", line),
        &[
            &pnp_id("PNP0C0F"),
            &name("_UID", &line),
            &resources("_PRS", &[&shared_interrupt(&PIC_IRQS)]),
            &method(
                "_STA",
                0,
                &[
                    &when(
                        &and(&register, &ROUTE_DISABLED),
                        &[&Return::new(&STATUS_DISABLED)],
                    ),
                    &Return::new(&STATUS_HIDDEN),
                ],
            ),
            &method("_DIS", 0, &[&set_bits(&register, ROUTE_DISABLED)]),
            &serialized_method(
                "_CRS",
                0,
                &[
                    &resources(template, &[&shared_interrupt(&[0])]),
                    &CreateDWordField::new(&irq, &Path::new(template), &INTERRUPT_NUMBER_OFFSET),
                    &Store::new(&irq, &and(&register, &ROUTE_IRQ)),
                    &Return::new(&Path::new(template)),
                ],
            ),
            &serialized_method(
                "_SRS",
                1,
                &[
                    &CreateDWordField::new(&irq, &Arg(0), &INTERRUPT_NUMBER_OFFSET),
                    &Store::new(&register, &irq),
                ],
            ),
        ],
    )
}

fn apic_link(line: u8) -> Term {
    let gsi = FIRST_GSI + line;
    let interrupt = shared_interrupt(&[gsi]);
    device(
        &line_name("GSI", line),
        &[
            &pnp_id("PNP0C0F"),
            &name("_UID", &gsi),
            &resources("_PRS", &[&interrupt]),
            &resources("_CRS", &[&interrupt]),
            // The wiring is fixed, but Windows stops if a link lacks these.
            &method("_DIS", 0, &[]),
            &method("_SRS", 1, &[]),
        ],
    )
}
