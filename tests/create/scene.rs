//! A temporary directory in which to run the command and other tools.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use stent_testkit::{VirtFirmware, ovmf, require_program};
use tempfile::TempDir;
use toml::Table;

const TOOLS: [(&str, &str); 9] = [
    ("7z", "p7zip-full"),
    ("genisoimage", "genisoimage"),
    ("mformat", "mtools"),
    ("passt", "passt"),
    ("sfdisk", "fdisk"),
    ("swtpm", "swtpm"),
    ("wimcapture", "wimtools"),
    ("xmllint", "libxml2-utils"),
    ("xorriso", "xorriso"),
];
/// The two commands' usual first half.
pub const WINDOWS: &str = "vm --os windows --iso windows.iso --drivers virtio.iso";

/// Makes a [`Scene`], or skips the test.
macro_rules! scene {
    () => {
        match $crate::scene::Scene::new() {
            Some(scene) => scene,
            None => return,
        }
    };
}
pub(crate) use scene;

pub struct Scene {
    directory: TempDir,
    pub virt_firmware: VirtFirmware,
    pub environment: Vec<(&'static str, PathBuf)>,
}

pub struct Outcome {
    pub status: Option<i32>,
    /// Standard error, and then standard output.
    pub said: String,
}

impl Outcome {
    #[track_caller]
    pub fn says(&self, words: &str) -> &Self {
        assert!(self.said.contains(words), "no {words:?} in:\n{}", self.said);
        self
    }

    #[track_caller]
    pub fn omits(&self, words: &str) -> &Self {
        assert!(!self.said.contains(words), "{words:?} in:\n{}", self.said);
        self
    }
}

impl Scene {
    pub fn new() -> Option<Self> {
        for (program, package) in TOOLS {
            require_program(program, package)?;
        }
        ovmf::require()?;
        Some(Self {
            directory: TempDir::new().unwrap(),
            virt_firmware: VirtFirmware::require()?,
            environment: Vec::new(),
        })
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.directory.path().canonicalize().unwrap().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, contents).unwrap();
    }

    /// Runs a script that must succeed, and returns its output.
    #[track_caller]
    pub fn shell(&self, script: &str) -> String {
        let output = Command::new("sh")
            .args(["-ec", &format!("PATH=$PATH:/usr/sbin:/sbin\n{script}")])
            .current_dir(&self.directory)
            .output()
            .unwrap();
        let text = String::from_utf8_lossy(&output.stdout);
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "{script}\n{text}{errors}");
        text.trim().into()
    }

    pub fn command(&self, arguments: impl IntoIterator<Item: AsRef<OsStr>>) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_stent"));
        command
            .arg("create")
            .args(arguments)
            .env("PATH", &self.virt_firmware.search_path)
            .envs(self.environment.clone())
            .current_dir(&self.directory);
        command
    }

    pub fn attempt(&self, arguments: impl IntoIterator<Item: AsRef<OsStr>>) -> Outcome {
        let output = self.command(arguments).output().unwrap();
        Outcome {
            status: output.status.code(),
            said: String::from_utf8_lossy(&[output.stderr, output.stdout].concat()).into(),
        }
    }

    /// Makes `vm` afresh.
    #[track_caller]
    pub fn create(&self, arguments: &str) -> Outcome {
        _ = fs::remove_dir_all(self.path("vm"));
        let outcome = self.attempt(arguments.split(' '));
        assert_eq!(outcome.status, Some(0), "{}", outcome.said);
        outcome
    }

    /// Expects this exit status, and no change to any file.
    #[track_caller]
    pub fn fail(&self, status: i32, arguments: &str) -> Outcome {
        let before = self.files();
        let outcome = self.attempt(arguments.split(' '));
        assert_eq!(outcome.status, Some(status), "{}", outcome.said);
        assert_eq!(self.files(), before, "{}", outcome.said);
        outcome
    }

    #[track_caller]
    pub fn refuse(&self, arguments: &str) -> Outcome {
        self.fail(2, arguments)
    }

    /// A VM's settings, which the library must accept.
    #[track_caller]
    pub fn settings(&self, vm: &str) -> Table {
        stent::Config::load(self.path(vm)).unwrap();
        let text = fs::read_to_string(self.path(vm).join("vm.toml")).unwrap();
        text.parse().unwrap()
    }

    /// Every path, and for a file its size and when it last changed.
    pub fn files(&self) -> BTreeMap<PathBuf, Option<(u64, i64, i64)>> {
        let mut files = BTreeMap::new();
        let mut pending = vec![self.path("")];
        while let Some(path) = pending.pop() {
            let file = path.symlink_metadata().unwrap();
            if file.is_dir() {
                pending.extend(path.read_dir().unwrap().map(|entry| entry.unwrap().path()));
            }
            let state = (file.len(), file.ctime(), file.ctime_nsec());
            files.insert(path, (!file.is_dir()).then_some(state));
        }
        files
    }
}
