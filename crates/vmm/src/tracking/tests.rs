use std::ffi::CString;
use std::fs;
use std::os::unix::fs::{FileExt, PermissionsExt};

use rustix::fs::FallocateFlags;
use stent_block::{GRANULE, OpenOptions};
use stent_testkit::{assert_has, names_in};
use tempfile::TempDir;

use super::history::{MOST_POINTS, RECENT};
use super::*;

const SERIAL: &str = "records";
const SIZE: u64 = 256 * GRANULE;

/// A VM's directory, with one disk.
struct Home(TempDir);

struct Running {
    tracking: Tracking,
    image: Image,
}

impl Home {
    fn new() -> Self {
        let this = Self(TempDir::new().unwrap());
        (File::create(this.path("disk.raw")).unwrap().set_len(SIZE)).unwrap();
        this
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn open(&self, name: &str, dormant: bool) -> Image {
        let options = OpenOptions {
            backing: true,
            dormant,
            ..OpenOptions::default()
        };
        Image::open(self.path(name), &options).unwrap()
    }

    fn start(&self) -> Running {
        self.start_on("disk.raw")
    }

    fn start_on(&self, name: &str) -> Running {
        let (tracking, image) = (Tracking::new(Some(self.0.path())), self.open(name, false));
        tracking.attach(SERIAL, &image).unwrap();
        Running { tracking, image }
    }

    /// Has point 1, and granule 3 written after it.
    fn stopped() -> Self {
        let this = Self::new();
        let vm = this.start();
        vm.full(1);
        vm.write(3);
        vm.tracking.end();
        this
    }

    fn files(&self) -> Vec<PathBuf> {
        let directory = self.path("tracking/disk-records");
        Vec::from_iter(names_in(&directory).iter().map(|it| directory.join(it)))
    }

    fn writer(&self, name: &str) -> File {
        File::options().write(true).open(self.path(name)).unwrap()
    }

    /// Unlike the program of that name, the system call opens nothing.
    #[expect(unsafe_code, reason = "rustix has no truncate")]
    fn truncate(&self, length: u64) {
        let path = CString::new(self.path("disk.raw").into_os_string().into_encoded_bytes());
        // SAFETY: the path is a C string.
        let status = unsafe { libc::truncate(path.unwrap().as_ptr(), length as i64) };
        assert_eq!(status, 0);
    }

    /// As `dd` and then `touch -r` do.
    fn scribble(&self, name: &str) {
        let file = self.writer(name);
        let time = file.metadata().unwrap().modified().unwrap();
        file.write_all_at(b"outside", SIZE / 2).unwrap();
        file.set_modified(time).unwrap();
    }
}

impl Running {
    fn write(&self, granule: u64) {
        self.image.write_at(granule * GRANULE, &[1; 512]).unwrap();
    }

    fn full(&self, point: u128) {
        (self
            .tracking
            .begin(Uuid::from_u128(point), SERIAL, &self.image))
        .save();
    }

    /// Gives the granules.
    fn increment(&self, point: u128, base: u128) -> Result<Vec<u64>, String> {
        let interval = (self.tracking).begin(Uuid::from_u128(point), SERIAL, &self.image);
        let map = interval.changes_since(Uuid::from_u128(base))?;
        Ok(Vec::from_iter(map.ranges().flat_map(|it| {
            it.start / GRANULE..it.end.div_ceil(GRANULE)
        })))
    }

    /// After a doubt about point 1, the full backup is a good base.
    #[track_caller]
    fn doubts(&self, words: &str) {
        assert_has(self.increment(2, 1).unwrap_err(), &[words]);
        self.write(9);
        assert_eq!(self.increment(3, 2), Ok(vec![9]));
    }

    /// Gives the destination. `meanwhile` runs between the bulk and the pause.
    fn migrate(self, home: &Home, to: Option<&Path>, meanwhile: impl FnOnce(&Self)) -> Self {
        let leaving = self.tracking.depart();
        self.go_on(&leaving, home, to, meanwhile)
    }

