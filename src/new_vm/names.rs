//! From a directory's name to one that a guest or the kernel takes.

use uuid::Uuid;

/// The most that NetBIOS allows, and Linux for a network interface.
pub(crate) const SHORT: usize = 15;
/// The most in a label of DNS.
pub(crate) const LONG: usize = 63;
/// Of the number at a name's end, with its hyphen.
const LONGEST_NUMBER: usize = 7;
const DIGEST_LENGTH: usize = 4;

/// ASCII letters, digits and inner hyphens, and never digits alone. A number at the end stays. If
/// anything else changes, a digest keeps the name apart from others like it.
pub(crate) fn fit(name: &str, limit: usize) -> String {
    let words = name.split(|letter: char| !letter.is_ascii_alphanumeric());
    let mut plain = Vec::from_iter(words.filter(|word| !word.is_empty())).join("-");
    if !plain.contains(|letter: char| letter.is_ascii_alphabetic()) {
        plain = format!("vm-{plain}").trim_end_matches('-').into();
    }
    if plain == name && plain.len() <= limit {
        return plain;
    }
    let without_number = |text: &'_ str| -> usize {
        let stem = text.trim_end_matches(|letter: char| letter.is_ascii_digit());
        let end = stem.strip_suffix('-').unwrap_or(stem).len();
        end.max(text.len().saturating_sub(LONGEST_NUMBER))
    };
    let (stem, number) = plain.split_at(without_number(&plain));
    let digest = Uuid::new_v5(&Uuid::nil(), &name.as_bytes()[..without_number(name)]).to_string();
    let stem = &stem[..stem.len().min(limit - number.len() - DIGEST_LENGTH)];
    let has_letter = stem.contains(|letter: char| letter.is_ascii_alphabetic());
    let stem = if has_letter { stem } else { "vm" };
    format!("{stem}{}{number}", &digest[..DIGEST_LENGTH])
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use stent_testkit::seeded;

    use super::*;

    #[test]
    fn a_name_that_fits_stays_and_others_stay_apart() {
        assert_eq!(fit("Desk-001", SHORT), "Desk-001");
        for pair in [
            ["radiology-workstation-1", "radiology-workbench-1"],
            ["病院", "薬局"],
            ["ward.1", "ward_1"],
            ["ward 1", "ward-1"],
            ["42", "vm-42"],
        ] {
            assert_ne!(fit(pair[0], SHORT), fit(pair[1], SHORT));
        }
    }

    #[test]
    fn every_name_is_valid_and_keeps_its_number() {
        proptest!(seeded(512), |(stem in "[a-c0-9 ._é病-]{0,24}", number in 1..9999u32)| {
            let suffix = format!("-{number:03}");
            let numbered = fit(&format!("{stem}{suffix}"), SHORT);
            prop_assert!(numbered.ends_with(&suffix), "{numbered}");
            for name in [numbered, fit(&stem, SHORT)] {
                prop_assert!(name.len() <= SHORT && name.trim_matches('-') == name, "{name}");
                prop_assert!(name.chars().all(|it| it.is_ascii_alphanumeric() || it == '-'));
                prop_assert!(name.contains(|it: char| it.is_ascii_alphabetic()), "{name}");
            }
        });
    }
}
