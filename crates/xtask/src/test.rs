//! `cargo xtask test`: every check, on a machine that may have nothing but Rust.

use std::ffi::OsString;
use std::process::{Command, Stdio};
use std::thread;

use anyhow::{Context, Result};

use crate::kernel::Kernel;
use crate::steps::{self, Outcome};
use crate::workspace::TestPrograms;
use crate::{
    bios, debian, demo, guest, process, storage_lab, transcript, uefi, vhost_user, windows,
    workspace,
};

/// The Debian packages that the checks need on this machine. A test's `require_program` goes here.
const PACKAGES: &[&str] = &[
    "acpica-tools",
    "age",
    "binutils",
    "btrfs-progs",
    "busybox-static",
    "corosync",
    "curl",
    "dmidecode",
    "dnsmasq-base",
    "e2fsprogs",
    "edid-decode",
    "gcc",
    "gdb",
    "genisoimage",
    "git",
    "hdparm",
    "iproute2",
    "ipxe-qemu",
    "libnbd-bin",
    "libvhdi-utils",
    "libvncserver-dev",
    "libxml2-utils",
    "linux-perf",
    "mount",
    "mtools",
    "openssl",
    "ovmf",
    "openvswitch-switch",
    "p7zip-full",
    "pacemaker",
    "pacemaker-cli-utils",
    "passt",
    "patch",
    "perl",
    "prometheus",
    "python3-jsonschema",
    "qemu-system-x86",
    "qemu-utils",
    "resource-agents",
    "sdparm",
    "seabios",
    "sg3-utils",
    "shellcheck",
    "strace",
    "swtpm",
    "systemd",
    "tpm2-tools",
    "udftools",
    "util-linux",
    "wimtools",
    "xorriso",
];

/// In the names of the tests that need bridges which filter VLANs.
const VLAN_TESTS: &str = "linux_bridge_";

