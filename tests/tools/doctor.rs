//! `stent::doctor`.

use std::fs;

use stent::doctor::{Report, Verdict};
use stent::{ErrorKind, Sandbox};
use stent_testkit::ovmf;

#[test]
fn a_host_passes_unless_it_cannot_run_stock_guests() {
    let report = Report::of_host(Sandbox::Strict);
    let kvm = report.findings.iter().find(|it| it.check == "kvm").unwrap();
    assert_eq!(report.passes(), kvm.verdict != Verdict::Fail);
    assert!(report.vm.is_none() && report.unwatched.is_none());
}

#[test]
fn a_stopped_vms_files_are_checked_whatever_its_own_sandbox() {
    let Some(()) = ovmf::require() else { return };
    let vm = tempfile::tempdir().unwrap();
    let absent = Report::of_vm(&vm, Sandbox::Strict).unwrap_err();
    assert_eq!(absent.kind(), ErrorKind::Ended);

    let settings = "secure-boot = true\nsandbox = 'strict'";
    fs::write(vm.path().join("vm.toml"), settings).unwrap();
    fs::copy(ovmf::ENROLLED, vm.path().join("uefi-vars.fd")).unwrap();
    let report = Report::of_vm(&vm, Sandbox::Strict).unwrap();
    assert_eq!(report.unwatched.unwrap().kind(), ErrorKind::Ended);
    let finding = report.findings.iter().find(|it| it.check == "certificates");
    assert_eq!(finding.unwrap().verdict, Verdict::Warn, "{finding:?}");
}
