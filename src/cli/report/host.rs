//! Facts about the host for a report. None names the host or its users.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use stent_host::{Firmware, FirmwareRequest, file_field};

/// The first processor's lines in `/proc/cpuinfo` that matter.
const CPU_FIELDS: [&str; 9] = [
    "vendor_id",
    "cpu family",
    "model",
    "model name",
    "stepping",
    "microcode",
    "flags",
    "vmx flags",
    "bugs",
];

/// `firmware` is what the VM last ran, if that is known.
pub fn facts(firmware: Option<&str>) -> String {
    let mut text = String::new();
    let mut add = |label: &str, value: &str| {
        text += &format!("{label}: {}\n", stent_host::text::printable(value.trim()))
    };
    add("stent", env!("CARGO_PKG_VERSION"));
    let kernel = rustix::system::uname();
    let [release, build] = [kernel.release(), kernel.version()].map(|it| it.to_string_lossy());
    add("kernel", &format!("{release} {build}"));
    let system = file_field("/etc/os-release", "PRETTY_NAME", '=');
    add("system", system.as_deref().unwrap_or("unknown"));
    let memory = file_field("/proc/meminfo", "MemTotal", ':');
    add("memory", memory.as_deref().unwrap_or("unknown"));
    match stent_host::stock_kernel_support() {
        Ok(()) => add("runs a stock kernel", "yes"),
        Err(why) => add("runs a stock kernel", &format!("no, {why}")),
    }

    let (label, code) = match firmware {
        Some(path) => ("firmware", Ok(PathBuf::from(path))),
        None => ("default firmware", default_firmware()),
    };
    match code {
        Ok(code) => {
            add(label, &code.to_string_lossy());
            // OVMF's own version string is the same in every release.
            let package = package_of(&code);
            add("firmware version", package.as_deref().unwrap_or("unknown"));
            let sum = first_line("sha256sum", &["--", &code.to_string_lossy()]);
            let sum = sum.as_deref().and_then(|line| line.split(' ').next());
            add("firmware sha256", sum.unwrap_or("unknown"));
        }
        Err(why) => add(label, &why),
    }
    for program in ["swtpm", "passt"] {
        let version = first_line(program, &["--version"]);
        add(program, version.as_deref().unwrap_or("not found"));
        // Debian 12's passt doesn't know its own version.
        if let Some(package) = package_of(&Path::new("/usr/bin").join(program)) {
            add(&format!("{program} package"), &package);
        }
    }

    for name in CPU_FIELDS {
        if let Some(value) = file_field("/proc/cpuinfo", name, ':') {
            add(&format!("cpu {}", name.trim_start_matches("cpu ")), &value);
        }
    }
    for (name, value) in stent_host::kvm_parameters() {
        add(&name, value.as_deref().unwrap_or("unreadable"));
    }
    text
}

fn default_firmware() -> Result<PathBuf, String> {
    let found = Firmware::find(&FirmwareRequest {
        directories: &stent_host::descriptor_directories(),
        ..FirmwareRequest::default()
    });
    found
        .map(|it| it.path().into())
        .map_err(|why| why.to_string())
}

fn package_of(file: &Path) -> Option<String> {
    let file = file.canonicalize().ok()?;
    let file = file.to_str()?;
    let debian = || {
        let owner = first_line("dpkg-query", &["--search", file])?;
        let package = first_line("dpkg-query", &["--show", owner.split_once(": ")?.0])?;
        Some(package.replace('\t', " "))
    };
    debian().or_else(|| first_line("rpm", &["--query", "--file", file]))
}

/// Of what a program that succeeds prints.
fn first_line(program: &str, arguments: &[&str]) -> Option<String> {
    let mut command = Command::new(program);
    let output = command.args(arguments).stdin(Stdio::null()).output().ok()?;
    let text = [output.stdout, output.stderr].concat();
    let line = String::from_utf8_lossy(&text).lines().next()?.into();
    output.status.success().then_some(line)
}
