//! The tests on real iSCSI and NFS servers. They load modules and make devices, so they run in the
//! AMD lab even where KVM needs none.

use std::ffi::OsString;
use std::process::{Command, Stdio};

use anyhow::Result;

use crate::debian::Tree;
use crate::kernel::Kernel;
use crate::transcript;
use crate::workspace::{self, TestPrograms};

/// Their module in `tests/migration`.
pub const FILTER: &str = "servers::";

/// They are only unpacked, so no service starts on this machine.
const PACKAGES: &[&str] = &[
    "busybox-static",
    "dmsetup",
    "kmod",
    "lvm2",
    "lvm2-lockd",
    "nfs-kernel-server",
    "open-iscsi",
    "sg3-utils",
];

/// The servers' and the clients' programs.
pub fn tools() -> Result<Tree> {
    Tree::unpack("storage-tools", "the iSCSI, NFS and LVM tools", PACKAGES)
}

/// Runs them in one boot. `arguments` go to the test harness, in place of [`FILTER`].
pub fn run(arguments: &[OsString]) -> Result<()> {
    let (tools, kernel) = (tools()?, Kernel::stock()?);
    let tests = TestPrograms::build(&["--test=migration".into()])?.path("migration")?;
    transcript::run(
        Command::new(workspace::xtask()?)
            .args(["lab", "amd", "--", &tests, "--ignored", "--test-threads=2"])
            .args(arguments.is_empty().then_some(FILTER))
            .args(arguments)
            .env("STENT_STORAGE_TOOLS", tools.path(""))
            .env("STENT_KERNEL_MODULES", kernel.modules())
            .stdin(Stdio::null()),
    )
}
