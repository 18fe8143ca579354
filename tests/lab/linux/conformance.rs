//! libiscsi's `iscsi-test-cu` on the guest's `/dev/sg`. Targets 1 to 3 are 512n, 512e and 4Kn.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::Path;

use crate::support::{Debian, assert_has};

const TESTS: usize = 217;
/// Why tests skip some or all of their steps, and how many do. The disk lacks those optional
/// commands, and tests that need two iSCSI sessions have their like in `crates/scsi/tests`.
const SKIPS: &[(&str, usize)] = &[
    ("--allow-sanitize flag is not set. Skipping test.", 11),
    ("COMPAREANDWRITE is not implemented.", 4),
    ("EXTENDEDCOPY is not implemented.", 5),
    ("LBPPB < 2. Skipping test", 5),
    ("Logical unit is not removable. Skipping test.", 8),
    ("Logical unit is not write-protected. Skipping test.", 1),
    ("Media is not removable.", 1),
    ("Multipath unavailable. Skipping test", 4),
    ("Not an iSCSI device. Skipping test", 22),
    ("ORWRITE is not implemented.", 6),
    ("RECEIVECOPYRESULT is not implemented.", 3),
    ("Third-party Copy VPD page is not implemented.", 1),
    ("WRITEATOMIC16 is not implemented.", 6),
    ("WRITESAME10 does not support 0-blocks.", 1),
    ("WRITESAME16 does not support 0-blocks.", 1),
];
/// Its one test needs an iSCSI session, and without one crashes the program.
const CRASHES: &str = "SCSI.ReportLUNs";

pub fn prepare(directory: &Path) -> &'static str {
    for name in ["512e.raw", "4kn.raw"] {
        let image = File::create(directory.join(name)).unwrap();
        image.set_len(64 << 20).unwrap();
    }
    "[[disk]]\npath = '512e.raw'\ntarget = 2\n\
     [[disk]]\npath = '4kn.raw'\ntarget = 3\nsector-size = '4Kn'\n"
}

/// Runs tests that must all pass, and gives what each printed.
fn run(guest: &mut Debian, target: u8, tests: &str) -> Vec<String> {
    let (status, log) = guest.try_run(&format!(
        "modprobe sg && sg=$(ls /sys/block/$(basename $(disk {target}))/device/scsi_generic) && \
         iscsi-test-cu --dataloss --test={tests} /dev/$sg >/tmp/log 2>&1; s=$?; uniq /tmp/log; exit $s"
    ));
    assert!(status == 0 && !log.contains("FAILED"), "{log}");
    log.split("  Test: ").skip(1).map(Into::into).collect()
}

/// How many tests skip, by the first reason that each gives.
fn skips(tests: &[String]) -> Vec<(&str, usize)> {
    let mut skips = BTreeMap::new();
    for (_, rest) in tests.iter().filter_map(|it| it.split_once("[SKIPPED] ")) {
        let reason = rest.lines().next().unwrap_or_default();
        *skips.entry(reason.trim()).or_default() += 1;
    }
    skips.into_iter().collect()
}

pub fn libiscsi_finds_no_fault(guest: &mut Debian) {
    assert_has(
        &guest.run("sg_luns $(disk 1)"),
        &["1 lun entry", "0000000000000000"],
    );
    // In parts, each of which a slow lab finishes in time.
    let suites = guest.run(r"iscsi-test-cu --list | grep -E '^SCSI\.[^.]+$'");
    let suites = Vec::from_iter(suites.lines().filter(|&suite| suite != CRASHES));
    let parts = suites.chunks(4).map(|part| run(guest, 1, &part.join(",")));
    let tests = Vec::from_iter(parts.flatten());
    assert_eq!((tests.len(), &skips(&tests)[..]), (TESTS, SKIPS));
}

pub fn larger_sectors_pass_too(guest: &mut Debian) {
    let sizes = |target| {
        let queue = format!("/sys/block/$(basename $(disk {target}))/queue");
        format!("cat {queue}/logical_block_size {queue}/physical_block_size | xargs")
    };
    assert_eq!(
        [1, 2, 3].map(|it| guest.run(&sizes(it))),
        ["512 512", "512 4096", "4096 4096"]
    );
    let both = "SCSI.Inquiry,SCSI.ReadCapacity16,SCSI.Read16.BeyondEol,SCSI.Verify16.Flags";
    // These skip where a physical sector is a logical one.
    let partial = "SCSI.WriteSame10.UnmapUnaligned,SCSI.WriteSame16.UnmapUnaligned,\
        SCSI.WriteSame10.InvalidDataOutSize,SCSI.WriteSame16.InvalidDataOutSize";
    let tests = run(guest, 2, &format!("{both},{partial}"));
    assert_eq!(skips(&tests), []);
    // On 512e, `UnmapSingle` asks from the middle of a physical sector, and wrongly wants an answer
    // that starts at the next one.
    run(
        guest,
        3,
        &format!("{both},SCSI.GetLBAStatus.UnmapSingle,SCSI.Write16.Simple"),
    );
}
