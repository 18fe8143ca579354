//! Taking the histories along in a migration.
//!
//! The files go before the pause, whether or not the two share a directory. The pause has only the
//! list of points, and what has been written meanwhile. A message is a line of JSON and then a body,
//! in parts whose first byte says whether another follows.

use std::collections::BTreeMap;
use std::path::Path;
use std::{io, iter};

use serde::{Deserialize, Serialize};
use stent_block::{Image, Tracker};

use super::disk::TrackedDisk;
use super::history::{DiskHistory, MOST_POINTS, unreadable, unwritable};
use super::layer::LayerStamp;
use super::store::{CHANGES_LIMIT, TrackingStore, damaged};
use super::watch::Watcher;
use super::{TrackedDisks, Tracking};

const VERSION: u32 = 1;
const PART: usize = (1 << 20) - 1;
const HEADING_LIMIT: usize = 1 << 20;

#[derive(Serialize, Deserialize)]
struct Heading<H> {
    version: u32,
    serial: String,
    message: Message<H>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Message<H> {
    Disk {
        fixed: Vec<LayerStamp>,
        file: Option<HostFile>,
    },
    /// The body is the file.
    File(u128),
    /// The body is a map of the changes that no file has.
    Rest {
        history: H,
        /// How many others have the file open on the source's host.
        company: u32,
    },
}

/// Equal on both sides only if they have one file open on one host.
#[derive(PartialEq, Eq, Serialize, Deserialize)]
struct HostFile {
    boot: String,
    device: u64,
    inode: u64,
}

impl HostFile {
    fn of(image: &Image) -> Option<Self> {
        let file = rustix::fs::fstat(image.descriptor()).ok()?;
        Some(Self {
            boot: stent_host::boot_id().ok()?,
            device: file.st_dev,
            inode: file.st_ino,
        })
    }
}

fn parts(serial: &str, message: Message<&DiskHistory>, body: &[u8]) -> Vec<Vec<u8>> {
    let heading = Heading {
        version: VERSION,
        serial: serial.into(),
        message,
    };
    let heading = serde_json::to_vec(&heading).unwrap_or_default();
    let whole = [&heading[..], b"\n", body].concat();
    let last = whole.len().div_ceil(PART) - 1;
    let part = |(index, bytes)| [&[u8::from(index < last)][..], bytes].concat();
    whole.chunks(PART).enumerate().map(part).collect()
}

/// A disk's serial, the parts of its first message, and its files.
type Opening = (String, Vec<Vec<u8>>, Vec<u128>);

/// A source's side. Whatever becomes of the migration, the source keeps all that it sends.
pub struct Leaving(Tracking);

impl Tracking {
    /// Comes before the destination opens the disks.
    pub fn depart(&self) -> Leaving {
        if let Some(TrackedDisks { disks, watcher, .. }) = self.lock().as_deref_mut() {
            for disk in disks.values_mut() {
                if disk.watch().is_some() {
                    watcher.count_opens(&disk.image);
                }
                disk.check_writers(watcher);
            }
        }
        Leaving(self.clone())
    }
}

impl Leaving {
    /// What to send while the guest runs. Call it as soon as the destination has the disks open, and
    /// go through it as late as possible. `is_shared` tells by a disk's serial whether the destination
    /// is on this host, and has that disk's file open.
    pub fn history<F: Fn(&str) -> bool>(
        &self,
        is_shared: F,
    ) -> impl Iterator<Item = Vec<u8>> + use<'_, F> {
        if let Some(TrackedDisks { disks, watcher, .. }) = self.0.lock().as_deref_mut() {
            watcher.stop_counting_opens();
            for (_, disk) in disks.iter().filter(|(serial, _)| is_shared(serial)) {
                (disk.watch().into_iter()).for_each(|it| watcher.find_peer(it, &disk.image));
            }
        }
        let openings = iter::once_with(|| Some(self.0.lock()?.open_transfer()));
        let each = move |(serial, opening, files): Opening| {
            let files = files.into_iter();
            (opening.into_iter()).chain(files.flat_map(move |id| self.file(&serial, id)))
        };
        openings.flatten().flatten().flat_map(each)
    }

    /// One that can't be read is left out, and missed when it is needed.
    fn file(&self, serial: &str, id: u128) -> Vec<Vec<u8>> {
        let read = || {
            let disks = self.0.lock()?;
            disks.disks.get(serial)?.store.as_ref()?.export(id).ok()
        };
        read().map_or_else(Vec::new, |it| parts(serial, Message::File(id), &it))
    }

    /// What to send while the guest is held. It does no I/O.
    pub fn rest(&self) -> Vec<Vec<u8>> {
        let mut all = Vec::new();
        if let Some(TrackedDisks { disks, watcher, .. }) = self.0.lock().as_deref_mut() {
            for (serial, disk) in disks {
                disk.collect(Tracker::take);
                let company = (disk.watch()).map_or(0, |it| watcher.company(it, &disk.image));
                disk.check_closes(watcher);
                let mut body = Vec::new();
                _ = disk.history.note(0, |map| map.write_to(&mut body));
                let history = &disk.history;
                all.extend(parts(serial, Message::Rest { history, company }, &body));
            }
        }
        all
    }
}

