//! vm.toml(5), made from `docs/configuration.md`.
//!
//! A table is too wide for a terminal, so each row becomes a paragraph that its first cell tags.

use std::mem;

use pulldown_cmark::{Event, HeadingLevel, Options, Parser, Tag, TagEnd};

const START: &str = concat!(
    ".TH VM.TOML 5 \"\" \"stent ",
    env!("CARGO_PKG_VERSION"),
    "\" \"stent manual\"\n.ad l\n.nh\n.SH NAME\nvm.toml \\- the settings of a stent VM\n"
);
const END: &str = ".SH \"SEE ALSO\"\n\\fBstent\\-run\\fR(1), \\fBstent\\-create\\fR(1), and the \
                   manual that starts at /usr/share/doc/stent/README.md\n";
/// The columns whose cells need no label.
const PROSE: [&str; 2] = ["Meaning", "Holds"];

#[derive(Default)]
struct Writer {
    page: String,
    /// The text of the block that is open.
    text: String,
    columns: Vec<String>,
    cells: Vec<String>,
}

pub fn page(markdown: &str) -> String {
    let mut writer = Writer::default();
    Parser::new_ext(markdown, Options::ENABLE_TABLES).for_each(|event| writer.take(event));
    [START, &writer.page, END].concat()
}

impl Writer {
    fn take(&mut self, event: Event<'_>) {
        match event {
            Event::Text(text) => self.text += &escape(&text),
            Event::Code(code) => self.text += &format!("\\fB{}\\fR", escape(&code)),
            Event::SoftBreak => self.text += " ",
            Event::Start(Tag::Strong | Tag::Emphasis) => self.text += "\\fI",
            Event::End(TagEnd::Strong | TagEnd::Emphasis) => self.text += "\\fR",
            Event::End(end) => self.close(end),
            _ => {}
        }
    }

    fn close(&mut self, end: TagEnd) {
        if end == TagEnd::Link {
            return;
        }
        let text = mem::take(&mut self.text);
        match end {
            TagEnd::Heading(HeadingLevel::H1) => self.page += ".SH DESCRIPTION\n",
            TagEnd::Heading(HeadingLevel::H2) => self.block(".SH", &plain(&text).to_uppercase()),
            TagEnd::Heading(_) => self.block(".SS", &plain(&text)),
            TagEnd::Paragraph => self.block(".PP", &text),
            TagEnd::Item => self.block(".IP \\(bu 2", &text),
            TagEnd::CodeBlock => {
                self.block(".PP\n.RS\n.nf", &text);
                self.page += ".fi\n.RE\n";
            }
            TagEnd::TableCell => self.cells.push(text),
            TagEnd::TableHead => self.columns = mem::take(&mut self.cells),
            TagEnd::TableRow => self.row(),
            _ => {}
        }
    }

    fn row(&mut self) {
        let mut cells = mem::take(&mut self.cells).into_iter();
        self.block(".TP", &cells.next().unwrap_or_default());
        let labelled = self.columns.iter().skip(1).zip(cells);
        let (prose, others): (Vec<_>, Vec<_>) = labelled
            .filter(|(_, cell)| !cell.is_empty())
            .partition(|(column, _)| PROSE.contains(&column.as_str()));
        let prose = prose.into_iter().map(|(_, cell)| cell);
        let others = others
            .iter()
            .map(|(column, cell)| format!("{column}: {cell}"));
        for line in Vec::from_iter(prose.chain(others)) {
            self.block(".br", &line);
        }
    }

    fn block(&mut self, request: &str, text: &str) {
        self.page += &format!("{request}\n");
        for line in text.lines() {
            // So that no line is taken for a request.
            self.page += &format!("\\&{line}\n");
        }
    }
}

fn plain(text: &str) -> String {
    text.replace("\\fB", "")
        .replace("\\fR", "")
        .replace("\\(aq", "'")
}

/// Keeps ASCII's own marks, so that what is copied from the page works.
fn escape(text: &str) -> String {
    let text = text.replace('\\', "\\e").replace('-', "\\-");
    text.replace('\'', "\\(aq").replace('~', "\\(ti")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_is_a_tagged_paragraph_and_text_is_never_a_request() {
        let page = page(
            "## The VM's `keys`\n\n.so [a](b.md) `C:\\x`\n\n\
             | Key | Default | Meaning | QEMU |\n|-|-|-|-|\n| `io-poll` | | Polls | `-x` |\n",
        );
        let expected = ".SH\n\\&THE VM'S KEYS\n.PP\n\\&.so a \\fBC:\\ex\\fR\n\
                        .TP\n\\&\\fBio\\-poll\\fR\n.br\n\\&Polls\n.br\n\\&QEMU: \\fB\\-x\\fR\n";
        assert_eq!(page, [START, expected, END].concat());
    }
}
