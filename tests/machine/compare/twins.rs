//! One VM with every device, described to both stent and QEMU.

use std::fs;
use std::path::PathBuf;
use std::process::{Child, Command};
use std::thread;
use std::time::{Duration, Instant};

use stent::{ConfigBuilder, Net, NetModel};
use stent_guests::{Qemu, TEST_GUEST};
use stent_testkit::{in_private_network, ip, require_kvm, require_program};
use tempfile::TempDir;

use crate::harness::{MIB, PATIENCE, Scenario, noise};

const DISK_SIZE: usize = 4 * MIB;
/// Two on virtio-scsi and one on SATA. Each name is also the disk's serial.
const DISKS: [&str; 3] = ["first", "second", "third"];
const UUID: &str = "12345678-9abc-def0-1234-56789abcdef0";
const MAC: &str = "52:54:00:12:34:56";

/// QEMU's quick firmware has no room for the TPM's log beside a VGA, so a VM gets one or the other.
#[derive(Clone, Copy, PartialEq)]
pub enum Extra {
    Screen,
    Tpm,
    /// Neither, and an e1000e in the virtio card's place.
    IntelCard,
}

pub struct Twins(TempDir);

/// Runs `test` on a private network, where the host is 192.0.2.1. It must be all that a test does.
pub fn with_twins(test: impl FnOnce(&Twins)) {
    let has = |program, package| require_program(program, package).is_some();
    if require_kvm() && has(Qemu::PROGRAM, "qemu-system-x86") && has("swtpm", "swtpm") {
        in_private_network(|| {
            ip("tuntap add tap0 mode tap multi_queue vnet_hdr");
            ip("address add 192.0.2.1/24 dev tap0");
            ip("link set tap0 up");
            // The ends of a flow whose RSS hash Microsoft has published.
            ip("address add 66.9.149.187 peer 161.142.100.80 dev tap0");
            ip("neighbour add 161.142.100.80 lladdr 02:00:00:00:00:77 dev tap0");
            test(&Twins(TempDir::new().unwrap()));
        });
    }
}

/// What a disk holds when a VM starts.
pub fn fresh_disk(index: usize) -> Vec<u8> {
    noise(index as u64, DISK_SIZE)
}

/// An ISO 9660 image with only the start of its primary volume descriptor.
pub fn disc() -> Vec<u8> {
    const BLOCK: usize = 2048;
    const BLOCKS: u32 = 400;
    let mut image = vec![0; BLOCKS as usize * BLOCK];
    let descriptor = &mut image[16 * BLOCK..];
    descriptor[..7].copy_from_slice(b"\x01CD001\x01");
    descriptor[80..84].copy_from_slice(&BLOCKS.to_le_bytes());
    descriptor[128..130].copy_from_slice(&(BLOCK as u16).to_le_bytes());
    image
}

impl Twins {
    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// What a disk holds now.
    pub fn disk(&self, index: usize) -> Vec<u8> {
        fs::read(self.path(DISKS[index])).unwrap()
    }

    fn renew_files(&self) {
        for (index, name) in DISKS.into_iter().enumerate() {
            fs::write(self.path(name), fresh_disk(index)).unwrap();
        }
        fs::write(self.path("disc"), disc()).unwrap();
        fs::write(self.path("kernel"), TEST_GUEST).unwrap();
    }

    pub fn stent(&self, cmdline: &str, extra: Extra) -> Scenario {
        self.renew_files();
        let disk = |config: ConfigBuilder, (name, bus)| {
            let path = self.path(name);
            let settings = format!("{},serial={name},bus={bus}", path.display());
            config.disk(settings.parse().unwrap())
        };
        let screen = if extra == Extra::Screen {
            "1280x800"
        } else {
            "none"
        };
        let card: Net = format!("tap=tap0,mac={MAC}").parse().unwrap();
        let model = match extra {
            Extra::IntelCard => NetModel::E1000e,
            _ => NetModel::Virtio,
        };
        let scenario = Scenario::new(cmdline).unwrap().cpus("2");
        scenario.configure(|config| {
            let disks = DISKS.into_iter().zip(["scsi", "scsi", "sata"]);
            disks
                .fold(config, disk)
                .cdrom(self.path("disc").to_str().unwrap().parse().unwrap())
                .net(card.model(model))
                .uuid(u128::from_str_radix(&UUID.replace('-', ""), 16).unwrap())
                .display(screen.parse().unwrap())
                .tpm(extra == Extra::Tpm)
        })
    }

