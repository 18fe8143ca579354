//! What in an answer file may not suit the VM, each with its remedy.

use roxmltree::{Document, Node};

use super::answers::{has_x64_settings, named, names_any};

/// As virtio-win's disc names those that Setup needs to see a disk.
const STORAGE_DRIVERS: [&str; 2] = ["vioscsi", "viostor"];

/// What Setup will find.
#[derive(Clone, Copy)]
pub(super) struct Machine {
    pub is_bios: bool,
    pub disks: usize,
}

/// Without a `machine`, Setup has run already. It gets `drivers` from us.
pub(super) fn all(
    document: &Document<'_>,
    first_pass: &[Node<'_, '_>],
    machine: Option<Machine>,
    drivers: &[&str],
) -> Vec<String> {
    let installing = machine.map(|machine| of_first_pass(first_pass, machine, drivers));
    let mut doubts = installing.unwrap_or_default();
    doubts.extend(
        of_any_pass(document, machine.is_some())
            .into_iter()
            .map(String::from),
    );
    doubts
}

fn lowercase(node: Node<'_, '_>) -> String {
    node.text().unwrap_or_default().trim().to_lowercase()
}

fn of_first_pass(first_pass: &[Node<'_, '_>], machine: Machine, drivers: &[&str]) -> Vec<String> {
    let all = |name| first_pass.iter().flat_map(move |&pass| named(pass, name));
    let mut doubts = Vec::new();
    let mut doubt = |text: &str| doubts.push(text.to_owned());
    if !has_x64_settings(first_pass) {
        doubt(
            "has nothing for the windowsPE pass, so Setup will ask its first questions; add that \
             pass to install unattended",
        );
    }
    let is_for_uefi = all("Type").any(|kind| lowercase(kind) == "efi");
    match (all("CreatePartition").count(), is_for_uefi, machine.is_bios) {
        (1.., false, false) => doubt(
            "makes partitions for a BIOS, and the VM has UEFI; add one of type EFI, or use \
             `--firmware bios`, or Setup will refuse the disk",
        ),
        (1.., true, true) => doubt(
            "makes partitions for UEFI, and the VM has a BIOS; remove those of type EFI and MSR, \
             and make the first one active, or Setup will refuse the disk",
        ),
        _ => {}
    }
    let numbers = all("DiskID").filter_map(|id| lowercase(id).parse::<usize>().ok());
    match numbers.max() {
        Some(number) if number >= machine.disks => doubt(&format!(
            "uses disk {number}, and the VM's last is disk {}, so Setup will stop; change each \
             `DiskID` to 0, or add a `[[disk]]`",
            machine.disks - 1
        )),
        Some(number @ 1..) => doubt(&format!(
            "uses disk {number}, which is not the system disk, and may erase it; check each `DiskID`"
        )),
        _ => {}
    }
    let loads_ours = |path| lowercase(path).contains("drvload") && names_any(path, drivers);
    if all("Path").any(loads_ours) {
        doubt(
            "loads a driver that stent supplies with drvload, and Setup may stop with 0x80070103 \
             when it finds that again; remove the command",
        );
    }
    if drivers.is_empty() && all("Path").any(|path| names_any(path, &STORAGE_DRIVERS)) {
        doubt(
            "loads virtio drivers, and the VM has no disc of them; add `--drivers virtio-win.iso`",
        );
    }
    doubts
}

/// Whether it has a path on A: or B:, as in `cmd /c "a:\x.cmd"` or `-File=A:x.ps1`.
fn names_a_floppy(text: &str) -> bool {
    let mut words =
        text.split(|letter: char| letter.is_whitespace() || "\"'=(&|;,<>@".contains(letter));
    words.any(|word| word.starts_with("a:") || word.starts_with("b:"))
}

fn of_any_pass(document: &Document<'_>, is_installing: bool) -> Vec<&'static str> {
    let mut doubts = Vec::new();
    let root = document.root_element();
    let is_path = |node: &Node<'_, '_>| {
        let name = node.tag_name().name();
        name.ends_with("Path") || matches!(name, "CommandLine" | "DiskImage" | "Source")
    };
    if (root.descendants().filter(is_path)).any(|node| names_a_floppy(&lowercase(node))) {
        doubts.push(match is_installing {
            true => {
                "names a file on A: or B:, and the VM has no floppy drive; give its directory to \
                 `--add-files`, and look for it on the CD drives"
            }
            false => {
                "names a file on A: or B:, and the VM has no floppy drive; copy it to C: before \
                 Sysprep, and name it there"
            }
        });
    }
    let is_pasted = |node: Node<'_, '_>| {
        let parent = node.parent().map(|it| it.tag_name().name());
        let is_free_text = matches!(parent, Some("Value" | "Description"));
        node.is_text() && !is_free_text && node.text().is_some_and(|it| it.contains('\u{A0}'))
    };
    if root.descendants().any(is_pasted) {
        doubts.push(
            "has no-break spaces, as text from a web page does, which Windows doesn't take for \
             spaces; replace each U+00A0",
        );
    }
    if named(root, "settings").any(|it| it.attribute("wasPassProcessed") == Some("true")) {
        doubts.push(
            "has passes that Setup has marked as done, and may skip; remove each `wasPassProcessed`",
        );
    }
    doubts
}
