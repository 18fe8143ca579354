//! `stent dump`.

use std::fs;

use stent_testkit::{require_kvm, require_program};

use crate::harness::{Site, assert_has, json, names_in};

#[test]
fn the_command_and_the_route_make_only_new_files() {
    if !require_kvm() || require_program("curl", "curl").is_none() {
        return;
    }
    let site = Site::new("");
    site.stent("dump", &["core"])
        .refused(6, &["is not running"]);
    let mut running = site.start(&[]);
    let dumped = site.stent("dump", &["core", "--json"]).expect(0, &[]);
    let core = fs::read(site.root.path().join("core")).unwrap();
    assert_eq!(dumped.json()["file_bytes"], core.len());
    assert!(core.starts_with(b"\x7fELF"));

    std::os::unix::fs::symlink("nowhere", site.root.path().join("link")).unwrap();
    for (name, remedy) in [
        ("core", "name another file"),
        ("link", "name another file"),
        ("vm", "name another file"),
        ("missing/core", "check the path"),
    ] {
        site.stent("dump", &[name]).refused(2, &[remedy]);
    }
    let post = |body: serde_json::Value| site.curl("/v1/dump", &["-d", &body.to_string()]);
    assert_eq!(post(serde_json::json!({ "path": "relative" })).0, 422);
    let (status, answer) = post(serde_json::json!({ "path": site.root.path().join("by-curl") }));
    assert_eq!(status, 200);
    assert_eq!(json(&answer)["file_bytes"], core.len());
    let text = site.stent("dump", &["third"]).expect(0, &[]).output;
    assert_has(text, &["of memory to third."]);
    let names = ["by-curl", "core", "link", "run.log", "third", "vm"];
    assert_eq!(names_in(site.root.path()), names);
    running.power_off();
}
