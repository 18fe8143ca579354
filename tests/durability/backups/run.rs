//! A VM that is backed up, a raw twin of its disk, and a copy of the twin for each backup.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use serde_json::Value;
use stent_guests::TEST_GUEST;
use stent_testkit::{LoopDevice, names_in, require_program};
use uuid::Uuid;

use crate::harness::{Process, Site};

const BLOCK: u64 = 512;
const GRANULE: u64 = 64 << 10;

#[derive(Clone, Debug)]
pub enum Step {
    /// It starts the VM if need be, as the next three do.
    Guest(Vec<Change>),
    Kill,
    Save,
    Migrate {
        to_other_directory: bool,
    },
    Stop,
    Backup,
    Prune(usize),
    /// By so many pages.
    Grow(u64),
    OutsideWrite(u32),
}

#[derive(Clone, Debug)]
pub struct Change {
    pub verb: &'static str,
    pub place: u32,
    pub count: u64,
}

pub struct Run {
    vm: Option<Process>,
    device: Option<LoopDevice>,
    pub site: Site,
    /// The VM's directory.
    pub home: &'static str,
    disk: &'static str,
    twin: File,
    is_saved: bool,
    word: u64,
    backups: usize,
    /// Words of the reason for which the next backup must be full. Otherwise it must not be.
    pub doubt: Option<&'static str>,
    /// The most that an increment may copy.
    changed: u64,
}

impl Run {
    pub fn new(kind: &str) -> Option<Self> {
        Self::sized(kind, 8 << 20, "")
    }

    pub fn sized(kind: &str, size: u64, keys: &str) -> Option<Self> {
        require_program("qemu-img", "qemu-utils")?;
        let site = Site::new(&format!("cmdline = 'scribe'\nuuid = '{}'", Uuid::new_v4()))?;
        fs::write(site.path("guest.elf"), TEST_GUEST).unwrap();
        let convert = "qemu-img convert -f raw disk.img -O";
        let (disk, making) = match kind {
            "raw" | "device" => ("disk.img", String::new()),
            "qcow2" => ("disk.qcow2", format!("{convert} qcow2 disk.qcow2")),
            "vhdx" => (
                "disk.vhdx",
                format!("{convert} vhdx -o block_size=1M disk.vhdx"),
            ),
            "vhd" => ("disk.vhd", format!("{convert} vpc -o force_size disk.vhd")),
            _ => (
                "top.qcow2",
                "qemu-img create -q -f qcow2 -F raw -b disk.img top.qcow2".into(),
            ),
        };
        site.shell(&format!(
            "yes initial | head -c 3M > disk.img; truncate -s {size} disk.img; cp disk.img twin.raw
             mkdir backups twins; {making}"
        ));
        let device = match kind {
            "device" => Some(LoopDevice::attach(&site.path(disk), &[])?),
            _ => None,
        };
        let path = (device.as_ref()).map_or(site.path(disk), |it| it.path.clone());
        let keys = format!("backing = {}\n{keys}", kind == "overlay");
        for home in ["a", "b"] {
            site.use_disk(home, &path, &keys);
        }
        let twin = File::options().write(true).open(site.path("twin.raw"));
        Some(Self {
            vm: None,
            device,
            site,
            home: "a",
            disk,
            twin: twin.unwrap(),
            is_saved: false,
            word: 0,
            backups: 0,
            doubt: None,
            changed: 0,
        })
    }

    pub fn take(&mut self, step: &Step) {
        match *step {
            Step::Guest(ref changes) => changes.iter().for_each(|it| self.change(it)),
            Step::Kill => {
                self.order("flush");
                self.vm.take().unwrap().kill();
                self.suspect("did not stop cleanly");
            }
            Step::Save => {
                self.start();
                self.expect("save HOME snapshot");
                self.vm.take().unwrap().expect(0, &[]);
                self.is_saved = true;
                self.start();
            }
            Step::Migrate { to_other_directory } => self.migrate(to_other_directory),
            Step::Stop => {
                if let Some(mut vm) = self.vm.take() {
                    vm.console.send("quit");
                    vm.expect(0, &[]);
                }
            }
            Step::Backup => {
                let name = self.back_up();
                self.site.shell(&format!("cp twin.raw twins/{name}"));
            }
            Step::Prune(keep) => {
                let before = self.points().len();
                self.expect(&format!("prune backups --keep {keep}"));
                assert!(self.points().len() >= keep.min(before));
            }
            Step::Grow(pages) => self.grow(pages << 12),
            Step::OutsideWrite(place) => self.write_from_outside(place),
        }
    }

