//! Booting from dnsmasq's DHCP and TFTP, on a bridge in the test's own network namespace.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use stent_testkit::{Process, ip, require_program};
use tempfile::TempDir;

use super::image;
use crate::support::{Run, assert_has};
use crate::uefi::vm::{Release, images};

/// A client whose address starts with 02:bb is given the shim that nobody has signed.
const SERVER: &str = "--keep-in-foreground --conf-file=/dev/null --pid-file= --leasefile-ro \
    --port=0 --user=root --interface=br0 --bind-interfaces --no-ping --log-facility=/dev/null \
    --dhcp-range=192.0.2.50,192.0.2.99 --enable-tftp \
    --dhcp-match=set:uefi,option:client-arch,7 --dhcp-mac=set:unsigned,02:bb:*:*:*:* \
    --dhcp-boot=tag:!uefi,grub.pxe --dhcp-boot=tag:uefi,tag:!unsigned,signed.efi \
    --dhcp-boot=tag:uefi,tag:unsigned,unsigned.efi";
const MENU: &str = "echo Served-$net_default_mac\nsleep 1\nhalt\n";

pub struct Server {
    _dnsmasq: Process,
    _files: TempDir,
}

/// VMs that run side by side must differ in it.
fn mac(prefix: &str, model: &str, release: u8) -> String {
    format!("02:{prefix}:00:00:0{release}:{:02x}", model.as_bytes()[0])
}

fn card(model: &str, mac: &str) -> String {
    format!("--net bridge=br0,model={model},mac={mac}")
}

fn run(directory: &Path, options: &[&str]) -> Run {
    fs::write(directory.join("vm.toml"), "memory = '512M'").unwrap();
    let mut command = Run::command();
    let options = options.iter().flat_map(|it| it.split(' '));
    Run::start(command.arg(directory).args(options))
}

fn firmware(release: Release, build: &str) -> String {
    let code = images().join(release.suite()).join(build);
    format!("--firmware {}", code.display())
}

/// Shim runs, and comes from this card by the firmware's own client. It would take long over the
/// rest, in blocks of 512 bytes.
#[track_caller]
fn expect_shim(stent: &mut Run, mac: &str) {
    let start = Instant::now();
    stent.wait_for("BdsDxe: starting Boot");
    let path = format!("/MAC({},0x1)/IPv4(", mac.replace(':', "").to_uppercase());
    assert_has(&stent.wait_for("\n"), &[&path]);
    stent.wait_for("Fetching Netboot Image");
    println!("{mac} booted shim in {:.0?}", start.elapsed());
}

impl Server {
    pub fn start() -> Self {
        ip("link add br0 type bridge");
        ip("address add 192.0.2.1/24 dev br0");
        ip("link set br0 address 02:00:00:00:00:01 up");
        let files = tempfile::tempdir().unwrap();
        for file in fs::read_dir(image("tftp")).unwrap() {
            let file = file.unwrap();
            symlink(file.path(), files.path().join(file.file_name())).unwrap();
        }
        fs::create_dir(files.path().join("grub")).unwrap();
        fs::write(files.path().join("grub/grub.cfg"), MENU).unwrap();
        let dnsmasq = Command::new(require_program("dnsmasq", "dnsmasq-base").unwrap())
            .args(SERVER.split_whitespace())
            .arg(format!("--tftp-root={}", files.path().display()))
            .spawn();
        Self {
            _dnsmasq: Process(dnsmasq.unwrap()),
            _files: files,
        }
    }

    /// From the second card, though the VM has a disk that could boot.
    pub fn boots_a_bios(&self, model: &str) {
        let [other, mac] = ["cc", "aa"].map(|prefix| mac(prefix, model, 9));
        let disk = format!("--disk {},readonly=on", image("disk.img").display());
        let cards = [card("virtio", &other), card(model, &mac)];
        let options = [
            "--firmware bios --boot net1,disk",
            &disk,
            &cards[0],
            &cards[1],
        ];
        let directory = tempfile::tempdir().unwrap();
        let mut stent = run(directory.path(), &options);
        stent.wait_for_shown(&format!("Served-{mac}"));
        stent.expect_clean_exit();
        println!("{mac} booted GRUB");
    }

    /// Starts one machine from each card in turn, so the second start finds the first's order stored.
    pub fn reorders_ovmf(&self, release: Release, models: [&str; 2]) {
        let macs = models.map(|model| mac("dd", model, release as u8));
        let cards = [0, 1].map(|index| card(models[index], &macs[index]));
        let firmware = firmware(release, "OVMF_CODE_4M.fd");
        let directory = tempfile::tempdir().unwrap();
        for (order, mac) in ["--boot net", "--boot net1,net0"].iter().zip(&macs) {
            let mut stent = run(directory.path(), &[&firmware, order, &cards[0], &cards[1]]);
            expect_shim(&mut stent, mac);
        }
    }

    pub fn boots_only_what_is_signed(&self, release: Release, model: &str) {
        let firmware = firmware(release, "OVMF_CODE_4M.secboot.fd");
        let start = |directory: &TempDir, mac: &str| {
            let options = [&firmware, "--secure-boot --boot net", &card(model, mac)];
            run(directory.path(), &options)
        };
        let [signed, unsigned] = ["aa", "bb"].map(|prefix| mac(prefix, model, release as u8));
        let directories = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let mut stent = start(&directories[0], &signed);
        expect_shim(&mut stent, &signed);
        stent.wait_for_shown(&format!("Served-{signed}"));
        drop(stent);

        let mut stent = start(&directories[1], &unsigned);
        stent.wait_for("BdsDxe: failed to load");
        assert_has(&stent.wait_for("\n"), &["PXEv4", "Access Denied"]);
    }
}
