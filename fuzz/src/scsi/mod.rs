//! SCSI commands without a transport: on a disk, on a drive, and on a disk that three VMs share.

mod command;

use std::fs::{self, File};
use std::io::{self, Cursor, Read};
use std::ops::Range;
use std::path::Path;

use stent_block::{OpenOptions, Operation};
use stent_devices::registers::value_of;
use stent_devices::state::Saved;
use stent_devices::storage::{
    Action, Cdb, DataOut, DiskOptions, Refusal, Sectors, Sharer, Sharing, Unit,
};
use stent_scsi::Initiator;

use crate::{Input, scratch, tree};
pub(crate) use command::Command;
use command::INITIATORS;

const SHARED_SIZE: u64 = 1 << 20;
const LONGEST_REPLY: usize = 64 << 10;
/// In the reservations file.
const CURRENT_RECORD: usize = 64;
const RECORDS: [usize; 2] = [8 << 10, 40 << 10];

pub fn run(input: &mut Input<'_>) {
    let directory = scratch::directory();
    match input.below(4) {
        0 => disk(input, directory.path()),
        1 => drive(input, directory.path()),
        _ => shared_disk(input, directory.path()),
    }
}

struct Data(Cursor<Vec<u8>>);

impl Read for Data {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }
}

impl DataOut for Data {
    fn rest(&self) -> Box<dyn Read + Send> {
        Box::new(self.0.clone())
    }
}

/// Runs a command, but for any I/O, which must be within the unit's rights. Returns the reply, and
/// whether the command would have changed the disk.
fn send(unit: &Unit, command: Command) -> Result<(Vec<u8>, bool), Refusal> {
    let cdb = Cdb::new(&command.cdb);
    _ = stent_scsi::execute_on_missing_lun(&cdb);
    let (operation, length, task) = match unit.execute(&cdb, &mut Data(Cursor::new(command.data))) {
        Ok((Action::Io { operation, length }, task)) => (operation, length, task.unwrap()),
        Ok((Action::Reply(reply), _)) => {
            assert!(reply.len() <= LONGEST_REPLY);
            return Ok((reply, false));
        }
        Err(refusal) => {
            if let Refusal::Check(sense) = refusal {
                _ = sense.fixed_format();
            }
            return Err(refusal);
        }
    };
    let image = task.image();
    let check = |range: &Range<u64>| assert!(range.start <= range.end && range.end <= image.size());
    match &operation {
        Operation::Read { offset } | Operation::Write { offset, .. } => {
            check(&(*offset..offset + length))
        }
        Operation::WriteZeroes { range, .. } | Operation::Fill { range, .. } => check(range),
        Operation::Discard { ranges } => ranges.iter().for_each(check),
        Operation::Call(call) => call.run(image),
        Operation::Flush => {}
    }
    assert!(!(operation.writes() && image.is_read_only()));
    task.finish(Ok(())).map(|reply| (reply, operation.writes()))
}

/// What the host may do to any unit.
fn disturb(input: &mut Input<'_>, unit: &Unit) {
    match input.byte() {
        ..248 => {}
        248..251 => unit.reset_by_initiator(),
        251..253 => unit.reset(),
        253.. => {
            let damaged = tree::damage_cbor(input, &Saved::of(&unit.save()).unwrap().0, &[]);
            Saved(damaged)
                .read()
                .into_iter()
                .for_each(|it| unit.restore(it));
        }
    }
}

fn disk(input: &mut Input<'_>, directory: &Path) {
    let size = input.pick(&[1 << 20, 64 << 10, 3 << 40]);
    let sectors = input.pick(&[
        Sectors::EMULATED_512,
        Sectors::NATIVE_512,
        Sectors::NATIVE_4K,
    ]);
    let open = OpenOptions {
        read_only: input.one_in(8),
        ..OpenOptions::default()
    };
    let options = DiskOptions {
        sectors: Some(sectors),
        ..DiskOptions::default()
    };
    let image = scratch::raw_image(&directory.join("disk.raw"), size, &open);
    _ = image.write_at(8192, &[1; 4096]);
    let unit = Unit::disk_with(image, "disk", options);
    let block_size = u64::from(sectors.logical);
    while input.has_more() {
        _ = send(
            &unit,
            Command::for_disk(input, size / block_size, block_size as usize),
        );
        disturb(input, &unit);
    }
}

