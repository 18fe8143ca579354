//! `stent profile` with the real perf. xmllint judges the SVG.

use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use stent_registry::{Registration, Snapshot, VERSION};
use stent_testkit::{require_program, skip};

use crate::support::{Folder, Running, folder, wait_until};

fn can_profile() -> bool {
    let is_installed = require_program("perf", "linux-perf").is_some()
        && require_program("xmllint", "libxml2-utils").is_some();
    let level = fs::read_to_string("/proc/sys/kernel/perf_event_paranoid").unwrap_or_default();
    let is_allowed =
        rustix::process::geteuid().is_root() || level.trim().parse().is_ok_and(|it: i8| it <= 1);
    if !is_allowed {
        skip("sampling the kernel takes root, or a kernel.perf_event_paranoid of 1");
    }
    is_installed && is_allowed
}

/// The text that an XML parser finds in the graph.
fn text_of(folder: &Folder, file: &str) -> String {
    let mut command = Command::new("xmllint");
    let output = command
        .args(["--xpath", "string(/)"])
        .arg(folder.path().join(file));
    let output = output.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn vcpus_of_two_vms_merge_into_one_tower() {
    let folder = folder!();
    if !can_profile() {
        return;
    }
    let _vms = ["a", "b"].map(|name| folder.start(name, "spin"));
    wait_until(|| {
        let output = folder.tool("profile --seconds 0.5").output().unwrap();
        assert!(output.status.success(), "{output:?}");
        let text = text_of(&folder, "stent-profile.svg");
        if text.contains("took no sample") {
            return false;
        }
        assert!(
            text.contains("2 VMs: ") && !text.contains("vcpu0"),
            "{text}"
        );
        // Of the few samples on a busy host, other threads may have more than their share.
        let mut towers = text.lines().filter_map(|line| line.strip_prefix("vcpu ("));
        let percent = |tower: &str| tower.split_once('%').unwrap().0.parse::<f64>().unwrap();
        let is_tall = towers.next().is_some_and(|tower| percent(tower) > 90.0);
        assert_eq!(towers.next(), None, "{text}");
        is_tall
    });
}

#[test]
fn ctrl_c_keeps_the_graph_which_tells_of_a_mediated_pmu_and_escapes_names() {
    let folder = folder!();
    if !can_profile() {
        return;
    }
    let mut snapshot = Snapshot {
        version: VERSION,
        ..Snapshot::default()
    };
    snapshot.description.name = "</text><script>&\x01".into();
    snapshot.description.pmu = "mediated".into();
    let _entry = Registration::new(&folder.path().join("run"), move || snapshot.clone());

    fs::create_dir(folder.path().join("tmp")).unwrap();
    let mut command = folder.tool("profile --seconds 600 -o cut.svg");
    command.env("TMPDIR", folder.path().join("tmp"));
    let mut profile = command.stderr(Stdio::piped()).spawn().unwrap();
    let mut messages = BufReader::new(profile.stderr.take().unwrap()).lines();
    assert!(messages.next().unwrap().unwrap().contains("perf is blind"));
    assert!(messages.next().unwrap().unwrap().contains("for 600 s"));
    let recordings = || fs::read_dir(folder.path().join("tmp")).unwrap().flatten();
    // With only its header written, perf is still setting up, and would leave nothing.
    let size = |it: fs::DirEntry| fs::metadata(it.path().join("perf.data")).map(|it| it.len());
    wait_until(|| recordings().flat_map(size).any(|size| size > 1024));
    kill_process(Pid::from_child(&profile), Signal::INT).unwrap();
    let messages = Vec::from_iter(messages);
    assert!(profile.wait().unwrap().success(), "{messages:?}");
    assert_eq!(recordings().count(), 0);

    let text = text_of(&folder, "cut.svg");
    assert!(text.contains(r"</text><script>&\u{1}: "), "{text}");
    assert!(text.contains("perf is blind"), "{text}");
}

#[test]
fn each_obstacle_has_its_remedy() {
    let folder = folder!();
    folder.expect_refusal(&mut folder.tool("profile"), 6, &["no VM is running"]);
    // A VM with a directory would write its own record there meanwhile.
    let _vm = Running::ready(folder.tool("run --kernel guest.elf --cmdline echo"));
    for (output, phrase) in [("disk.img", "not an SVG file"), ("no/a.svg", "not found")] {
        let mut command = folder.tool(&format!("profile -o {output}"));
        folder.expect_refusal(&mut command, 2, &[phrase, "name a new .svg file"]);
    }
    let mut command = folder.tool("profile");
    command.env("PATH", folder.path());
    folder.expect_refusal(&mut command, 3, &["apt install linux-perf"]);

    // As perf answers a user on Debian, which root can't make it do.
    let script = "#!/bin/sh\necho 'perf_event_paranoid setting is 3:' >&2; exit 255\n";
    let mut writer = Command::new("sh");
    // Had this process the file open, a child of another test could keep it from running.
    writer.args(["-c", "printf %s \"$0\" >perf", script]);
    assert!(
        writer
            .current_dir(folder.path())
            .status()
            .unwrap()
            .success()
    );
    fs::set_permissions(folder.path().join("perf"), Permissions::from_mode(0o755)).unwrap();
    folder.expect_refusal(&mut command, 3, &["sysctl kernel.perf_event_paranoid=1"]);
}
