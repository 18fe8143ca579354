//! `stent::cpu`.

use stent::ErrorKind;
use stent::cpu::{self, Host, Support};

const LAB_DUMP: &str = "crates/cpu/tests/plan/dump-v1.json";

#[test]
fn a_dump_from_elsewhere_fits_its_baseline_and_the_models_that_it_supports() {
    let hosts = [Host::load(LAB_DUMP).unwrap()];
    let fit = hosts[0].fit(&cpu::baseline(&hosts).unwrap()).unwrap();
    assert_eq!(fit.is_mismatched, fit.host_xcr0 & !fit.guest_xcr0 != 0);
    let (host, models) = (&hosts[0], cpu::models());
    for model in &models {
        let runs = host.support(model) == Support::Runs;
        assert_eq!(host.fit(&model.cpu).is_ok(), runs, "{}", model.name);
    }
    assert!((models.iter()).any(|model| host.support(model) == Support::OtherVendor));
}

#[test]
fn this_hosts_dump_reads_back_equal() {
    if stent_testkit::require_kvm() {
        let host = Host::this().unwrap();
        assert_eq!(host.dump().parse(), Ok(host));
    }
}

#[test]
fn what_is_no_dump_is_refused() {
    for error in [
        "{}".parse::<Host>().unwrap_err(),
        Host::load("Cargo.toml").unwrap_err(),
        cpu::baseline(&[]).unwrap_err(),
    ] {
        assert_eq!(error.kind(), ErrorKind::Config, "{error}");
    }
}
