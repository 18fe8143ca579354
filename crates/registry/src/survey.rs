//! Asking every VM for its snapshot.
//!
//! Root asks other users' processes, so an answer is bounded in time and size, and its pid is the
//! kernel's word rather than the VM's.

use std::fs;
use std::io::{self, Read};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::geteuid;
use serde::Deserialize;

use crate::{EXTENSION, Snapshot, VERSION, peer};

/// How many VMs are asked at once, well within the usual limit of 1,024 descriptors.
const BATCH: usize = 400;
/// A snapshot takes about 1 KiB for each vCPU.
const MAX_BYTES: usize = 8 << 20;
const NO_ANSWER: &str = "it does not answer, so it may be suspended";

#[derive(Clone, Debug, Default)]
pub struct Survey {
    pub running: Vec<Running>,
    pub silent: Vec<Silent>,
}

#[derive(Clone, Debug)]
pub struct Running {
    /// Tells this run of a VM from every other.
    pub entry: PathBuf,
    pub user: u32,
    pub snapshot: Snapshot,
}

/// A live entry that gave no snapshot.
#[derive(Clone, Debug, derive_more::Display)]
#[display("a VM of process {pid} is left out, as {reason}")]
pub struct Silent {
    pub pid: u32,
    pub reason: String,
}

impl Survey {
    /// Of every VM that this user can see.
    pub fn of_host(patience: Duration) -> Self {
        survey(&crate::visible_directories(), patience)
    }

    /// The VMs that `wanted` means: a directory, or else a name or a pid.
    pub fn find(&self, wanted: &Path) -> Result<Vec<&Running>, String> {
        let those = |test: &dyn Fn(&Running) -> bool| {
            let found = Vec::from_iter(self.running.iter().filter(|vm| test(vm)));
            (!found.is_empty()).then_some(found)
        };
        let text = wanted.to_string_lossy();
        let place = wanted.canonicalize().ok().map(|mut place| {
            if place.ends_with("vm.toml") {
                place.pop();
            }
            place.to_string_lossy().into_owned()
        });
        // A stopped VM's directory must not stand for a running VM elsewhere with the same name.
        let is_a_vms = wanted.join("vm.toml").exists();
        those(&|vm| place.is_some() && vm.snapshot.description.directory == place)
        .or_else(|| those(&|vm| !is_a_vms && vm.snapshot.description.name == text))
        .or_else(|| those(&|vm| text.parse() == Ok(vm.snapshot.pid)))
        .ok_or_else(|| {
            self.warn_of_silent();
            format!(
                "no running VM has the directory, name or pid `{text}`; `stent top --once` lists \
                     yours, and root's lists everyone's"
            )
        })
    }

    pub fn warn_of_silent(&self) {
        self.silent.iter().for_each(|it| tracing::warn!("{it}"));
    }
}

struct Entry {
    path: PathBuf,
    user: u32,
    pid: u32,
}

/// Asks the VMs in `directories` together, so that those that don't answer cost one `patience`
/// between them. Removes the entries of this user's killed VMs.
pub fn survey(directories: &[PathBuf], patience: Duration) -> Survey {
    let mut directories = Vec::from_iter(directories.iter().filter_map(|path| {
        let found = fs::symlink_metadata(path).ok()?;
        found.is_dir().then(|| ((found.dev(), found.ino()), path))
    }));
    // /var/run and /run are one place.
    directories.sort();
    directories.dedup_by_key(|(identity, _)| *identity);
    let all = Vec::from_iter(directories.iter().flat_map(|(_, path)| entries(path)));

    let mut survey = Survey::default();
    for batch in all.chunks(BATCH) {
        let calls = Vec::from_iter(batch.iter().map(Entry::call));
        let deadline = Instant::now() + patience;
        for (entry, call) in batch.iter().zip(calls) {
            match call.and_then(|call| receive(call, deadline)) {
                Ok(snapshot) => survey.running.push(Running {
                    entry: entry.path.clone(),
                    user: entry.user,
                    snapshot,
                }),
                Err(Absence::Ended) => {}
                Err(Absence::Silent(reason)) => survey.silent.push(Silent {
                    pid: entry.pid,
                    reason,
                }),
            }
        }
    }
    survey
}

