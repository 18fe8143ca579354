//! Chains as a whole, with qemu-img and age as judges.

use std::fs;
use std::os::unix::fs::{FileExt, MetadataExt, symlink};
use std::path::Path;

use proptest::prelude::*;
use stent_testkit::{assert_has, names_in, require_program};
use tempfile::TempDir;

use crate::testing::{Series, keys, recipients};
use crate::*;

const GIB: u64 = 1 << 30;

fn has_judges() -> bool {
    (require_program("qemu-img", "qemu-utils").and(require_program("age", "age"))).is_some()
}

fn series(sizes: &[u64]) -> (TempDir, Series) {
    let root = TempDir::new().unwrap();
    fs::create_dir(root.path().join("all")).unwrap();
    let series = Series::new(&root.path().join("all"), sizes);
    (root, series)
}

/// The backups `a`, `b` and `c`, each on the one before.
fn chain_of_three() -> (TempDir, Series) {
    let (root, mut series) = series(&[GIB]);
    for (round, (name, base)) in (1..).zip([("a", None), ("b", Some("a")), ("c", Some("b"))]) {
        (0..3).for_each(|it| series.disks[0].set(it * round, 127 + round as u8));
        series.take(name, base);
    }
    (root, series)
}

fn options(keep: usize) -> Prune {
    Prune {
        keep: keep.try_into().unwrap(),
        dry_run: false,
        keys: Some(keys()),
        trusted: None,
    }
}

fn prune(series: &Series, keep: usize) -> Result<Vec<Verdict>, Error> {
    options(keep).run(&series.folder, &|_, _, _| true)
}

fn faults(backup: &Path) -> String {
    let findings = Chain::open(backup, Some(keys()))
        .unwrap()
        .verify(&|_, _, _| true);
    let faults = findings
        .unwrap()
        .into_iter()
        .filter_map(|it| Some((it.name, it.fault?)));
    faults
        .map(|(name, fault)| format!("{name} {fault}\n"))
        .collect()
}

fn spoil(path: &Path, offset: u64) {
    let file = fs::File::options().write(true).open(path).unwrap();
    file.write_all_at(b"rot", offset).unwrap();
}

#[derive(Clone, Debug)]
enum Step {
    Write(usize, u64, u64, u8),
    Grow(usize, u64),
    /// On the base that is so many back, with the disks of this mask.
    Take(usize, u8),
    Prune(usize),
}

fn step() -> impl Strategy<Value = Step> {
    let place = prop_oneof![0..12u64, 8186..8198u64, Just(16384)];
    let byte = prop_oneof![1 => Just(0), 3 => any::<u8>()];
    let back = prop_oneof![5 => Just(0), 1 => 1..4usize];
    prop_oneof![
        8 => (0..2usize, place, 1..6u64, byte).prop_map(|(a, b, c, d)| Step::Write(a, b, c, d)),
        1 => (0..2usize, 1..200u64).prop_map(|(disk, sectors)| Step::Grow(disk, sectors)),
        5 => (back, prop_oneof![6 => Just(3), 1 => 1..3u8]).prop_map(|(a, b)| Step::Take(a, b)),
        1 => (1..4usize).prop_map(Step::Prune),
    ]
}

proptest! {
    #![proptest_config(stent_testkit::seeded(12))]

    #[test]
    fn every_kept_point_restores_whatever_was_written_taken_and_pruned(
        steps in prop::collection::vec(step(), 20..50),
        kind in 0..4u64,
    ) {
        if !has_judges() {
            return Ok(());
        }
        let (root, mut series) = series(&[GIB + 1024, 5 * CLUSTER + 512]);
        (series.qcow2, series.recipients) = (kind == 2, (kind == 3).then(recipients));
        // So that the full image is worth keeping.
        (0..kind / 2 * 150).for_each(|it| series.disks[0].set(100 + it, 1));
        for step in steps.into_iter().chain([Step::Take(0, 3), Step::Prune(2)]) {
            let names = names_in(&series.folder);
            match step {
                Step::Write(disk, first, count, byte) => {
                    (first..first + count).for_each(|it| series.disks[disk].set(it, byte));
                }
                Step::Grow(disk, sectors) => series.disks[disk].size += sectors * 512,
                Step::Take(back, mask) => {
                    let base = names.iter().rev().nth(back).map(String::as_str);
                    let name = format!("{:02}", series.taken.len());
                    series.take_some(&name, base, |it| mask >> it & 1 != 0).unwrap();
                }
                Step::Prune(keep) => {
                    let verdicts = prune(&series, keep).unwrap();
                    let kept = verdicts.iter().filter(|it| matches!(it.fate, Fate::Kept | Fate::Spared(_)));
                    let kept = Vec::from_iter(kept.map(|it| it.backup.name()));
                    prop_assert_eq!(&kept, &names_in(&series.folder));
                    prop_assert!(kept.ends_with(&names[names.len().saturating_sub(keep)..]));
                    kept.iter().for_each(|it| series.assert_restores(it));
                }
            }
        }
        let plain = series.decrypt(&root.path().join("plain"));
        names_in(&series.folder).iter().for_each(|it| series.assert_recovers(&plain, it));
    }
}

