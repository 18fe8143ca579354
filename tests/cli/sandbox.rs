//! Which of the command's threads are confined, as the kernel tells it.

use std::collections::BTreeMap;
use std::os::unix::net::UnixDatagram;
use std::process::Command;

use stent_testkit::Thread;

use crate::support::{Running, folder, wait_until};

/// A field of each thread's status, by the thread's name. The kernel's own threads are left out.
fn field(process: u32, key: &str) -> BTreeMap<String, String> {
    let mut threads = Thread::all(process, "");
    threads.retain(|thread| !thread.name().starts_with("kvm-"));
    let entry = |thread: &Thread| (thread.name().into(), thread.field(key).into());
    threads.iter().map(entry).collect()
}

fn ours(key: &str) -> String {
    field(std::process::id(), key).pop_first().unwrap().1
}

fn start(mut command: Command) -> Running {
    command.env_remove("STENT_SANDBOX");
    // It tells systemd once it has started all its threads.
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("notify");
    let systemd = UnixDatagram::bind(&path).unwrap();
    systemd.set_nonblocking(true).unwrap();
    command.env("NOTIFY_SOCKET", path);
    let (stent, _console) = Running::ready(command);
    wait_until(|| systemd.recv(&mut [0; 64]).is_ok());
    stent
}

#[test]
fn every_thread_is_confined_by_default_and_speculates_as_before() {
    let folder = folder!();
    folder.write("vm.toml", "balloon = true\nagent = true");
    let devices = ". --cpus 2 --disk disk.img,bus=sata --vnc vnc.sock";
    let stent = start(folder.boot("power-button", devices));
    let unconfined = ours("Seccomp_filters");
    let filters = || field(stent.id(), "Seccomp_filters");
    wait_until(|| filters().values().all(|count| *count != unconfined));
    for role in [
        "stent",
        "supervisor",
        "control",
        "vcpu1",
        "ahci0",
        "vnc",
        "balloon",
    ] {
        assert!(filters().contains_key(role), "{role} in {:?}", filters());
    }
    for key in ["Speculation_Store_Bypass", "SpeculationIndirectBranch"] {
        assert_eq!(field(stent.id(), key)["vcpu0"], ours(key));
    }
}

#[test]
fn it_can_be_turned_off() {
    let folder = folder!();
    let stent = start(folder.boot("power-button", "--sandbox off"));
    let (filters, unchanged) = (
        field(stent.id(), "Seccomp_filters"),
        ours("Seccomp_filters"),
    );
    assert!(
        filters.values().all(|count| *count == unchanged),
        "{filters:?}"
    );
    let mut command = folder.boot("hello", "");
    let refusal = ["STENT_SANDBOX", "`strict`"];
    folder.expect_refusal(command.env("STENT_SANDBOX", "loose"), 2, &refusal);
}

#[test]
fn a_mitigation_is_forced_on_the_vcpus_or_refused() {
    let folder = folder!();
    for (flag, key, exposed) in [
        ("--force-ssbd", "Speculation_Store_Bypass", "vulnerable"),
        (
            "--force-stibp",
            "SpeculationIndirectBranch",
            "always enabled",
        ),
    ] {
        let mut command = folder.boot("power-button", flag);
        let before = ours(key);
        if before == exposed {
            folder.expect_refusal(&mut command, 3, &["won't force", "=prctl"]);
        } else {
            let after = &field(start(command).id(), key)["vcpu0"];
            let is_per_thread = before.starts_with("thread") || before.starts_with("conditional");
            assert!(
                if is_per_thread {
                    after.contains("force")
                } else {
                    *after == before
                },
                "{after}"
            );
        }
    }
}

#[test]
fn a_host_that_refuses_seccomp_is_told_so_and_no_file_changes() {
    let folder = folder!();
    let Some(strace) = stent_testkit::require_program("strace", "strace") else {
        return;
    };
    folder.write("vm.toml", "tpm = true");
    let run = folder.boot("hello", ". --serial none");
    let mut command = Command::new(strace);
    command.args([
        "-fqq",
        "-o/dev/null",
        "--trace=seccomp",
        "--inject=seccomp:error=EPERM",
    ]);
    command
        .arg(run.get_program())
        .args(run.get_args())
        .current_dir(folder.path());
    folder.expect_refusal(&mut command, 3, &["cannot confine", "`sandbox`"]);
}