type Step = (&'static str, fn() -> Result<()>);

/// These need no download.
const ON_THIS_MACHINE: &[Step] = &[
    ("rustfmt", || cargo("fmt --all --check")),
    ("shellcheck", shellcheck),
    ("clippy", clippy),
    ("rustdoc", rustdoc),
    ("tests", tests),
    ("PowerShell", windows::powershell::check),
    ("package", crate::package::short_check),
];
/// This keeps one processor busy, and runs beside [`SHORT_LABS`].
const REHEARSAL: &[Step] = &[("rehearsal", windows::rehearsal::run_built)];
const SHORT_LABS: &[Step] = &[
    ("lab", || {
        cargo("test --workspace --test=lab_command -- --ignored")
    }),
    ("full KVM", on_a_full_kvm),
    ("migration", || {
        let in_the_lab = storage_lab::FILTER;
        cargo(&format!(
            "test --workspace --test=migration -- --ignored --skip={in_the_lab} --skip={VLAN_TESTS}"
        ))
    }),
    ("VLANs", vlans),
    ("checkpatch", || Kernel::stock()?.checkpatch()),
    ("boot options", boot_options),
    ("demo", demo::boot),
    ("patches", crate::kernel_check::short),
];
/// These need both processors.
const LAB_TESTS: &[Step] = &[
    ("shared storage", || storage_lab::run(&[])),
    ("lab tests", || lab_tests(&["--skip=long::".into()])),
];

/// Installs the Debian packages that the checks need.
pub fn install() -> Result<()> {
    debian::install(&[PACKAGES, debian::IMAGE_TOOLS, uefi::media::TOOLS].concat())
}

/// Runs every step, even after one has failed, and lists the results.
pub fn everything() -> Result<()> {
    install()?;
    install_component("rustfmt", "fmt")?;
    install_component("clippy", "clippy")?;

    let mut outcomes = thread::scope(|scope| {
        scope.spawn(|| {
            guest::prefetch();
            // The step that needs these tries again, and reports any failure.
            let _ = bios::build();
            let _ = storage_lab::tools();
        });
        run_steps(ON_THIS_MACHINE)
    });
    thread::scope(|scope| {
        let rehearsal = scope.spawn(|| run_steps(REHEARSAL));
        outcomes.extend(run_steps(SHORT_LABS));
        outcomes.extend(rehearsal.join().expect("a step does not panic"));
    });
    outcomes.extend(run_steps(LAB_TESTS));

    steps::conclude(&outcomes)
}

fn run_steps(list: &[Step]) -> Vec<Outcome> {
    let run = |&(name, step): &Step| steps::run(name, step);
    list.iter().map(run).collect()
}

/// Runs the tests in `tests/lab`, in one boot of the lab if they need it. `arguments` go to the
/// test harness.
pub fn lab_tests(arguments: &[OsString]) -> Result<()> {
    let mut cargo = workspace::cargo();
    // With --workspace, dependencies get the features that the other tests built them with.
    cargo.args(["test", "--workspace", "--test=lab", "--test=control"]);
    use_the_lab_if_needed(&mut cargo)?;
    if !arguments.contains(&"--skip=long::".into()) {
        cargo.env("STENT_CLOUD_ROOT", guest::with_cloud_init()?);
        cargo.env("STENT_DATABASE_ROOT", guest::with_postgresql()?);
    }
    transcript::run(
        cargo
            .args(["--", "--ignored", "--skip=sweeps::"])
            .args(arguments)
            // Two guests at once would each take twice as long, and run into the kernel's timeouts.
            .env("RUST_TEST_THREADS", "1")
            .env("STENT_GUEST", guest::build()?)
            .env("STENT_UEFI", uefi::build()?)
            .env("STENT_BIOS", bios::build()?)
            .env("PATH", uefi::virt_firmware::search_path()?)
            .env(vhost_user::VARIABLE, vhost_user::backend()?)
            .stdin(Stdio::null()),
    )
}

/// Runs the tests in modules named `sweeps`, which need no lab, but are too long for CI.
pub fn sweeps() -> Result<()> {
    install()?;
    cargo("test --workspace --no-fail-fast --lib --test=control -- --ignored sweeps::")?;
    transcript::run(
        workspace::cargo()
            .args(["test", "--workspace", "--test=durability", "backups::"])
            .env("STENT_BACKUP_RUNS", "10"),
    )
}

fn tests() -> Result<()> {
    transcript::run(
        workspace::cargo()
            .args(["test", "--workspace", "--no-fail-fast"])
            .env("PATH", uefi::virt_firmware::search_path()?)
            .env(vhost_user::VARIABLE, vhost_user::backend()?),
    )
}

fn use_the_lab_if_needed(cargo: &mut Command) -> Result<()> {
    if let Err(reason) = stent_host::stock_kernel_support() {
        eprintln!("xtask: the tests run in the AMD lab, because {reason}");
        // Cargo builds the tests out here and starts them through the lab.
        let xtask = workspace::xtask()?;
        let xtask = xtask.to_str().context("the checkout's path is not UTF-8")?;
        cargo.arg(format!(
            "--config=target.'cfg(all())'.runner = [{xtask:?}, 'lab', 'amd', '--']"
        ));
    }
    Ok(())
}

/// The tests of single crates that need Hyper-V or SMM, which this machine's KVM may lack.
fn on_a_full_kvm() -> Result<()> {
    let targets = ["--lib", "--test=kvm", "--test=create", "--test=machine"];
    let programs = TestPrograms::build(&targets.map(String::from))?;
    let script = r#""$0" && "$1" --ignored && "$2" --ignored && "$3" --ignored compare::"#.into();
    let (plans, vmm) = (programs.path("kvm")?, programs.path("stent_vmm")?);
    let mut command = Command::new(workspace::xtask()?);
    match stent_host::stock_kernel_support() {
        Ok(()) => command = Command::new("sh"),
        Err(_) => _ = command.args(["lab", "amd", "--", "sh"]),
    }
    transcript::run(
        command
            .args(["-c".into(), script, plans, vmm, programs.path("create")?])
            .arg(programs.path("machine")?)
            .env("PATH", uefi::virt_firmware::search_path()?)
            .stdin(Stdio::null()),
    )
}

/// The lab's kernel filters VLANs, which this machine's may not.
fn vlans() -> Result<()> {
    let programs = TestPrograms::build(&["--test=network".into(), "--test=migration".into()])?;
    let script = format!(r#""$0" --ignored {VLAN_TESTS} && "$1" --ignored {VLAN_TESTS}"#);
    transcript::run(
        Command::new(workspace::xtask()?)
            .args(["lab", "amd", "--", "sh", "-c", &script])
            .args([programs.path("network")?, programs.path("migration")?])
            .stdin(Stdio::null()),
    )
}

/// This test boots the lab itself, so it can't run inside one.
fn boot_options() -> Result<()> {
    transcript::run(
        workspace::cargo()
            .args(["test", "--workspace", "--test=boot_options"])
            .args(["--", "--ignored"])
            .env("STENT_XTASK", workspace::xtask()?),
    )
}

/// Adds a component to the toolchain unless cargo already has its subcommand.
fn install_component(name: &str, subcommand: &str) -> Result<()> {
    if process::output(workspace::cargo().args([subcommand, "--version"])).is_ok() {
        return Ok(());
    }
    process::run(Command::new("rustup").args(["component", "add", name]))
        .with_context(|| format!("{name} is missing; install it for this Rust toolchain"))
}

fn cargo(arguments: &str) -> Result<()> {
    transcript::run(workspace::cargo().args(arguments.split(' ')))
}

/// The checkout's files that git doesn't ignore, among those that match the patterns.
pub fn sources(patterns: &[&str]) -> Result<Vec<String>> {
    let listing = process::output(
        Command::new("git")
            .args(["ls-files", "-z", "--cached", "--others"])
            .args(["--exclude-standard", "--"])
            .args(patterns)
            .current_dir(workspace::root()),
    )?;
    Ok(listing
        .split_terminator('\0')
        .filter(|file| workspace::root().join(file).exists())
        .map(String::from)
        .collect())
}

fn shellcheck() -> Result<()> {
    transcript::run(
        Command::new("shellcheck")
            .args(sources(&["*.sh", ".ci/run"])?)
            .current_dir(workspace::root()),
    )
}

fn clippy() -> Result<()> {
    cargo("clippy --workspace --all-targets -- --deny=warnings")?;
    cargo("clippy --package=stent --lib --no-default-features -- --deny=warnings")
}

fn rustdoc() -> Result<()> {
    transcript::run(
        workspace::cargo()
            .args(["doc", "--workspace", "--no-deps"])
            .env("RUSTDOCFLAGS", "--deny=warnings"),
    )
}
