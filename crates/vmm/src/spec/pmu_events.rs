//! The `pmu-events` setting.

use std::fmt;
use std::str::FromStr;

use stent_host::MAX_FILTERED_EVENTS;

use crate::Error;

/// perf's name for an event, its codes on Intel and on AMD's Zen, and Intel's fixed counter for it.
const NAMED: [(&str, u64, u64, Option<u32>); 7] = [
    ("instructions", 0x00C0, 0x00C0, Some(0)),
    ("cycles", 0x003C, 0x0076, Some(1)),
    ("ref-cycles", 0x013C, 0x1_0000_0120, Some(2)),
    ("branches", 0x00C4, 0x00C2, None),
    ("branch-misses", 0x00C5, 0x00C3, None),
    ("cache-references", 0x4F2E, 0xFF60, None),
    ("cache-misses", 0x412E, 0x0964, None),
];
/// The selector and the unit mask. AMD's selector has four more bits, from bit 32.
const CODE_BITS: u64 = 0xF_0000_FFFF;

/// Which events a guest's performance counters may count; the others stay at zero. It parses from
/// a list to allow, as in `cycles,instructions,r01c2`, or to deny, as in `all,-cache-misses`. The
/// names and the raw codes are perf's.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PmuEvents {
    pub(crate) deny: bool,
    /// Each event's codes on Intel and on AMD.
    events: Vec<(u64, u64)>,
}

impl PmuEvents {
    /// The codes for a processor, and its fixed counters that count the same events.
    pub(crate) fn codes(&self, amd: bool) -> (Vec<u64>, u32) {
        if amd {
            return (self.events.iter().map(|&(_, amd)| amd).collect(), 0);
        }
        let codes: Vec<_> = self.events.iter().map(|&(intel, _)| intel).collect();
        let listed = NAMED.iter().filter(|(_, intel, ..)| codes.contains(intel));
        let fixed = listed
            .filter_map(|&(.., counter)| counter)
            .map(|counter| 1 << counter)
            .sum();
        (codes, fixed)
    }
}

impl FromStr for PmuEvents {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let mut words = text.split(',').map(str::trim).peekable();
        let deny = words.next_if_eq(&"all").is_some();
        let event = |word: &str| {
            let name = if deny {
                word.strip_prefix('-')
            } else {
                Some(word)
            };
            name.and_then(codes_of).ok_or_else(|| {
                Error::config(format_args!(
                    "`{word}` is not an event here; list events to allow, or `all` and events to \
                     deny with `-`, from {} and raw codes such as r01c2",
                    NAMED.map(|(name, ..)| name).join(", ")
                ))
            })
        };
        let events: Vec<_> = words.map(event).collect::<Result<_, _>>()?;
        if events.len() > MAX_FILTERED_EVENTS {
            return Err(Error::config(format_args!(
                "KVM's filter holds {MAX_FILTERED_EVENTS} events; list fewer"
            )));
        }
        Ok(Self { deny, events })
    }
}

impl fmt::Display for PmuEvents {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sign = if self.deny { "-" } else { "" };
        let events = self.events.iter().map(|&codes| {
            match NAMED
                .iter()
                .find(|&&(_, intel, amd, _)| (intel, amd) == codes)
            {
                Some((name, ..)) => format!("{sign}{name}"),
                None => format!("{sign}r{:04x}", codes.0),
            }
        });
        let words = self.deny.then(|| "all".into()).into_iter().chain(events);
        formatter.write_str(&Vec::from_iter(words).join(","))
    }
}

fn codes_of(name: &str) -> Option<(u64, u64)> {
    if let Some(&(_, intel, amd, _)) = NAMED.iter().find(|(known, ..)| *known == name) {
        return Some((intel, amd));
    }
    let code = u64::from_str_radix(name.strip_prefix('r')?, 16).ok()?;
    (code & !CODE_BITS == 0).then_some((code, code))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_covers_each_vendor_and_the_fixed_counter() {
        let allowed: PmuEvents = "cycles, r00c0,branches".parse().unwrap();
        assert!(!allowed.deny);
        assert_eq!(allowed.codes(false), (vec![0x3C, 0xC0, 0xC4], 0b11));
        assert_eq!(allowed.codes(true), (vec![0x76, 0xC0, 0xC2], 0));

        let denied: PmuEvents = "all,-ref-cycles".parse().unwrap();
        assert_eq!(
            (denied.deny, denied.codes(false)),
            (true, (vec![0x13C], 0b100))
        );
        for text in ["", "-cycles", "all,cycles", "r10000", "cycle"] {
            assert!(text.parse::<PmuEvents>().is_err(), "{text}");
        }
    }
}
