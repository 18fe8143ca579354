//! What a checkpoint keeps besides the disks, and snapshots that are encrypted.

use stent_guests::Console;

use super::*;
use crate::harness::{Process, SCREEN, drawn_colour};

/// Returns once the guest obeys.
pub fn resume(site: &Site, arguments: &[&str]) -> (Process, Console) {
    let (child, mut console) = Console::spawn(&mut site.command("run", arguments)).unwrap();
    let process = Process(child);
    site.wait_for_the_socket(&process);
    console.send("probe");
    assert_eq!(console.line(), "done");
    (process, console)
}

fn colour(site: &Site) -> Option<u32> {
    drawn_colour(&site.stent("screenshot", &["-"]).expect(0, &[]).output)
}

#[test]
fn a_guest_resumes_from_its_checkpoint_as_often_as_wanted_with_a_new_generation_each_time() {
    if !can_run() {
        return;
    }
    let (site, mut twins) = site_with(&["a.raw"], MIB);
    fs::write(site.file("vm.toml"), SCREEN.to_owned() + &settings(&site)).unwrap();
    attempt(&site, "create", &["--memory"]).refused(2, &["no memory to keep"]);
    let mut vm = site.start(&[]);
    checkpoint(&site, "create", "earlier");
    write(&site, Some(&mut vm), &mut twins, 0, 5, 1);
    vm.tell("draw 123456");
    // Its record of the run names the files that are about to be frozen.
    site.stent("save", &["old.snapshot", "--keep-running"])
        .expect(0, &[]);
    attempt(&site, "create", &["it's", "--memory"]).expect(0, &[]);
    vm.tell("write 02000005");
    vm.tell("draw 654321");
    attempt(&site, "revert", &[]).refused(5, &["--force`", r" 'it'\''s'`"]);
    vm.power_off();
    site.stent("run", &["--restore", "old.snapshot"])
        .expect(2, &["checkpoint"]);

    let mut generations = Vec::new();
    for round in 0..2 {
        attempt(&site, "revert", &[]).expect(0, &["resumes it"]);
        attempt(&site, "delete", &["it's"]).refused(2, &["waiting to resume"]);
        attempt(&site, "create", &[]).refused(2, &["waiting to resume"]);
        if round == 1 {
            checkpoint(&site, "delete", "earlier");
        }
        let (mut process, mut console) = resume(&site, &[]);
        assert_eq!(colour(&site), Some(0x123456));
        assert_like(&site, &twins);
        console.send("write 03000005");
        console.send("off");
        assert_eq!(process.wait(), Some(0));
        generations.push(json(&fs::read(site.file("generation.json")).unwrap())["id"].take());
    }
    assert_ne!(generations[0], generations[1]);
    let files = names_in(&site.file("checkpoints"));
    let snapshot = files.iter().find(|it| it.ends_with(".snapshot")).unwrap();
    site.stent("run", &["--restore", &format!("vm/checkpoints/{snapshot}")])
        .expect(2, &["has gone on since"]);
}

#[test]
fn the_settings_and_the_tpm_go_back_and_a_save_is_given_up() {
    if !require_kvm() || require_program("swtpm", "swtpm").is_none() {
        return;
    }
    let site = Site::new("tpm = true # For BitLocker.\n");
    let (tpm, before) = (site.file("tpm/tpm2-00.permall"), settings(&site));
    checkpoint(&site, "create", "new");
    let _vm = site.start(&[]);
    checkpoint(&site, "create", "used");
    let state = fs::read(&tpm).unwrap();
    site.stent("save", &["a.snapshot"]).expect(0, &[]);
    fs::write(site.file("vm.toml"), before.replace("64M", "128M")).unwrap();

    checkpoint(&site, "revert", "new");
    let first = settings(&site);
    assert!(first.starts_with(&before) && first.contains("generation-id"));
    assert!(!tpm.exists() && !site.file("saved.json").exists());
    checkpoint(&site, "revert", "used");
    assert_eq!(fs::read(&tpm).unwrap(), state);
    assert_ne!(settings(&site), first);
    assert_eq!(list(&site)[1]["parent"], "new");
    site.start(&[]).power_off();
}

#[test]
fn a_stopped_vms_uefi_variables_go_back_wherever_they_lie() {
    let site = Site::new("");
    let store = site.root.path().join("vars.fd");
    fs::write(site.file("vm.toml"), "uefi-vars = '../vars.fd'\n").unwrap();
    fs::write(&store, "then").unwrap();
    checkpoint(&site, "create", "a");
    fs::write(&store, "now").unwrap();
    checkpoint(&site, "revert", "a");
    assert_eq!(fs::read_to_string(&store).unwrap(), "then");
}

#[test]
fn an_encrypted_snapshot_is_an_age_file_that_resumes_only_with_its_key() {
    if !require_kvm() || require_program("age", "age").is_none() {
        return;
    }
    let site = Site::new(SCREEN);
    let path = |name| site.root.path().join(name);
    let [public, _] = ["key", "other"].map(|name| {
        output(Command::new("age-keygen").arg("-o").arg(path(name)));
        output(Command::new("age-keygen").arg("-y").arg(path(name)))
    });
    fs::write(path("recipients"), &public).unwrap();
    let mut vm = site.start(&[]);
    vm.tell("draw 123456");
    site.stent("save", &["a.snapshot", "--encrypt-to", "key"])
        .refused(2, &["is a secret key"]);
    site.stent(
        "save",
        &["a.snapshot", "--encrypt-to", "recipients", "--keep-running"],
    )
    .expect(0, &[]);
    site.stent("save", &["a.snapshot", "--encrypt-to", public.trim()])
        .expect(0, &["--identity"]);
    assert_eq!(vm.process.wait(), Some(0));
    let whole = fs::read(path("a.snapshot")).unwrap();
    assert!(!whole.windows(9).any(|it| it == b"guest.elf"));

    site.stent("run", &[])
        .refused(2, &["is encrypted; pass `--identity FILE`"]);
    site.stent("run", &["--identity", "other"])
        .refused(2, &["other keys"]);
    fs::write(path("cut"), &whole[..whole.len() - 1]).unwrap();
    site.stent("run", &["--restore", "cut", "--identity", "key"])
        .refused(2, &["cut is corrupt"]);
    let mut age = Command::new("age");
    output(
        age.args(["-d", "-i", "key", "-o", "plain", "a.snapshot"])
            .current_dir(site.root.path()),
    );
    for arguments in [["--identity", "key"], ["--restore", "plain"]] {
        let (mut process, mut console) = resume(&site, &arguments);
        assert_eq!(colour(&site), Some(0x123456));
        console.send("off");
        assert_eq!(process.wait(), Some(0));
    }
}
