//! The eight bytes by which a request names its unit: 1, the target, then a LUN of SAM's format.

use std::cell::Ref;

use super::targets::View;
use crate::storage::Unit;

/// Linux and OVMF use this method for every LUN. Windows leaves the bits clear.
const FLAT_SPACE: u8 = 0x40;

pub(super) enum Addressee<'a> {
    Unit(Ref<'a, Unit>),
    MissingLun,
    MissingTarget,
}

pub(super) fn resolve<'a>(address: &[u8], units: &'a View) -> Addressee<'a> {
    let [1, target, high, low, ..] = *address else {
        return Addressee::MissingTarget;
    };
    match (units.get(target), high & !FLAT_SPACE, low) {
        (Some(unit), 0, 0) => Addressee::Unit(unit),
        (Some(_), ..) => Addressee::MissingLun,
        (None, ..) => Addressee::MissingTarget,
    }
}
