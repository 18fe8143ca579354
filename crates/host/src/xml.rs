//! Reading XML that anyone may have written.

use roxmltree::Document;
use xmlparser::{ElementEnd, Token, Tokenizer};

use crate::text::{NotText, decode_as};

const MAX_DEPTH: usize = 64;
const MAX_ATTRIBUTES: usize = 128;
const MAX_NAMESPACES: usize = 64;

/// The message follows the file's name.
#[derive(Debug, thiserror::Error)]
pub enum XmlError {
    #[error("is not well-formed XML: {0}")]
    Malformed(#[from] roxmltree::Error),
    #[error("is not well-formed XML: {0}")]
    BadToken(#[from] xmlparser::Error),
    #[error("has more than {0} {1}")]
    Limit(usize, &'static str),
}

/// Reads the encoding that the byte order mark or the declaration names, and drops the declaration.
pub fn decode(bytes: &[u8]) -> Result<String, NotText> {
    let text = decode_as(bytes, declared_encoding(bytes).unwrap_or("utf-8"))?;
    let rest = text.trim_start().strip_prefix("<?xml ");
    let body = rest.and_then(|rest| Some(rest.split_once("?>")?.1));
    Ok(body.unwrap_or(&text).into())
}

fn declared_encoding(bytes: &[u8]) -> Option<&str> {
    let start = bytes.utf8_chunks().next()?.valid();
    let (_, rest) = start.split_once("?>")?.0.split_once("encoding")?;
    rest.split(['"', '\'']).nth(1)
}

/// Refuses entities of the document's own, and what would overflow roxmltree's stack or stall it.
pub fn parse(text: &str) -> Result<Document<'_>, XmlError> {
    // How many namespaces each open element has in scope.
    let (mut scopes, mut attributes) = (Vec::<usize>::new(), 0);
    for token in Tokenizer::from(text) {
        match token? {
            Token::ElementStart { .. } => {
                scopes.push(scopes.last().copied().unwrap_or(0));
                attributes = 0;
            }
            Token::Attribute { prefix, local, .. } => {
                attributes += 1;
                if let Some(scope) = scopes.last_mut() {
                    *scope += usize::from(prefix == "xmlns" || local == "xmlns");
                }
            }
            Token::ElementEnd {
                end: ElementEnd::Close(..) | ElementEnd::Empty,
                ..
            } => _ = scopes.pop(),
            _ => {}
        }
        let namespaces = scopes.last().copied().unwrap_or(0);
        for (count, most, what) in [
            (scopes.len(), MAX_DEPTH, "levels of elements"),
            (attributes, MAX_ATTRIBUTES, "attributes in one tag"),
            (namespaces, MAX_NAMESPACES, "namespaces"),
        ] {
            if count > most {
                return Err(XmlError::Limit(most, what));
            }
        }
    }
    Ok(Document::parse(text)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_would_exhaust_the_parser_is_refused() {
        let tag = |name: &str| {
            let attributes = String::from_iter((0..100_000).map(|it| format!(" {name}{it}='a'")));
            format!("<a{attributes}/>")
        };
        for (text, cause) in [
            ("<a b='/>'>".repeat(100_000), "levels"),
            (tag("b"), "attributes"),
            (tag("xmlns:b"), "namespaces"),
            ("<!DOCTYPE a [<!ENTITY b 'c'>]><a>&b;</a>".into(), "DTD"),
        ] {
            let message = parse(&text).unwrap_err().to_string();
            assert!(message.contains(cause), "{message}");
        }
        assert!(parse(&("<a>".repeat(MAX_DEPTH) + &"</a>".repeat(MAX_DEPTH))).is_ok());
    }
}
