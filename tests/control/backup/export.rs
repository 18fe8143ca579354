//! `stent backup --nbd`, as libnbd's tools and qemu-img see it.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use rustix::process::Signal;
use serde_json::{Deserializer, Value};
use stent::{BackupKind, LastBackup};
use stent_testkit::{output, require_kvm, require_program};

use super::increments::{FAR, MIB, assert_same, back_up, has_qemu_img, start, two_disks};
use super::storage::copy;
use crate::harness::{Process, Site, assert_has, json};

struct Export {
    command: Process,
    socket: PathBuf,
    ready: Value,
}

impl Export {
    #[track_caller]
    fn start(site: &Site, arguments: &[&str]) -> Self {
        let mut command = site.command("backup", &["--nbd=nbd.sock", "--json"]);
        let command = command.args(arguments).stdout(Stdio::piped());
        let mut command = Process(command.stderr(Stdio::null()).spawn().unwrap());
        let mut printed = Deserializer::from_reader(command.0.stdout.take().unwrap()).into_iter();
        Self {
            ready: printed.next().unwrap().unwrap(),
            socket: site.root.path().join("nbd.sock"),
            command,
        }
    }

    fn id(&self) -> String {
        self.ready["id"].as_str().unwrap().into()
    }

    fn uri(&self, name: &str) -> String {
        format!("nbd+unix:///{name}?socket={}", self.socket.display())
    }

    /// The offset and the length of each extent of this type.
    fn map(&self, name: &str, context: &str, kind: u64) -> Vec<[u64; 2]> {
        let mut nbdinfo = Command::new("nbdinfo");
        nbdinfo.args(["--json", &format!("--map={context}"), &self.uri(name)]);
        let extents = json(output(&mut nbdinfo).as_ref());
        let extents = extents
            .as_array()
            .unwrap()
            .iter()
            .filter(|it| it["type"] == kind);
        Vec::from_iter(extents.map(|it| ["offset", "length"].map(|key| it[key].as_u64().unwrap())))
    }

    #[track_caller]
    fn end(mut self, signal: Signal) {
        self.command.signal(signal);
        assert_eq!(self.command.wait(), Some(0));
        assert!(!self.socket.exists());
    }
}

fn has_clients() -> bool {
    require_program("nbdinfo", "libnbd-bin").is_some() && has_qemu_img()
}

#[test]
fn clients_see_the_instant_while_the_guest_writes_and_the_next_export_has_those_writes() {
    if !require_kvm() || !has_clients() {
        return;
    }
    let (site, mib) = (two_disks(), MIB as u64);
    let [before, pulled] = ["before.raw", "pulled.raw"].map(|it| site.root.path().join(it));
    output(Command::new("cp").arg(site.file("b.raw")).arg(&before));
    let mut vm = start(&site);
    let export = Export::start(&site, &[]);
    assert_has(
        export.ready["exports"][1].to_string(),
        &["DATA", "no base was named"],
    );
    assert_eq!(
        export.socket.metadata().unwrap().permissions().mode() & 0o77,
        0
    );
    std::thread::scope(|scope| {
        scope.spawn(|| assert_same(export.uri("DATA"), &before));
        copy(&mut vm);
    });
    let data = export.map("DATA", "base:allocation", 0);
    assert_eq!(data, [[0, 2 * mib], [FAR, mib]]);
    output(Command::new("nbdcopy").arg(export.uri("DATA")).arg(&pulled));
    assert_same(&pulled, &before);
    site.stent("backup", &["b"])
        .refused(5, &["an export of this VM"]);
    let first = export.id();
    export.end(Signal::TERM);
    let last = LastBackup::read(&site.directory).unwrap().unwrap();
    assert_eq!((last.kind, &last.id), (BackupKind::Export, &first));

    let export = Export::start(&site, &["--base", &first]);
    assert_eq!(export.ready["base"], *first);
    let bitmap = export.ready["exports"][1]["bitmap"].as_str().unwrap();
    let context = format!("qemu:dirty-bitmap:{bitmap}");
    assert_eq!(export.map("DATA", &context, 1), [[0, mib]]);
    assert_eq!(export.map("SYSTEM", &context, 0), [[0, 2 * mib]]);
    assert_same(export.uri("DATA"), site.file("b.raw"));
    export.end(Signal::INT);
}

