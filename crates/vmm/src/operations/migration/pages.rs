//! Sending the pages that the destination lacks, and putting them in place there.
//!
//! A `Pages` message holds a region's number, then runs of its pages, each as the first page (64
//! bits) and a count. The destination's memory starts out zero.

#![expect(unsafe_code, reason = "memory that a guest may be writing is compared")]

use std::sync::Arc;
use std::time::{Duration, Instant};

use stent_devices::memory::{HostMemory, PAGE_SIZE, PageMap};
use vm_memory::VolatileSlice;

use super::link::Link;
use super::wire::Kind;
use crate::Error;
use crate::kvm::WriteLog;
use crate::machine::Machine;

const PAGES_PER_WORD: usize = u64::BITS as usize;
/// One message covers at most so many words of a bitmap, which is 4 MiB of memory.
const STRIDE: usize = 16;
const RUN_SIZE: usize = size_of::<u64>() + size_of::<u32>();
/// A long stretch of zero pages must not look like a dead link.
const LONGEST_SILENCE: Duration = Duration::from_millis(200);

static ZERO_PAGE: [u8; PAGE_SIZE] = [0; PAGE_SIZE];

pub(super) struct Sender {
    regions: Vec<TrackedRegion>,
    is_first_round: bool,
    /// The bytes of all rounds so far, with and without the zero pages that were left out.
    pub covered: u64,
    pub sent: u64,
}

struct TrackedRegion {
    memory: Arc<HostMemory>,
    changes: Changes,
    /// A bit for each page that the destination may lack.
    dirty: Vec<u64>,
}

enum Changes {
    Logged(WriteLog),
    /// Video memory and SMRAM are small and have no log. This copy is what is sent.
    Compared(HostMemory),
    /// The firmware's code, which the first round sends.
    None,
}

impl Sender {
    /// Starts to track changes, until it is dropped.
    pub fn new(machine: &Machine) -> Result<Self, Error> {
        let regions = machine.regions().into_iter().map(|region| {
            let size = region.memory.size();
            let changes = match region.ram_address {
                Some(address) => Changes::Logged(machine.log_writes(address)?),
                None if region.is_constant => Changes::None,
                None => Changes::Compared(HostMemory::new(size)?),
            };
            Ok(TrackedRegion {
                memory: region.memory,
                changes,
                dirty: vec![0; (size / PAGE_SIZE).div_ceil(PAGES_PER_WORD)],
            })
        });
        let regions = regions.collect::<std::io::Result<_>>();
        Ok(Self {
            regions: regions.map_err(Error::host("log the guest's writes"))?,
            is_first_round: true,
            covered: 0,
            sent: 0,
        })
    }

    /// Finds what has changed, and gives how many bytes now wait to be sent.
    pub fn collect(&mut self) -> Result<u64, Error> {
        let mut pages = 0;
        for region in &mut self.regions {
            region.collect(self.is_first_round)?;
            pages += count(&region.dirty);
        }
        Ok(pages * PAGE_SIZE as u64)
    }

    /// Sends all that has been collected. After the last round, no write needs to be seen.
    /// `between` follows each stride, and is told how many bytes are covered.
    pub fn send(
        &mut self,
        link: &mut Link,
        is_last: bool,
        mut between: impl FnMut(&mut Link, u64) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let skips_zeros = std::mem::take(&mut self.is_first_round);
        let mut page_map = skips_zeros.then(PageMap::open);
        let mut last_message = Instant::now();
        for (number, region) in (0u32..).zip(&mut self.regions) {
            for (stride, words) in region.dirty.chunks_mut(STRIDE).enumerate() {
                if words.iter().all(|&word| word == 0) {
                    continue;
                }
                let memory = match &region.changes {
                    Changes::Compared(copy) => copy,
                    Changes::Logged(log) if !is_last => {
                        let watched = log.watch(stride * STRIDE, words);
                        watched.map_err(Error::host("log the guest's writes"))?;
                        &region.memory
                    }
                    _ => &region.memory,
                };
                let (pages, first) = (memory.size() / PAGE_SIZE, stride * STRIDE * PAGES_PER_WORD);
                self.covered += count(words) * PAGE_SIZE as u64;
                // After the watch has begun, so that a first touch from now on is logged.
                if let Some(map) = &mut page_map {
                    map.keep_touched(memory, first, words);
                }
                let wanted = set_bits(words, first)
                    .filter(|&it| it < pages && !(skips_zeros && is_zero(&page(memory, it))));
                let runs = runs(wanted);
                if !runs.is_empty() || last_message.elapsed() > LONGEST_SILENCE {
                    self.sent += send_runs(link, number, memory, &runs)?;
                    last_message = Instant::now();
                }
                words.fill(0);
                between(link, self.covered)?;
            }
        }
        Ok(())
    }
}

impl TrackedRegion {
    fn collect(&mut self, is_first_round: bool) -> Result<(), Error> {
        let pages = self.memory.size() / PAGE_SIZE;
        match &self.changes {
            Changes::Logged(log) => {
                let collected = log.collect(&mut self.dirty);
                collected.map_err(Error::host("read the log of the guest's writes"))?;
            }
            Changes::None => {}
            Changes::Compared(copy) => {
                for number in 0..pages {
                    let (now, before) = (page(&self.memory, number), page(copy, number));
                    if !are_equal(&now, Some(&before)) {
                        now.copy_to_volatile_slice(before);
                        self.dirty[number / PAGES_PER_WORD] |= 1 << (number % PAGES_PER_WORD);
                    }
                }
            }
        }
        if is_first_round {
            self.dirty.fill(u64::MAX);
        }
        Ok(())
    }
}

