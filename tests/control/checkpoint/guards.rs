//! What keeps a stale base from being used, and what a checkpoint refuses.

use super::*;

fn stent(site: &Site, arguments: &[&str]) -> Outcome {
    Outcome::of(
        Command::new(STENT)
            .args(arguments)
            .current_dir(site.root.path()),
        b"",
    )
}

#[test]
fn nothing_takes_a_base_for_the_disk() {
    if !can_run() {
        return;
    }
    let (site, mut twins) = site_with(&["a.raw"], MIB);
    let before = settings(&site);
    checkpoint(&site, "create", "a");
    write(&site, None, &mut twins, 0, 3, 1);
    stent(&site, &["disk", "grow", "vm/a.raw", "--by", "1M"]).refused(2, &["has checkpoints"]);
    stent(&site, &["clone", "vm", "linked", "--linked"]).refused(2, &["has checkpoints"]);
    stent(&site, &["clone", "vm", "copy"]).expect(0, &[]);
    let copy = Site {
        directory: site.root.path().join("copy"),
        root: tempfile::tempdir().unwrap(),
    };
    assert_like(&copy, &twins);
    assert_no_trace(&copy);

    let mut vm = site.start(&[]);
    stent(&site, &["disk", "remove", "vm", "scsi:0"]).refused(2, &["has checkpoints"]);
    vm.power_off();
    let now = settings(&site);
    fs::write(site.file("vm.toml"), before).unwrap();
    site.stent("run", &[]).refused(2, &["newest data is in"]);
    attempt(&site, "create", &[]).refused(2, &["has checkpoints"]);
    fs::write(site.file("vm.toml"), now).unwrap();

    let base = File::options()
        .write(true)
        .open(site.file("a.raw"))
        .unwrap();
    base.write_all_at(b"another program", 0).unwrap();
    site.stent("run", &[]).refused(2, &["--trust-disks"]);
    for verb in ["revert", "delete"] {
        attempt(&site, verb, &["a"]).refused(2, &["--trust-disks"]);
    }
}

#[test]
fn a_lost_top_can_be_reverted_and_a_disk_that_left_the_settings_keeps_its_data() {
    if !can_run() {
        return;
    }
    let (site, mut twins) = site_with(&["a.raw"], MIB);
    write(&site, None, &mut twins, 0, 3, 1);
    checkpoint(&site, "create", "a");
    fs::remove_file(top(&site, 0)).unwrap();
    checkpoint(&site, "revert", "a");
    write(&site, None, &mut twins, 0, 4, 2);
    fs::write(site.file("vm.toml"), "").unwrap();
    checkpoint(&site, "delete", "a");
    assert_eq!(fs::read(site.file("a.raw")).unwrap(), twins[0]);
    assert_no_trace(&site);
}

#[test]
fn what_can_not_be_kept_is_refused_and_a_read_only_disk_is_left_alone() {
    if !can_run() {
        return;
    }
    let (site, _) = site_with(&["a.raw", "b.raw"], MIB);
    let before = settings(&site);
    for name in ["", " a", "a\nb", "\u{1b}[2J", &"x".repeat(65)] {
        attempt(&site, "create", &[name]).refused(2, &["can't be called"]);
    }
    for (key, reason) in [
        ("shared = true\n", "is shared"),
        ("[[vhost-user-scsi]]\npath = 's'\n", "vhost-user"),
    ] {
        fs::write(site.file("vm.toml"), before.clone() + key).unwrap();
        attempt(&site, "create", &[]).refused(2, &[reason]);
    }
    assert_no_trace(&site);
    fs::write(site.file("vm.toml"), before + "readonly = true\n").unwrap();
    let mut vm = site.start(&[]);
    checkpoint(&site, "create", "../é \"1\"");
    assert_eq!(top(&site, 1), site.file("b.raw"));
    attempt(&site, "create", &["../é \"1\""]).refused(2, &["choose another name"]);
    attempt(&site, "delete", &["b"]).refused(2, &["no checkpoint called `b`"]);
    fs::write(site.file("c.raw"), [0; PAGE]).unwrap();
    stent(&site, &["disk", "add", "vm", "vm/c.raw", "--temporary"]).expect(0, &[]);
    attempt(&site, "create", &[]).refused(2, &["c.raw, and its vm.toml doesn't say so"]);
    vm.power_off();
}

#[test]
fn an_old_index_and_a_stored_backup_are_refused() {
    let (site, _) = site_with(&["a.raw"], MIB);
    stent(&site, &["backup", "vm", "stored"]).expect(0, &[]);
    stent(&site, &["checkpoint", "create", "stored"]).refused(2, &["is a backup"]);
    checkpoint(&site, "create", "one");
    let old = fs::read(site.file("checkpoints/index.json")).unwrap();
    checkpoint(&site, "create", "two");
    fs::write(site.file("checkpoints/index.json"), old).unwrap();
    for verb in ["delete", "revert"] {
        attempt(&site, verb, &["one"]).refused(2, &["doesn't know of it"]);
    }
}

#[test]
fn root_does_only_what_the_vms_owner_could() {
    if !rustix::process::geteuid().is_root() {
        return stent_testkit::skip("only root can act as another user");
    }
    let (site, _) = site_with(&["a.raw"], MIB);
    fs::write(site.file("vm.toml"), "[[disk]]\npath = 'a.raw'\n").unwrap();
    output(Command::new("chmod").arg("755").arg(site.root.path()));
    output(
        Command::new("chown")
            .args(["-R", "65534:65534"])
            .arg(&site.directory),
    );
    checkpoint(&site, "create", "a");
    assert_eq!(top(&site, 0).metadata().unwrap().uid(), 65534);

    let private = tempfile::NamedTempFile::new_in(site.root.path()).unwrap();
    std::os::unix::fs::symlink(&private, site.file("uefi-vars.fd")).unwrap();
    attempt(&site, "create", &["b"]).refused(2, &["Permission denied", "user 65534"]);
    checkpoint(&site, "delete", "a");
    assert_no_trace(&site);
}
