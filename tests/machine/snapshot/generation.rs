//! The generation id. Each change sends a domain controller through recovery, and a change that is
//! missed corrupts its directory.

use std::fs;
use std::ops::ControlFlow::Continue;
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::thread;

use stent::{AfterSave, Config, Incoming, Migration, Serial, Vm};
use stent_guests::Console;

use super::{Home, order, quietly};

const CHOSEN: u128 = 0x1111_1111_1111_1111_1111_1111_1111_1111;

fn home() -> Option<Home> {
    let home = Home::new("generation")?;
    // These tests run side by side, and two VMs with one UUID can't.
    let uuid = format!("uuid = '{}'\n", uuid::Uuid::new_v4());
    let settings = fs::read_to_string(home.path("vm.toml")).unwrap() + &uuid;

    fs::write(home.path("vm.toml"), settings).unwrap();
    Some(at(home.files))
}

/// Without the disk, so that the id alone shows what stent makes of a snapshot.
fn at(files: tempfile::TempDir) -> Home {
    let config = Config::load(files.path()).unwrap().into_builder();
    Home { files, config }
}

fn copy_of(home: &Home) -> Home {
    let files = tempfile::tempdir().unwrap();
    let mut copy = Command::new("cp");
    stent_testkit::output(copy.arg("-a").arg(home.path(".")).arg(files.path()));
    at(files)
}

/// The id, and whether the guest has been told of a new one.
fn ask(console: &mut Console) -> (String, bool) {
    let [id, was_told] = order(console, "", "ready").try_into().unwrap();
    (id, was_told.parse().unwrap())
}

fn boot(home: &Home) -> (Vm, String) {
    let (vm, mut console) = home.start();
    console.until("ready");
    (vm, ask(&mut console).0)
}

#[test]
fn a_save_and_its_resumption_keep_the_id_and_a_return_to_the_past_changes_it_once() {
    let Some(home) = home() else { return };
    let (vm, first) = boot(&home);
    let snapshot = home.save(&vm);
    let (vm, mut console) = home.start();
    assert_eq!(ask(&mut console), (first.clone(), false));
    drop(vm);
    assert_eq!(boot(&home).1, first);

    let mut seen = vec![first];
    for _ in 0..2 {
        let (vm, mut console) = home.restore(&snapshot).unwrap();
        let (id, was_told) = ask(&mut console);
        assert!(was_told && !seen.contains(&id));
        drop(vm);
        assert_eq!(boot(&home).1, id);
        seen.push(id);
    }

    let home = home.configure(|config| config.generation_id(CHOSEN));
    assert_eq!(boot(&home).1, format!("{CHOSEN:x}"));
}

#[test]
fn a_guest_that_may_have_run_elsewhere_gets_a_new_id() {
    let Some(home) = home() else { return };
    let (vm, first) = boot(&home);
    let snapshot = home.save(&vm);
    thread::sleep(std::time::Duration::from_millis(20));
    let copy = copy_of(&home);
    let (vm, mut console) = copy.start();
    let (of_copy, was_told) = ask(&mut console);
    drop(vm);
    assert!(was_told && of_copy != first);

    let (vm, mut console) = home.restore(&snapshot.trust_disks(true)).unwrap();
    let (trusting, _) = ask(&mut console);
    assert_ne!(trusting, first);

    let saved = vm.save(home.path("snapshot"), AfterSave::Continue, quietly);
    drop(vm);
    let (_vm, mut console) = home.restore(&saved.unwrap()).unwrap();
    assert_ne!(ask(&mut console).0, trusting);
}

#[test]
fn a_new_id_goes_with_the_guest_to_another_directory() {
    let Some(home) = home() else { return };
    let there = copy_of(&home);
    let (vm, first) = boot(&home);
    let snapshot = home.save(&vm);
    let (vm, mut console) = home.restore(&snapshot.trust_disks(true)).unwrap();
    let (id, _) = ask(&mut console);
    assert_ne!(id, first);

    let ((ours, theirs), (mut console, serial)) = (UnixStream::pair().unwrap(), Console::pair());
    let config = there.config.clone().serial(Serial::stream(serial)).build();
    let receiver = thread::spawn(|| Incoming::over(theirs).receive(config, |_| Continue(())));
    vm.migrate(Migration::over(ours), |_| Continue(())).unwrap();
    let vm = receiver.join().unwrap().unwrap();
    assert_eq!(ask(&mut console), (id.clone(), false));
    drop(vm);
    assert_eq!(boot(&there).1, id);
}