fn drive(input: &mut Input<'_>, directory: &Path) {
    let open = OpenOptions {
        read_only: true,
        ..OpenOptions::default()
    };
    let disc = |input: &mut Input<'_>| {
        let size = input.pick(&[1 << 20, 700 << 20, 5 << 30, 9 << 40, 512, 0]);
        (size != 0).then(|| scratch::raw_image(&directory.join(format!("{size}.iso")), size, &open))
    };
    let unit = Unit::cdrom(disc(input), "drive");
    if input.one_in(2) {
        unit.use_atapi();
    }
    while input.has_more() {
        _ = send(&unit, Command::for_drive(input));
        disturb(input, &unit);
        if input.one_in(32) {
            _ = unit.change_disc(disc(input), input.one_in(2));
        }
    }
}

fn join(directory: &Path, name: &str, boot: &str) -> Option<Unit> {
    let open = OpenOptions {
        shared: true,
        ..OpenOptions::default()
    };
    let image = scratch::raw_image(&directory.join("disk.raw"), SHARED_SIZE, &open);
    let mut access = File::options();
    let access = access.read(true).write(true).create(true);
    let file = access.open(directory.join("ledger")).unwrap();
    let sharer = Sharer {
        name,
        boot,
        is_incoming: false,
        serial: None,
        new_serial: "disk",
    };
    let options = DiskOptions {
        sharing: Some(Sharing::join(&image, file, sharer).ok()?),
        ..DiskOptions::default()
    };
    Some(Unit::disk_with(image, "disk", options))
}

/// The VMs run, all stop, and run again, perhaps after damage to their reservations file.
fn shared_disk(input: &mut Input<'_>, directory: &Path) {
    let mut is_honest = true;
    while input.has_more() {
        let boot = input.pick(&["this boot", "this boot", "another"]);
        let units = INITIATORS.map(|name| join(directory, name, boot));
        let [Some(first), Some(second), Some(third)] = &units else {
            return assert!(!is_honest);
        };
        input.reach_if(!is_honest, "a damaged ledger");
        while input.has_more() && !input.one_in(64) {
            let index = input.index(INITIATORS.len());
            let unit = [first, second, third][index];
            let command = match input.one_in(3) {
                true => Command::for_disk(input, SHARED_SIZE / 512, 512),
                false => Command::reservation(input).damaged(input),
            };
            let outcome = send(unit, command);
            input.reach_if(outcome == Err(Refusal::Conflict), "a conflict");
            if matches!(outcome, Ok((_, true))) && is_honest {
                check_writer(input, unit, INITIATORS[index]);
            }
            disturb(input, unit);
        }
        drop(units);
        if input.one_in(2) {
            damage_ledger(input, &directory.join("ledger"));
            is_honest = false;
        }
    }
}

/// Whoever writes to a reserved disk must be registered.
fn check_writer(input: &mut Input<'_>, unit: &Unit, name: &str) {
    let ask = |action| send(unit, Command::new(&[0x5E, action, 0, 0, 0, 0, 0, 0xFF, 0]));
    if let (Ok((reservation, _)), Ok((status, _))) = (ask(1), ask(3))
        && reservation.len() > 8
    {
        let address = Initiator::named(name).0.to_be_bytes();
        assert!(status.windows(8).any(|bytes| bytes == address));
        input.reach_if(true, "a write under a reservation");
    }
}

fn damage_ledger(input: &mut Input<'_>, path: &Path) {
    let mut file = fs::read(path).unwrap();
    let record = RECORDS[usize::from(file[CURRENT_RECORD] % 2)];
    let length = value_of(&file[record + 8..][..4]) as usize;
    let mut json = tree::damage_json(input, &file[record + 16..][..length]);
    json.truncate(30 << 10);
    let header = [json.len() as u32, crc32fast::hash(&json)].map(u32::to_le_bytes);
    let bytes = [header.as_flattened(), &json].concat();
    file[record + 8..][..bytes.len()].copy_from_slice(&bytes);
    input.damage(16, &mut file[..CURRENT_RECORD + 8]);
    input.damage(16, &mut file[record..][..16]);
    fs::write(path, file).unwrap();
}
