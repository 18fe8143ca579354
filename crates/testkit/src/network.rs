//! A private network for a test, so that it can touch no interface of the machine and no other host.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::{env, thread};

use crate::{output, require_program, skip};

const INSIDE: &str = "STENT_TEST_NAMESPACE";

/// Runs `test` as root of new network and mount namespaces, with only loopback up.
///
/// A process with threads can't enter a user namespace, so this runs the calling test again in a
/// process of its own. It must be all that the test does.
pub fn in_private_network(test: impl FnOnce()) {
    let thread = thread::current();
    let name = thread.name().expect("a test's thread has its name");
    if env::var(INSIDE).is_ok_and(|inside| inside == name) {
        ip("link set lo up");
        return test();
    }
    let (Some(unshare), Some(_)) = (
        require_program("unshare", "util-linux"),
        require_program("ip", "iproute2"),
    ) else {
        return;
    };
    let works = |options: &&[&str]| {
        let probe = Command::new(&unshare).args(*options).arg("true").output();
        probe.is_ok_and(|probe| probe.status.success())
    };
    let ways: [&[&str]; 2] = [
        &["--net", "--mount"],
        &["--net", "--mount", "--map-root-user"],
    ];
    let Some(options) = ways.into_iter().find(works) else {
        return skip("this user may not create a network namespace");
    };
    let mut child = Command::new(&unshare)
        .args(options)
        .arg(env::current_exe().unwrap())
        .args(["--exact", name, "--include-ignored", "--nocapture"])
        .env(INSIDE, name)
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    // Line by line, so that `--nocapture` shows a long test's progress.
    let mut passed = false;
    for line in BufReader::new(child.stdout.take().unwrap()).split(b'\n') {
        let line = String::from_utf8_lossy(&line.unwrap()).into_owned();
        passed |= line.contains(" 1 passed");
        println!("{line}");
    }
    assert!(child.wait().unwrap().success() && passed);
}

/// Within [`in_private_network`], replaces a device's node with a copy that only `user` may open.
///
/// A machine without udev leaves its nodes to root, and a test must not change those.
pub fn lend_device(path: &str, user: u32) {
    assert_is_private(path);
    let script = r#"mount -t tmpfs none "$1"; cp -a "$0" "$1/node"; chown "$2" "$1/node"
        chmod 600 "$1/node"; mount --bind "$1/node" "$0"; umount "$1""#;
    let place = tempfile::TempDir::new().unwrap();
    let mut shell = Command::new("sh");
    shell.args(["-ec", script, path]).arg(place.path());
    output(shell.arg(user.to_string()));
}

/// Runs ip(8) within [`in_private_network`], and returns what it printed.
#[track_caller]
pub fn ip(arguments: &str) -> String {
    assert_is_private("network");
    let program = require_program("ip", "iproute2").unwrap();
    let output = Command::new(program)
        .args(arguments.split(' '))
        .output()
        .unwrap();
    assert!(
        output.status.success(),
        "ip {arguments}: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8_lossy(&output.stdout).into()
}

#[track_caller]
fn assert_is_private(what: &str) {
    assert!(
        env::var_os(INSIDE).is_some(),
        "this would change the machine's own {what}"
    );
}
