//! KVM's modules for the labs, built by the script that users run: `resources/kernel/build.sh`.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::Kernel;
use crate::lab::Machine;
use crate::{cache, process, workspace};

/// What the build and checkpatch need of the kernel's source, which takes long to unpack.
const SOURCE: &[&str] = &[
    "Makefile",
    "arch/x86/include/asm/kvm_host.h",
    "arch/x86/kvm",
    "scripts/checkpatch.pl",
    "scripts/const_structs.checkpatch",
    "scripts/spelling.txt",
    "virt/kvm",
];
/// The tree of kernel packages has these two only as parts of busybox.
const PRELUDE: &str = r#"set -e; mkdir -p tools; ln -sf /usr/bin/busybox tools/awk
    export PATH="$PATH:$PWD/tools" PATCH='busybox patch'; release=$(ls /usr/lib/modules)
    sh input/build.sh --headers "/usr/src/linux-headers-$release" --source input/source --output output"#;

/// The product's patches, in order.
fn series() -> Result<Vec<PathBuf>> {
    let mut patches = Vec::new();
    for entry in fs::read_dir(workspace::root().join("resources/kernel"))? {
        let path = entry?.path();
        if path.extension().is_some_and(|end| end == "patch") {
            patches.push(path);
        }
    }
    patches.sort();
    Ok(patches)
}

fn name_of(file: &Path) -> Result<&str> {
    let name = file.file_name().and_then(|name| name.to_str());
    name.with_context(|| format!("{} has no name in UTF-8", file.display()))
}

impl Kernel {
    /// The modules that a lab loads in place of the kernel's own. Both sides get the lab's changes.
    pub fn kvm_for(&self, machine: Machine, patched: bool) -> Result<Vec<PathBuf>> {
        let (vendor, changes): (_, &[_]) = match machine {
            Machine::Amd => ("kvm-amd", &["qemu.patch"]),
            Machine::Intel => ("kvm-intel", &["bochs.patch", "counters.patch"]),
        };
        let modules: &[_] = match (machine, patched) {
            (Machine::Amd, false) => &[vendor],
            _ => &["kvm", vendor],
        };

        let resources = workspace::root().join("resources");
        let mut inputs = vec![resources.join("kernel/build.sh")];
        let mut script = format!("{PRELUDE} {}", modules.join(" "));
        if patched {
            inputs.extend(series()?);
        } else {
            script += " --stock";
        }
        for change in changes {
            inputs.push(resources.join("lab").join(change));
            script += &format!(" --patch input/lab/{change}");
        }
        let contents: Vec<_> = inputs.iter().map(fs::read).collect::<Result<_, _>>()?;

        let name = format!("{vendor}-{}", if patched { "patched" } else { "stock" });
        let activity = format!("building the lab's modules ({name})");
        let files = || modules.iter().map(|module| format!("{module}.ko"));
        let recipe = (&self.packages, &script, contents);
        let entry = cache::entry(&name, recipe, &activity, |entry| {
            // This outlives the entry, so that a change to a patch recompiles only what it touches.
            let work = workspace::target()?.join(format!("kvm/{name}-{}", self.release));
            fs::create_dir_all(&work)?;
            let lock = File::create(work.join("lock"))?;
            lock.lock()?;
            self.stage(&inputs, &work.join("input"))?;
            self.run_script(&script, &work)?;
            for file in files() {
                fs::copy(work.join("output").join(&file), entry.join(file))?;
            }
            Ok(())
        })?;
        Ok(files().map(|file| entry.join(file)).collect())
    }

    /// Fills `directory` with the source and `inputs`. The lab's own go in a directory of theirs.
    fn stage(&self, inputs: &[PathBuf], directory: &Path) -> Result<()> {
        if directory.exists() {
            fs::remove_dir_all(directory)?;
        }
        fs::create_dir_all(directory.join("lab"))?;
        for input in inputs {
            let for_lab = input.parent().is_some_and(|from| from.ends_with("lab"));
            let place = directory.join(if for_lab { "lab" } else { "" });
            fs::copy(input, place.join(name_of(input)?))?;
        }
        let places = [self.source()?, directory.join("source")];
        process::run(Command::new("cp").arg("-r").args(places))
    }

    /// A tree that holds [`SOURCE`].
    fn source(&self) -> Result<PathBuf> {
        let script = format!(
            "tar -xf /usr/src/linux-source-*.tar.xz --strip-components=1 --no-same-owner \
             --wildcards --no-wildcards-match-slash '*/{}'",
            SOURCE.join("' '*/")
        );
        let recipe = (&self.packages, &script);
        cache::entry("kvm-source", recipe, "unpacking KVM's source", |entry| {
            self.run_script(&script, entry)
        })
    }

    /// Runs the kernel's own style checker on the series. No person has signed the patches off.
    pub fn checkpatch(&self) -> Result<()> {
        process::run(
            Command::new("perl")
                // Inside a checkout, it would take a file that git tracks for source, not a patch.
                .current_dir(self.source()?)
                .arg("scripts/checkpatch.pl")
                .args(["--strict", "--no-tree", "--no-signoff", "--terse"])
                .args(series()?),
        )
    }
}
