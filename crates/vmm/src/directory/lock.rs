//! Who has a VM's directory.
//!
//! The lock is on a file, as NFS keeps a directory's own lock to one host. That is taken too, as it
//! also works where the directory can't be written.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use crate::{Error, ErrorKind};

/// It holds the name of the host that last took it.
pub(crate) const RUNNING: &str = ".lock";
/// A migration's destination has it, so that the directory is never seen free in a handover.
const ARRIVING: &str = ".arriving";
/// Work on a stopped VM has it, and names itself there.
const WORKING: &str = ".working";
/// How long a start waits for those who only look at the lock.
const PATIENCE: Duration = Duration::from_secs(5);
const FLAGS: i32 = libc::O_NOFOLLOW | libc::O_NONBLOCK | libc::O_NOCTTY;

/// Whether a VM runs in `directory` or is arriving there, on any host. Asking doesn't keep one from
/// starting.
pub fn directory_is_in_use(directory: &Path) -> io::Result<bool> {
    let is_held = |name| is_held(directory, name);
    // In this order, as a destination takes the second before it lets go of the first.
    let is_held = [ARRIVING, RUNNING, WORKING].into_iter().any(is_held);
    Ok(is_held || is_locked(&File::open(directory)?))
}

/// Whether what has `directory` is work on a stopped VM.
pub fn directory_is_borrowed(directory: &Path) -> bool {
    is_held(directory, WORKING)
}

fn is_held(directory: &Path, name: &str) -> bool {
    look(&directory.join(name)).is_ok_and(|file| is_locked(&file))
}

fn look(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(FLAGS).open(path)
}

fn is_locked(file: &File) -> bool {
    let shared = file.try_lock_shared();
    _ = file.unlock();
    matches!(shared, Err(TryLockError::WouldBlock))
}

/// Gives false if another has it for good. Where there are no locks, the disks have their own.
fn take(file: &File) -> bool {
    let start = Instant::now();
    while matches!(file.try_lock(), Err(TryLockError::WouldBlock)) {
        if is_locked(file) || start.elapsed() > PATIENCE {
            return false;
        }
        thread::sleep(Duration::from_millis(1));
    }
    true
}

struct LockFile {
    file: File,
    path: PathBuf,
    is_temporary: bool,
}

impl LockFile {
    /// Gives `None` if another has it.
    fn take(directory: &Path, name: &str) -> io::Result<Option<Self>> {
        let (path, mut options) = (directory.join(name), File::options());
        options
            .read(true)
            .write(true)
            .mode(0o600)
            .custom_flags(FLAGS);
        for _ in 0..8 {
            let created = options.clone().create_new(true).open(&path);
            let is_temporary = created.is_ok();
            let file = match created.or_else(|_| options.clone().create(true).open(&path)) {
                Ok(file) if take(&file) => file,
                other => return other.map(|_| None),
            };
            if is_temporary {
                // Root may start a VM that its owner starts next.
                let owner = fs::metadata(directory)?;
                _ = fchown(&file, Some(owner.uid()), Some(owner.gid()));
            }
            // Its last holder may have removed it meanwhile.
            if file.metadata()?.nlink() != 0 {
                return Ok(Some(Self {
                    file,
                    path,
                    is_temporary,
                }));
            }
        }
        Ok(None)
    }
}

impl Drop for LockFile {
    /// Closing is not enough: a child that another VM is starting shares the file until its `exec`.
    fn drop(&mut self) {
        if self.is_temporary {
            _ = fs::remove_file(&self.path);
        }
        _ = self.file.unlock();
    }
}

pub(super) struct Running {
    file: Option<LockFile>,
    directory: File,
}

impl Running {
    /// Messages call the directory `name`.
    pub fn take(directory: &Path, name: &Path) -> Result<Self, Error> {
        let this = Self::take_file(directory, name, RUNNING)?;
        // Each side locks before it looks, so two hosts can't both win.
        match is_held(directory, WORKING) {
            true => Err(taken(directory, name)),
            false => Ok(this),
        }
    }

    /// The same for some `work` on a stopped VM. It leaves no sign that a VM has run.
    pub fn borrow(directory: &Path, name: &Path, work: &str) -> Result<Self, Error> {
        let mut this = Self::take_file(directory, name, WORKING)?;
        if let Some(lock) = &mut this.file {
            lock.is_temporary = true;
            _ = (lock.file.set_len(0)).and(lock.file.write_all_at(work.as_bytes(), 0));
        }
        if is_held(directory, ARRIVING) || is_held(directory, RUNNING) {
            drop(this);
            return Err(taken(directory, name));
        }
        Ok(this)
    }

