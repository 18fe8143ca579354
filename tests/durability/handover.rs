//! Commands that arrive while a guest changes hands within one directory.

use stent_testkit::wait_until;

use crate::harness::{Site, WORKLOAD};
use crate::proxy::{Message, Proxy};

#[test]
fn a_forced_stop_does_not_claim_a_guest_that_runs_on() {
    let Some(site) = Site::new("") else { return };
    let _source = site.start(WORKLOAD);
    let mut destination = site.await_guest("a --incoming in.sock");
    let proxy = Proxy::holding(&site, Message::Running);
    let _command = site.spawn("migrate a proxy.sock --timeout 60");
    proxy.wait_for_the_message();
    site.expect("stop a --force", 7, &["may be running at the destination"]);
    site.check(&mut destination);
    assert_eq!(site.status_of(&destination, "a")["state"], "running");
}

#[test]
fn the_directory_is_never_seen_free_while_the_guest_is_on_its_way() {
    let Some(site) = Site::new("") else { return };
    let mut source = site.start(WORKLOAD);
    let mut destination = site.await_guest("a --incoming in.sock");
    let proxy = Proxy::holding(&site, Message::Go);
    let _command = site.spawn("migrate a proxy.sock --timeout 60");
    proxy.wait_for_the_message();
    source.kill();
    assert_eq!(site.json("status a")["state"], "running");
    site.expect("resume a", 5, &["migrating"]);
    site.expect("run a", 2, &["has migrated away"]);
    proxy.deliver();
    wait_until(|| site.json("status a")["pid"].is_u64());
    site.check(&mut destination);
    site.cut_power("a", destination);
    site.boot("a");
}
