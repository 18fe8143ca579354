//! The vhost-device-scsi crate's program, as a backend that others wrote.

use std::path::Path;
use std::process::{Child, Command};
use std::{env, fs};

/// What `/proc/net/unix` shows for a socket that listens.
const LISTENS: &str = " 00010000 ";

/// A running backend, which is killed with this value.
pub struct VhostDeviceScsi(Child);

impl VhostDeviceScsi {
    /// Serves `image` read-only to one connection, or [`skip`](crate::skip)s the test.
    pub fn start(socket: &Path, image: &Path) -> Option<Self> {
        let Some(program) = env::var_os("STENT_VHOST_DEVICE_SCSI") else {
            crate::skip("set STENT_VHOST_DEVICE_SCSI to what `cargo xtask vhost-backend` prints");
            return None;
        };
        let mut command = Command::new(program);
        command.args(["--read-only", "--socket-path"]);
        command.args([socket, image]).env("RUST_LOG", "off");
        let this = Self(command.spawn().unwrap());
        // To ask by connecting would use up its connection.
        crate::wait_until(|| {
            let sockets = fs::read_to_string("/proc/net/unix").unwrap();
            let mut lines = sockets.lines();
            lines.any(|line| line.contains(LISTENS) && line.ends_with(socket.to_str().unwrap()))
        });
        Some(this)
    }
}

impl Drop for VhostDeviceScsi {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}
