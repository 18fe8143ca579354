//! The destination's side: the copies, and the messages that fill them.

use std::ops::Range;
use std::path::Path;
use std::time::Instant;

use stent_block::{Image, IoError, SECTOR_SIZE};
use zerocopy::FromBytes;

use super::super::link::Link;
use super::super::slow::wait_for_disks;
use super::super::stock::{CopyPlace, Stock, Wanted};
use super::super::wire::{KEEP_ALIVE, Kind};
use super::LARGEST_WRITE;
use super::ends::Ends;
use super::landing::{Landing, check_sectors};
use crate::error::Explain;
use crate::instance::Instance;
use crate::plan::Layout;
use crate::resources::DriveSpec;
use crate::spec::DiskSpec;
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
    filling: Vec<Filling>,
    buffer: Vec<u8>,
    /// The sum of their sizes.
    size: u64,
}

struct Filling {
    image: Image,
    /// How far it has been written.
    reached: u64,
    /// Only a device has them.
    ends: Option<Ends>,
    /// And the guest has yet to arrive.
    has_written_ends: bool,
}

impl Filling {
    /// Gives what of `range` is to be written now.
    fn divert(&mut self, range: Range<u64>, data: Option<&[u8]>) -> Range<u64> {
        match &mut self.ends {
            Some(ends) => ends.divert(&range, data),
            None => range,
        }
    }
}

impl Drop for Filling {
    fn drop(&mut self) {
        if self.has_written_ends {
            _ = Ends::erase(&self.image);
        }
    }
}

impl Copies {
    /// Makes room for each disk that the source has in `stock` and this host doesn't reach, and has
    /// `config` open it there. `own` are the disks as this host's settings have them.
    pub fn prepare(config: &mut Config, own: &[DiskSpec], stock: &Stock) -> Result<Self, Error> {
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
                check_sectors(disk, own)?;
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
            let ends = landing.is_device().then(|| Ends::of(image.size()));
            if ends.is_some() {
                Ends::erase(&image).map_err(unwritten)?;
            }
            self.filling.push(Filling {
                image,
                reached: 0,
                ends,
                has_written_ends: false,
            });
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
        (self.filling.iter().map(|it| it.reached).sum(), self.size)
    }

    pub fn write(&mut self, link: &mut Link, place: &[u8]) -> Result<(), Error> {
        let (copy, range) = locate(&mut self.filling, link, place, LARGEST_WRITE as u64)?;
        let start = self.buffer.as_ptr().addr().wrapping_neg() % ALIGNMENT;
        let data = &mut self.buffer[start..][..(range.end - range.start) as usize];
        link.receive(data)?;
        let now = copy.divert(range.clone(), Some(data));
        let data = &data[(now.start - range.start) as usize..(now.end - range.start) as usize];
        match data.is_empty() {
            true => Ok(()),
            false => copy.image.write_at(now.start, data).map_err(unwritten),
        }
    }

    pub fn zero(&mut self, link: &mut Link, place: &[u8]) -> Result<(), Error> {
        let (copy, range) = locate(&mut self.filling, link, place, u64::MAX)?;
        let (range, image) = (copy.divert(range, None), &copy.image);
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

    pub fn flush(&self, link: &mut Link) -> Result<(), Error> {
        if self.filling.is_empty() {
            return Ok(());
        }
        let images = Vec::from_iter(self.filling.iter().map(|it| it.image.clone()));
        let flush = move || images.iter().try_for_each(Image::flush);
        wait_for_disks(flush, || link.tell(Kind::Working, &[]))?.map_err(unwritten)
    }

    /// Gives the files their names and the devices their ends, durably.
    pub fn install(&mut self) -> Result<(), Error> {
        for copy in &mut self.filling {
            if let Some(ends) = copy.ends.take() {
                copy.has_written_ends = true;
                ends.write(&copy.image).map_err(unwritten)?;
            }
        }
        self.landings.iter().try_for_each(|(_, it)| it.install())?;
        self.landings.iter().try_for_each(|(_, it)| it.sync_name())
    }

    /// The guest has arrived. Dropping them now frees the stale copies, which may take long.
    pub fn keep(&mut self) {
        for copy in &mut self.filling {
            copy.has_written_ends = false;
        }
        self.filling.clear();
        self.landings.iter_mut().for_each(|(_, it)| it.keep());
    }
}

fn locate<'a>(
    copies: &'a mut [Filling],
    link: &Link,
    place: &[u8],
    longest: u64,
) -> Result<(&'a mut Filling, Range<u64>), Error> {
    let found = CopyPlace::read_from_bytes(place).ok().and_then(|place| {
        let [disk, offset, length] = [place.disk, place.offset, place.length].map(u64::from);
        let copy = copies.get_mut(disk as usize)?;
        let end = offset
            .checked_add(length)
            .filter(|&it| it <= copy.image.size())?;
        let is_fit =
            (1..=longest).contains(&length) && (offset | length).is_multiple_of(SECTOR_SIZE);
        copy.reached = end.max(copy.reached);
        is_fit.then_some((copy, offset..end))
    });
    found.ok_or_else(|| link.violation("blocks outside the disks that were asked for"))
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