    /// `HOME` stands for the VM's directory.
    #[track_caller]
    pub fn expect(&self, arguments: &str) {
        (self.site).expect(&arguments.replace("HOME", self.home), 0, &[]);
    }

    pub fn start(&mut self) -> &mut Process {
        let is_saved = std::mem::take(&mut self.is_saved);
        self.vm.get_or_insert_with(|| match is_saved {
            true => self.site.resume(self.home),
            false => self.site.boot(self.home),
        })
    }

    pub fn cut_power(&mut self) {
        self.site.cut_power(self.home, self.vm.take().unwrap());
    }

    /// Of several doubts, any may be given.
    fn suspect(&mut self, words: &'static str) {
        self.doubt = Some(self.doubt.map_or(words, |_| ""));
    }

    fn order(&mut self, line: &str) -> Vec<String> {
        let console = &mut self.start().console;
        console.send(line);
        console.until("done")
    }

    fn size(&self) -> u64 {
        self.twin.metadata().unwrap().len()
    }

    pub fn note(&mut self, block: u64, count: u64, word: u64) {
        let data = word.to_le_bytes().repeat((count * BLOCK / 8) as usize);
        self.twin.write_all_at(&data, block * BLOCK).unwrap();
        self.changed += count * BLOCK + 2 * GRANULE;
    }

    fn change(&mut self, &Change { verb, place, count }: &Change) {
        let last = self.size() / BLOCK - count;
        // One in eight ends with the disk.
        let mut block = (u64::from(place) % (last + last / 7)).min(last);
        self.word += 1;
        let (verb, word) = match verb {
            "zero" => ("fill", 0),
            _ => (verb, self.word),
        };
        let found = self.order(&format!("{verb} {block} {count} {word}"));
        if verb != "discard" {
            return self.note(block, count, word);
        }
        for (count, word) in found.iter().filter_map(|line| line.split_once(' ')) {
            let count = count.parse().unwrap();
            self.note(block, count, word.parse().unwrap());
            block += count;
        }
    }

    /// The guest writes one granule after another meanwhile.
    pub fn storm(&mut self, meanwhile: impl FnOnce(&mut Self)) {
        let stride = GRANULE / BLOCK;
        self.start().console.send(&format!("storm 0 {stride} 7"));
        self.changed = u64::MAX / 2;
        meanwhile(self);
        let count: u64 = self.order("")[0].parse().unwrap();
        assert!(count > 0);
        (0..count).for_each(|index| self.note(index * stride, 1, 7));
    }

    fn migrate(&mut self, to_other_directory: bool) {
        self.start();
        let next = match (self.home, to_other_directory) {
            ("a", true) | ("b", false) => "b",
            _ => "a",
        };
        self.hand_over(
            next,
            &format!("{next} --incoming in.sock"),
            "migrate HOME in.sock",
        );
    }

    /// To the other directory, which shares nothing with this one. The disk must be `own.*` in both.
    pub fn migrate_with_disks(&mut self) {
        self.start();
        let next = if self.home == "a" { "b" } else { "a" };
        let arguments = format!("{next} --incoming in.sock --copy-disks");
        self.hand_over(next, &arguments, "migrate HOME in.sock --copy-disks");
    }

    fn hand_over(&mut self, next: &'static str, waiting: &str, command: &str) {
        let destination = self.site.await_guest(waiting);
        self.expect(command);
        self.vm.take().unwrap().wait_to_end();
        self.site.status_of(&destination, next);
        (self.vm, self.home) = (Some(destination), next);
    }

