//! What an idle VM keeps in memory, and how often it wakes.

use std::process::Command;
use std::thread;
use std::time::Duration;

use stent_bench::Verdict;
use stent_testkit::output;

use crate::site::{Guest, Site, Vmm};
use crate::{fleet, judge_count, usage};

/// The kernel's io_uring worker ends 5 s after the last write.
const SETTLING: Duration = Duration::from_secs(7);
const IDLE: Duration = Duration::from_secs(5);

pub fn measure(site: &Site) -> Vec<Verdict> {
    let mut verdicts = Vec::new();
    for (is_for_windows, target) in [(false, 3.0), (true, 5.0)] {
        let devices = if is_for_windows {
            "Windows' devices"
        } else {
            "a disk and a network card"
        };
        println!("\nIdle, with {devices}");
        for vmm in site.vmms(&[Vmm::Qemu]) {
            // Two, so that they share their code as on a real host.
            let guests = [0, 1].map(|vm| {
                site.prepare(vm, 1);
                let mut command = site.command(vmm, vm, &site.kernel());
                if is_for_windows {
                    add_windows_devices(&mut command, site, vmm, vm);
                }
                let mut guest = Guest::start(&mut command);
                fleet::visit(site, vm, &mut guest.console);
                guest
            });
            let process = guests[0].process.id();
            thread::sleep(SETTLING);
            let before = usage::switches(process);
            thread::sleep(IDLE);
            let mut wake_ups = 0.0;
            for (thread, after) in usage::switches(process) {
                let count = after - before.get(&thread).unwrap_or(&0);
                wake_ups += count as f64;
                if count > 0 {
                    println!("  {vmm}'s thread {thread} woke {count} times");
                }
            }
            let private = usage::private_mib(process);
            if vmm == Vmm::Stent {
                verdicts.push(judge_count("stent, private MiB", private, target));
                verdicts.push(judge_count("stent, wake-ups in 5 s", wake_ups, 0.0));
                for child in usage::children(process) {
                    println!("  swtpm, private MiB: {:.2}", usage::private_mib(child));
                }
            } else {
                println!(
                    "  {vmm}, private MiB: {private:.2}\n  {vmm}, wake-ups in 5 s: {wake_ups}"
                );
            }
        }
    }
    verdicts
}

/// QEMU goes without the TPM, which it can't start by itself.
fn add_windows_devices(command: &mut Command, site: &Site, vmm: Vmm, vm: usize) {
    let disc = format!("{vm}/setup.iso");
    let mut genisoimage = Command::new("genisoimage");
    output(
        genisoimage
            .args(["-quiet", "-o"])
            .args([site.path(&disc), site.kernel()]),
    );
    let options = match vmm {
        Vmm::Stent => {
            format!("--cdrom {disc},bus=sata --vnc {vm}/vnc.sock --tpm --agent --balloon")
        }
        _ => format!(
            "-cdrom {disc} -vnc unix:{vm}/vnc.sock -device VGA,romfile= -device qemu-xhci \
             -device usb-tablet -device virtio-serial-pci -device virtio-balloon-pci"
        ),
    };
    command.current_dir(site.path("")).args(options.split(' '));
}