#[test]
fn a_file_costs_what_it_holds_whatever_the_size_of_its_disk() {
    if !has_judges() {
        return;
    }
    let lengths = [200 * GIB, 2048 * GIB].map(|size| {
        let (root, mut series) = series(&[size]);
        series.recipients = Some(recipients());
        series.take("empty", None);
        series.disks[0].set(u64::MAX, 200);
        series.take("one", Some("empty"));
        series.assert_recovers(&series.decrypt(&root.path().join("plain")), "one");
        let length = |name: &str| series.folder.join(name).metadata().unwrap().len();
        ["empty/disk0.qcow2.age", "one/disk0.qcow2.age"].map(|it| length(it) / CLUSTER)
    });
    assert_eq!(lengths, [[4, 6]; 2]);
}

#[test]
fn a_merge_keeps_the_full_image_and_its_damage_shows() {
    let (_root, series) = chain_of_three();
    let file = |name| series.folder.join(name);
    spoil(&file("a/disk0.raw"), 99 * CLUSTER);
    let inode = file("a/disk0.raw").metadata().unwrap().ino();
    prune(&series, 2).unwrap();
    assert_eq!(file("b/disk0.raw").metadata().unwrap().ino(), inode);
    assert_eq!(
        faults(&file("c")),
        "../b/disk0.raw does not match its checksum\n"
    );
}

#[test]
fn a_full_image_that_is_encrypted_is_written_anew_only_once_much_has_changed() {
    let (_root, mut series) = series(&[GIB]);
    series.recipients = Some(recipients());
    for (name, base, clusters) in [
        ("a", None, 60),
        ("b", Some("a"), 1),
        ("c", Some("b"), 2),
        ("d", Some("c"), 30),
    ] {
        (0..clusters).for_each(|it| series.disks[0].set(it, clusters as u8));
        series.take(name, base);
        prune(&series, 1).unwrap();
        series.assert_restores(name);
        let has_old_image = series
            .folder
            .join(name)
            .join("disk0.full.qcow2.age")
            .exists();
        assert_eq!(has_old_image, ["b", "c"].contains(&name));
    }
}

#[test]
fn nothing_is_pruned_while_a_backup_that_stays_is_damaged_or_in_use() {
    type Damage = fn(&Path);
    let cases: [(Damage, &str); 5] = [
        (
            |it| spoil(&it.join("b/disk0.qcow2"), CLUSTER),
            "does not match",
        ),
        (
            |it| fs::remove_file(it.join("c/disk0.qcow2")).unwrap(),
            "is missing",
        ),
        (
            |it| fs::rename(it.join("b"), it.join("b2")).unwrap(),
            "put that backup back",
        ),
        (|it| spoil(&it.join("c/backup.json"), 0), "is damaged"),
        (
            |it| fs::write(it.join("c/disk0.raw"), "mine").unwrap(),
            "in the way",
        ),
    ];
    for (damage, words) in cases {
        let (_root, series) = chain_of_three();
        damage(&series.folder);
        let listing = || (names_in(&series.folder), names_in(&series.folder.join("c")));
        let before = listing();
        assert_has(prune(&series, 1).unwrap_err().to_string(), &[words]);
        assert_eq!(listing(), before);
    }
    let (_root, series) = chain_of_three();
    let reading = Chain::open(&series.folder.join("c"), None).unwrap();
    assert_eq!(prune(&series, 2).unwrap_err().kind, ErrorKind::Busy);
    drop(reading);
    let building = Base::open(&series.folder.join("c")).unwrap();
    assert_eq!(prune(&series, 1).unwrap_err().kind, ErrorKind::Busy);
    prune(&series, 2).unwrap();
    assert_eq!(building.obstacle("D0", GIB, None), None);
    series.assert_restores("c");
}

