//! `cargo xtask`: the demo, the test run and the labs. `docs/testing.md` is the manual.

mod bios;
mod cache;
mod debian;
mod demo;
mod fuzz;
mod guest;
mod initramfs;
mod intel_tests;
mod kernel;
mod kernel_check;
mod lab;
mod package;
mod process;
mod steps;
mod storage_lab;
mod test;
mod transcript;
mod uefi;
mod vhost_user;
mod windows;
mod workspace;

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

/// The exit status when a task itself fails, apart from those of a command in a lab.
const TASK_FAILED: u8 = 125;

/// Development tasks for stent. Each sets up what it needs.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Boot Debian under stent and verify its disk
    Demo,
    /// Run the linters and every test
    Test,
    /// Run the fuzz targets under libFuzzer and AddressSanitizer
    Fuzz(fuzz::Options),
    /// Build the Debian package and print its path
    Package(package::Options),
    /// Run the tests in tests/lab, natively if KVM can run a stock kernel and else in the AMD lab
    LabTest {
        /// Run the bare-metal and KVM tests in the Intel lab instead
        #[arg(long)]
        intel: bool,
        /// Name filters and options for the test harness, such as --nocapture
        #[arg(allow_hyphen_values = true, value_name = "FILTER")]
        arguments: Vec<OsString>,
    },
    /// Inject a fault at every host write of checkpoints, moves and prunes, and make long seeded runs
    SweepTest,
    /// Run the tests on real iSCSI and NFS servers, in the AMD lab
    StorageTest {
        /// Name filters and options for the test harness, such as --nocapture
        #[arg(allow_hyphen_values = true, value_name = "FILTER")]
        arguments: Vec<OsString>,
    },
    /// Build the Debian guest and print the directory that holds it
    Guest,
    /// Build the guest's UEFI disk and CD, fetch OVMF, and print the directory that holds them
    Uefi,
    /// Build the guest's BIOS disk and CD and its files for TFTP, and print the directory that holds them
    Bios,
    /// Fetch virt-fw-vars for the tests, and print the directory that holds it
    VirtFirmware,
    /// Build vhost-device-scsi, a backend for the tests, and print its path
    VhostBackend,
    /// Install Windows unattended, then check a disk write, a reboot and a shutdown
    Windows(windows::Options),
    /// Run the steps of `windows` with Linux in Windows' part
    WindowsRehearsal,
    /// The half of `windows-rehearsal` that runs inside a lab
    #[command(hide = true)]
    Rehearse { discs: std::path::PathBuf },
    /// Check the KVM patches
    #[command(subcommand)]
    Kernel(KernelTask),
    /// Run a command against a real KVM on an emulated processor
    Lab {
        machine: lab::Machine,
        /// More options for the kernel that the lab boots
        #[arg(long, value_name = "EXTRA", default_value = "")]
        host_cmdline: String,
        #[command(flatten)]
        kernel: kernel::Choice,
        /// Give the Intel lab a second processor, which makes it much slower
        #[arg(long)]
        two_processors: bool,
        #[arg(last = true, required = true)]
        command: Vec<OsString>,
    },
    /// The half of `lab` that runs inside it
    #[command(hide = true)]
    LabAgent,
}

#[derive(clap::Subcommand)]
enum KernelTask {
    /// Measure stock against patched KVM in the Intel lab, in instructions
    Compare(kernel::compare::Options),
    /// Run the IPI ping-pong, the timers' test, Linux's selftests and lockdep on the patches
    Check(kernel_check::Options),
}

fn run(task: Task) -> Result<u8> {
    match task {
        Task::Kernel(KernelTask::Compare(options)) => kernel::compare::run(&options)?,
        Task::Kernel(KernelTask::Check(options)) => kernel_check::run(&options)?,
        Task::Package(options) => package::run(&options)?,
        Task::Fuzz(options) => fuzz::run(&options)?,
        Task::Demo => demo::run()?,
        Task::Test => test::everything()?,
        Task::LabTest { intel, arguments } if intel => intel_tests::run(&arguments)?,
        Task::LabTest { arguments, .. } => {
            test::install()?;
            test::lab_tests(&arguments)?;
        }
        Task::SweepTest => test::sweeps()?,
        Task::StorageTest { arguments } => storage_lab::run(&arguments)?,
        Task::Guest => println!("{}", guest::build()?.display()),
        Task::Uefi => println!("{}", uefi::build()?.display()),
        Task::Bios => println!("{}", bios::build()?.display()),
        Task::VirtFirmware => println!("{}", uefi::virt_firmware::install()?.display()),
        Task::VhostBackend => println!("{}", vhost_user::backend()?.display()),
        Task::Windows(options) => windows::run(&options)?,
        Task::WindowsRehearsal => windows::rehearsal::run()?,
        Task::Rehearse { discs } => windows::rehearsal::rehearse(&discs)?,
        Task::Lab {
            machine,
            host_cmdline,
            kernel,
            two_processors,
            command,
        } => {
            let job = lab::Job {
                command,
                host_cmdline,
                forward_stdin: true,
                kernel,
                two_processors,
            };
            return lab::run(machine, &job);
        }
        Task::LabAgent => lab::agent::serve()?,
    }
    Ok(0)
}

fn main() -> ExitCode {
    ExitCode::from(run(Task::parse()).unwrap_or_else(|error| {
        eprintln!("xtask: error: {error:#}");
        TASK_FAILED
    }))
}
