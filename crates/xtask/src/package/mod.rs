//! `cargo xtask package`: the Debian packages. `resources/debian` has their control files.

mod check;
mod dkms;
mod library;
mod man;
mod notices;
mod tree;

use std::env;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use self::tree::Tree;
use crate::workspace::{self, TestPrograms};
use crate::{debian, process};

const TOOLS: &[&str] = &["binutils", "dpkg-dev", "git"];

/// Where each file or directory of the checkout goes.
const COPIES: &[(&str, &str)] = &[
    ("README.md", "usr/share/doc/stent/README.md"),
    ("CHANGELOG.md", "usr/share/doc/stent/CHANGELOG.md"),
    ("docs", "usr/share/doc/stent/docs"),
    ("examples", "usr/share/doc/stent/examples"),
    (
        "resources/debian/copyright",
        "usr/share/doc/stent/copyright",
    ),
    ("resources/grafana", "usr/share/stent/grafana"),
    ("resources/hyper-v", "usr/share/stent/hyper-v"),
    ("resources/ocf/vm.sh", "usr/lib/ocf/resource.d/stent/vm"),
    (
        "resources/systemd/nightly-backup.sh",
        "usr/lib/stent/nightly-backup",
    ),
    (
        "resources/systemd/stent-backup@.service",
        "usr/lib/systemd/system/stent-backup@.service",
    ),
    (
        "resources/systemd/stent-backup@.timer",
        "usr/lib/systemd/system/stent-backup@.timer",
    ),
    (
        "resources/systemd/stent-metrics.service",
        "usr/lib/systemd/system/stent-metrics.service",
    ),
    (
        "resources/systemd/stent@.service",
        "usr/lib/systemd/system/stent@.service",
    ),
    (
        "resources/systemd/stent.sysctl",
        "usr/lib/sysctl.d/30-stent.conf",
    ),
    (
        "resources/systemd/stent.sysusers",
        "usr/lib/sysusers.d/stent.conf",
    ),
    (
        "resources/windows/autounattend.xml",
        "usr/share/stent/windows/autounattend.xml",
    ),
    ("resources/debian/postinst.sh", "DEBIAN/postinst"),
    ("resources/debian/postrm.sh", "DEBIAN/postrm"),
    ("resources/debian/prerm.sh", "DEBIAN/prerm"),
];

const COMPLETIONS: &[(&str, &str)] = &[
    ("bash", "usr/share/bash-completion/completions/stent"),
    ("fish", "usr/share/fish/vendor_completions.d/stent.fish"),
    ("zsh", "usr/share/zsh/vendor-completions/_stent"),
];

#[derive(clap::Args)]
pub struct Options {
    /// Then install it in a throwaway root and use it, and try cargo install and the library by git URL
    #[arg(long)]
    check: bool,
    /// Package the tests' debug build; with --check, leave out lintian, DKMS and the builds from git
    #[arg(long)]
    debug: bool,
    /// Make only stent-kvm-dkms, which rebuilds the patched KVM for each kernel, and print its path
    #[arg(long, conflicts_with = "debug")]
    dkms: bool,
}

/// Prints one path, which callers hand to apt: stent's, unless it is told to make only the other.
pub fn run(options: &Options) -> Result<()> {
    debian::install(TOOLS)?;
    let modules = dkms::build(&Release::of_checkout(options.debug)?)?;
    if options.dkms {
        if options.check {
            dkms::check(&modules)?;
        }
        println!("{}", modules.display());
        return Ok(());
    }
    let package = build(options.debug)?;
    match (options.check, options.debug) {
        (true, true) => check::short(&package)?,
        (true, false) => {
            check::whole(&package)?;
            dkms::check(&modules)?;
        }
        (false, _) => {}
    }
    println!("{}", package.display());
    Ok(())
}

/// The step of `cargo xtask test`.
pub fn short_check() -> Result<()> {
    check::short(&build(true)?)
}

fn directory() -> Result<PathBuf> {
    let directory = workspace::target()?.join("package");
    fs::create_dir_all(&directory)?;
    Ok(directory)
}

fn build(debug: bool) -> Result<PathBuf> {
    debian::install(TOOLS)?;
    let program = build_program(debug)?;
    let release = Release::of_checkout(debug)?;
    let scratch = tempfile::tempdir_in(directory()?)?;
    let tree = Tree::new(scratch.path().join("debian/stent"));
    let package = directory()?.join(format!("stent_{}_amd64.deb", release.version));
    process::with_progress("making the package", || {
        fill(&tree, &program, &release)?;
        describe(&tree, scratch.path(), &release)?;
        pack(&tree, &release, if debug { "none" } else { "xz" }, &package)
    })?;
    Ok(package)
}

fn pack(tree: &Tree, release: &Release, compression: &str, package: &Path) -> Result<()> {
    tree.set_modes()?;
    process::output(
        Command::new("dpkg-deb")
            .args(["--root-owner-group", &format!("-Z{compression}"), "--build"])
            .args([&tree.path(""), package])
            .env("SOURCE_DATE_EPOCH", &release.seconds),
    )
    .map(drop)
}

