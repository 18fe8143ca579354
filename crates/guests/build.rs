//! Compiles and links the guests.
//!
//! Cargo can't give one package its own panic strategy and relocation model, so this calls rustc
//! itself. The guests use the Linux target's `core` and `alloc`, which assume no operating system,
//! so no other target has to be installed.

use std::env;
use std::process::Command;

/// Each is a directory here and becomes `$OUT_DIR/NAME.elf`.
const GUESTS: [&str; 2] = ["test", "bench"];

fn main() {
    let out = env::var("OUT_DIR").expect("Cargo sets OUT_DIR");
    let runtime = format!("{out}/libruntime.rlib");
    println!("cargo::rerun-if-changed=runtime");
    compile("runtime", &["--crate-type=rlib", "-o", &runtime]);

    for guest in GUESTS {
        let runtime = format!("--extern=runtime={runtime}");
        link(
            guest,
            &out,
            &[&runtime, "-Clink-arg=-Wl,-T,runtime/link.ld"],
        );
    }
    link("init", &out, &[]);
}

fn link(directory: &str, out: &str, arguments: &[&str]) {
    println!("cargo::rerun-if-changed={directory}");
    let common = [
        "--crate-type=bin",
        "-Cstrip=debuginfo",
        "-Clink-arg=-nostdlib",
        "-Clink-arg=-static",
        "-Clink-arg=-Wl,--build-id=none,-z,norelro",
        "-o",
        &format!("{out}/{directory}.elf"),
    ];
    compile(directory, &[&common[..], arguments].concat());
}

fn compile(directory: &str, arguments: &[&str]) {
    let rustc = env::var_os("RUSTC").expect("Cargo sets RUSTC");
    let status = Command::new(rustc)
        .arg(format!("{directory}/src/lib.rs"))
        .arg(format!("--crate-name={directory}"))
        .args([
            "--edition=2024",
            "--target=x86_64-unknown-linux-gnu",
            "-Cpanic=abort",
            "-Crelocation-model=static",
            "-Copt-level=1",
            "-Coverflow-checks=on",
        ])
        .args(arguments)
        .status()
        .expect("rustc starts");
    assert!(status.success(), "the guest in {directory}/ did not build");
}
