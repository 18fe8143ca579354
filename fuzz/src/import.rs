//! Other hypervisors' definitions, an OVA's archive and manifest, and what is read of a guest's own.

use std::io::{self, Cursor};
use std::sync::LazyLock;
use std::{fs, iter};

use stent::import::Request;
use stent_import::{Definition, Source, Syntax, tpm_state};

use crate::config::text::edited;
use crate::{Input, scratch};

macro_rules! fixture {
    ($name:literal) => {
        (
            $name,
            include_str!(concat!("../../tests/import/fixtures/", $name)),
        )
    };
}

const OVF: (&str, &str) = fixture!("ehr.ovf");
const DEFINITIONS: &[(Syntax, (&str, &str))] = &[
    (Syntax::Xml, OVF),
    (Syntax::Xml, fixture!("virtualbox.ovf")),
    (Syntax::Xml, fixture!("libvirt.xml")),
    (Syntax::Vmx, fixture!("ehr.vmx")),
    (Syntax::Proxmox, fixture!("proxmox.conf")),
    (Syntax::HyperV, fixture!("hyper-v-1.json")),
];
/// Of a file with no bytes.
const MANIFEST: &str = "SHA1(data.vmdk)= da39a3ee5e6b4b0d3255bfef95601890afd80709\n";

/// A GPT, as far as stent reads it, and a FAT file system with Debian's loader.
static DISK: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut bytes = Cursor::new(vec![0; 64 << 10]);
    let options = fatfs::FormatVolumeOptions::new().max_root_dir_entries(16);
    fatfs::format_volume(&mut bytes, options).unwrap();
    {
        let volume = fatfs::FileSystem::new(&mut bytes, fatfs::FsOptions::new()).unwrap();
        let efi = volume.root_dir().create_dir("EFI").unwrap();
        let vendor = efi.create_dir("debian").unwrap();
        vendor.create_file("shimx64.efi").unwrap();
    }
    let mut disk = [vec![0; 3 * 512], bytes.into_inner()].concat();
    let system = b"\x28\x73\x2A\xC1\x1F\xF8\xD2\x11\xBA\x4B\0\xA0\xC9\x3E\xC9\x3B";
    for (offset, field) in [
        (450, &b"\xEE"[..]),
        (510, b"\x55\xAAEFI PART"),
        (512 + 72, b"\x02\0\0\0\0\0\0\0\x01"),
        (1024, system),
        (1024 + 32, b"\x03"),
    ] {
        disk[offset..][..field.len()].copy_from_slice(field);
    }
    disk
});

pub fn run(input: &mut Input<'_>) {
    match input.below(8) {
        ..4 => definition(input),
        4 => archive(input),
        5 | 6 => system_disk(input),
        _ => tpm(input),
    }
}

fn definition(input: &mut Input<'_>) {
    let (syntax, (name, text)) = input.pick(DEFINITIONS);
    let text = edited(input, text);
    let read = Definition::read(syntax, text.as_bytes(), None);
    input.reach_if(read.is_err(), "a refusal");
    // UEFI would bring in the host's firmware, which is slow and none of the input's.
    if read.is_ok_and(|it| it.firmware != Some(stent_import::Firmware::Uefi)) {
        let directory = scratch::directory();
        let mut request = Request::new(directory.path().join(name), directory.path().join("vm"));
        request
            .bridges
            .extend(input.one_in(2).then(|| "br0".parse().unwrap()));
        fs::write(&request.source, text).unwrap();
        if let Ok(report) = request.dry_run() {
            stent::Config::from_toml(&report.settings).unwrap();
            input.reach_if(true, "a VM's settings");
        }
    }
}

fn archive(input: &mut Input<'_>) {
    let manifest = edited(input, MANIFEST);
    let long_name = "long/".repeat(30) + "name";
    let mut builder = tar::Builder::new(Vec::new());
    for (name, text) in [
        ("ehr.mf", &*manifest),
        ("data.vmdk", ""),
        (&long_name, ""),
        OVF,
    ] {
        let mut header = tar::Header::new_gnu();
        header.set_size(text.len() as u64);
        builder
            .append_data(&mut header, name, text.as_bytes())
            .unwrap();
    }
    let mut bytes = builder.into_inner().unwrap();
    for block in bytes
        .chunks_mut(512)
        .filter(|it| it[257..].starts_with(b"ustar"))
    {
        let mut header = tar::Header::from_byte_slice(block).clone();
        input.damage(4, &mut header.as_mut_bytes()[..160]);
        header.set_cksum();
        block.copy_from_slice(header.as_bytes());
    }
    let directory = scratch::directory();
    let path = directory.path().join("ehr.ova");
    fs::write(&path, bytes).unwrap();
    if let Ok((mut source, _)) = Source::open(&path, &[], None) {
        for file in source.unchecked() {
            let read =
                (source.stream(&file)).and_then(|mut it| io::copy(&mut it.reader, &mut io::sink()));
            input.reach_if(read.is_ok(), "an archive");
        }
    }
}

fn system_disk(input: &mut Input<'_>) {
    let mut bytes = DISK.clone();
    // The tables, the parameters and the directories each lie at the start of a sector.
    for sector in bytes
        .chunks_mut(512)
        .filter(|it| it.iter().any(|&byte| byte != 0))
    {
        input.damage(3, &mut sector[..192]);
    }
    let directory = scratch::directory();
    let request = Request::new(directory.path().join("a.conf"), directory.path().join("vm"));
    fs::write(&request.source, "sata0: a.raw").unwrap();
    fs::write(directory.path().join("a.raw"), bytes).unwrap();
    // A disk is looked at whatever the firmware.
    input.reach_if(
        request.dry_run().is_ok_and(|it| it.obstacles.is_empty()),
        "a system disk",
    );
}

fn tpm(input: &mut Input<'_>) {
    let header = [
        &b"nilmptws\x01\0\x18\0"[..],
        &24u32.to_le_bytes(),
        &16u32.to_le_bytes(),
        &[0; 4],
    ];
    let state = [2, 1, 0, 10, 0, 0, 0, 0, 0, 16]
        .into_iter()
        .chain(iter::repeat_n(7, 6));
    let mut bytes = Vec::from_iter(header.concat().into_iter().chain(state));
    input.damage(2, &mut bytes);
    let is_read = tpm_state(&bytes).is_ok();
    input.reach_if(is_read, "a TPM's state");
}
