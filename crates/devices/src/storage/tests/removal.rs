use std::time::Duration;

use super::*;
use crate::storage::Sense;

#[test]
fn a_removed_disk_is_unlocked_once_its_last_command_has_ended() {
    let site = Site::new();
    let unit = site.disk(DiskOptions::default());
    let write = begin_write(&unit);
    let departure = unit.detach().unwrap();
    assert_eq!(run(&unit, WRITE), Err(Sense::LUN_NOT_SUPPORTED.into()));
    assert!(!departure.wait(Duration::ZERO));

    write.image().write_at(0, &[1; 512]).unwrap();
    drop(write);
    assert!(departure.wait(Duration::ZERO));
    drop(departure);
    // The unit is still here, as it may be in an I/O thread's table.
    site.disk(DiskOptions::default());
    assert_eq!(unit.serial(), "a");
}
