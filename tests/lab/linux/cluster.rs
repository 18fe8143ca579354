//! Two guests with one shared disk. libiscsi judges its commands, sg3-utils its reservations, and
//! Linux each change of drives.

use std::fs::{self, File};
use std::path::Path;
use std::thread;

use super::{conformance, hotplug};
use crate::support::{Check, Debian, assert_has};

const SHARED: &str = "shared.raw";
const SIZE: u64 = 64 << 20;

/// The shared disk is target 1. `{node}` tells the guests apart.
const SETTINGS: &str = r#"
uuid = "00000000-0000-4000-8000-00000000000{node}"
memory = "512M"

[[disk]]
path = "{shared}"
target = 1
shared = true
sector-size = "512n"
"#;

fn boot(node: u8, shared: &Path, prepare: fn(&Path) -> &'static str) -> Debian {
    let directory = tempfile::tempdir().unwrap();
    let settings = SETTINGS.replace("{node}", &node.to_string());
    let settings = settings.replace("{shared}", shared.to_str().unwrap());
    let settings = settings + prepare(directory.path());
    fs::write(directory.path().join("vm.toml"), settings).unwrap();
    Debian::boot(Debian::command("vmlinux", "").arg("."), directory)
}

#[test]
#[ignore = "needs a KVM that can run a stock kernel; run `cargo xtask lab-test`"]
fn two_guests_share_a_disk_and_drives_come_and_go() {
    side_by_side(&[("512e and 4Kn", conformance::larger_sectors_pass_too)]);
}

/// `cargo xtask test` has no time for it.
mod long {
    #[test]
    #[ignore = "slow; run `cargo xtask lab-test cluster::long::`"]
    fn libiscsi_finds_no_fault_in_a_shared_disk() {
        super::side_by_side(&[("libiscsi", super::conformance::libiscsi_finds_no_fault)]);
    }
}

/// The first guest makes these checks while the second's drives change.
fn side_by_side(checks: &[Check]) {
    let directory = tempfile::tempdir().unwrap();
    let shared = directory.path().join(SHARED);
    File::create(&shared).unwrap().set_len(SIZE).unwrap();
    let [(mut first, failed), (mut second, also_failed)] = thread::scope(|scope| {
        let first = scope.spawn(|| {
            let mut guest = boot(1, &shared, conformance::prepare);
            let failed = guest.failed_checks(checks);
            (guest, failed)
        });
        let mut second = boot(2, &shared, hotplug::prepare);
        let failed = second.failed_checks(&[
            ("add", hotplug::linux_finds_a_new_disk),
            ("grow", hotplug::linux_sees_it_grow),
            ("remove", hotplug::linux_sees_it_go_and_the_file_is_free),
            ("CD on SATA", hotplug::linux_follows_the_sata_drive),
            ("CD on SCSI", hotplug::linux_follows_the_scsi_drive),
        ]);
        [first.join().unwrap(), (second, failed)]
    });
    sg3_utils_agree(&mut first, &mut second, &shared);
    println!("sg3-utils: ok");
    assert_eq!([failed, also_failed].concat(), [""; 0], "failed checks");
}

fn persist(guest: &mut Debian, options: &str) -> String {
    guest.run(&format!("sg_persist --no-inquiry {options} $(disk 1)"))
}

/// Writes one block of this letter, and returns whether the disk took it.
fn write(guest: &mut Debian, letter: char) -> bool {
    let fill = format!("head -c 512 /dev/zero | tr '\\0' {letter}");
    let line = format!("{fill} | sg_raw -s 512 $(disk 1) 2a 0 0 0 0 0 0 0 1 0");
    let (status, output) = guest.try_run(&line);
    assert!(
        status == 0 || output.contains("Reservation Conflict"),
        "{output}"
    );
    status == 0
}

/// What Windows' failover clustering does: type 5, and a preemption when a node is lost.
fn sg3_utils_agree(first: &mut Debian, second: &mut Debian, shared: &Path) {
    let identity = "sg_vpd --page=sn $(disk 1) && sg_vpd --page=di $(disk 1)";
    assert_eq!(first.run(identity), second.run(identity));
    let first_byte = || char::from(fs::read(shared).unwrap()[0]);

    persist(first, "--out --register --param-sark=0xa1 --param-aptpl");
    persist(first, "--out --reserve --param-rk=0xa1 --prout-type=5");
    assert!(write(first, 'a') && !write(second, 'b'));
    assert_eq!(
        second.run("dd if=$(disk 1) iflag=direct count=1 status=none | head -c 1"),
        "a"
    );
    assert_ne!(
        second
            .try_run("dd if=/dev/zero of=$(disk 1) oflag=direct count=1")
            .0,
        0
    );
    assert_eq!(first_byte(), 'a');

    persist(
        second,
        "--out --register-ignore --param-sark=0xb2 --param-aptpl",
    );
    assert!(write(second, 'b'));
    let status = persist(first, "--read-full-status");
    assert_has(
        &status,
        &[
            "Key=0xa1",
            "Key=0xb2",
            "Reservation holder",
            "SAS address: 0x3",
        ],
    );
    assert_eq!(status, persist(second, "--read-full-status"));
    let capabilities = persist(second, "--report-capabilities");
    assert_has(
        &capabilities,
        &[
            "(CRH): 1",
            "(PTPL_A): 1",
            "Exclusive Access, all registrants: 1",
        ],
    );

    persist(
        second,
        "--out --preempt-abort --param-rk=0xb2 --param-sark=0xa1 --prout-type=5",
    );
    let (_, attention) = first.try_run("sg_raw $(disk 1) 0 0 0 0 0 0");
    assert_has(&attention, &["Unit Attention", "Registrations preempted"]);
    assert!(write(second, 'c') && !write(first, 'd'));
    assert_eq!(first_byte(), 'c');

    // The reservation outlasts its holder.
    second.stent.kill();
    let held = ["Key=0xb2", "Write Exclusive, registrants only"];
    assert_has(&persist(first, "--read-reservation"), &held);
    assert!(!write(first, 'e'));
    persist(first, "--out --register --param-sark=0xa1");
    persist(
        first,
        "--out --preempt-abort --param-rk=0xa1 --param-sark=0xb2 --prout-type=3",
    );
    assert_has(
        &persist(first, "--read-keys"),
        &["1 registered reservation key", "0xa1"],
    );
    assert!(write(first, 'f'));
}
