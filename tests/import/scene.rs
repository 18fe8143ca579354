//! A directory in which `old/` holds the source, and `vm/` is to be made.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};

use serde_json::Value;
use stent::Config;
use stent_testkit::{assert_has, require_program};
use tempfile::TempDir;

const STREAM: &str = "vmdk -o subformat=streamOptimized";

pub struct Scene(TempDir);

/// A [`Scene`] with these fixtures, or a return from the calling test if it is skipped.
macro_rules! scene {
    ($($fixture:expr),*) => {
        match $crate::scene::Scene::new(&[$($fixture),*]) {
            Some(scene) => scene,
            None => return,
        }
    };
}
pub(crate) use scene;

pub fn fixture(name: &str) -> String {
    let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/import/fixtures");
    fs::read_to_string(directory.join(name)).unwrap()
}

impl Scene {
    pub fn new(fixtures: &[&str]) -> Option<Self> {
        require_program("qemu-img", "qemu-utils")?;
        let this = Self(TempDir::new().unwrap());
        fs::create_dir(this.path("old")).unwrap();
        for name in fixtures {
            this.write(&format!("old/{name}"), fixture(name));
        }
        Some(this)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), contents).unwrap();
    }

    #[track_caller]
    pub fn edit(&self, name: &str, old: &str, new: &str) {
        let text = fs::read_to_string(self.path(name)).unwrap();
        assert!(text.contains(old), "{name} lacks {old}");
        self.write(name, text.replace(old, new));
    }

    #[track_caller]
    pub fn shell(&self, script: &str) {
        let mut shell = Command::new("sh");
        let output = shell
            .args(["-ec", script])
            .current_dir(self.0.path())
            .output()
            .unwrap();
        assert!(output.status.success(), "{script}: {output:?}");
    }

    /// Makes a disk of 4 MiB, full of its own name, and a raw twin of it.
    pub fn disk(&self, path: &str, format: &str) {
        let name = path.rsplit('/').next().unwrap();
        let mut bytes = vec![0; 4 << 20];
        let text = name.bytes().cycle();
        bytes[1 << 20..3 << 19]
            .iter_mut()
            .zip(text)
            .for_each(|(byte, letter)| *byte = letter);
        self.write(&format!("twins/{name}"), bytes);
        self.write(path, "");
        self.shell(&format!(
            "qemu-img convert -f raw -O {format} 'twins/{name}' '{path}'"
        ));
    }

    pub fn ovf_disks(&self) {
        self.disk("old/system.vmdk", STREAM);
        self.disk("old/data.vmdk", STREAM);
    }

    pub fn stream_disk(&self, path: &str) {
        self.disk(path, STREAM);
    }

    /// Asserts that the VM's disks begin with these twins.
    #[track_caller]
    pub fn expect_disks(&self, twins: &[&str]) {
        for (index, twin) in twins.iter().enumerate() {
            self.shell(&format!(
                "qemu-img compare -f raw -F raw 'twins/{twin}' vm/disk{index}.raw"
            ));
        }
    }

    /// `stent import old/ARGUMENTS vm`, which must not change the source.
    pub fn run(&self, arguments: &str) -> Output {
        let before = contents(&self.path("old"));
        let mut command = Command::new(env!("CARGO_BIN_EXE_stent"));
        command
            .arg("import")
            .args(format!("old/{arguments} vm").split(' '));
        let output = command
            .current_dir(self.0.path())
            .stdin(Stdio::null())
            .output()
            .unwrap();
        assert!(contents(&self.path("old")) == before, "the source changed");
        output
    }

    /// Returns the report.
    #[track_caller]
    pub fn import(&self, arguments: &str) -> Value {
        _ = fs::remove_dir_all(self.path("vm"));
        let output = self.run(&format!("{arguments} --json"));
        assert!(output.status.success(), "{output:?}");
        serde_json::from_slice(&output.stdout).unwrap()
    }

    #[track_caller]
    pub fn expect_refusal(&self, arguments: &str, phrases: &[&str]) {
        _ = fs::remove_dir_all(self.path("vm"));
        let output = self.run(arguments);
        assert_eq!(output.status.code(), Some(2), "{output:?}");
        assert_has(&output.stderr, phrases);
        assert!(!self.path("vm").exists(), "it left files");
    }

    /// Takes lines of `KEY=VALUE`, where no value means that it is unset.
    #[track_caller]
    pub fn expect_settings(&self, expected: &str) {
        let config = Config::load(self.path("vm")).unwrap();
        for line in expected.lines().map(str::trim).filter(|it| !it.is_empty()) {
            let (key, value) = line.split_once('=').unwrap();
            let found = match key.strip_prefix('#') {
                Some(table) => config.count(table).unwrap().to_string(),
                None => config.get(key).unwrap().unwrap_or_default(),
            };
            assert_eq!(found, value, "{key}");
        }
    }
}

#[track_caller]
pub fn expect_omissions(report: &Value, phrases: &[&str]) {
    assert_has(report["omissions"].to_string(), phrases);
}

fn contents(directory: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let files = walkdir::WalkDir::new(directory)
        .into_iter()
        .map(Result::unwrap);
    let files = files.filter(|it| it.file_type().is_file());
    files
        .map(|it| (it.path().into(), fs::read(it.path()).unwrap()))
        .collect()
}
