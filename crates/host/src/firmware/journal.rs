//! edk2's journal of fault-tolerant writes (`SystemNvDataGuid.h`), by which it compacts variables.
//!
//! It fills the spare area, which is the file's second half, and says so in the journal, which is the
//! block before. Then it erases and rewrites the variables, and says that too. OVMF without SMM reads
//! the variables before it looks at the journal, and so loses those that were not yet rewritten.

use std::borrow::Cow;
use std::ops::Range;

use super::volume::{BLOCK_SIZE, Guid, field, guid};

const SIGNATURE: Guid = guid(0x9E58292B_7C68_497D_A0CE_6500FD9F1B95);
const STATE: usize = 20;
const FIRST_ENTRY: usize = 32;

const WRITE_COUNT: usize = 24;
const PRIVATE_LENGTH: usize = 32;
const ENTRY_HEADER_LENGTH: usize = 40;

const TARGET_OFFSET: usize = 16;
const TARGET_LENGTH: usize = 24;
const TARGET_FROM_SPARE: usize = 32;
const WRITE_LENGTH: usize = 40;

// Flash can only clear bits, so a flag holds when it is 0.
const VALID: u8 = 1 << 0;
const SUPERSEDED: u8 = 1 << 1;
const SPARE_FILLED: u8 = 1 << 1;
const DONE: u8 = 1 << 2;

/// Finishes a compaction of UEFI variables that was cut short after it had filled the spare area.
///
/// Returns what it changed: the variables, and then a mark that must not reach the disk before them.
pub fn finish_compaction(file: &mut [u8]) -> Option<[Range<usize>; 2]> {
    let (length, mark) = unfinished_compaction(file)?;
    let spare = file.len() / 2;
    file.copy_within(spare..spare + length, 0);
    file[mark] &= !DONE;
    Some([0..length, mark..mark + 1])
}

/// The file as [`finish_compaction`] would leave it.
pub(super) fn as_firmware_sees(file: &[u8]) -> Cow<'_, [u8]> {
    let mut bytes = Cow::Borrowed(file);
    if unfinished_compaction(file).is_some() {
        finish_compaction(bytes.to_mut());
    }
    bytes
}

/// How many bytes it rewrites, and where its flags are.
fn unfinished_compaction(file: &[u8]) -> Option<(usize, usize)> {
    let spare = file.len() / 2;
    let start = spare.checked_sub(BLOCK_SIZE)?;
    let journal = &file[start..spare];
    let at = unfinished_write(journal)?;
    let write = &journal[at..];
    let length = number(write, TARGET_OFFSET)?.checked_add(number(write, TARGET_LENGTH)?)?;
    let is_to_the_variables = number(write, TARGET_FROM_SPARE)? == spare.wrapping_neg();
    if write[0] & SPARE_FILLED != 0 || !is_to_the_variables || length > start {
        return None;
    }
    Some((length, start + at))
}

/// The variable service puts one write in each entry.
fn unfinished_write(journal: &[u8]) -> Option<usize> {
    if field(journal, 0)? != SIGNATURE || journal[STATE] & (VALID | SUPERSEDED) != SUPERSEDED {
        return None;
    }
    let mut at = FIRST_ENTRY;
    while journal.get(at)? & DONE == 0 {
        let each = number(journal, at + PRIVATE_LENGTH)?.checked_add(WRITE_LENGTH)?;
        let writes = number(journal, at + WRITE_COUNT)?.checked_mul(each)?;
        at = (at + ENTRY_HEADER_LENGTH).checked_add(writes)?;
    }
    at += ENTRY_HEADER_LENGTH;
    (journal.get(at)? & DONE != 0).then_some(at)
}

fn number(bytes: &[u8], offset: usize) -> Option<usize> {
    field(bytes, offset).map(usize::from_le_bytes)
}
