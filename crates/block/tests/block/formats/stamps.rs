//! The stamp of its backing files that an overlay carries.

use stent_block::OpenErrorKind;

use super::{TRUSTING, scratch};
use crate::Scratch;

const BASE: &str =
    "qemu-img create -q -f raw base.raw 4M; qemu-io -f raw -c 'write -qP 7 0 1M' base.raw";
const OVERLAY: &str = "qemu-img create -q -f qcow2 -F raw -b base.raw";

fn is_refused(scratch: &Scratch) -> bool {
    match scratch.open("top.qcow2", &TRUSTING).check_backing() {
        Ok(()) => false,
        Err(error) => {
            assert!(
                matches!(error.kind, OpenErrorKind::BackingChanged(_)),
                "{error}"
            );
            true
        }
    }
}

#[test]
fn qemu_takes_a_stamped_overlay_and_keeps_the_stamp() {
    for options in ["compat=1.1", "compat=0.10", "cluster_size=512"] {
        let scratch = scratch!("{BASE}; {OVERLAY} -o {options} top.qcow2; cp base.raw twin.raw");
        let image = scratch.open("top.qcow2", &TRUSTING);
        image.record_backing().unwrap();
        // Growing writes the header again.
        image.grow(8 << 20).unwrap();
        image.write_at(0, &[9; 512]).unwrap();
        drop(image);
        scratch.shell(
            "qemu-io -f raw -c 'write -qP 9 0 512' twin.raw; qemu-img check top.qcow2
             qemu-img amend -o compat=1.1 top.qcow2; qemu-img compare top.qcow2 twin.raw",
        );
        assert!(!is_refused(&scratch));
        scratch.shell("touch -d 2001-01-01 base.raw");
        assert!(is_refused(&scratch), "{options}");
        scratch.shell("mv base.raw moved.raw; qemu-img rebase -u -F raw -b moved.raw top.qcow2");
        assert!(!is_refused(&scratch));
    }
}

#[test]
fn a_golden_image_that_is_replaced_by_one_with_another_chain_is_refused() {
    let layer = "qemu-img create -q -f qcow2 -F qcow2 -b";
    let scratch =
        scratch!("qemu-img create -q -f qcow2 golden.qcow2 4M; {layer} golden.qcow2 top.qcow2");
    scratch
        .open("top.qcow2", &TRUSTING)
        .record_backing()
        .unwrap();
    scratch.shell(&format!(
        "mv golden.qcow2 old.qcow2; {layer} old.qcow2 golden.qcow2"
    ));
    assert!(is_refused(&scratch));
}

/// The checksums were worked out apart from stent's code.
#[test]
fn version_1_of_the_stamp_never_changes() {
    let scratch = scratch!("{BASE}; touch -d @1000000000.5 base.raw; {OVERLAY} top.qcow2");
    scratch
        .open("top.qcow2", &TRUSTING)
        .record_backing()
        .unwrap();
    let file = std::fs::read(scratch.path("top.qcow2")).unwrap();
    let stored = b"stnt\0\0\0\x10\0\0\0\x01\x67\xf6\x4a\xc5\xa9\xc7\xff\x7c\xa7\x57\xd8\x8c";
    assert!(file[..1024].windows(stored.len()).any(|it| it == stored));
    // As tar would leave it.
    scratch.shell("touch -d @1000000000 base.raw");
    assert!(!is_refused(&scratch));
    scratch.shell("touch -d @1000000000.6 base.raw");
    assert!(is_refused(&scratch));
}

#[test]
fn without_a_stamp_only_a_base_that_was_written_after_its_overlay_is_refused() {
    let scratch = scratch!("{BASE}; {OVERLAY} top.qcow2");
    let age = "touch -d '1 hour' top.qcow2; touch -d '2 hours' base.raw";
    scratch.shell(age);
    assert!(!is_refused(&scratch), "it is empty");
    scratch.shell(&format!("qemu-io -c 'write -q 0 512' top.qcow2; {age}"));
    assert!(is_refused(&scratch));
    scratch.shell("touch -d '1 hour ago' top.qcow2; cp base.raw copy; mv copy base.raw");
    assert!(!is_refused(&scratch), "it may be a faithful copy");
}
