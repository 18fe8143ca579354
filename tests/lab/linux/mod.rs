//! Debian's kernel, booted directly. The two machines differ in everything that they can.

mod balloon;
mod cluster;
mod conformance;
mod cpuid;
mod diagnosis;
mod disk;
mod e1000e;
mod hotplug;
pub mod lifecycle;
pub mod platform;
mod processor;
pub mod traffic;

use crate::support::Debian;

fn boot(kernel: &str, cmdline: &str, options: &str, settings: Option<&str>) -> Debian {
    let directory = tempfile::tempdir().unwrap();
    let data = disk::create(directory.path());
    cpuid::save_plan(directory.path(), options);
    let mut command = Debian::command(kernel, cmdline);
    if let Some(settings) = settings {
        std::fs::write(directory.path().join("vm.toml"), settings).unwrap();
        command.arg(".");
    }
    command.args(["--disk", &data]).args(options.split(' '));
    Debian::boot(&mut command, directory)
}

#[test]
#[ignore = "needs a KVM that can run a stock kernel; run `cargo xtask lab-test`"]
fn bzimage_with_hyperv_and_msix() {
    boot(
        "vmlinuz",
        "",
        "--cpus 2 --memory 1G --hyperv auto,+ipi",
        Some(""),
    )
    .check(&[
        ("Hyper-V", processor::uses_hyperv),
        ("XCR0", processor::xcr0_is_the_hosts_or_noted),
        ("CPUID", cpuid::agrees_with_cpu_show),
        ("serial input", platform::serial_input_is_intact),
        ("SCSI pages", disk::sg3_utils_decode_the_pages),
        ("read-only disk", disk::root_refuses_writes),
        ("doctor", diagnosis::doctor_knows_the_host),
        ("top", diagnosis::top_counts_the_reads_that_linux_does),
        ("dump", diagnosis::gdb_reads_the_banner_from_a_dump),
        ("fio", disk::fio_verifies_and_the_host_finds_the_bytes),
        ("MSI-X", disk::interrupts_by_msix_on_a_queue_per_vcpu),
        ("flush", disk::flushes),
        ("discard", disk::discard_frees_the_hosts_blocks),
        ("kernel log", platform::kernel_has_no_complaint),
        ("RTC", platform::rtc_keeps_time_and_its_alarm_rings),
        ("reboot", lifecycle::reboots_in_place),
        ("Hyper-V after a reboot", processor::uses_hyperv),
        (
            "kernel log after a reboot",
            platform::kernel_has_no_complaint,
        ),
        ("SIGTERM", lifecycle::sigterm_presses_the_power_button),
    ]);
}

#[test]
#[ignore = "needs a KVM that can run a stock kernel; run `cargo xtask lab-test`"]
fn pvh_with_odd_topology_high_memory_and_intx() {
    let options = "--cpus sockets=2,cores=3,threads=1 --memory 6G --hyperv off --on-reboot stop";
    let options = &format!("{options} --cpu {}", cpuid::baseline());
    // Six vCPUs spinning on the lab's two processors boot very slowly, so five start later.
    let settings = Some("balloon = true\nksm = true");
    boot("vmlinux", "pci=nomsi maxcpus=1", options, settings).check(&[
        ("KVM's leaves", processor::uses_kvm),
        ("a CPU model", cpuid::agrees_with_cpu_show),
        ("high memory", platform::has_6_gib_and_uses_high_memory),
        ("INTx", disk::interrupts_by_intx),
        (
            "free page reporting",
            balloon::freed_memory_goes_back_unasked,
        ),
        ("balloon", balloon::the_guest_follows_the_target),
        ("KSM", balloon::equal_pages_are_merged),
        ("topology", processor::has_two_sockets_of_three_cores),
        ("kernel log", platform::kernel_has_no_complaint),
        ("power-off", lifecycle::powers_off),
    ]);
}
