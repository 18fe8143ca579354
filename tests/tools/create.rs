//! `stent::create`. The command's tests judge what it makes.

use std::fs;
use std::ops::ControlFlow::{Break, Continue};

use stent::create::{Os, Request};
use stent::{Config, ErrorKind, Sandbox};
use stent_testkit::{names_in, ovmf};

#[test]
fn a_vm_is_made_once_and_loads() {
    let Some(()) = ovmf::require() else { return };
    let directory = tempfile::tempdir().unwrap();
    let mut request = Request::new(directory.path().join("vms/one"), Os::Linux);
    request.memory = "256M".parse().ok();
    request.networks.push("none".parse().unwrap());
    request.sandbox = Sandbox::Strict;
    let report = request.create(|_| Continue(())).unwrap();
    assert!(report.warnings.concat().contains("nothing to boot"));
    let config = Config::load(&request.directory).unwrap();
    assert_eq!((config.disks().len(), config.sandbox()), (1, None));
    let again = request.create(|_| Continue(()));
    assert_eq!(again.unwrap_err().kind(), ErrorKind::Config);
}

#[test]
fn one_that_is_called_off_leaves_nothing() {
    let Some(()) = ovmf::require() else { return };
    let (directory, files) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    fs::write(files.path().join("script.cmd"), "exit").unwrap();
    let mut request = Request::new(directory.path().join("vms/one"), Os::Windows);
    request.memory = "1G".parse().ok();
    request.networks.push("none".parse().unwrap());
    request.add_files = Some(files.path().into());
    // So that it needs no `virt-fw-vars`.
    request.uefi_vars_template = Some(ovmf::ENROLLED.into());
    request.sandbox = Sandbox::Strict;
    let error = request.create(|_| Break(())).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Cancelled, "{error}");
    assert!(names_in(directory.path()).is_empty());
}
