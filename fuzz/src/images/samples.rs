//! Sound images of every kind, from qemu-img, the test kit and stent itself.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;

use stent_block::{Image, NewImage, OpenOptions};
use stent_testkit::snapshots::Snapshot;

use super::file::Sparse;
use crate::scratch;

const MIB: u64 = 1 << 20;
/// Each file in `samples` becomes one. What is in `beside/SAMPLE` lies beside it.
const SCRIPT: &str = r#"
mkdir samples; cd samples
truncate -s 3M ../raw
qemu-io -f raw -c 'write -P 1 0 5K' -c 'write -P 2 1M 1K' -c 'write -P 3 3071K 1K' ../raw
copy() { qemu-img convert -f raw -O "$@"; }
copy qcow2 -o cluster_size=512 ../raw small.qcow2
copy qcow2 -o cluster_size=4K,compat=0.10 ../raw old.qcow2
copy qcow2 -o cluster_size=512,refcount_bits=1 ../raw narrow.qcow2
copy qcow2 -c -o cluster_size=1K,refcount_bits=64 ../raw deflate.qcow2
copy qcow2 -c -o cluster_size=1K,compression_type=zstd ../raw zstd.qcow2
copy qcow2 -o cluster_size=1K ../raw snapshot.qcow2
qemu-img snapshot -c first snapshot.qcow2
qemu-io -c 'write -P 4 1K 1K' -c 'write -z 2K 1K' snapshot.qcow2
qemu-img create -f qcow2 -o cluster_size=1K -u -b base -F raw overlay.qcow2 3M
copy vhdx -o block_size=1M ../raw qemu.vhdx
copy vpc ../raw qemu.vhd
copy vpc -o subformat=fixed ../raw fixed.vhd
copy vmdk ../raw sparse.vmdk
copy vmdk -o subformat=streamOptimized ../raw stream.vmdk
mkdir -p ../beside/split.vmdk; cp sparse.vmdk ../beside/split.vmdk/part
printf '# Disk DescriptorFile\nparentCID=ffffffff\nRW 2048 SPARSE "part"\nRW 8 ZERO\n' > split.vmdk
printf 'RDONLY 16 FLAT "part" 1\n' >> split.vmdk
"#;

pub struct Sample {
    pub name: String,
    pub file: Sparse,
    pub fields: Vec<Vec<u64>>,
    /// The other files of its disk, by their names.
    pub beside: Vec<(String, Sparse)>,
}

pub static SAMPLES: LazyLock<Vec<Sample>> = LazyLock::new(|| {
    let directory = scratch::directory();
    let mut shell = Command::new("sh");
    let output = shell
        .args(["-ec", SCRIPT])
        .current_dir(&directory)
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    let samples = directory.path().join("samples");
    for (name, cluster_size) in [
        ("open.qcow2", Some(512)),
        ("open.vhdx", Some(MIB)),
        ("open.vhd", None),
    ] {
        leave_open(&samples.join(name), cluster_size);
    }
    add_log(&samples.join("qemu.vhdx"), &samples.join("log.vhdx"));
    for (kind, parent, name) in [
        (Snapshot::Vhdx, "qemu.vhdx", "child.vhdx"),
        (Snapshot::Vhd, "qemu.vhd", "child.vhd"),
        (Snapshot::HostedVmdk, "sparse.vmdk", "child.vmdk"),
        (Snapshot::VmfsSparse, "sparse.vmdk", "child-text.vmdk"),
        (Snapshot::VmfsSparse, "sparse.vmdk", "child-delta.vmdk"),
        (Snapshot::SeSparse, "sparse.vmdk", "child-sesparse.vmdk"),
    ] {
        let beside = directory.path().join("beside").join(name);
        fs::create_dir(&beside).unwrap();
        fs::copy(samples.join(parent), beside.join(parent)).unwrap();
        // A sample that is a part leads to its descriptor.
        let top = beside.join(name.replace("-delta", "").replace("-sesparse", ""));
        let changes = [(4096..8192, 5), (2 * MIB..2 * MIB + 4096, 0)];
        kind.write(&top, &beside.join(parent), parent, 3 * MIB, &changes);
        fs::rename(beside.join(name), samples.join(name)).unwrap();
    }

    let sample = |(name, file): (String, Sparse)| Sample {
        beside: load_all(&directory.path().join("beside").join(&name)),
        fields: file.fields(),
        name,
        file,
    };
    load_all(&samples).into_iter().map(sample).collect()
});

/// In the order of their names.
fn load_all(directory: &Path) -> Vec<(String, Sparse)> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let load = |it: fs::DirEntry| {
        (
            it.file_name().into_string().unwrap(),
            Sparse::load(&it.path()),
        )
    };
    let mut files = Vec::from_iter(entries.map(load));
    files.sort_by(|one, other| one.0.cmp(&other.0));
    files
}

/// An image as stent leaves it if the host loses power.
fn leave_open(path: &Path, cluster_size: Option<u64>) {
    let new = NewImage {
        cluster_size,
        ..NewImage::default()
    };
    new.create(path, Some(3 * MIB)).unwrap();
    let image = Image::open(path, &OpenOptions::default()).unwrap();
    image.write_at(0, &[1; 2048]).unwrap();
    image.write_at(2 * MIB, &[2; 512]).unwrap();
    image.flush().unwrap();
    let file = Sparse::load(path);
    drop(image);
    file.store(path);
}

/// Gives a VHDX a log of three entries that write zeros, which stent's own never do.
fn add_log(source: &Path, path: &Path) {
    const GUID: [u64; 2] = [1, 2];
    const LOG: u64 = MIB;
    let mut file = Sparse::load(source);
    let bytes = |words: &[u64]| Vec::from_iter(words.iter().flat_map(|word| word.to_le_bytes()));
    let tag = |text: &[u8; 4]| u64::from(u32::from_le_bytes(*text));
    for header in [64 << 10, 128 << 10] {
        file.write(header + 48, &bytes(&GUID));
    }
    for sequence in 1..=3 {
        let header = [
            tag(b"loge"),
            4096,
            sequence,
            1,
            GUID[0],
            GUID[1],
            4 * MIB,
            4 * MIB,
        ];
        let zeros = [tag(b"zero"), 4096, 2 * MIB + 4096 * sequence, sequence];
        file.write(
            LOG + 4096 * (sequence - 1),
            &bytes(&[&header[..], &zeros].concat()),
        );
    }
    file.seal();
    file.store(path);
}
