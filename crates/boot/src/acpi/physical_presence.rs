//! The TPM's `_DSM`, through which a system asks for things to be done at its next boot.
//!
//! It has the TCG's Physical Presence Interface 1.30, and the memory clear interface of its Platform
//! Reset Attack Mitigation Specification 1.00. Both only read and write a mailbox, whose layout is
//! in QEMU's `docs/specs/tpm.rst` and OVMF's `QemuTpm.h`.

use acpi_tables::Aml;
use acpi_tables::aml::{
    Add, Arg, BufferData, DeRefOf, Equal, FieldEntry, GreaterThan, Index, Local, MethodCall, ONE,
    OpRegionSpace, Path, Return, SizeOf, Store, Uuid, ZERO,
};

use super::aml::{Term, and, encode, name, package, region, serialized_method, when};
use crate::layout::TPM_MAILBOX;

const PHYSICAL_PRESENCE: &str = "3DDDFAA6-361B-4EB4-A424-8D10089D1653";
const MEMORY_CLEAR: &str = "376054ED-CC13-4675-901C-4756D7F2D45D";

const BASE: u32 = TPM_MAILBOX.start as u32;
/// Where four words start: [`RESPONSE`], [`REQUEST`], [`PARAMETER`] and [`LAST_REQUEST`].
const WORDS_OFFSET: u32 = 0x105;
const OVERWRITE_OFFSET: u32 = 0x15A;
const RESPONSE: &str = "PPRP";
const REQUEST: &str = "PPRQ";
const PARAMETER: &str = "PPRM";
const LAST_REQUEST: &str = "LPPR";
const OVERWRITE: &str = "MOVV";

/// Gives what firmware has said of an operation, as function 8 returns it.
const POLICY: &str = "PLCY";
const POLICY_BITS: u8 = 7;
const UNKNOWN_OPERATION: u8 = 0;
const BLOCKED_OPERATION: u8 = 2;

// Windows mishandles a package that a method makes and returns.
const PAIR: &str = "ANS2";
const TRIPLE: &str = "ANS3";

const UUID: Arg = Arg(0);
const REVISION: Arg = Arg(1);
const FUNCTION: Arg = Arg(2);
const ARGUMENTS: Arg = Arg(3);
const SUCCESS: u8 = 0;

/// What goes inside the TPM's device.
pub(super) fn objects() -> Term {
    let words = [RESPONSE, REQUEST, PARAMETER, LAST_REQUEST];
    let interface = |uuid, body: Term| when(&Equal::new(&UUID, &Uuid::new(uuid)), &[&body]);
    let dsm = [
        interface(PHYSICAL_PRESENCE, physical_presence()),
        interface(MEMORY_CLEAR, memory_clear()),
        give(&BufferData::new(vec![0])),
    ];
    Term::from_iter([
        fields("PPIW", &(BASE + WORDS_OFFSET), &words, 4),
        fields("PPIM", &(BASE + OVERWRITE_OFFSET), &[OVERWRITE], 1),
        name(PAIR, &package(&[&SUCCESS, &ZERO])),
        name(TRIPLE, &package(&[&SUCCESS, &ZERO, &ZERO])),
        policy(),
        serialized_method("_DSM", 4, &[&Term::from_iter(dsm)]),
    ])
}

fn physical_presence() -> Term {
    const REBOOT: u8 = 2;
    const NO_LANGUAGES: u8 = 3;
    let pending = Term::from_iter([
        when(&Equal::new(&REVISION, &ONE), &[&report(PAIR, &[REQUEST])]),
        report(TRIPLE, &[REQUEST, PARAMETER]),
    ]);
    functions([
        give(&BufferData::new(vec![0xFF, 0x01])),
        give(&"1.3"),
        submit(1),
        pending,
        give(&REBOOT),
        report(TRIPLE, &[LAST_REQUEST, RESPONSE]),
        give(&NO_LANGUAGES),
        submit(3),
        give(&policy_for(&argument(0))),
    ])
}

fn memory_clear() -> Term {
    functions([
        give(&BufferData::new(vec![0b11])),
        Term::from_iter([set(OVERWRITE, &argument(0)), give(&SUCCESS)]),
    ])
}

/// Functions 2 and 7, which differ in what they return for an operation that is blocked.
fn submit(if_blocked: u8) -> Term {
    const NOT_IMPLEMENTED: u8 = 1;
    let policy = Local(0);
    let refuse = |kind: u8, code: u8| when(&Equal::new(&policy, &kind), &[&give(&code)]);
    let take_parameter = when(
        &GreaterThan::new(&SizeOf::new(&ARGUMENTS), &ONE),
        &[&set(PARAMETER, &argument(1))],
    );
    Term::from_iter([
        encode(&Store::new(&policy, &policy_for(&argument(0)))),
        refuse(UNKNOWN_OPERATION, NOT_IMPLEMENTED),
        refuse(BLOCKED_OPERATION, if_blocked),
        set(PARAMETER, &ZERO),
        when(&GreaterThan::new(&REVISION, &ONE), &[&take_parameter]),
        set(REQUEST, &argument(0)),
        give(&SUCCESS),
    ])
}

/// The mailbox starts with a byte for each operation. Windows can't index a field in memory, so
/// each call makes a region of that one byte.
fn policy() -> Term {
    let (operation, byte) = (Arg(0), "BYTE");
    let address = Add::new(&ZERO, &BASE, &operation);
    let body = Term::from_iter([
        when(
            &GreaterThan::new(&operation, &u8::MAX),
            &[&give(&UNKNOWN_OPERATION)],
        ),
        fields("PPIF", &address, &[byte], 1),
        give(&and(&Path::new(byte), &POLICY_BITS)),
    ]);
    serialized_method(POLICY, 1, &[&body])
}

fn policy_for(operation: &dyn Aml) -> Term {
    encode(&MethodCall::new(POLICY.into(), vec![operation]))
}

/// Runs the body whose index is the function's.
fn functions(bodies: impl IntoIterator<Item = Term>) -> Term {
    let case = |(index, body): (u8, Term)| when(&Equal::new(&FUNCTION, &index), &[&body]);
    (0..).zip(bodies).map(case).collect()
}

/// A region of memory with a field of `width` bytes for each name.
fn fields(path: &str, address: &dyn Aml, names: &[&str], width: usize) -> Term {
    let entry = |name: &&str| {
        let name = name.as_bytes().try_into().expect("a name has four letters");
        FieldEntry::Named(name, 8 * width)
    };
    let (space, length) = (OpRegionSpace::SystemMemory, names.len() * width);
    let fields = names.iter().map(entry).collect();
    region(path, space, (address, &length), fields)
}

/// Returns the package `answer`, with these fields after its code of success.
fn report(answer: &str, fields: &[&str]) -> Term {
    let answer = Path::new(answer);
    let fill = |(index, field): (u8, &&str)| {
        let element = Index::new(&ZERO, &answer, &index);
        encode(&Store::new(&element, &Path::new(field)))
    };
    (1..).zip(fields).map(fill).chain([give(&answer)]).collect()
}

fn argument(index: u8) -> Term {
    encode(&DeRefOf::new(&Index::new(&ZERO, &ARGUMENTS, &index)))
}

fn set(field: &str, value: &dyn Aml) -> Term {
    encode(&Store::new(&Path::new(field), value))
}

fn give(value: &dyn Aml) -> Term {
    encode(&Return::new(value))
}
