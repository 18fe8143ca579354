//! The writer against the reader, and the reader against damage. Other people's tools judge both in
//! the command's tests.

use std::fs;
use std::process::Command;

use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use stent_testkit::{require_program, seeded};

use super::*;

fn open(bytes: &[u8]) -> Result<Disc, Error> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    Disc::open(file.path())
}

#[test]
fn what_is_written_reads_back() {
    let path = "([a-c$]/){0,3}[a-z0-9é_ -]{1,60}\\.[a-z]{1,3}";
    let files = btree_map(path, vec(any::<u8>(), 0..2100), 0..60);
    proptest!(seeded(16), |(files in files)| {
        let mut image = Vec::new();
        let given = files.clone().into_iter().map(|(path, bytes)| (path, bytes.into()));
        write("TEST", &given.collect(), &mut image, |_, _| Ok(())).unwrap();
        let disc = open(&image).unwrap();
        for (path, contents) in &files {
            let file = disc.find(path).unwrap().unwrap();
            prop_assert_eq!(&disc.read(&file, 0, 4096).unwrap(), contents);
            prop_assert_eq!(disc.read(&file, 2000, 7).unwrap(), bytes::slice(contents, 2000, 7));
        }
    });
}

#[test]
fn damage_never_panics() {
    let Some(genisoimage) = require_program("genisoimage", "genisoimage") else {
        return;
    };
    let tree = tempfile::tempdir().unwrap();
    fs::create_dir(tree.path().join("sources")).unwrap();
    fs::write(tree.path().join("sources/install.wim"), "image").unwrap();
    for option in ["-udf", "-J"] {
        let mut command = Command::new(&genisoimage);
        let clean = command
            .arg(option)
            .arg(tree.path())
            .output()
            .unwrap()
            .stdout;
        let read = |bytes: &[u8]| -> Result<_, Error> {
            let disc = open(bytes)?;
            disc.boot_support()?;
            let file = disc.find("SOURCES/install.wim")?.unwrap_or_default();
            disc.read(&file, 0, 100)
        };
        assert_eq!(read(&clean).unwrap(), b"image");
        let used: Vec<_> = (0..clean.len()).filter(|&at| clean[at] != 0).collect();
        let changes = vec((0..used.len(), 0..4usize, any::<u8>()), 1..40);
        proptest!(seeded(200), |(changes in changes)| {
            let mut bytes = clean.clone();
            for (index, offset, byte) in changes {
                bytes[used[index] + offset] = byte;
            }
            _ = read(&bytes);
        });
    }
}