fn count(words: &[u64]) -> u64 {
    words.iter().map(|word| u64::from(word.count_ones())).sum()
}

fn set_bits(words: &[u64], first: usize) -> impl Iterator<Item = usize> {
    let starts = (first..).step_by(PAGES_PER_WORD);
    words.iter().zip(starts).flat_map(|(&word, start)| {
        std::iter::successors(Some(word), |&rest| Some(rest & rest.wrapping_sub(1)))
            .take_while(|&rest| rest != 0)
            .map(move |rest| start + rest.trailing_zeros() as usize)
    })
}

/// Each is a first page and a count.
fn runs(pages: impl Iterator<Item = usize>) -> Vec<(usize, usize)> {
    let mut runs: Vec<(usize, usize)> = Vec::new();
    for page in pages {
        match runs.last_mut() {
            Some((first, count)) if *first + *count == page => *count += 1,
            _ => runs.push((page, 1)),
        }
    }
    runs
}

fn slice(memory: &HostMemory, first: usize, count: usize) -> Option<VolatileSlice<'_>> {
    let (start, length) = (first.checked_mul(PAGE_SIZE)?, count.checked_mul(PAGE_SIZE)?);
    let slice = memory.bytes().subslice(start, length).ok();
    slice.filter(|slice| !slice.is_empty())
}

fn page(memory: &HostMemory, number: usize) -> VolatileSlice<'_> {
    slice(memory, number, 1).expect("the page lies in its region")
}

fn is_zero(page: &VolatileSlice<'_>) -> bool {
    are_equal(page, None)
}

/// `None` stands for zeros. A write that races with this is seen in a later round.
fn are_equal(page: &VolatileSlice<'_>, other: Option<&VolatileSlice<'_>>) -> bool {
    let start = |page: &VolatileSlice<'_>| {
        assert_eq!(page.len(), PAGE_SIZE);
        page.ptr_guard().as_ptr()
    };
    let (page, other) = (start(page), other.map_or(ZERO_PAGE.as_ptr(), start));
    // SAFETY: Both start a whole page that is borrowed, and no reference into guest memory is made.
    unsafe { libc::memcmp(page.cast(), other.cast(), PAGE_SIZE) == 0 }
}

fn send_runs(
    link: &mut Link,
    region: u32,
    memory: &HostMemory,
    runs: &[(usize, usize)],
) -> Result<u64, Error> {
    let (mut list, mut slices) = (region.to_le_bytes().to_vec(), Vec::new());
    for &(first, count) in runs {
        list.extend((first as u64).to_le_bytes());
        list.extend((count as u32).to_le_bytes());
        slices.extend(slice(memory, first, count));
    }
    link.tell(Kind::Pages, &list)?;
    link.send_memory(&slices)?;
    Ok(slices.iter().map(|slice| slice.len() as u64).sum())
}

/// Reads the pages that a message lists, and gives how many bytes they were.
pub(super) fn receive(
    link: &mut Link,
    regions: &[Arc<HostMemory>],
    list: &[u8],
) -> Result<u64, Error> {
    let slices = locate(regions, list);
    let slices = slices.ok_or_else(|| link.violation("pages outside the guest's memory"))?;
    link.receive_memory(&slices)?;
    Ok(slices.iter().map(|slice| slice.len() as u64).sum())
}

fn locate<'a>(regions: &'a [Arc<HostMemory>], list: &[u8]) -> Option<Vec<VolatileSlice<'a>>> {
    let (&region, list) = list.split_first_chunk()?;
    let memory = regions.get(u32::from_le_bytes(region) as usize)?;
    let (runs, []) = list.as_chunks::<RUN_SIZE>() else {
        return None;
    };
    let locate_run = |run: &[u8; RUN_SIZE]| {
        let first = u64::from_le_bytes(*run.first_chunk()?) as usize;
        slice(
            memory,
            first,
            u32::from_le_bytes(*run.last_chunk()?) as usize,
        )
    };
    runs.iter().map(locate_run).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(stent_testkit::seeded(256))]

        #[test]
        fn runs_cover_exactly_the_bits_that_are_set(words in any::<[u64; 3]>()) {
            let mut covered = [0; 3];
            for (first, count) in runs(set_bits(&words, 64)) {
                (first..first + count).for_each(|page| covered[page / 64 - 1] ^= 1 << (page % 64));
            }
            prop_assert_eq!(covered, words);
        }

        #[test]
        fn only_runs_within_a_region_are_taken(
            region in 0..3u32,
            first in prop_oneof![0..10u64, Just(1 << 52), Just(u64::MAX)],
            count in prop_oneof![0..10u32, Just(u32::MAX)],
        ) {
            let regions = [Arc::new(HostMemory::new(8 * PAGE_SIZE).unwrap())];
            let list = [&region.to_le_bytes()[..], &first.to_le_bytes(), &count.to_le_bytes()];
            let fits = region == 0 && count > 0 && first.saturating_add(count.into()) <= 8;
            prop_assert_eq!(locate(&regions, &list.concat()).is_some(), fits);
            prop_assert!(locate(&regions, &list.concat()[..15]).is_none());
        }
    }
}
