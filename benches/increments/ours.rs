//! stent, driven by its command.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use stent::control::Client;
use stent_testkit::{Process, output, wait_until};

use crate::driver;
use crate::scene::{DISK, Disk, KERNEL, Vmm};

pub fn command(directory: &Path, disk: Disk) -> Command {
    let settings = format!("uuid = '{}'\n", uuid::Uuid::new_v4());
    fs::write(directory.join("vm.toml"), settings).unwrap();
    let disk = format!("{DISK},direct={}", disk.direct);
    let mut command = driver::stent(&directory.join(KERNEL), ["--disk", &disk], &[".".into()]);
    command.current_dir(directory);
    command
}

pub struct Ours {
    directory: PathBuf,
    backups: usize,
    running: Option<Process>,
}

impl Ours {
    pub fn new(directory: &Path) -> Self {
        wait_until(|| directory.join("control.sock").exists());
        fs::create_dir(directory.join("backups")).unwrap();
        Self {
            directory: directory.into(),
            backups: 0,
            running: None,
        }
    }

    fn next_backup(&mut self) -> Command {
        self.backups += 1;
        let mut command = Command::new(env!("CARGO_BIN_EXE_stent"));
        command
            .arg("backup")
            .args([&self.directory, &self.path(self.backups)]);
        command.arg("--freeze=off");
        command
    }

    fn path(&self, number: usize) -> PathBuf {
        self.directory.join(format!("backups/{number}"))
    }
}

impl Vmm for Ours {
    fn track(&mut self) {
        output(self.next_backup().arg("--format=qcow2"));
    }

    fn increment(&mut self) -> PathBuf {
        let base = self.path(self.backups);
        output(self.next_backup().arg("--base").arg(base));
        self.path(self.backups).join("disk0.qcow2")
    }

    fn begin_backup(&mut self, rate: Option<u64>) {
        let mut command = self.next_backup();
        command.args(rate.map(|rate| format!("--bandwidth={}M", rate >> 20)));
        self.running = Some(Process(command.stdout(Stdio::null()).spawn().unwrap()));
        let client = Client::new(&self.directory).unwrap();
        wait_until(|| {
            let job = client
                .jobs()
                .unwrap()
                .pop()
                .filter(|it| it.ended_at.is_none());
            job.and_then(|it| it.progress)
                .is_some_and(|it| it.step == "copying")
        });
    }

    fn end_backup(&mut self) {
        assert!(self.running.take().unwrap().0.wait().unwrap().success());
        fs::remove_dir_all(self.path(self.backups)).unwrap();
    }
}
