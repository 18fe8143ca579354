//! The destination's side: the copies, and the messages that fill them.

use std::ops::Range;
use std::path::Path;
use std::time::Instant;

use stent_block::{Image, IoError, SECTOR_SIZE};
use zerocopy::FromBytes;

use super::super::link::Link;
use super::super::slow::wait_for_disks;
use super::super::wire::{KEEP_ALIVE, Kind};
use super::landing::Landing;
use super::{LARGEST_WRITE, Place, Stock, Wanted};
use crate::error::Explain;
use crate::instance::Instance;
use crate::plan::Layout;
use crate::resources::DriveSpec;
use crate::{Config, Error, ErrorKind};

/// A device that can't free space writes zeros, and the source must hear of it meanwhile.
const LARGEST_ZEROING: usize = 16 << 20;
/// What direct I/O takes without a copy.
const ALIGNMENT: usize = 4096;

/// The disks that a destination asks for. Dropping them before they are [kept](Self::keep) removes
/// the new files.
#[derive(Default)]
pub(in super::super) struct Copies {
    landings: Vec<(String, Landing)>,
    /// In the same order, while they are being filled.
    images: Vec<Image>,
    buffer: Vec<u8>,
    /// The sum of their sizes, and of how far each has been written.
    size: u64,
    reached: Vec<u64>,
}

impl Copies {
    /// Makes room for each disk that the source has in `stock` and this host doesn't reach, and has
    /// `config` open it there.
    pub fn prepare(config: &mut Config, stock: &Stock) -> Result<Self, Error> {
        let (spec, mut this) = (&mut config.spec, Self::default());
        let places = Layout::of(spec)?.disks;
        let stocked = Vec::from_iter(spec.disks.iter().zip(places).map(|(disk, place)| {
            let serial = place.serial.filter(|_| !disk.readonly && !disk.shared)?;
            stock.get_key_value(&serial)
        }));
        let others = spec.disks.iter().zip(&stocked);
        let others = others.filter(|(disk, it)| it.is_none() && disk.file.is_none());
        let discs = spec.cdroms.iter().filter(|it| it.file.is_none());
        (others.map(|(disk, _)| disk.path.as_path()))
            .chain(discs.filter_map(|it| it.path.as_deref()))
            .try_for_each(check_present)?;

        for (disk, stocked) in spec.disks.iter_mut().zip(stocked) {
            let Some((serial, theirs)) = stocked else {
                continue;
            };
            if let Some((landing, file)) =
                Landing::prepare(disk, theirs, config.directory.as_deref())?
            {
                disk.file = file.and_then(|it| config.descriptors.add(vec![it.into()]));
                this.landings.push((serial.clone(), landing));
                this.size += theirs.size;
            }
        }
        Ok(this)
    }

    pub fn has(&self, serial: &str) -> bool {
        self.landings.iter().any(|(name, _)| name == serial)
    }

    pub fn wanted(&self) -> Vec<Wanted> {
        let describe = |(serial, landing): &(String, Landing)| Wanted {
            serial: serial.clone(),
            is_empty: !landing.is_device(),
        };
        self.landings.iter().map(describe).collect()
    }

    /// Takes the copies' locks, as they are this machine's alone.
    pub fn begin(&mut self, instance: &mut Instance) -> Result<(), Error> {
        let drives = &mut instance.resources.drives;
        for (serial, landing) in &mut self.landings {
            let image = drives.find_written(serial).ok_or_else(Error::panicked)?;
            image.acquire().map_err(Explain::explain)?;
            landing.begin()?;
            self.images.push(image);
            self.reached.push(0);
            self.buffer.resize(LARGEST_WRITE + ALIGNMENT, 0);
        }
        // By the time that the guest runs, their paths lead to them.
        for drive in &mut drives.list {
            if let DriveSpec::Disk(disk) = &mut drive.spec
                && self.has(drive.unit.serial())
            {
                disk.file = None;
            }
        }
        instance.note_change();
        Ok(())
    }

    /// About how much has come, and how much there is. The first pass goes from start to end.
    pub fn progress(&self) -> (u64, u64) {
        (self.reached.iter().sum(), self.size)
    }

    pub fn write(&mut self, link: &mut Link, place: &[u8]) -> Result<(), Error> {
        let (image, range) = self.locate(link, place, LARGEST_WRITE as u64)?;
        let start = self.buffer.as_ptr().addr().wrapping_neg() % ALIGNMENT;
        let data = &mut self.buffer[start..][..(range.end - range.start) as usize];
        link.receive(data)?;
        image.write_at(range.start, data).map_err(unwritten)
    }

    pub fn zero(&mut self, link: &mut Link, place: &[u8]) -> Result<(), Error> {
        let (image, range) = self.locate(link, place, u64::MAX)?;
        let mut spoke = Instant::now();
        for start in range.clone().step_by(LARGEST_ZEROING) {
            let end = range.end.min(start + LARGEST_ZEROING as u64);
            image.zero_at(start..end).map_err(unwritten)?;
            if spoke.elapsed() > KEEP_ALIVE {
                link.tell(Kind::Working, &[])?;
                spoke = Instant::now();
            }
        }
        Ok(())
    }

    fn locate(
        &mut self,
        link: &Link,
        place: &[u8],
        longest: u64,
    ) -> Result<(Image, Range<u64>), Error> {
        let mut find = || {
            let place = Place::read_from_bytes(place).ok()?;
            let [disk, offset, length] = [place.disk, place.offset, place.length].map(u64::from);
            let image = self.images.get(disk as usize)?;
            let end = offset
                .checked_add(length)
                .filter(|&it| it <= image.size())?;
            if !(1..=longest).contains(&length) || !(offset | length).is_multiple_of(SECTOR_SIZE) {
                return None;
            }
            let reached = &mut self.reached[disk as usize];
            *reached = end.max(*reached);
            Some((image.clone(), offset..end))
        };
        find().ok_or_else(|| link.violation("blocks outside the disks that were asked for"))
    }

    pub fn flush(&self, link: &mut Link) -> Result<(), Error> {
        if self.images.is_empty() {
            return Ok(());
        }
        let images = self.images.clone();
        let flush = move || images.iter().try_for_each(Image::flush);
        wait_for_disks(flush, || link.tell(Kind::Working, &[]))?.map_err(unwritten)
    }

    /// Gives the files their names, durably.
    pub fn install(&self) -> Result<(), Error> {
        self.landings.iter().try_for_each(|(_, it)| it.install())?;
        self.landings.iter().try_for_each(|(_, it)| it.sync_name())
    }

    /// The guest has arrived. Dropping them now frees the stale copies, which may take long.
    pub fn keep(&mut self) {
        self.images.clear();
        self.landings.iter_mut().for_each(|(_, it)| it.keep());
    }
}

fn check_present(path: &Path) -> Result<(), Error> {
    match path.try_exists() {
        Ok(false) => Err(Error::config(format_args!(
            "{} is missing, and only disks that the guest alone writes are copied; put it there \
             first, as with `rsync -tS`",
            path.display()
        ))),
        _ => Ok(()),
    }
}

fn unwritten(error: IoError) -> Error {
    let message = format_args!("{error}; mend the storage, and migrate again");
    Error::new(ErrorKind::Host, message)
}
