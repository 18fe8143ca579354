//! `--unattend`.

use std::fs;

use crate::scene::{Outcome, Scene, WINDOWS, scene};

const EXAMPLE: &str = include_str!("../../resources/windows/autounattend.xml");
const PASSWORD: &str = "Pässwört-1";
const FIRST_PASS: &str = r#"<settings pass="windowsPE">"#;

pub fn example() -> String {
    EXAMPLE.replace("CHANGE-THIS-PASSWORD", PASSWORD)
}

fn with_answers(arguments: &str) -> String {
    format!("{arguments} --unattend answers.xml")
}

pub fn create(scene: &Scene, answers: impl AsRef<[u8]>) -> Outcome {
    scene.write("answers.xml", answers);
    let outcome = scene.create(&with_answers(WINDOWS));
    outcome.omits(PASSWORD);
    scene.unpack_setup_disc();
    outcome
}

/// As libxml2 understands it, less the commands that stent adds.
fn canonical(scene: &Scene, file: &str) -> String {
    let text = scene.shell(&format!("xmllint --noblanks --c14n {file}"));
    let pieces = text.split_inclusive("</RunSynchronousCommand>");
    pieces
        .filter(|it| !it.contains("<Description>stent: "))
        .collect()
}

#[test]
fn the_file_arrives_however_it_was_saved() {
    let scene = scene!().with_media();
    scene.write("clean.xml", example());
    let windows_lines = example().replace('\n', "\r\n");
    let marked = format!("\u{FEFF}{windows_lines}");
    let utf_16 = |text: &str, unit: fn(u16) -> [u8; 2]| -> Vec<u8> {
        text.encode_utf16().flat_map(unit).collect()
    };
    let ansi = windows_lines.replace("utf-8", "windows-1252");
    for saved in [
        example().into_bytes(),
        marked.clone().into(),
        format!("\r\n{windows_lines}").into(),
        // PowerShell's `>` leaves the declaration saying UTF-8.
        utf_16(&marked, u16::to_le_bytes),
        utf_16(&marked.replace("utf-8", "UTF-16"), u16::to_be_bytes),
        ansi.chars().map(|letter| letter as u8).collect(),
        example().split_once('\n').unwrap().1.into(),
    ] {
        create(&scene, saved).omits("answer file");
        assert_eq!(
            canonical(&scene, "setup/autounattend.xml"),
            canonical(&scene, "clean.xml")
        );
        assert!(
            scene
                .path("setup/$WinPEDriver$/vioscsi/vioscsi.inf")
                .exists()
        );
    }
    assert_eq!(scene.shell("stat -c %a vm/setup.iso"), "600");
    let settings = fs::read_to_string(scene.path("vm/vm.toml")).unwrap();
    assert!(!settings.contains(PASSWORD));
}

#[test]
fn setup_is_offered_no_driver_twice() {
    let scene = scene!().with_media();
    let with_paths = |paths: &[&str]| {
        let entry = |path| format!("<PathAndCredentials><Path>{path}</Path></PathAndCredentials>");
        let entries: String = paths.iter().map(entry).collect();
        let component = format!(
            "{FIRST_PASS}<component name=\"Microsoft-Windows-PnpCustomizationsWinPE\" \
             processorArchitecture=\"amd64\"><DriverPaths>{entries}</DriverPaths></component>"
        );
        example().replace(FIRST_PASS, &component)
    };
    let (scsi, net, other) = (r"E:\vioscsi\2k22\amd64", r"F:\netkvm\w10", r"E:\viofs");
    for (given, expected) in [
        (with_paths(&[scsi, other, net]), with_paths(&[other])),
        (with_paths(&[scsi, net]), example()),
    ] {
        create(&scene, given).says("leaves out its `DriverPaths`");
        scene.write("expected.xml", expected);
        assert_eq!(
            canonical(&scene, "setup/autounattend.xml"),
            canonical(&scene, "expected.xml")
        );
    }

    // Without our drivers, its own are all that Setup has.
    scene.create(&with_answers("vm --os windows --iso windows.iso"));
    scene.unpack_setup_disc();
    assert_eq!(
        canonical(&scene, "setup/autounattend.xml"),
        canonical(&scene, "answers.xml")
    );
}

#[test]
fn a_doubtful_file_gets_a_warning() {
    let scene = scene!().with_media();
    let drvload = r"<UserData><Path>drvload E:\vioscsi\w11\amd64\vioscsi.inf</Path>";
    for (from, to, warning) in [
        ("<Type>EFI", "<Type>Primary", "partitions for a BIOS"),
        (
            "\"windowsPE\"",
            "\"generalize\"",
            "nothing for the windowsPE pass",
        ),
        (
            "<Path>reg add",
            r"<Path>cmd /c A:\prepare.cmd",
            "`--add-files`",
        ),
        (
            "\"specialize\"",
            "\"specialize\" wasPassProcessed=\"true\"",
            "marked as done",
        ),
        ("<Path>reg add", r"<Path>cmd /c (b:prepare.cmd)", "floppy"),
        ("<DiskID>0", "<DiskID>1", "change each `DiskID` to 0"),
        ("reg add", "reg\u{A0}add", "no-break spaces"),
        ("<UserData>", drvload, "0x80070103"),
    ] {
        create(&scene, example().replace(from, to)).says(warning);
    }
}

#[test]
fn a_bad_file_is_refused() {
    let scene = scene!().with_media();
    let arguments = with_answers(WINDOWS);
    scene.refuse(&arguments).says("answers.xml can't be read");
    for (contents, complaint) in [
        (String::new(), "not well-formed"),
        (example()[..3000].into(), "not well-formed"),
        (
            example().replace("Pässwört-1", "Pässwört-1 & more"),
            "not well-formed",
        ),
        ("<a>".repeat(100_000), "levels of elements"),
        ("<domain type='kvm'/>".into(), "not one for Windows Setup"),
        (
            example().replace("\"specialize\"", "\"specialise\""),
            "unknown `pass` on line",
        ),
        (example().replace("amd64", "arm64"), "no settings for x64"),
        (EXAMPLE.into(), "the example's password on line"),
    ] {
        scene.write("answers.xml", contents);
        scene.refuse(&arguments).says(complaint).omits(PASSWORD);
    }
    scene.write("answers.xml", b"<unattend>\xE4\xF6");
    scene.refuse(&arguments).says("save it as UTF-8");
}
