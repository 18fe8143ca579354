//! No two clones share what names a machine, or what only one VM of a host can have.

use std::collections::BTreeSet;
use std::fs;

use stent_testkit::{names_in, require_program};

use crate::harness::Site;

const SETTINGS: &str = r#"# The ward's golden image.
uuid = "11111111-2222-4333-8444-555555555555" # Licensed.
generation-id = "11111111-2222-4333-8444-666666666666"
system-serial = "ASSET-7"
serial = "/var/log/golden.log"
vnc = ":1"
uefi-vars = "../golden.fd"
pin-vcpus = "1"
dedicated-cores = true
tpm = true

# Patients' records.
[[disk]]
path = "system.raw"
serial = "RECORDS"
wwn = "5000c50015ea71ac"
iops = 500

[[net]]
forward = ["23456:3389", "0.0.0.0:23457:53/udp"]

[[net]]
mac = "52:54:00:00:00:01"
tap = "golden"
bridge = "br0"
vlan = 120
"#;

#[test]
fn each_clone_has_an_identity_of_its_own_and_the_originals_comments() {
    let Some(site) = Site::with_base("", "") else {
        return;
    };
    site.write(
        "base/vm.toml",
        format!("\u{FEFF}{}", SETTINGS.replace('\n', "\r\n")),
    );
    site.shell("echo variables >golden.fd; mkdir base/tpm; touch base/tpm/state base/serial.log");
    let report = site.json("clone base desk --linked --count 2");
    assert!(
        report["warnings"][0]
            .as_str()
            .unwrap()
            .contains("BitLocker")
    );
    let more = site.json("clone base desk --count 1");
    assert_eq!(more["clones"][0]["directory"], "desk-003");

    let vms = ["base", "desk-001", "desk-002", "desk-003"];
    let own =
        "uuid generation-id system-serial serial vnc disk.0.path disk.0.serial net.1.mac net.1.tap";
    for key in own.split(' ') {
        assert_eq!(
            BTreeSet::from(vms.map(|vm| site.get(vm, key).unwrap())).len(),
            4,
            "{key}"
        );
    }
    let forwards = vms
        .map(|vm| site.get(vm, "net.0.forward").unwrap())
        .join(",");
    let ports = forwards.split(',').map(|it| it.rsplit(':').nth(1).unwrap());
    assert_eq!(BTreeSet::from_iter(ports).len(), 8, "{forwards}");
    for vm in &vms[1..] {
        for key in ["disk.0.wwn", "pin-vcpus", "uefi-vars"] {
            assert_eq!(site.get(vm, key), None);
        }
        for key in ["tpm", "disk.0.iops", "net.1.bridge", "net.1.vlan"] {
            assert_eq!(site.get(vm, key), site.get("base", key));
        }
        let text = fs::read_to_string(site.path(vm).join("vm.toml")).unwrap();
        let kept = [
            "# The ward's",
            "\" # Licensed.",
            "# Patients' records.\n[[disk]]",
            ":53/udp",
        ];
        stent_testkit::assert_has(&text, &kept);
        stent_testkit::assert_has(&text, &["serial = \"serial.log\"", "\"0.0.0.0:"]);
        site.shell(&format!("cmp golden.fd {vm}/uefi-vars.fd"));
    }
    let files = [
        "system.qcow2",
        "system.qcow2.base",
        "uefi-vars.fd",
        "vm.toml",
    ];
    assert_eq!(names_in(&site.path("desk-001")), files);
    let second = &report["clones"][1];
    assert_eq!(second["uuid"], site.get("desk-002", "uuid").unwrap());
    assert_eq!(
        second["macs"][1],
        site.get("desk-002", "net.1.mac").unwrap()
    );
    assert_eq!(second["taps"][0], "desk-002");
}

#[test]
fn clones_run_beside_their_original_each_with_its_own_tpm() {
    let settings =
        "uuid = '11111111-2222-4333-8444-555555555555'\ntpm = true\nvnc = 'unix:../screen'";
    let (Some(site), Some(_)) = (
        Site::with_base(settings, ""),
        require_program("swtpm", "swtpm"),
    ) else {
        return;
    };
    site.use_once("base");
    site.expect("clone base desk --count 2", 0, &["new TPM"]);
    let mut vms = ["base", "desk-001", "desk-002"].map(|vm| site.boot(vm));
    vms.iter_mut().for_each(|vm| vm.work());
    let sums = site.shell("for f in */tpm/*.permall; do cksum <$f; done");
    assert_eq!(BTreeSet::from_iter(sums.lines()).len(), 3, "{sums}");
}
