//! A limit on nesting, checked before the parser recurses.
//!
//! The parser's own limits of 80 brackets and 80 dotted parts multiply, to 6,400 levels of
//! recursion, and an embedder's thread may have a small stack.

use toml_parser::Source;
use toml_parser::lexer::TokenKind;

/// For brackets within brackets, and for the parts of one dotted key. Real files reach three.
pub(super) const LIMIT: usize = 8;

/// The offset at which the text goes past the limit.
pub(super) fn excess(text: &str) -> Option<usize> {
    let mut awaited = Vec::new();
    let mut parts = 1;
    let token = Source::new(text).lex().find(|token| {
        match token.kind() {
            TokenKind::LeftSquareBracket => awaited.push(TokenKind::RightSquareBracket),
            TokenKind::LeftCurlyBracket => awaited.push(TokenKind::RightCurlyBracket),
            TokenKind::Dot => parts += 1,
            TokenKind::Equals | TokenKind::Comma | TokenKind::Newline => parts = 1,
            kind => _ = awaited.pop_if(|closer| *closer == kind),
        }
        awaited.len().max(parts) > LIMIT
    });
    token.map(|token| token.span().start())
}