/// Removes the entries of killed VMs without waking those that run.
pub(crate) fn sweep(directory: &Path) {
    for entry in entries(directory) {
        if !Path::new(&format!("/proc/{}", entry.pid)).exists() {
            _ = entry.call();
        }
    }
}

fn entries(directory: &Path) -> impl Iterator<Item = Entry> + use<> {
    let files = fs::read_dir(directory).into_iter().flatten().flatten();
    files.filter_map(|file| {
        let (path, found) = (file.path(), file.metadata().ok()?);
        let pid = file.file_name().to_str()?.split_once('-')?.0.parse().ok()?;
        let is_entry = found.file_type().is_socket() && path.extension()? == EXTENSION;
        let user = found.uid();
        is_entry.then_some(Entry { path, user, pid })
    })
}

enum Absence {
    Ended,
    Silent(String),
}

impl From<io::Error> for Absence {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::NotFound | io::ErrorKind::ConnectionReset => Self::Ended,
            io::ErrorKind::WouldBlock => Self::Silent(NO_ANSWER.into()),
            _ => Self::Silent(error.to_string()),
        }
    }
}

impl Entry {
    fn call(&self) -> Result<UnixStream, Absence> {
        // A suspended VM's backlog fills up, and a blocking call would then wait for good.
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let connected = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)
            .and_then(|socket| {
                net::connect(&socket, &SocketAddrUnix::new(&*self.path)?).map(|()| socket)
            });
        match connected {
            Ok(socket) => Ok(socket.into()),
            Err(Errno::CONNREFUSED) => {
                // Another user could swap a directory for a link, and have root remove any file.
                if self.user == geteuid().as_raw() && self.is_in_own_directory() {
                    _ = fs::remove_file(&self.path);
                }
                Err(Absence::Ended)
            }
            Err(errno) => Err(io::Error::from(errno).into()),
        }
    }

    fn is_in_own_directory(&self) -> bool {
        let directory = self.path.parent().map(fs::symlink_metadata);
        matches!(directory, Some(Ok(found)) if found.uid() == self.user)
    }
}

fn receive(mut stream: UnixStream, deadline: Instant) -> Result<Snapshot, Absence> {
    let silent = |reason: &str| Absence::Silent(reason.into());
    stream.set_nonblocking(false)?;
    let (mut json, mut chunk) = (Vec::new(), [0; 16 << 10]);
    loop {
        // Past the deadline, what has already arrived is still taken.
        match deadline.saturating_duration_since(Instant::now()) {
            Duration::ZERO => stream.set_nonblocking(true)?,
            left => stream.set_read_timeout(Some(left))?,
        }
        match stream.read(&mut chunk) {
            Ok(0) if json.is_empty() => return Err(Absence::Ended),
            Ok(0) => break,
            Ok(_) if json.len() > MAX_BYTES => return Err(silent("its answer is too long")),
            Ok(count) => json.extend(&chunk[..count]),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error.into()),
        }
    }

    #[derive(Deserialize)]
    struct Versioned {
        version: u32,
    }
    let parsed = serde_json::from_slice::<Snapshot>(&json).ok();
    let Some(mut snapshot) = parsed.filter(|snapshot| snapshot.version == VERSION) else {
        return Err(match serde_json::from_slice(&json) {
            Ok(Versioned { version }) if version != VERSION => Absence::Silent(format!(
                "it answers in version {version}, not {VERSION}; use the stent that started it"
            )),
            _ => silent("its answer is not a snapshot"),
        });
    };
    snapshot.pid = peer::pid(&stream)?;
    Ok(snapshot)
}
