//! Backups of made-up disks, for the tests here, those of the command, and the fuzzer.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, SystemTime};

use uuid::Uuid;

use crate::{Base, CLUSTER, Chain, Draft, Error, Facts, Identities, Meter, NewDisk, Recipients};

/// A key that protects nothing.
pub const KEY: &str = "AGE-SECRET-KEY-1DYFYZGEGLYUCZHF33Z26A9CXEUHNV7QKAPHP7AY7SEPCL6D624ZSS6WJJU";

pub fn keys() -> Identities {
    Identities::parse(KEY).unwrap()
}

pub fn recipients() -> Recipients {
    Recipients::parse(keys().public_keys()).unwrap()
}

pub fn forged_checksum(contents: &[u8]) -> String {
    let mut checksum = crate::checksum::Checksum::default();
    checksum.add(0, contents);
    checksum.to_string()
}

/// A disk whose clusters each have one byte: all through if it is 128 or more, and else for a sector.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Contents {
    pub size: u64,
    clusters: BTreeMap<u64, u8>,
}

impl Contents {
    pub fn new(size: u64) -> Self {
        let clusters = BTreeMap::new();
        Self { size, clusters }
    }

    /// The cluster is taken modulo their number.
    pub fn set(&mut self, cluster: u64, byte: u8) {
        let cluster = cluster % self.size.div_ceil(CLUSTER);
        match byte
            % if (cluster + 1) * CLUSTER > self.size {
                128
            } else {
                255
            } {
            0 => self.clusters.remove(&cluster),
            byte => self.clusters.insert(cluster, byte),
        };
    }

    fn bytes(&self, cluster: u64) -> Vec<u8> {
        let byte = self.clusters.get(&cluster).copied().unwrap_or(0);
        let mut bytes = vec![byte; if byte < 128 { 512 } else { CLUSTER as usize }];
        bytes.extend(vec![0; CLUSTER as usize - bytes.len()]);
        bytes.truncate((self.size - cluster * CLUSTER) as usize);
        bytes
    }

    /// As a sparse raw image.
    pub fn save(&self, path: &Path) {
        let file = File::create(path).unwrap();
        file.set_len(self.size).unwrap();
        for &cluster in self.clusters.keys() {
            (file.write_all_at(&self.bytes(cluster), cluster * CLUSTER)).unwrap();
        }
    }

    /// Has qemu-img compare it with an image, which it must find sound.
    #[track_caller]
    pub fn assert_is(&self, image: &Path) {
        let twin = std::env::temp_dir().join(format!("twin-{}.raw", Uuid::new_v4()));
        self.save(&twin);
        let format = crate::qcow2::format_of(&image.to_string_lossy());
        let mut compare = Command::new("qemu-img");
        compare.args(["compare", "-f", format, "-F", "raw"]);
        let mut outputs = vec![compare.arg(image).arg(&twin).output().unwrap()];
        std::fs::remove_file(twin).unwrap();
        if format == "qcow2" {
            outputs.push(
                Command::new("qemu-img")
                    .arg("check")
                    .arg(image)
                    .output()
                    .unwrap(),
            );
        }
        for output in outputs {
            let is_same = output.status.success() && !output.stdout.starts_with(b"Warning");
            assert!(is_same, "{}: {output:?}", image.display());
        }
    }

    /// Whether a restore of the backup's disk gives this.
    pub fn is_restored_from(&self, chain: &Chain, serial: &str) -> Result<bool, Error> {
        let Some(disk) = chain
            .manifest()
            .disk(serial)
            .filter(|it| it.bytes == self.size)
        else {
            return Ok(false);
        };
        let (mut left, mut is_same) = (BTreeSet::from_iter(self.clusters.keys()), true);
        chain.read_disk(
            disk,
            &Meter::new(&|_, _, _| true, "", []),
            |offset, piece| {
                for (cluster, bytes) in (offset / CLUSTER..).zip(piece.chunks(CLUSTER as usize)) {
                    let expected = self.bytes(cluster);
                    is_same &= expected
                        .strip_prefix(bytes)
                        .is_some_and(stent_block::is_zero);
                    left.remove(&cluster);
                }
                Ok::<_, Error>(())
            },
        )?;
        Ok(is_same && left.is_empty())
    }
}

/// One VM's backups in a folder. Its disks have the serials `D0`, `D1` and so on.
#[derive(Clone, Debug)]
pub struct Series {
    pub folder: PathBuf,
    pub vm: Uuid,
    pub recipients: Option<Recipients>,
    pub qcow2: bool,
    /// When the next backup is taken.
    pub clock: SystemTime,
    pub disks: Vec<Contents>,
    /// The disks that each backup has.
    pub taken: BTreeMap<String, BTreeMap<String, Contents>>,
}

