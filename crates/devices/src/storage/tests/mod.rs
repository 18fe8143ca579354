//! Units on real files, with each operation run by hand so that it can be held in flight.

mod inspection;
mod removal;
mod sharing;

use std::fs::File;
use std::io::{Cursor, Read};
use std::path::PathBuf;

use stent_block::{Image, OpenOptions, Operation};
use tempfile::TempDir;

use super::task::Reply;
use super::{Action, Cdb, DataOut, DiskOptions, Task, Unit};

const SIZE: u64 = 4 << 20;
const GOOD: Reply = Ok(Vec::new());
const TEST_UNIT_READY: &[u8] = &[0];
const READ: &[u8] = &[0x28, 0, 0, 0, 0, 0, 0, 0, 1];
const WRITE: &[u8] = &[0x2a, 0, 0, 0, 0, 0, 0, 0, 1];

impl DataOut for &[u8] {
    fn rest(&self) -> Box<dyn Read + Send> {
        Box::new(Cursor::new(self.to_vec()))
    }
}

/// A directory with an empty image.
struct Site(TempDir);

impl Site {
    fn new() -> Self {
        let this = Self(TempDir::new().unwrap());
        File::create(this.path()).unwrap().set_len(SIZE).unwrap();
        this
    }

    fn path(&self) -> PathBuf {
        self.0.path().join("disk.raw")
    }

    fn disk(&self, options: DiskOptions) -> Unit {
        let image = Image::open(self.path(), &OpenOptions::default()).unwrap();
        Unit::disk_with(image, "a", options)
    }
}

/// Runs a command to its end, but for the data of a read or a write.
fn send(unit: &Unit, cdb: &[u8], mut data: &[u8]) -> Reply {
    match unit.execute(&Cdb::new(cdb), &mut data)? {
        (Action::Reply(data), _) => Ok(data),
        (Action::Io { operation, .. }, task) => {
            let task = task.unwrap();
            if let Operation::Call(call) = operation {
                call.run(task.image());
            }
            task.finish(Ok(()))
        }
    }
}

fn run(unit: &Unit, cdb: &[u8]) -> Reply {
    send(unit, cdb, &[])
}

/// A write that is in flight until it is dropped.
fn begin_write(unit: &Unit) -> Task {
    let (_, task) = unit.execute(&Cdb::new(WRITE), &mut &[][..]).unwrap();
    task.unwrap()
}
