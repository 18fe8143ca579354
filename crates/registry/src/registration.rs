//! A VM's side of the registry.

use std::fs;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Write};
use std::os::unix::net::UnixListener;
use std::path::{self, Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use rustix::fs::{Mode, fchmod};
use rustix::net::{
    self, AddressFamily, Shutdown, SocketAddrUnix, SocketFlags, SocketType, shutdown,
};
use stent_sandbox::{Role, Thread};

use crate::{EXTENSION, Snapshot, directory, survey};

/// Only a snapshot of hundreds of vCPUs is too large for the socket to take at once.
const WRITE_PATIENCE: Duration = Duration::from_secs(2);
const BACKLOG: i32 = 128;
/// After `accept` has failed, as for want of descriptors.
const RETRY_DELAY: Duration = Duration::from_millis(100);

/// A VM's entry, which goes when this is dropped.
pub struct Registration {
    path: PathBuf,
    shared: Arc<Shared>,
    thread: Option<Thread>,
}

struct Shared {
    listener: UnixListener,
    is_closing: AtomicBool,
}

impl Registration {
    /// Makes an entry in `directory`, and answers each visitor from a thread named `monitor`.
    pub fn new(
        directory: &Path,
        snapshot: impl Fn() -> Snapshot + Send + 'static,
    ) -> io::Result<Self> {
        // The process may change its working directory before the VM ends.
        let directory = path::absolute(directory)?;
        directory::claim(&directory)?;
        // A process may have many VMs, and containers that share a directory may share a pid.
        let random = RandomState::new().hash_one(()) as u32;
        let draft = directory.join(format!("{}-{random:08x}.new", std::process::id()));
        let mut this = Self {
            shared: Arc::new(Shared {
                listener: listen_privately(&draft)?,
                is_closing: AtomicBool::new(false),
            }),
            path: draft,
            thread: None,
        };
        // Between `bind` and `listen`, an entry under its real name would pass for a killed VM's.
        let path = this.path.with_extension(EXTENSION);
        fs::rename(&this.path, &path)?;
        this.path = path;

        let shared = this.shared.clone();
        let serve = move || shared.serve(snapshot);
        this.thread = Some(stent_sandbox::spawn_soon("monitor", Role::Monitor, serve)?);
        Ok(this)
    }

    /// Removes the entries that killed VMs have left beside this one. It looks at every entry, so a
    /// start does it once its guest runs.
    pub fn sweep(&self) {
        self.path.parent().into_iter().for_each(survey::sweep);
    }
}

/// The file takes the socket's mode, so there is no moment at which others could connect.
fn listen_privately(path: &Path) -> io::Result<UnixListener> {
    let flags = SocketFlags::CLOEXEC;
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    fchmod(&socket, Mode::RUSR | Mode::WUSR)?;
    net::bind(&socket, &SocketAddrUnix::new(path)?)?;
    net::listen(&socket, BACKLOG)?;
    Ok(socket.into())
}

impl Shared {
    fn serve(&self, snapshot: impl Fn() -> Snapshot) {
        for visitor in self.listener.incoming() {
            if self.is_closing.load(Ordering::Acquire) {
                return;
            }
            let Ok(mut visitor) = visitor else {
                thread::sleep(RETRY_DELAY);
                continue;
            };
            if let Ok(json) = serde_json::to_vec(&snapshot()) {
                _ = visitor.set_write_timeout(Some(WRITE_PATIENCE));
                _ = visitor.write_all(&json);
            }
            // A child that another thread is starting may hold a copy of the descriptor.
            _ = shutdown(&visitor, Shutdown::Both);
        }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        _ = fs::remove_file(&self.path);
        self.shared.is_closing.store(true, Ordering::Release);
        // On Linux this ends a wait in `accept`.
        _ = shutdown(&self.shared.listener, Shutdown::Both);
        if let Some(thread) = self.thread.take() {
            thread.join();
        }
    }
}