#[test]
fn a_prune_leaves_whatever_is_not_its_own() {
    let (root, series) = chain_of_three();
    let file = |name| series.folder.join(name);
    let mut other = Series::new(&series.folder, &[GIB]);
    other.vm = uuid::Uuid::max();
    other.take("other", None);
    fs::write(file("a/notes.txt"), "mine").unwrap();
    fs::create_dir(file("theirs")).unwrap();
    fs::write(file("theirs/backup.json"), "{}").unwrap();
    symlink("c", file("latest")).unwrap();
    fs::hard_link(file("a/disk0.raw"), root.path().join("link.raw")).unwrap();
    prune(&series, 1).unwrap();
    assert_eq!(
        names_in(&series.folder),
        ["a", "c", "latest", "other", "theirs"]
    );
    assert_eq!(names_in(&file("a")), ["notes.txt"]);
    series.assert_restores("c");
    if has_judges() {
        series.taken["a"]["D0"].assert_is(&root.path().join("link.raw"));
    }
}

#[test]
fn the_last_backup_of_a_disk_stays_and_so_does_the_base_of_two() {
    let (_root, mut series) = series(&[GIB, GIB]);
    series.take("a", None);
    series.take("b", Some("a"));
    series.take("c", Some("b"));
    series.take("d", Some("a"));
    series.take_some("e", None, |it| it == 1).unwrap();
    let mut fates = |keep| {
        series.disks[0].set(0, 1);
        Vec::from_iter(prune(&series, keep).unwrap().into_iter().map(|it| it.fate))
    };
    let shared = Fate::Spared("both b and d build on it".into());
    assert_eq!(fates(3)[..2], [shared, Fate::Merged("c".into())]);
    let last = Fate::Spared("no later backup has the disk D0".into());
    assert_eq!(
        fates(1),
        [Fate::Merged("d".into()), Fate::Removed, last, Fate::Kept]
    );
}

#[test]
fn no_name_and_no_link_leads_out_of_a_chain() {
    let (root, series) = chain_of_three();
    let file = |name| series.folder.join(name);
    let restored =
        || series.taken["c"]["D0"].is_restored_from(&Chain::open(&file("c"), None)?, "D0");
    let outside = root.path().join("outside");
    for name in ["a/disk0.raw", "a"] {
        fs::rename(file(name), &outside).unwrap();
        symlink(&outside, file(name)).unwrap();
        assert_has(restored().unwrap_err().to_string(), &["is a link"]);
        assert_has(faults(&file("c")), &["is a link"]);
        fs::remove_file(file(name)).unwrap();
        fs::rename(&outside, file(name)).unwrap();
    }
    let text = fs::read_to_string(file("c/backup.json")).unwrap();
    for (from, to) in [
        ("\"b\"", "\"../all/b\""),
        ("\"disk0.raw\"", "\"../disk0.raw\""),
    ] {
        fs::write(file("c/backup.json"), text.replace(from, to)).unwrap();
        assert_has(
            restored().unwrap_err().to_string(),
            &["names a file elsewhere"],
        );
    }
    // The manifest is right, but qemu-img would go where the image says.
    fs::rename(file("b"), file("x")).unwrap();
    fs::write(file("c/backup.json"), text.replace("\"b\"", "\"x\"")).unwrap();
    assert_has(faults(&file("c")), &["its backing file is not the one"]);
}

#[test]
fn a_chain_is_never_half_in_the_clear_nor_longer_than_its_limit() {
    let (_root, mut series) = series(&[CLUSTER]);
    series.take("plain", None);
    series.recipients = Some(recipients());
    series.take("secret", Some("plain"));
    assert_eq!(
        Manifest::of(&series.folder.join("secret")).unwrap().base,
        None
    );
    series.recipients = None;
    let refusal = series
        .take_some("leak", Some("secret"), |_| true)
        .unwrap_err();
    assert_has(refusal.to_string(), &["--encrypt-to"]);

    // A backup that is its own base has a chain without an end.
    series.take("loop", Some("plain"));
    let mut manifest = Manifest::of(&series.folder.join("loop")).unwrap();
    manifest.base = Some(BaseName {
        id: manifest.id,
        directory: "loop".into(),
    });
    fs::write(series.folder.join("loop/backup.json"), manifest.text()).unwrap();
    assert_has(faults(&series.folder.join("loop")), &["more than 256"]);
    assert!(prune(&series, 1).is_err());
}