    fn take_file(directory: &Path, name: &Path, file: &str) -> Result<Self, Error> {
        let unreadable = |error| Error::unreadable("VM's directory", name, &error);
        let mut this = Self {
            file: None,
            directory: File::open(directory).map_err(unreadable)?,
        };
        if !take(&this.directory) {
            return Err(taken(directory, name));
        }
        match LockFile::take(directory, file) {
            Ok(None) => return Err(taken(directory, name)),
            Ok(file) => this.file = file,
            // This user can't write there, but the VM's owner may be running it.
            Err(_) if is_held(directory, file) => return Err(taken(directory, name)),
            Err(_) => {}
        }
        Ok(this)
    }

    /// Whether the directory had no lock's file.
    pub fn is_new(&self) -> bool {
        self.file.as_ref().is_none_or(|file| file.is_temporary)
    }

    /// The file outlasts the VM from now on.
    pub fn keep(&mut self) {
        if let Some(LockFile {
            file, is_temporary, ..
        }) = &mut self.file
        {
            let host = this_host();
            _ = (file.write_all_at(host.as_bytes(), 0)).and(file.set_len(host.len() as u64));
            *is_temporary = false;
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.file = None;
        _ = self.directory.unlock();
    }
}

pub(super) struct Arriving {
    _file: LockFile,
}

impl Arriving {
    /// One of several destinations is enough.
    pub fn mark(directory: &Path) -> Option<Self> {
        let mut file = LockFile::take(directory, ARRIVING).ok()??;
        file.is_temporary = true;
        Some(Self { _file: file })
    }
}

fn this_host() -> String {
    rustix::system::uname().nodename().to_string_lossy().into()
}

fn taken(directory: &Path, name: &Path) -> Error {
    let text_of = |name| {
        let mut text = String::new();
        _ = look(&directory.join(name)).and_then(|file| file.take(64).read_to_string(&mut text));
        stent_host::text::printable(&text)
    };
    if is_held(directory, WORKING) {
        let work = Some(text_of(WORKING)).filter(|it| !it.is_empty());
        let (work, name) = (work.unwrap_or("a change".into()), name.display());
        let message = format_args!("{work} of the VM in {name} is under way; wait for it to end");
        return Error::new(ErrorKind::Busy, message);
    }
    let host = text_of(RUNNING);
    let place = match host.is_empty() || host == this_host() {
        true => String::new(),
        false => format!(" on {host}"),
    };
    Error::new(
        ErrorKind::Busy,
        format_args!(
            "the VM in {0} is already running{place}; stop it with `stent stop {0}`{place}",
            name.display()
        ),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_of_the_descriptor_does_not_keep_the_directory_locked() {
        let directory = tempfile::tempdir().unwrap();
        let mut held = Running::take(directory.path(), directory.path()).unwrap();
        held.keep();
        let file = &held.file.as_ref().unwrap().file;
        let _in_a_child = [file, &held.directory].map(|it| it.try_clone().unwrap());
        assert!(directory_is_in_use(directory.path()).unwrap());
        drop(held);
        assert!(!directory_is_in_use(directory.path()).unwrap());
    }

    #[test]
    fn work_on_a_stopped_vm_keeps_it_from_starting_and_leaves_nothing() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path();
        let work = Running::borrow(path, path, "a backup").unwrap();
        let refusal = Running::take(path, path).err().unwrap().to_string();
        assert!(refusal.starts_with("a backup of the VM"), "{refusal}");
        drop(work);
        assert_eq!(stent_testkit::names_in(path), [""; 0]);
    }

    /// On NFS, another host's lock on the directory itself is not seen.
    #[test]
    fn the_file_alone_shows_that_another_host_has_the_directory() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path();
        fs::write(path.join(RUNNING), "host2").unwrap();
        let theirs = File::open(path.join(RUNNING)).unwrap();
        theirs.lock().unwrap();
        assert!(directory_is_in_use(path).unwrap());
        let refusal = Running::take(path, path).err().unwrap().to_string();
        assert!(refusal.contains("already running on host2"), "{refusal}");
    }

    #[test]
    fn a_directory_is_in_use_while_a_guest_arrives_and_as_it_was_afterwards() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path();
        let arriving = Arriving::mark(path).unwrap();
        assert!(directory_is_in_use(path).unwrap());
        drop((Running::take(path, path).unwrap(), arriving));
        assert!(!directory_is_in_use(path).unwrap());
        assert_eq!(stent_testkit::names_in(path), [""; 0]);
    }
}
