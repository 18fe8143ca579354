//! Edits to text that is right.

use crate::Input;

const TOKENS: &[&str] = &[
    ",",
    "=",
    "-",
    "+",
    ":",
    ".",
    "/",
    " ",
    "\"",
    "'",
    "[",
    "]",
    "{",
    "}",
    "\n",
    "\r\n",
    "\\",
    "#",
    "%",
    "0",
    "0x",
    "e9",
    "é",
    "İ",
    "\u{A0}",
    "\u{FEFF}",
    "\u{1B}",
    "\u{10FFFF}",
    "K",
    "M",
    "G",
    "T",
    "iB",
    "ns",
    "us",
    "ms",
    "s",
    "min",
    "h",
    "on",
    "off",
    "auto",
    "\\u0000",
    "~",
];

/// `text`, often as it is.
pub fn edited(input: &mut Input<'_>, text: &str) -> String {
    let mut text = text.to_owned();
    while input.one_in(2) && text.len() < 1 << 16 {
        let mut start = text.floor_char_boundary(input.index(text.len() + 1));
        let mut end = text.floor_char_boundary(start + input.pick(&[0, 0, 1, 4, 99]));
        let new = match input.below(8) {
            ..4 => {
                // In place of the next number.
                start += text[start..]
                    .find(|it: char| it.is_ascii_digit())
                    .unwrap_or(0);
                let rest = text[start..].trim_start_matches(|it: char| it.is_ascii_digit());
                end = text.len() - rest.len();
                input.number().to_string()
            }
            4 | 5 => input
                .pick(TOKENS)
                .repeat(input.pick(&[1, 1, 1, 1, 1, 2, 40, 3000])),
            6 => text[start..end].repeat(input.pick(&[0, 2, 300])),
            _ => String::from_utf8_lossy(input.bytes(12)).into(),
        };
        text.replace_range(start..end, &new);
    }
    text
}
