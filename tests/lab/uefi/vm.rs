//! A VM's directory, and the images that `cargo xtask uefi` builds.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use tempfile::TempDir;

use super::{devices, sata};
use crate::support::{Debian, Run, on_host};

/// Debian's OVMF.
#[derive(Clone, Copy, Debug)]
pub enum Release {
    Of2022,
    Of2025,
}

impl Release {
    pub fn suite(self) -> &'static str {
        match self {
            Self::Of2022 => "bookworm",
            Self::Of2025 => "trixie",
        }
    }
}

/// The settings that a machine keeps from one start to the next.
pub struct Vm {
    options: String,
}

impl Vm {
    /// Without Secure Boot.
    pub fn plain(release: Release) -> Self {
        let options = format!("--firmware {}/OVMF_CODE_4M.fd", release.suite());
        Self { options }.with("--memory 1G --on-reboot stop")
    }

    /// For a directory from [`Self::windows_directory`]. `build` is as in `secboot`.
    pub fn windows(release: Release, build: &str) -> Self {
        let suite = release.suite();
        let options = format!("--firmware {suite}/OVMF_CODE_4M.{build}.fd --serial stdio");
        Self { options }
    }

    pub fn with(self, more: &str) -> Self {
        let options = format!("{} {more}", self.options);
        Self { options }
    }

    pub fn start(&self, options: &str) -> Debian {
        self.start_in(Self::directory(), options)
    }

    /// A new directory, where options name the images by their file names.
    pub fn directory() -> TempDir {
        let directory = tempfile::tempdir().unwrap();
        link_images(directory.path());
        fs::write(directory.path().join("vm.toml"), "version = 1\n").unwrap();
        sata::create_media(directory.path());
        directory
    }

    /// The same, but from `stent create --os windows`. The keys include the machine owner's.
    pub fn windows_directory(release: Release) -> TempDir {
        let directory = tempfile::tempdir().unwrap();
        let keys = images().join(release.suite()).join("OVMF_VARS_4M.owner.fd");
        on_host(
            Command::new(env!("CARGO_BIN_EXE_stent"))
                .args(["create", "--os", "windows", "--uefi-vars-template"])
                .args([&keys, directory.path()]),
        );
        link_images(directory.path());
        directory
    }

    /// Ends stent with SIGKILL, and at once starts another in the same directory.
    pub fn kill_and_restart(&self, guest: Debian, options: &str) -> Debian {
        let Debian { stent, directory } = guest;
        drop(stent);
        self.start_in(directory, options)
    }

    pub fn start_in(&self, directory: TempDir, options: &str) -> Debian {
        let stent = self.run(directory.path(), options);
        Debian { stent, directory }
    }

    pub fn run(&self, directory: &Path, options: &str) -> Run {
        let mut command = Run::command();
        command.arg(".").current_dir(directory);
        command.args(self.options.split(' ').chain(options.split_whitespace()));
        Run::start(command.env("TZ", devices::TIME_ZONE))
    }
}

pub fn images() -> PathBuf {
    let images = env::var_os("STENT_UEFI");
    images.expect("run this with `cargo xtask lab-test`").into()
}

fn link_images(directory: &Path) {
    for image in fs::read_dir(images()).unwrap() {
        let image = image.unwrap();
        symlink(image.path(), directory.join(image.file_name())).unwrap();
    }
}

/// The variable store as the host has it.
pub fn store(guest: &Debian) -> Vec<u8> {
    fs::read(guest.directory.path().join("uefi-vars.fd")).unwrap()
}

/// Where a file stays for people to look at.
pub fn keepsake(name: &str) -> PathBuf {
    let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join("screenshots");
    fs::create_dir_all(&directory).unwrap();
    directory.join(name)
}
