//! What a VMDK's descriptor may not make of the files beside it.

use std::fs;

use super::Specimen;
use crate::{Format, Image};

/// Why a descriptor with this text is refused.
fn refusal(specimen: &Specimen, text: &str) -> String {
    let path = specimen.directory.path().join("text.vmdk");
    fs::write(&path, text).unwrap();
    let opened = Image::open_source(path, None, false);
    opened.map(drop).unwrap_err().to_string()
}

#[test]
fn parts_share_the_limit_on_tables_and_are_regular_files() {
    // With grains of one sector, it has 4,096 tables.
    let script = "qemu-img create -f vmdk image 1G; mkfifo special
        printf '\\001' | dd of=image bs=1 seek=20 conv=notrunc";
    let Some(specimen) = Specimen::new(Format::Vmdk, script) else {
        return;
    };
    for (text, words) in [
        (&*"RW 1 SPARSE \"image\"\n".repeat(2000), "tables is absurd"),
        ("RW 1 FLAT \"special\" 0", "any file of the host"),
    ] {
        let message = refusal(&specimen, text);
        assert!(message.contains(words), "{message}");
    }
}