#[test]
fn keys_are_read_as_editors_save_them_and_a_secret_one_is_never_shown() {
    let (root, public) = (TempDir::new().unwrap(), recipients().keys().remove(0));
    let path = root.path().join("keys");
    let utf16 = |text: &str| Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes));
    let forms = |key: &str| {
        let text = format!("\u{feff}# created: today\r\n\r\n {key} \r\n");
        [
            utf16(&text),
            text.replace('\n', "").into(),
            text.into(),
            key.into(),
        ]
    };
    for (secret, listed) in forms(testing::KEY).into_iter().zip(forms(&public)) {
        fs::write(&path, listed).unwrap();
        assert_eq!(Recipients::from_arguments([&path]), Ok(recipients()));
        assert!(Identities::from_file(&path).is_err());
        fs::write(&path, secret).unwrap();
        assert_eq!(
            Identities::from_file(&path).unwrap().public_keys(),
            [&*public]
        );
        for argument in [&*path, Path::new(testing::KEY)] {
            let refusal = Recipients::from_arguments([argument])
                .unwrap_err()
                .to_string();
            assert!(refusal.contains("is a secret key") && !refusal.contains(testing::KEY));
        }
    }
}

#[test]
fn the_last_backup_is_the_newest_whatever_the_clock_said() {
    let (_root, mut series) = chain_of_three();
    series.clock -= std::time::Duration::from_secs(365 * 86400);
    series.take("0", None);
    assert_eq!(
        newest(&series.folder, series.vm).unwrap().unwrap().name(),
        "0"
    );
    prune(&series, 2).unwrap();
    assert_eq!(names_in(&series.folder), ["0", "c"]);
}

#[test]
fn a_merge_after_a_trim_reads_and_writes_none_of_the_holes() {
    let (_root, mut series) = chain_of_three();
    let base = Base::open(&series.folder.join("c")).unwrap();
    let mut draft = Draft::create(&series.folder.join("d"), Some(base), None, |_| ()).unwrap();
    let disk = NewDisk {
        serial: "D0".into(),
        size: GIB,
        increment: true,
        ..NewDisk::default()
    };
    let mut writer = draft.add_disk(disk).unwrap();
    writer.zero(0..GIB).unwrap();
    draft.finish_disk(writer).unwrap();
    draft.write(SETTINGS, b"").unwrap();
    draft
        .publish(series.facts(false), || Ok::<_, Error>(()))
        .unwrap();
    let reads = || {
        let text = fs::read_to_string("/proc/thread-self/io").unwrap();
        let count = text.lines().find_map(|it| it.strip_prefix("syscr: "));
        count.unwrap().parse::<u64>().unwrap()
    };
    let before = reads();
    prune(&series, 1).unwrap();
    assert!(reads() - before < 1000, "the disk has 16,384 clusters");
    series.taken.insert(
        "d".into(),
        [("D0".into(), testing::Contents::new(GIB))].into(),
    );
    series.assert_restores("d");
}

#[test]
fn a_chain_counts_the_backups_that_were_merged_away() {
    let (_root, mut series) = chain_of_three();
    prune(&series, 1).unwrap();
    series.take("d", Some("c"));
    prune(&series, 1).unwrap();
    series.take("e", None);
    let length = |name| {
        Base::open(&series.folder.join(name))
            .unwrap()
            .chain_length()
    };
    assert_eq!(["d", "e"].map(length), [4, 1]);
}

mod sweeps {
    use super::*;

    #[test]
    #[ignore = "it hashes 2 GiB several times"]
    fn an_image_has_several_clusters_of_l1_entries_and_of_counts() {
        let (_root, mut series) = series(&[9 << 40]);
        series.qcow2 = true;
        (0..33_000).for_each(|it| series.disks[0].set(it, 1));
        series.disks[0].set((9 << 24) - 1, 2);
        series.take("a", None);
        series.assert_recovers(&series.folder, "a");
        series.assert_restores("a");
    }
}
