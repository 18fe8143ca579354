//! The `Boot####` variables (UEFI 2.10, section 3.1).
//!
//! OVMF deletes each entry for a drive that the boot order leaves out. One start from a rescue disc
//! would thus cost a guest the entry that it needs to boot, so stent keeps copies meanwhile.

use std::collections::{BTreeSet, HashSet};
use std::path::Path;

use super::FirmwareError;
use super::load_option::{BootCard, is_for_a_card, names_a_file};
use super::variables::{GLOBAL, Name, Variable, Variables};
use super::volume::{Guid, guid};

const ORDER: Name<'_> = ("BootOrder", GLOBAL);
/// Each variable of this vendor is the copy of an entry, whatever its name.
const COPIES: Guid = guid(0x3C0B7E52_91D4_4A6F_B8A3_5E27D1F04C69);
const NON_VOLATILE_AT_BOOT: u32 = 0b011;
const AT_RUNTIME: u32 = 0b100;

/// A store with one more entry, an `EFI_LOAD_OPTION`, which comes first in its order.
pub fn with_boot_entry(store: Vec<u8>, load_option: &[u8]) -> Result<Vec<u8>, FirmwareError> {
    let mut variables = Variables::foreign(Path::new("the variable store"), store)?;
    let mut all = variables.list();
    add_first(&mut all, load_option.into());
    variables.fill(all)?;
    Ok(variables.bytes().into())
}

/// Copies the entries that an operating system has made. Returns whether anything has changed.
pub(super) fn set_aside(variables: &mut Variables) -> Result<bool, FirmwareError> {
    let mut all = variables.list();
    let count = all.len();
    for entry in entries(&all).into_iter().filter(|it| names_a_file(it)) {
        if !all.iter().any(|it| it.is_of(COPIES) && it.data == entry) {
            let number = all.iter().filter(|it| it.is_of(COPIES)).count();
            let name = format!("KeptBoot{number:04X}");
            all.push(Variable::new((&name, COPIES), NON_VOLATILE_AT_BOOT, entry));
        }
    }
    match all.len() > count {
        true => variables.fill(all).map(|()| true),
        false => Ok(false),
    }
}

/// Turns the copies into entries again, where those are gone. Returns whether there were any.
pub(super) fn put_back(variables: &mut Variables) -> Result<bool, FirmwareError> {
    let is_copy = |it: &Variable| it.is_of(COPIES);
    let (copies, mut all): (Vec<_>, _) = variables.list().into_iter().partition(is_copy);
    if copies.is_empty() {
        return Ok(false);
    }
    let present = entries(&all);
    for copy in copies.into_iter().rev() {
        if !present.contains(&copy.data) {
            add_first(&mut all, copy.data);
        }
    }
    variables.fill(all).map(|()| true)
}

/// Puts the firmware's own PXE client first for these cards, and for no others. Returns whether
/// anything has changed.
///
/// Otherwise iPXE would be the client as well as the driver, and the loaders that it starts don't
/// always get whole files from it.
pub(super) fn choose_pxe(
    variables: &mut Variables,
    cards: &[BootCard],
) -> Result<bool, FirmwareError> {
    let mut all = variables.list();
    let wanted = BTreeSet::from_iter(cards.iter().map(|it| it.load_option()));
    if wanted
        == entries(&all)
            .into_iter()
            .filter(|it| is_for_a_card(it))
            .collect()
    {
        return Ok(false);
    }
    // Firmware drops a number from the order when it finds no such entry.
    all.retain(|it| !(it.is_of(GLOBAL) && is_for_a_card(&it.data)));
    wanted
        .into_iter()
        .for_each(|entry| add_first(&mut all, entry));
    variables.fill(all).map(|()| true)
}

fn name_of(number: u16) -> String {
    format!("Boot{number:04X}")
}

fn order(all: &[Variable]) -> Vec<u16> {
    let order = all.iter().find(|it| it.is(ORDER));
    let (numbers, _) = order.map_or(&[][..], |it| &it.data).as_chunks();
    numbers.iter().copied().map(u16::from_le_bytes).collect()
}

/// First to last. No firmware would get through more than these.
fn entries(all: &[Variable]) -> Vec<Vec<u8>> {
    const MOST: usize = 256;
    let entry = |number| {
        let name = name_of(number);
        Some(all.iter().find(|it| it.is((&name, GLOBAL)))?.data.clone())
    };
    order(all)
        .into_iter()
        .take(MOST)
        .filter_map(entry)
        .collect()
}

fn add_first(all: &mut Vec<Variable>, entry: Vec<u8>) {
    let taken: HashSet<_> = all.iter().filter_map(|it| it.name_within(GLOBAL)).collect();
    // No store has room for so many variables that none is free.
    let free = (0..=u16::MAX).find(|&number| !taken.contains(&name_of(number)));
    let number = free.unwrap_or_default();
    let order = [number]
        .into_iter()
        .chain(order(all).into_iter().filter(|&it| it != number));
    let order = order.flat_map(u16::to_le_bytes).collect();
    let attributes = NON_VOLATILE_AT_BOOT | AT_RUNTIME;
    all.retain(|it| !it.is(ORDER));
    all.push(Variable::new((&name_of(number), GLOBAL), attributes, entry));
    all.push(Variable::new(ORDER, attributes, order));
}
