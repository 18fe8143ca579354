//! A definition that has been through an editor, or Windows, imports as the clean one does.

use stent_import::{Definition, Syntax};

use crate::scene::fixture;

#[test]
fn line_ends_marks_and_encodings_change_nothing() {
    for (syntax, name) in [
        (Syntax::Vmx, "ehr.vmx"),
        (Syntax::Xml, "ehr.ovf"),
        (Syntax::Xml, "libvirt.xml"),
        (Syntax::Proxmox, "proxmox.conf"),
        (Syntax::HyperV, "hyper-v-1.json"),
    ] {
        let text = fixture(name);
        let clean = Definition::read(syntax, text.as_bytes(), None).unwrap();
        let marked = format!("\u{FEFF}{text}");
        for variant in [
            text.replace('\n', "\r\n").into_bytes(),
            text.replace('\n', "\r").into_bytes(),
            text.replace('\n', " \t\n\n").into_bytes(),
            format!("\n{}", text.trim_end()).into_bytes(),
            marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            marked.into_bytes(),
        ] {
            assert_eq!(
                Definition::read(syntax, &variant, None).unwrap(),
                clean,
                "{name}"
            );
        }
    }
}

#[test]
fn a_vmx_is_read_in_the_encoding_that_it_names() {
    let bytes =
        b".encoding = \"windows-1252\"\nMEMSIZE = \"4\"\ndisplayname = \"R\xF6ntgen\" # note\n";
    let definition = Definition::read(Syntax::Vmx, bytes, None).unwrap();
    assert_eq!(definition.name.unwrap(), "Röntgen");
}
