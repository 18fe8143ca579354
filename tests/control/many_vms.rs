//! The example that runs many VMs in one process.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};

use stent_testkit::{require_kvm, skip};

use crate::harness::{Process, STENT, Site};

#[test]
fn it_restarts_the_vm_that_fails_and_no_other() {
    let example = Path::new(STENT).with_file_name("examples/many_vms");
    if !example.exists() {
        return skip("the example is not built; run `cargo test` without `--test`");
    } else if !require_kvm() {
        return;
    }
    let sites = [(); 3].map(|()| Site::new(""));
    let mut command = Command::new(example);
    command.args(sites.iter().map(|site| &site.directory));
    let mut process = Process(command.stdout(Stdio::piped()).spawn().unwrap());
    let mut lines = BufReader::new(process.0.stdout.take().unwrap()).lines();
    let mut hear = |site: &Site, news: &str| {
        let expected = format!("{} {news}", site.directory.display());
        assert_eq!(lines.next().unwrap().unwrap(), expected);
    };
    sites.iter().for_each(|site| hear(site, "started"));
    sites[1].stent("reset", &[]);
    hear(&sites[1], "failed: the guest reset itself");
    hear(&sites[1], "started");
    for site in &sites {
        assert_eq!(site.status(0)["pid"], process.id());
        site.stent("stop", &["--force"]).expect(0, &[]);
        hear(site, "ended: Stopped");
    }
    assert_eq!(process.wait(), Some(0));
}
