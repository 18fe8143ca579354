//! Makes text of a file, and keeps text from a guest, a peer or a file from acting on whatever
//! shows it.
//!
//! Such text travels unchanged, and goes through one of these functions where it is shown. They
//! agree on which characters are more than text, and differ in how they spell them out.

use std::fmt::Write;

use encoding_rs::{Encoding, UTF_8};

/// Bytes that are not text. The message follows the file's name.
#[derive(Debug, thiserror::Error)]
#[error("is not UTF-8 or UTF-16 text from line {0} on")]
pub struct NotText(usize);

/// Reads UTF-8, or UTF-16 that starts with a byte order mark. It drops the mark.
pub fn decode(bytes: &[u8]) -> Result<String, NotText> {
    decode_as(bytes, "utf-8")
}

/// Like [`decode`], for a file that names its encoding. A byte order mark counts for more.
pub fn decode_as(bytes: &[u8], label: &str) -> Result<String, NotText> {
    // A name that could be read as ASCII was not written in UTF-16.
    let encoding = Encoding::for_label(label.as_bytes()).map_or(UTF_8, Encoding::output_encoding);
    let (text, _, is_malformed) = encoding.decode(bytes);
    match text.find(|letter| letter == '\0' || is_malformed && letter == '\u{FFFD}') {
        Some(offset) => Err(NotText(text[..offset].matches('\n').count() + 1)),
        None => Ok(text.trim_start_matches('\u{FEFF}').into()),
    }
}

/// Whether it would act on a terminal, end or reorder a line, or spoil XML.
fn acts(letter: char) -> bool {
    let reorders = matches!(
        letter,
        '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}'
    );
    let ends_a_line = matches!(letter, '\u{2028}' | '\u{2029}');
    let is_no_xml = matches!(letter, '\u{fffe}' | '\u{ffff}');
    letter.is_control() || reorders || ends_a_line || is_no_xml
}

/// For part of one line, in a log or on a terminal. A second pass changes nothing.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for letter in text.chars() {
        match acts(letter) {
            true => shown.extend(letter.escape_default()),
            false => shown.push(letter),
        }
    }
    shown
}

/// For a whole output, whose line feeds stay. The spelling is JSON's, which leaves some of these
/// characters bare in its strings, so a document keeps its meaning.
pub fn printable_lines(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for letter in text.chars() {
        match acts(letter) && letter != '\n' {
            true => _ = write!(shown, "\\u{:04x}", u32::from(letter)),
            false => shown.push(letter),
        }
    }
    shown
}

/// For XML, between tags or in an attribute's double quotes.
pub fn xml(text: &str) -> String {
    let text = printable(text).replace('&', "&amp;").replace('"', "&quot;");
    text.replace('<', "&lt;").replace('>', "&gt;")
}

/// For between the quotes of a label in Prometheus' text format, which can hold a line feed.
pub fn prometheus_label(text: &str) -> String {
    let line = |line| printable(line).replace('\\', r"\\").replace('"', r#"\""#);
    Vec::from_iter(text.split('\n').map(line)).join(r"\n")
}

/// At most `limit` characters of `text`, ending in a mark if there were more.
pub fn shorten(text: &str, limit: usize) -> String {
    match text.chars().nth(limit) {
        None => text.into(),
        Some(_) => (text.chars().take(limit.saturating_sub(1)).chain(['…'])).collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Those past the first plane are all plain, and one stands for them.
    fn every_character() -> String {
        ('\0'..='\u{ffff}').chain(['🫀']).collect()
    }

    #[test]
    fn what_would_act_is_spelt_out_and_the_rest_stays() {
        let forged = "a\n\r\x1b[2J\u{9b}\u{202e}\u{2028}\x7f";
        let spelt = r"a\n\r\u{1b}[2J\u{9b}\u{202e}\u{2028}\u{7f}";
        assert_eq!(printable(forged), spelt);
        for plain in [spelt, r#"C:\données "病院" <עברית> 🫀"#] {
            assert_eq!(printable(plain), plain);
        }
        assert!(!printable(&every_character()).contains(acts));
    }

    #[test]
    fn json_keeps_its_meaning() {
        let value = serde_json::json!({ "name": every_character() });
        let shown = printable_lines(&format!("{value:#}"));
        assert_eq!(shown.matches(acts).collect::<String>(), "\n\n");
        assert!(shown.parse::<serde_json::Value>().unwrap() == value);
    }

    #[test]
    fn xml_holds_only_the_text() {
        let text = every_character() + "]]></a><b>";
        let source = format!("<a b=\"{0}\">{0}</a>", xml(&text));
        let document = roxmltree::Document::parse(&source).unwrap();
        let (root, expected) = (document.root_element(), printable(&text));
        assert!(root.text() == Some(&expected) && root.attribute("b") == Some(&expected));
    }

    #[test]
    fn a_label_ends_neither_its_quotes_nor_its_line() {
        assert_eq!(prometheus_label("a\\\"} 1\nb\r"), r#"a\\\"} 1\nb\\r"#);
    }

    #[test]
    fn only_what_is_too_long_is_shortened() {
        assert_eq!([3, 2].map(|limit| shorten("äöü", limit)), ["äöü", "ä…"]);
    }
}