    fn go_on(
        self,
        leaving: &transfer::Leaving,
        home: &Home,
        to: Option<&Path>,
        meanwhile: impl FnOnce(&Self),
    ) -> Self {
        let (tracking, image) = (Tracking::new(to), home.open("disk.raw", true));
        tracking.await_disk(SERIAL, &image).unwrap();
        let receive = |part: Vec<u8>| tracking.receive(&part, |_| Some(image.clone()));
        leaving.history(|_| true).for_each(receive);
        meanwhile(&self);
        leaving.rest().into_iter().for_each(receive);
        self.tracking.set_handed_over(true);
        self.image.release().unwrap();
        image.acquire().unwrap();
        tracking.adopt(SERIAL, &image);
        self.tracking.end();
        Self { tracking, image }
    }
}

#[test]
fn two_series_and_a_failed_backup_share_one_history() {
    let home = Home::stopped();
    let vm = home.start();
    assert_eq!(vm.increment(2, 1), Ok(vec![3]));
    vm.write(4);
    drop((vm.tracking).begin(Uuid::from_u128(3), SERIAL, &vm.image));
    vm.write(5);
    vm.image.grow(SIZE + 512).unwrap();
    assert_eq!(vm.increment(4, 2), Ok(vec![4, 5, 256]));
    assert_eq!(vm.increment(5, 1), Ok(vec![3, 4, 5, 256]));
    assert_eq!(vm.increment(6, 5), Ok(vec![]));
    assert_has(vm.increment(7, 99).unwrap_err(), &["not been tracked"]);
}

#[test]
fn the_history_is_bounded_and_keeps_the_base_that_is_in_use() {
    let home = Home::new();
    let vm = Running {
        tracking: Tracking::new(None),
        image: home.open("disk.raw", false),
    };
    vm.full(0);
    for point in 1..=200 {
        vm.write(point as u64);
        assert_eq!(vm.increment(point, 0), Ok(Vec::from_iter(1..=point as u64)));
    }
    assert!(vm.increment(201, 202 - RECENT as u128).is_ok());
    assert_has(vm.increment(202, 1).unwrap_err(), &["last 64 backups"]);
    let vm = vm.migrate(&home, Some(home.0.path()), |_| ());
    assert_eq!(vm.increment(203, 0).unwrap().len(), 200);
    assert!(home.files().len() <= MOST_POINTS);
}

#[test]
fn its_files_are_private() {
    let home = Home::stopped();
    for path in home.files().into_iter().chain([home.path("tracking")]) {
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o077, 0);
    }
}

#[test]
fn a_kill_is_remembered_through_later_runs() {
    let home = Home::stopped();
    drop(home.start());
    home.start().tracking.end();
    home.start().doubts("did not stop cleanly");
}

#[test]
fn a_write_while_it_is_stopped_shows_although_the_time_is_put_back() {
    let home = Home::stopped();
    home.scribble("disk.raw");
    home.start().doubts("another program");
}

#[test]
fn a_write_while_it_runs_shows_after_a_restart() {
    let home = Home::stopped();
    let vm = home.start();
    home.scribble("disk.raw");
    vm.tracking.end();
    drop(vm);
    home.start().doubts("open for writing");
}

#[test]
fn a_cut_shows_although_the_file_is_extended_again() {
    for lengths in [&[SIZE - 1][..], &[SIZE - 4096, SIZE], &[0, SIZE]] {
        for has_restarted in [false, true] {
            let home = Home::new();
            let mut vm = home.start();
            vm.full(1);
            if has_restarted {
                vm.tracking.end();
                drop(vm);
                vm = home.start();
            }
            lengths.iter().for_each(|&it| home.truncate(it));
            vm.doubts("cut");
        }
    }
}

#[test]
fn the_guests_own_changes_to_the_end_are_no_cut() {
    let home = Home::stopped();
    let vm = home.start();
    vm.write(255);
    vm.image.write_at(SIZE - 4096, &[2; 4096]).unwrap();
    vm.image.zero_at(SIZE - GRANULE..SIZE).unwrap();
    let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    rustix::fs::fallocate(vm.image.descriptor(), hole, SIZE - GRANULE, GRANULE).unwrap();
    assert_eq!(vm.increment(2, 1), Ok(vec![3, 255]));
    assert_eq!(
        fs::read(home.path("disk.raw")).unwrap()[SIZE as usize - 4096..],
        [0; 4096]
    );
}