impl Drop for Leaving {
    fn drop(&mut self) {
        if let Some(mut this) = self.0.lock() {
            this.watcher.stop_counting_opens();
        }
    }
}

impl TrackedDisks {
    fn open_transfer(&mut self) -> Vec<Opening> {
        let directory = self.directory();
        let each = |(serial, disk): (&String, &mut TrackedDisk)| {
            disk.collect(Tracker::take);
            disk.check_fixed();
            if let Err(error) = disk.save(directory.as_deref(), serial) {
                disk.history.lose(unwritable(error));
            }
            let (fixed, file) = (disk.fixed().into(), HostFile::of(&disk.image));
            let opening = parts(serial, Message::Disk { fixed, file }, &[]);
            (serial.clone(), opening, disk.history.files().collect())
        };
        self.disks.iter_mut().map(each).collect()
    }
}

/// A destination's side.
#[derive(Default)]
pub(super) struct Arrivals {
    /// The parts so far of one message.
    message: Vec<u8>,
    disks: BTreeMap<String, Arrival>,
}

struct Arrival {
    disk: TrackedDisk,
    files: usize,
    /// The source is on this host, and has the same file open.
    is_near: bool,
    /// Why the history that comes will not hold.
    fault: Option<String>,
}

impl Arrivals {
    /// Whatever can't be understood is passed over, which leaves a disk without its history.
    pub fn receive(
        &mut self,
        part: &[u8],
        directory: Option<&Path>,
        watcher: &mut Watcher,
        find: impl FnOnce(&str) -> Option<Image>,
    ) {
        let Some((&goes_on, bytes)) = part.split_first() else {
            return;
        };
        if self.message.len() + bytes.len() > HEADING_LIMIT + CHANGES_LIMIT as usize {
            self.message.clear();
        }
        self.message.extend(bytes);
        if goes_on != 0 {
            return;
        }
        let whole = std::mem::take(&mut self.message);
        let Some((
            Heading {
                serial, message, ..
            },
            body,
        )) = parse(&whole)
        else {
            return;
        };
        match (message, self.disks.get_mut(&serial)) {
            (Message::Disk { fixed, file }, None) => {
                if let Some(image) = find(&serial) {
                    let store = TrackingStore::make(directory, &serial);
                    let is_near = file.is_some() && file == HostFile::of(&image);
                    let arrival = Arrival::new(&image, store, &fixed, is_near, watcher);
                    self.disks.insert(serial, arrival);
                }
            }
            (Message::File(id), Some(arrival)) => arrival.add_file(id, body),
            (Message::Rest { history, company }, Some(arrival)) => {
                arrival.complete(history, company, body)
            }
            _ => {}
        }
    }

    pub fn take(&mut self, serial: &str) -> Option<TrackedDisk> {
        self.disks.remove(serial).map(|it| it.disk)
    }
}

fn parse(message: &[u8]) -> Option<(Heading<DiskHistory>, &[u8])> {
    let end = (message.iter().take(HEADING_LIMIT)).position(|&byte| byte == b'\n')?;
    let heading: Heading<_> = serde_json::from_slice(&message[..end]).ok()?;
    (heading.version == VERSION).then_some((heading, &message[end + 1..]))
}

impl Arrival {
    fn new(
        image: &Image,
        store: io::Result<TrackingStore>,
        theirs: &[LayerStamp],
        is_near: bool,
        watcher: &mut Watcher,
    ) -> Self {
        let history = DiskHistory::new("the VM has migrated here without its record of changes");
        let mut disk = TrackedDisk::new(image, history, watcher);
        if let Some(watch) = disk.watch().filter(|_| is_near) {
            watcher.expect_peer(watch);
        }
        disk.accept_fixed();
        // A copy that the migration makes has no backing files.
        let own = disk.fixed();
        let are_alike =
            own.len() == theirs.len() && own.iter().zip(theirs).all(|(a, b)| a.is_like(b));
        let mut fault = (!own.is_empty() && !are_alike).then(|| {
            "the disk's read-only files here differ from those on the host that it came from".into()
        });
        disk.store = store.map_err(|it| fault = Some(unwritable(it))).ok();
        Self {
            disk,
            files: 0,
            is_near,
            fault,
        }
    }

    fn add_file(&mut self, id: u128, bytes: &[u8]) {
        self.files += 1;
        let stored = match &mut self.disk.store {
            Some(store) if self.files <= MOST_POINTS => store.import(id, bytes),
            _ => Ok(()),
        };
        if let Err(error) = stored {
            self.fault = Some(unwritable(error));
        }
    }

    fn complete(&mut self, history: DiskHistory, company: u32, mut rest: &[u8]) {
        if company > u32::from(self.is_near) {
            self.fault = Some("another program had the disk open while the VM migrated".into());
        }
        let whole = history.checked().and_then(|mut history| {
            history.note(0, |map| map.add_from(&mut rest))?;
            let is_all = rest.is_empty().then_some(history);
            is_all.ok_or_else(|| damaged("more came than was announced"))
        });
        self.disk.history = whole.unwrap_or_else(|error| DiskHistory::new(unreadable(error)));
        if let Some(fault) = self.fault.clone() {
            self.disk.history.lose(fault);
        }
    }
}
