//! Adding stent's own commands to an answer file.
//!
//! They are spliced into its text, so every byte of the owner's stays as it was.

use roxmltree::{Document, Error, Node};

use super::answers::NAMESPACE;

const WCM: &str = "http://schemas.microsoft.com/WMIConfig/2002/State";
pub(super) const SHELL_SETUP: &str = "Microsoft-Windows-Shell-Setup";
const MAX_ORDER: u32 = 500;
/// Those that tell an element from its namesakes.
const KEYS: [&str; 3] = ["pass", "name", "processorArchitecture"];

pub(super) struct Command {
    description: &'static str,
    /// Setup takes 259 characters.
    line: &'static str,
}

/// A clock in UTC is right in any zone, in summer and in winter, and on any host.
pub(super) const KEEP_UTC: Command = Command {
    description: "stent: read the hardware clock as UTC",
    line: r"reg.exe add HKLM\SYSTEM\CurrentControlSet\Control\TimeZoneInformation /v RealTimeIsUniversal /t REG_DWORD /d 1 /f",
};

/// The disc's letter is not known, and a command that fails may stop Setup.
pub(super) const INSTALL_TOOLS: Command = Command {
    description: "stent: install the guest agent",
    line: r#"cmd.exe /c "(for %d in (D E F G H I J K L M N O P Q R S T U V W X Y Z) do if exist %d:\stent\prepare.ps1 powershell.exe -NoProfile -ExecutionPolicy Bypass -File %d:\stent\prepare.ps1 stage) &amp; exit 0""#,
};

/// An element's name and attributes.
type Tag<'a> = (&'a str, &'a [(&'a str, &'a str)]);

/// An answer file that answers nothing.
pub(super) fn blank() -> String {
    format!("<unattend xmlns=\"{NAMESPACE}\" xmlns:wcm=\"{WCM}\">\n</unattend>\n")
}

/// Setup takes up a file at its start only if it has this pass, and then insists on a `Key`. An
/// empty one leaves the edition, the disk and the rest to be asked.
pub(super) fn add_first_pass(text: &mut String) -> Result<(), Error> {
    let path: [Tag<'_>; 3] = [
        ("settings", &[("pass", "windowsPE")]),
        ("component", &component("Microsoft-Windows-Setup")),
        ("UserData", &[]),
    ];
    insert(text, &path, |_| "<ProductKey><Key/></ProductKey>".into())
}

/// `name` has nothing that XML would need escaped.
pub(super) fn add_computer_name(text: &mut String, name: &str) -> Result<(), Error> {
    let path: [Tag<'_>; 3] = [
        ("settings", &[("pass", "specialize")]),
        ("component", &component(SHELL_SETUP)),
        ("ComputerName", &[]),
    ];
    insert(text, &path, |_| name.into())
}

/// It runs in the specialize pass, after the file's own.
pub(super) fn add(text: &mut String, command: &Command) -> Result<(), Error> {
    let path: [Tag<'_>; 4] = [
        ("settings", &[("pass", "specialize")]),
        ("component", &component("Microsoft-Windows-Deployment")),
        ("RunSynchronous", &[]),
        ("RunSynchronousCommand", &[("wcm:action", "add")]),
    ];
    insert(text, &path, |siblings| {
        format!(
            "<Order>{}</Order><Description>{}</Description><Path>{}</Path>",
            free_order(siblings),
            command.description,
            command.line
        )
    })
}

fn component(name: &str) -> [(&str, &str); 5] {
    [
        ("name", name),
        ("processorArchitecture", "amd64"),
        ("publicKeyToken", "31bf3856ad364e35"),
        ("language", "neutral"),
        ("versionScope", "nonSxS"),
    ]
}

/// The one after the last, or the highest that is free if the last is the limit.
fn free_order(commands: &[Node<'_, '_>]) -> u32 {
    let taken: Vec<u32> = matching(commands, ("Order", &[]))
        .iter()
        .filter_map(|order| order.text()?.trim().parse().ok())
        .collect();
    let next = taken.iter().max().map_or(1, |last| last.saturating_add(1));
    let free = (1..=next.min(MAX_ORDER)).rfind(|order| !taken.contains(order));
    free.unwrap_or(next)
}

fn matching<'a>(parents: &[Node<'a, 'a>], (name, attributes): Tag<'_>) -> Vec<Node<'a, 'a>> {
    let has_keys = |node: &Node<'_, '_>| {
        let mut keys = attributes.iter().filter(|(key, _)| KEYS.contains(key));
        keys.all(|&(key, value)| {
            (node.attribute(key)).is_some_and(|it| it.eq_ignore_ascii_case(value))
        })
    };
    (parents.iter().flat_map(Node::children))
        .filter(|node| node.has_tag_name((NAMESPACE, name)) && has_keys(node))
        .collect()
}

/// Adds the last element of `path`, and those above it that are missing. `contents` gets its
/// namesakes.
fn insert(
    text: &mut String,
    path: &[Tag<'_>],
    contents: impl FnOnce(&[Node<'_, '_>]) -> String,
) -> Result<(), Error> {
    let document = Document::parse(text)?;
    let (mut parents, mut missing) = (vec![document.root_element()], path);
    let siblings = loop {
        let found = matching(&parents, missing[0]);
        if found.is_empty() || missing.len() == 1 {
            break found;
        }
        (parents, missing) = (found, &missing[1..]);
    };
    let parent = parents[0];

    let mut new = contents(&siblings);
    for (depth, (name, attributes)) in missing.iter().enumerate().rev() {
        let mut attributes = attributes.to_vec();
        if depth == 0 && parent.default_namespace() != Some(NAMESPACE) {
            attributes.push(("xmlns", NAMESPACE));
        }
        if depth == 0 && parent.lookup_namespace_uri(Some("wcm")) != Some(WCM) {
            attributes.push(("xmlns:wcm", WCM));
        }
        let spell = |(key, value): &(_, _)| format!(" {key}=\"{value}\"");
        let attributes: String = attributes.iter().map(spell).collect();
        new = format!("<{name}{attributes}>{new}</{name}>");
    }

    let source = &text[parent.range()];
    let end = parent.range().end;
    let (range, new) = if let Some(last) = matching(&[parent], (missing[0].0, &[])).last() {
        (last.range().end..last.range().end, new)
    } else if source.ends_with("/>") {
        let name = source[1..].split(['/', ' ', '\t', '\r', '\n']).next();
        (
            end - 2..end,
            format!(">{new}</{}>", name.unwrap_or_default()),
        )
    } else {
        let closing_tag = text[..end].rfind("</").unwrap_or(end);
        (closing_tag..closing_tag, new)
    };
    text.replace_range(range, &new);
    Ok(())
}
