//! What the crates may depend on.

use std::process::Command;

/// What the product builds for `package`, with each crate's features.
fn tree(package: &str) -> String {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["tree", "--frozen", "--edges=normal,build", "--prefix=none"]);
    cargo.args(["--format={p} [{f}]", "--package", package]);
    let output = cargo.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn devices_know_neither_who_shows_them_nor_who_reads_their_counts() {
    let tree = tree("stent-devices");
    assert!(tree.contains("stent-block "), "{tree}");
    for name in ["stent-vnc ", "stent-registry "] {
        assert!(!tree.contains(name), "{tree}");
    }
}

#[test]
fn the_product_has_no_test_helpers() {
    let tree = tree("stent");
    assert!(tree.contains("stent-devices "), "{tree}");
    for line in tree.lines().filter(|line| line.starts_with("stent")) {
        let (name, features) = line.rsplit_once('[').unwrap();
        let is_helper = name.starts_with("stent-testkit ") || features.contains("testing");
        assert!(!is_helper, "{line}");
    }
}