/// Takes a checkpoint and merges it. Another program writes at one step, of the first five.
fn checkpoint_and_merge(step: usize, disturb: fn(&Home)) {
    let home = Home::stopped();
    let mut vm = home.start();
    let at = |now: usize| (now == step).then(|| disturb(&home));
    let (base, change) = (vm.image.clone(), vm.tracking.own_change(SERIAL));
    let path = home.path(&Image::checkpoint_overlay_name(base.path(), 1));
    base.create_overlay(&path, SIZE).unwrap();
    at(0);
    vm.image = base.open_overlay(&path).unwrap();
    vm.tracking.switch(SERIAL, &vm.image);
    at(1);
    drop(change);
    at(2);
    vm.write(4);
    let change = vm.tracking.own_change(SERIAL);
    base.write_at(4 * GRANULE, &[1; 512]).unwrap();
    at(3);
    vm.image = base;
    vm.tracking.switch(SERIAL, &vm.image);
    at(4);
    drop(change);
    match step {
        ..5 => vm.doubts("disk.raw"),
        _ => assert_eq!(vm.increment(2, 1), Ok(vec![3, 4])),
    }
}

#[test]
fn a_write_beneath_a_checkpoint_shows_at_any_step_and_a_merges_own_does_not() {
    for step in 0..=5 {
        checkpoint_and_merge(step, |home| home.scribble("disk.raw"));
        checkpoint_and_merge(step, |home| {
            [0, SIZE].into_iter().for_each(|it| home.truncate(it))
        });
    }
}

#[test]
fn a_disk_that_was_replaced_shows() {
    let home = Home::stopped();
    fs::copy(home.path("disk.raw"), home.path("other.raw")).unwrap();
    home.start_on("other.raw").doubts("replaced");
}

#[test]
fn a_backing_file_that_changes_under_the_guest_shows() {
    let home = Home::new();
    let overlay = ["create", "-q", "-fqcow2", "-Fraw", "-bdisk.raw"];
    let Some(qemu_img) = stent_testkit::require_program("qemu-img", "qemu-utils") else {
        return;
    };
    let mut command = std::process::Command::new(qemu_img);
    stent_testkit::output(command.args(overlay).arg(home.path("top.qcow2")));
    let vm = home.start_on("top.qcow2");
    vm.full(1);
    home.scribble("disk.raw");
    vm.doubts("disk.raw");
    let change = vm.tracking.own_change(SERIAL);
    home.scribble("disk.raw");
    drop(change);
    assert_has(vm.increment(4, 3).unwrap_err(), &["disk.raw"]);
}

#[test]
fn too_many_opens_to_count_are_a_doubt() {
    let limit = fs::read_to_string("/proc/sys/fs/inotify/max_queued_events").unwrap();
    let home = Home::stopped();
    let vm = home.start();
    for _ in 0..limit.trim().parse::<u32>().unwrap() / 2 {
        File::open(home.path("disk.raw")).unwrap();
    }
    home.scribble("disk.raw");
    vm.doubts("too often");
}

#[test]
fn damage_to_any_file_is_a_doubt() {
    for index in 0..2 {
        let home = Home::stopped();
        let path = &home.files()[index];
        let mut bytes = fs::read(path).unwrap();
        let place = bytes.len() - 16;
        bytes[place] ^= 8;
        fs::write(path, bytes).unwrap();
        home.start().doubts("can't be read");
    }
}

#[test]
fn a_stopped_vm_makes_points_and_follows_its_own_changes() {
    let home = Home::stopped();
    let stopped = Running {
        tracking: Tracking::of_stopped(home.0.path()),
        image: Image::open_source(home.path("disk.raw"), None, false).unwrap(),
    };
    assert_eq!(stopped.increment(2, 1), Ok(vec![3]));
    let change = StoppedChange::begin(home.0.path(), SERIAL, &stopped.image);
    fs::copy(home.path("disk.raw"), home.path("moved.raw")).unwrap();
    change.finish(&home.open("moved.raw", false));
    let vm = home.start_on("moved.raw");
    vm.write(4);
    assert_eq!(vm.increment(3, 2), Ok(vec![4]));
    vm.tracking.end();
    drop(vm);
    forget(home.0.path()).unwrap();
    assert_has(
        home.start_on("moved.raw").increment(4, 3).unwrap_err(),
        &["revert"],
    );
}

#[test]
fn it_follows_a_switch_and_watches_the_new_file() {
    let home = Home::stopped();
    let mut vm = home.start();
    vm.write(4);
    fs::copy(home.path("disk.raw"), home.path("moved.raw")).unwrap();
    vm.image = home.open("moved.raw", false);
    vm.tracking.switch(SERIAL, &vm.image);
    vm.write(5);
    home.scribble("disk.raw");
    assert_eq!(vm.increment(10, 1), Ok(vec![3, 4, 5]));
    home.scribble("moved.raw");
    vm.doubts("moved.raw");
}

