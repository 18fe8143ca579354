//! The code in the manual's pages.

use std::fs;
use std::path::Path;

use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag, TagEnd};

pub struct Code {
    pub page: String,
    pub heading: String,
    /// A block's, as its fence names it. Code within a sentence has none.
    pub language: Option<String>,
    pub text: String,
}

pub fn all_code() -> Vec<Code> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let pages = stent_testkit::names_in(&root.join("docs")).into_iter();
    let pages = pages.filter(|name| name.ends_with(".md"));
    let pages = pages.map(|name| format!("docs/{name}"));
    let code = |page: String| code_in(&page, &fs::read_to_string(root.join(&page)).unwrap());
    pages.chain(["README.md".into()]).flat_map(code).collect()
}

fn code_in(page: &str, markdown: &str) -> Vec<Code> {
    let (mut found, mut heading) = (Vec::new(), String::new());
    let (mut language, mut words) = (String::new(), String::new());
    for event in Parser::new_ext(markdown, Options::ENABLE_TABLES) {
        let mut add = |language, text| {
            found.push(Code {
                page: page.into(),
                heading: heading.clone(),
                language,
                text,
            });
        };
        match event {
            Event::Start(Tag::Heading { .. }) => words.clear(),
            Event::End(TagEnd::Heading(_)) => heading = words.clone(),
            Event::Start(Tag::CodeBlock(kind)) => {
                language = match kind {
                    CodeBlockKind::Fenced(name) if !name.is_empty() => name.into_string(),
                    _ => panic!("{page}: a block under {heading:?} names no language"),
                };
                words.clear();
            }
            Event::End(TagEnd::CodeBlock) => add(Some(language.clone()), words.clone()),
            Event::Code(text) => add(None, text.into_string()),
            Event::Text(text) => words += &text,
            _ => {}
        }
    }
    found
}

/// The shell blocks under a heading. If their number changes, so must the test.
#[track_caller]
pub fn recipe<const STEPS: usize>(heading: &str) -> [String; STEPS] {
    let mut code = all_code();
    code.retain(|it| it.heading == heading && it.language.as_deref() == Some("sh"));
    let steps = Vec::from_iter(code.into_iter().map(|it| it.text));
    let count = steps.len();
    let steps = steps.try_into();
    steps.unwrap_or_else(|_| panic!("{heading:?} has {count} shell blocks, not {STEPS}"))
}