fn build_program(debug: bool) -> Result<PathBuf> {
    if debug {
        // A build of the program alone would give its dependencies other features.
        return Ok(TestPrograms::build(&["--test=cli".into()])?
            .path("stent")?
            .into());
    }
    let arguments = [
        "build",
        "--release",
        "--locked",
        "--package=stent",
        "--bin=stent",
    ];
    process::run(workspace::cargo().args(arguments))?;
    Ok(workspace::target()?.join("release/stent"))
}

fn fill(tree: &Tree, program: &Path, release: &Release) -> Result<()> {
    let stent = tree.place("usr/bin/stent")?;
    let mut strip = Command::new("strip");
    strip.args(["--remove-section=.comment", "-o"]);
    process::output(strip.args([&stent, program]))?;
    for (source, destination) in COPIES {
        tree.copy(&workspace::root().join(source), destination)?;
    }
    copy_kernel_patches(tree, "usr/share/stent/kernel")?;
    // The manual's paths and links then hold as they do in a checkout.
    tree.link("usr/share/doc/stent/resources", "../../stent")?;

    for (shell, destination) in COMPLETIONS {
        let arguments = ["generate", "completions", shell];
        tree.write(
            destination,
            process::output(Command::new(&stent).args(arguments))?,
        )?;
    }
    let pages = tree.path("usr/share/man/man1");
    process::output(Command::new(&stent).args(["generate", "man"]).arg(pages))?;
    let reference = fs::read_to_string(workspace::root().join("docs/configuration.md"))?;
    tree.write("usr/share/man/man5/vm.toml.5", man::page(&reference))?;

    let (changelog, notices) = (
        "usr/share/doc/stent/changelog",
        "usr/share/doc/stent/crate-notices",
    );
    tree.write(changelog, release.changelog("stent"))?;
    tree.write(notices, notices::of_linked_crates()?)?;
    tree.compress(&["usr/share/man", changelog, notices])
}

/// The scripts and each series of patches, without the modules that a user has built beside them.
fn copy_kernel_patches(tree: &Tree, inside: &str) -> Result<()> {
    let source = workspace::root().join("resources/kernel");
    let mut git = Command::new("git");
    let files = process::output(git.args(["ls-files", "-z"]).current_dir(&source))?;
    for file in files.split_terminator('\0') {
        tree.copy(&source.join(file), &format!("{inside}/{file}"))?;
    }
    Ok(())
}

fn describe(tree: &Tree, scratch: &Path, release: &Release) -> Result<()> {
    // dpkg-shlibdeps works only in what looks like a source package.
    fs::write(scratch.join("debian/control"), "Source: stent\n")?;
    let libraries = process::output(
        Command::new("dpkg-shlibdeps")
            .args(["-O", "debian/stent/usr/bin/stent"])
            .current_dir(scratch),
    )?;
    let libraries = libraries.trim().strip_prefix("shlibs:Depends=");
    let control = include_str!("../../../../resources/debian/control")
        .replace("@LIBRARIES@", libraries.context("stent links no library")?);
    write_control(tree, &control, release)
}

/// Writes the control file and the checksums.
fn write_control(tree: &Tree, template: &str, release: &Release) -> Result<()> {
    let control = template
        .replace("@VERSION@", &release.version)
        .replace("@MAINTAINER@", &release.maintainer)
        .replace("@SIZE@", &tree.installed_kib()?.to_string());
    tree.write("DEBIAN/control", control)?;
    tree.write("DEBIAN/md5sums", tree.checksums()?)
}

/// All but the maintainer follows from the last commit, so a later one is an upgrade.
struct Release {
    version: String,
    commit: String,
    seconds: String,
    date: String,
    maintainer: String,
}

impl Release {
    fn of_checkout(debug: bool) -> Result<Self> {
        let ask = |format: &str| {
            let mut git = Command::new("git");
            git.args(["log", "-1", "--date=format-local:%Y%m%d%H%M%S"]);
            git.arg(format!("--format=format:{format}"));
            process::output(git.env("TZ", "UTC").current_dir(workspace::root()))
                .context("the package is made from a git checkout")
        };
        let kind = if debug { "~debug" } else { "" };
        Ok(Self {
            version: format!("{}+git{}{kind}", env!("CARGO_PKG_VERSION"), ask("%cd")?),
            commit: ask("%h")?,
            seconds: ask("%ct")?,
            date: ask("%cD")?,
            maintainer: maintainer()?,
        })
    }

    fn changelog(&self, package: &str) -> String {
        format!(
            "{package} ({}) unstable; urgency=medium\n\n  * Built from commit {}.\n\n -- {}  {}\n",
            self.version, self.commit, self.maintainer, self.date
        )
    }
}

/// Whoever builds the package, as Debian's own tools name them.
fn maintainer() -> Result<String> {
    let user = process::output(Command::new("id").arg("-un"))?;
    let name = env::var("DEBFULLNAME").unwrap_or(user.trim().into());
    let address = env::var("DEBEMAIL").unwrap_or(format!("{}@localhost", user.trim()));
    Ok(format!("{name} <{address}>"))
}