    /// Boots QEMU with stent's choice of `enlightenments`, and lets `talk` see the guest through.
    pub fn qemu<T>(
        &self,
        cmdline: &str,
        extra: Extra,
        enlightenments: &[&str],
        talk: impl FnOnce(&mut Qemu) -> T,
    ) -> T {
        self.renew_files();
        let card = match extra {
            Extra::IntelCard => "e1000e",
            _ => "virtio-net-pci,disable-legacy=on,mq=on,rss=on,host_mtu=1500",
        };
        let mut options = format!(
            "-cpu {}
            -smp 2,sockets=1,cores=2 -uuid {UUID} -M smbios-entry-point-type=64
            -smbios type=0,vendor=QEMU,date=01/01/2026 -smbios type=1,serial={UUID}
            -smbios type=2,serial={UUID} -smbios type=3,serial={UUID}
            -global ICH9-LPC.disable_s3=1 -global ICH9-LPC.disable_s4=1
            -global ICH9-LPC.acpi-pci-hotplug-with-bridge-support=off
            -device virtio-scsi-pci,disable-legacy=on,addr=2
            -device scsi-hd,drive=first,serial=first -device scsi-hd,drive=second,serial=second
            -device ide-hd,drive=third,serial=third,bus=ide.0 -device ide-cd,drive=disc,bus=ide.1
            -device virtio-rng-pci,disable-legacy=on,addr=4
            -netdev tap,id=tap,ifname=tap0,script=no,downscript=no,queues=2
            -device {card},addr=8,netdev=tap,mac={MAC},romfile=",
            processor(enlightenments),
        );
        for (name, media) in DISKS
            .map(|name| (name, "disk"))
            .into_iter()
            .chain([("disc", "cdrom")])
        {
            let file = self.path(name).display().to_string();
            options += &format!(" -drive if=none,format=raw,id={name},media={media},file={file}");
        }
        let swtpm = (extra == Extra::Tpm).then(Swtpm::start);
        options += &match &swtpm {
            Some(swtpm) => format!(
                " -chardev socket,id=swtpm,path={} -tpmdev emulator,id=tpm,chardev=swtpm
                -device tpm-crb,tpmdev=tpm",
                swtpm.socket().display()
            ),
            None if extra == Extra::IntelCard => String::new(),
            None => " -device VGA,addr=1 -device qemu-xhci,addr=3 -device usb-tablet".into(),
        };
        let options: Vec<_> = options.split_whitespace().collect();
        talk(&mut Qemu::start(&self.path("kernel"), cmdline, &options).unwrap())
    }
}

/// The host's processor, less what stent hides unless it is asked.
fn processor(enlightenments: &[&str]) -> String {
    let mut model = String::from(
        "host,migratable=off,host-cache-info=on,vmware-cpuid-freq=off,\
         pmu=off,svm=off,vmx=off,monitor=off,waitpkg=off,intel-pt=off,sgx=off",
    );
    if fs::read_to_string("/proc/cpuinfo")
        .unwrap()
        .contains(" topoext")
    {
        model += ",topoext=on";
    }
    for name in enlightenments {
        let value = if *name == "spinlocks" { "0xfff" } else { "on" };
        model += &format!(",hv-{name}={value}");
    }
    if !enlightenments.is_empty() {
        model += ",kvm=off";
    }
    model
}

struct Swtpm {
    process: Child,
    state: TempDir,
}

impl Swtpm {
    fn start() -> Self {
        let state = TempDir::new().unwrap();
        let process = Command::new("swtpm")
            .args(["socket", "--tpm2", "--terminate", "--tpmstate", "dir=."])
            .args(["--ctrl", "type=unixio,path=socket"])
            .current_dir(&state)
            .spawn()
            .unwrap();
        let (this, start) = (Self { process, state }, Instant::now());
        while !this.socket().exists() {
            assert!(start.elapsed() < PATIENCE, "swtpm has made no socket");
            thread::sleep(Duration::from_millis(10));
        }
        this
    }

    fn socket(&self) -> PathBuf {
        self.state.path().join("socket")
    }
}

impl Drop for Swtpm {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}