#[test]
fn a_stopped_vms_exports_make_a_vm_and_count_from_a_backup() {
    if !has_clients() {
        return;
    }
    let (site, pulled) = (two_disks(), Site::new(""));
    let base = back_up(&site, "monday");
    let export = Export::start(&site, &["--base=monday", "--disk=SYSTEM"]);
    assert_eq!(export.ready["base"], base["id"]);
    assert!(
        export
            .map("SYSTEM", "qemu:dirty-bitmap:changes", 1)
            .is_empty()
    );
    for served in export.ready["exports"].as_array().unwrap() {
        let [name, file] = ["name", "file"].map(|key| served[key].as_str().unwrap());
        output(
            Command::new("nbdcopy")
                .arg(export.uri(name))
                .arg(pulled.file(file)),
        );
    }
    export.end(Signal::TERM);
    assert!(fs::read(pulled.file("disk0.raw")).unwrap() == [1; 2 * MIB]);
    if require_kvm() {
        pulled.start(&[]).power_off();
    }

    let export = Export::start(&site, &["--base=5d1c3f0e-8a52-4b6f-9c07-2e41d7a9b630"]);
    assert!(export.ready["base"].is_null() && export.ready["exports"][0]["bitmap"].is_null());
    assert!(export.ready["exports"][0]["no_bitmap_because"].is_string());
    let unread = export.id();
    export.end(Signal::TERM);
    assert_ne!(
        LastBackup::read(&site.directory).unwrap().unwrap().id,
        unread
    );
}

#[test]
fn a_forgotten_export_ends_by_itself_or_with_its_job_or_its_vm() {
    if !require_kvm() {
        return;
    }
    let site = two_disks();
    let (mut vm, socket) = (site.start(&[]), site.root.path().join("nbd.sock"));
    site.stent("backup", &["--nbd=vm/vm.toml"])
        .refused(5, &["name a path that is free"]);
    (site.stent("backup", &["--nbd=nbd.sock", "--idle-timeout=1s"])).expect(2, &["no client"]);
    let job = back_up(&site, "--nbd=nbd.sock --detach");
    assert!(job["export"]["id"].is_string() && socket.exists());
    let ended = site
        .stent("jobs", &["--cancel", "--json"])
        .expect(0, &[])
        .json();
    assert!(ended["state"] == "succeeded" && !socket.exists());

    let mut export = Export::start(&site, &[]);
    let _silent = std::os::unix::net::UnixStream::connect(&socket).unwrap();
    vm.power_off();
    assert_eq!(export.command.wait(), Some(6));
    assert!(!socket.exists());
    assert_eq!(LastBackup::read(&site.directory), Ok(None));
}

#[test]
fn each_increment_and_export_of_a_guest_that_never_stops_writing_shows_one_instant() {
    const PAGES: u32 = 64;
    if !require_kvm() || !has_clients() {
        return;
    }
    let site = Site::new("[[disk]]\npath = 'a.raw'\nserial = 'A'\n");
    fs::write(site.file("a.raw"), vec![0; 5 * MIB]).unwrap();
    // Each of the guest's pages must hold the last step that was due there.
    let latest_step = |image: &Path| {
        let (raw, mut convert) = (site.file("converted"), Command::new("qemu-img"));
        output(convert.arg("convert").args([image, &raw]));
        let bytes = fs::read(raw).unwrap();
        let pages = bytes.chunks(17 * 4096).take(PAGES as usize);
        let steps = Vec::from_iter(pages.map(|it| u32::from_le_bytes(*it.first_chunk().unwrap())));
        let latest = *steps.iter().max().unwrap();
        let due = |page| latest.saturating_sub((latest + PAGES - page) % PAGES);
        assert_eq!(steps, Vec::from_iter((0..PAGES).map(due)), "{image:?}");
        latest
    };
    let mut vm = site.start(&[]);
    vm.console.send(&format!("churn {PAGES:x}"));
    back_up(&site, "0");
    let mut seen = Vec::new();
    for name in 1..4 {
        let backup = back_up(&site, &format!("{name} --base . --bandwidth 20M"));
        assert_eq!(backup["per_disk"][0]["incremental"], true);
        seen.push(latest_step(
            &site.root.path().join(format!("{name}/disk0.qcow2")),
        ));
    }
    let export = Export::start(&site, &[]);
    let [first, second] = [(); 2].map(|()| latest_step(export.uri("A").as_ref()));
    assert!(
        first == second && seen.is_sorted() && seen[0] < first,
        "{seen:?} {first}"
    );
    export.end(Signal::TERM);
    vm.tell("");
    vm.power_off();
}