impl Series {
    pub fn new(folder: &Path, sizes: &[u64]) -> Self {
        Self {
            folder: folder.into(),
            vm: Uuid::from_u128(1),
            recipients: None,
            qcow2: false,
            clock: SystemTime::UNIX_EPOCH + Duration::from_secs(1 << 30),
            disks: sizes.iter().copied().map(Contents::new).collect(),
            taken: BTreeMap::new(),
        }
    }

    pub fn take(&mut self, name: &str, base: Option<&str>) {
        self.take_some(name, base, |_| true).unwrap();
    }

    /// Each disk is an increment if it can be.
    pub fn take_some(
        &mut self,
        name: &str,
        base: Option<&str>,
        is_chosen: impl Fn(usize) -> bool,
    ) -> Result<(), Error> {
        let opened = base
            .map(|it| Base::open(&self.folder.join(it)))
            .transpose()?;
        let path = self.folder.join(name);
        let mut draft = Draft::create(&path, opened, self.recipients.clone(), |_| ())?;
        let mut settings = String::from("# A backup\nkernel = 'guest.elf'\n");
        let mut taken = BTreeMap::new();
        for (index, disk) in self.disks.iter().enumerate().filter(|it| is_chosen(it.0)) {
            let serial = format!("D{index}");
            let increment = draft.obstacle(&serial, disk.size).is_none();
            let mut writer = draft.add_disk(NewDisk {
                serial: serial.clone(),
                size: disk.size,
                increment,
                qcow2: self.qcow2,
                ..NewDisk::default()
            })?;
            let old = base
                .filter(|_| increment)
                .map(|it| &self.taken[it][&serial]);
            let old = old.map(|it| it.clusters.clone()).unwrap_or_default();
            let mut changed = Vec::from_iter(old.keys().chain(disk.clusters.keys()).copied());
            changed.retain(|it| old.get(it) != disk.clusters.get(it));
            // Short runs, in no order.
            changed.sort_by_key(|&it| ((it / 3).wrapping_mul(0x9e37_79b9_7f4a_7c15), it));
            changed.dedup();
            for cluster in changed {
                let (offset, bytes) = (cluster * CLUSTER, disk.bytes(cluster));
                let written = match bytes[0] == 0 && cluster.is_multiple_of(2) {
                    true => writer.zero(offset..offset + bytes.len() as u64),
                    false => writer.write(offset, &bytes),
                };
                written.unwrap();
            }
            settings += &format!(
                "[[disk]]\npath = '{}'\nserial = '{serial}'\n",
                writer.name()
            );
            draft.finish_disk(writer)?;
            taken.insert(serial, disk.clone());
        }
        draft.write("vm.toml", settings.as_bytes())?;
        draft.write("tpm/tpm2-00.permall", b"the TPM's secrets")?;
        let facts = self.facts(taken.len() < self.disks.len());
        draft.publish(facts, || Ok::<_, Error>(()))?;
        self.clock += Duration::from_secs(1);
        self.taken.insert(name.into(), taken);
        Ok(())
    }

    pub(crate) fn facts(&self, partial: bool) -> Facts {
        Facts {
            id: Uuid::new_v4(),
            vm: self.vm,
            time: self.clock,
            consistency: "stopped",
            frozen_file_systems: 0,
            generation_id: Uuid::nil(),
            partial,
            notes: Vec::new(),
        }
    }

    /// The backup must pass its check, and restore what it was taken of.
    #[track_caller]
    pub fn assert_restores(&self, name: &str) {
        let chain = Chain::open(&self.folder.join(name), Some(keys())).unwrap();
        let findings = chain.verify(&|_, _, _| true).unwrap();
        assert!(
            findings.iter().all(|it| it.fault.is_none()),
            "{name}: {findings:?}"
        );
        for (serial, contents) in &self.taken[name] {
            assert_eq!(
                contents.is_restored_from(&chain, serial),
                Ok(true),
                "{name}"
            );
        }
    }

    /// Like [`Self::assert_restores`], by qemu-img alone, in a `folder` with the plain files.
    #[track_caller]
    pub fn assert_recovers(&self, folder: &Path, name: &str) {
        for (index, contents) in self.taken[name].values().enumerate() {
            let paths = ["qcow2", "raw"].map(|it| folder.join(format!("{name}/disk{index}.{it}")));
            contents.assert_is(paths.iter().find(|it| it.exists()).unwrap());
        }
    }

    /// Has `age` decrypt every file, and gives the folder of the plain ones.
    pub fn decrypt(&self, to: &Path) -> PathBuf {
        const SCRIPT: &str = r#"rm -rf "$2"; cp -a "$1" "$2"; cd "$2"; echo "$3" > key
            find . -name '*.age' | while read -r f; do age -d -i key -o "${f%.age}" "$f"; done"#;
        if self.recipients.is_none() {
            return self.folder.clone();
        }
        let mut shell = Command::new("sh");
        let shell = shell.args(["-ec", SCRIPT, "sh"]).arg(&self.folder).arg(to);
        assert!(shell.arg(KEY).status().unwrap().success());
        to.into()
    }
}