    fn grow(&mut self, by: u64) {
        if self.disk == "disk.vhd" {
            return;
        }
        let size = self.size() + by;
        if let Some(device) = &self.device {
            let device = device.path.display();
            (self.site).shell(&format!("truncate -s {size} disk.img; losetup -c {device}"));
        }
        self.expect(&format!("disk grow HOME records --to {}K", size >> 10));
        self.twin.set_len(size).unwrap();
        self.changed += by + 2 * GRANULE;
    }

    /// It ignores the locks, and puts the file's time back.
    fn write_from_outside(&mut self, place: u32) {
        // Nothing shows of a write to a device that a guest has.
        if self.device.is_some() {
            self.take(&Step::Stop);
        }
        let path = (self.device.as_ref()).map_or(self.site.path(self.disk), |it| it.path.clone());
        let file = File::options().read(true).write(true).open(path).unwrap();
        let time = file.metadata().unwrap().modified().unwrap();
        let mut data = vec![0; BLOCK as usize];
        if self.disk == "disk.img" {
            self.order_if_running("flush");
            let block = u64::from(place) % (self.size() / BLOCK);
            self.word += 1;
            self.note(block, 1, self.word);
            data = self.word.to_le_bytes().repeat(data.len() / 8);
            file.write_all_at(&data, block * BLOCK).unwrap();
        } else {
            file.read_exact_at(&mut data, 0).unwrap();
            file.write_all_at(&data, 0).unwrap();
        }
        file.sync_all().unwrap();
        file.set_modified(time).unwrap();
        self.suspect("another program");
    }

    fn order_if_running(&mut self, line: &str) {
        if self.vm.is_some() {
            self.order(line);
        }
    }

    fn points(&self) -> Vec<String> {
        let mut names = names_in(&self.site.path("backups"));
        names.retain(|name| name.starts_with("point"));
        names
    }

    /// Checks that it is an increment unless there is a doubt, and gives its name.
    #[track_caller]
    pub fn back_up(&mut self) -> String {
        self.backups += 1;
        let (name, base) = (format!("point{:03}", self.backups), self.points().pop());
        let flag = base.as_ref().map(|it| format!("--base backups/{it}"));
        let (home, flag) = (self.home, flag.unwrap_or_default());
        let made = (self.site).json(&format!("backup {home} backups/{name} --freeze off {flag}"));
        let disk = &made["per_disk"][0];
        match (base, self.doubt.take()) {
            (None, _) => assert_eq!(disk["incremental"], false, "{made}"),
            (_, None) => {
                assert_eq!(disk["incremental"], true, "{made}");
                assert!(
                    disk["copied_bytes"].as_u64().unwrap() <= self.changed,
                    "{made}"
                );
            }
            (_, Some(words)) => {
                let Value::String(reason) = &disk["full_because"] else {
                    panic!("no doubt about {words:?} in {made}");
                };
                assert!(reason.contains(words), "{reason}");
            }
        }
        if self.changed < u64::MAX / 2 {
            self.changed = 0;
        }
        name
    }

    /// Each backup that is still there and has a twin, as it lies and as it is restored.
    pub fn compare_every_point(&self) {
        let mut points = self.points();
        points.retain(|name| self.site.path("twins").join(name).exists());
        assert!(!points.is_empty());
        for name in points {
            self.site.shell(&format!(
                "for it in backups/{name}/disk0.*; do qemu-img compare -F raw $it twins/{name} >&2; done"
            ));
            self.expect(&format!("restore backups/{name} restored"));
            let disk = &self.site.json("disk list restored")["drives"][0];
            let (path, twin) = (disk["path"].as_str().unwrap(), format!("twins/{name}"));
            self.site.shell(&format!(
                "qemu-img compare -F raw {path} {twin} >&2
                 qemu-img info {path} | grep \"($(stat -c %s {twin}) bytes)\"; rm -r restored"
            ));
        }
    }
}