#[test]
fn a_migration_takes_it_along_whatever_directory_the_other_side_has() {
    let (home, elsewhere) = (Home::stopped(), TempDir::new().unwrap());
    let mut vm = home.start();
    let directories = [Some(home.0.path()), Some(elsewhere.path()), None];
    for (to, granule) in directories.into_iter().zip(4..) {
        vm = vm.migrate(&home, to, |source| source.write(granule));
    }
    assert_eq!(vm.increment(2, 1), Ok(vec![3, 4, 5, 6]));
}

#[test]
fn a_writer_is_not_taken_for_the_other_side_of_a_migration() {
    let home = Home::stopped();
    let to = Some(home.0.path());
    let vm = (home.start()).migrate(&home, to, |_| home.scribble("disk.raw"));
    vm.doubts("open for writing");
}

#[test]
fn nor_is_one_who_keeps_the_file_open_through_it() {
    let (home, mut writer) = (Home::stopped(), None);
    let open = |_: &_| writer = Some(home.writer("disk.raw"));
    let vm = home.start().migrate(&home, Some(home.0.path()), open);
    drop(writer);
    vm.doubts("while the VM migrated");
}

#[test]
fn nor_is_one_who_opens_it_just_as_the_destination_does() {
    let home = Home::stopped();
    let vm = home.start();
    let (leaving, writer) = (vm.tracking.depart(), home.writer("disk.raw"));
    let vm = vm.go_on(&leaving, &home, Some(home.0.path()), |_| ());
    drop(writer);
    vm.doubts("while the VM migrated");
}

#[test]
fn nor_is_any_if_the_destination_is_another_host() {
    let home = Home::stopped();
    let vm = home.start();
    let (leaving, writer) = (vm.tracking.depart(), home.writer("disk.raw"));
    assert!(leaving.history(|_| false).count() > 0);
    drop((leaving, writer));
    vm.doubts("open for writing");
}

#[test]
fn the_parts_of_version_1_are_read() {
    let home = Home::new();
    let (tracking, image) = (Tracking::new(None), home.open("disk.raw", false));
    let history =
        r#"{"points":[{"id":1,"size":16777216,"used":1,"files":[]}],"origin":"","count":1}"#;
    let rest = format!(r#"{{"rest":{{"history":{history},"company":0}}}}"#);
    let leaf = [&[0; 12][..], &1u64.to_le_bytes(), &8u64.to_le_bytes()].concat();
    let map = [&SIZE.to_le_bytes()[..], &leaf, &[0xff; 4]].concat();
    for (message, body) in [
        (r#"{"disk":{"fixed":[],"file":null}}"#, &[][..]),
        (&rest, &map),
    ] {
        let first = format!("\x01{{\"version\":1,\"serial\":\"records\",\"message\":{message}}}\n");
        for part in [first.into_bytes(), [&[0], body].concat()] {
            tracking.receive(&part, |_| Some(image.clone()));
        }
    }
    tracking.adopt(SERIAL, &image);
    assert_eq!(Running { tracking, image }.increment(2, 1), Ok(vec![3]));
}

#[test]
fn without_a_lease_whoever_opens_the_file_is_a_doubt_until_it_is_closed() {
    let home = Home::new();
    if std::os::unix::fs::chown(home.path("disk.raw"), Some(1), None).is_err() {
        return stent_testkit::skip("only root can give a file away");
    }
    let without_leases = || {
        let mut own = rustix::thread::capabilities(None).unwrap();
        own.effective.remove(rustix::thread::CapabilitySet::LEASE);
        rustix::thread::set_capabilities(None, own).unwrap();
        let vm = home.start();
        vm.full(10);
        assert_eq!(vm.increment(11, 10), Ok(vec![]));
        let other = File::open(home.path("disk.raw")).unwrap();
        assert_has(vm.increment(12, 11).unwrap_err(), &["only the owner"]);
        assert_has(vm.increment(1, 12).unwrap_err(), &["only the owner"]);
        drop(other);
        assert_eq!(vm.increment(2, 1), Ok(vec![]));
    };
    std::thread::scope(|scope| _ = scope.spawn(without_leases));
}
