//! The `state` file: a disk's history, and proof that nothing has changed the disk since.

use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::thread;
use std::time::SystemTime;

use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use stent_block::Image;

use super::history::{DiskHistory, unreadable};
use super::layer::{self, LayerStamp, Time};
use super::store::TrackingStore;
use crate::directory::RUNNING_LOCK;

/// A disk that no guest is writing.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Seal {
    format: String,
    /// From the top down.
    layers: Vec<LayerStamp>,
    /// For a device, which may not show that a guest has run on it.
    last_run: Option<Time>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct StoredState<H = DiskHistory> {
    file: OriginalFile,
    seal: Seal,
    history: H,
}

/// What no copy of the state's file shares with it.
#[derive(Debug, Serialize, Deserialize)]
struct OriginalFile {
    inode: u64,
    made: Option<Time>,
}

impl OriginalFile {
    fn of(file: &Metadata) -> Self {
        let made = file.created().ok().and_then(since_1970);
        let inode = file.ino();
        Self { inode, made }
    }

    fn is(&self, other: &Self) -> bool {
        self.inode == other.inode && self.made.zip(other.made).is_none_or(|(a, b)| a == b)
    }
}

fn since_1970(time: SystemTime) -> Option<Time> {
    let age = time.duration_since(SystemTime::UNIX_EPOCH).ok()?;
    Some((age.as_secs().cast_signed(), age.subsec_nanos()))
}

/// Every run of any version writes to the directory's lock.
fn last_run(directory: &Path, image: &Image) -> Option<Time> {
    let lock = image
        .is_device()
        .then(|| fs::metadata(directory.join(RUNNING_LOCK)))?;
    // A start makes it, but writes to it only once its guest is about to run.
    since_1970(lock.ok().filter(|it| it.len() != 0)?.modified().ok()?)
}

/// A killed VM's last writes may be only in the host's cache, and the times would outlast them.
fn make_durable(image: &Image) -> io::Result<()> {
    match rustix::fs::fsync(image.descriptor()) {
        Err(Errno::INVAL | Errno::ROFS) => Ok(()),
        other => Ok(other?),
    }
}

impl Seal {
    /// It returns once any later write would break the seal.
    pub fn new(directory: &Path, image: &Image, earlier: Option<&Self>) -> io::Result<Self> {
        image.chain().try_for_each(make_durable)?;
        let mut earlier = earlier.into_iter().flat_map(|it| &it.layers);
        let layers = image.chain().map(|it| LayerStamp::of(it, earlier.next()));
        let layers = layers.collect::<io::Result<Vec<_>>>()?;
        // A server's clock may differ from ours, so the file's age doesn't shorten this.
        thread::sleep(
            layers
                .iter()
                .map(LayerStamp::tick)
                .max()
                .unwrap_or_default(),
        );
        Ok(Self {
            format: image.format().to_string(),
            layers,
            last_run: last_run(directory, image),
        })
    }

    fn check(&self, directory: &Path, image: &Image) -> Result<(), String> {
        layer::check_all(&self.layers, image.chain())?;
        let path = image.path().display();
        if self.format != image.format().to_string() {
            return Err(format!("{path} is used in another format than it was"));
        }
        match self.last_run == last_run(directory, image) {
            true => Ok(()),
            false => Err(format!(
                "the VM has run without tracking {path}, as an older stent does"
            )),
        }
    }

    /// The history must have been saved.
    pub fn write(self, history: &DiskHistory, store: &mut TrackingStore) -> io::Result<()> {
        store.write_state(|file| {
            let state = StoredState {
                file: OriginalFile::of(file),
                seal: self,
                history,
            };
            serde_json::to_vec(&state).unwrap_or_default()
        })?;
        store.sweep(history.files());
        Ok(())
    }
}

impl StoredState {
    pub fn read(store: &TrackingStore) -> Result<Self, String> {
        let (body, file) = store.read_state().map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => "the VM did not stop cleanly, or has run without its \
                                        record of changes since"
                .into(),
            _ => unreadable(error),
        })?;
        let state = Self::parse(&body).map_err(unreadable)?;
        match state.file.is(&OriginalFile::of(&file)) {
            true => Ok(state),
            false => Err("the VM's directory has been copied, or restored from a copy".into()),
        }
    }

    pub fn parse(body: &[u8]) -> io::Result<Self> {
        let state: Self = serde_json::from_slice(body)?;
        let history = state.history.checked()?;
        Ok(Self { history, ..state })
    }

    pub fn seal(&self) -> &Seal {
        &self.seal
    }

    /// Gives as much of the history as holds for `image`.
    pub fn open(mut self, directory: &Path, image: &Image) -> DiskHistory {
        if let Err(reason) = self.seal.check(directory, image) {
            self.history.lose(reason);
        }
        self.history
    }
}

#[cfg(test)]
mod tests {
    use uuid::Uuid;

    use super::*;

    #[test]
    fn the_files_of_version_1_are_read() {
        let directory = tempfile::tempdir().unwrap();
        let mut store = TrackingStore::make(Some(directory.path()), "a/b").unwrap();
        let path = directory.path().join("tracking/disk-a%2Fb/state");
        fs::write(path, include_bytes!("state-v1.bin")).unwrap();
        (store.import(0x77, include_bytes!("changes-v1.bin"))).unwrap();
        let StoredState { seal, history, .. } =
            StoredState::parse(&store.read_state().unwrap().0).unwrap();
        assert_eq!(seal.layers.len(), 2);
        let [first, second, other] = [1, 2, 3].map(Uuid::from_u128);
        let map = history.changes(first, second, &store).unwrap();
        let granules = Vec::from_iter(map.ranges().map(|it| it.start >> 16..it.end >> 16));
        assert_eq!(granules, [0..1, 2..3, 64..128, 16383..16384]);
        let reason = history.changes(other, second, &store).unwrap_err();
        assert_eq!(reason, "the VM did not stop cleanly");
    }
}
