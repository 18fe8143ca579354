use std::ops::Range;

use proptest::prelude::*;

use super::*;
use crate::bus::Dispatcher;
use crate::testing::Rig;

const VARIABLES: usize = 3 * BLOCK_SIZE;
const BASE: u64 = END - 4 * BLOCK_SIZE as u64;
const OLD: u8 = 0x8D;
const CODE: u8 = 0xC0;

#[derive(Debug, PartialEq)]
enum Call {
    Write(Range<usize>),
    Sync,
}

#[derive(Default)]
struct Disk {
    bytes: Vec<u8>,
    calls: Vec<Call>,
    full: bool,
}

impl Medium for Arc<Mutex<Disk>> {
    fn write(&mut self, offset: usize, bytes: &[u8]) -> io::Result<()> {
        let (mut disk, range) = (self.lock(), offset..offset + bytes.len());
        if disk.full {
            return Err(io::ErrorKind::StorageFull.into());
        }
        disk.bytes[range.clone()].copy_from_slice(bytes);
        disk.calls.push(Call::Write(range));
        Ok(())
    }

    fn sync(&mut self) -> io::Result<()> {
        self.lock().calls.push(Call::Sync);
        Ok(())
    }
}

/// Drives the flash as OVMF does.
struct Driver {
    rig: Rig,
    flash: Arc<Flash>,
    disk: Arc<Mutex<Disk>>,
    smm: bool,
}

impl Driver {
    fn new(secure: bool) -> Self {
        Self::mended_by(|_| None, secure)
    }

    fn mended_by(mend: Mend, secure: bool) -> Self {
        let (rig, disk) = (Rig::new(), Arc::<Mutex<Disk>>::default());
        disk.lock().bytes = vec![OLD; VARIABLES];
        let contents = Contents {
            code: &[CODE; BLOCK_SIZE],
            variables: &[OLD; VARIABLES],
            medium: Some(Box::new(disk.clone())),
            secure,
            mend,
        };
        Self {
            flash: Flash::new(&rig.platform, contents).unwrap(),
            rig,
            disk,
            smm: false,
        }
    }

    /// Reads as the guest does, without an exit.
    fn read(&self, range: Range<usize>) -> Vec<u8> {
        let backing = self.rig.backing_at(BASE).unwrap();
        assert!(backing.read_only && !backing.smm_only);
        let (array, mut bytes) = (backing.memory.bytes(), vec![0; range.len()]);
        array.read_slice(&mut bytes, range.start).unwrap();
        bytes
    }

    fn send(&self, offset: usize, bytes: &[u8]) {
        let mut bus = Dispatcher::new(&self.rig.platform.mmio);
        for &byte in bytes {
            bus.write(BASE + offset as u64, self.smm, &[byte]);
        }
    }

    fn program(&self, offset: usize, bytes: &[u8]) {
        for (offset, &byte) in (offset..).zip(bytes) {
            self.send(offset, &[0x10, byte]);
        }
        self.send(offset + bytes.len() - 1, &[0xFF]);
    }

    fn erase(&self, block: usize) {
        self.send(block * BLOCK_SIZE, &[0x20, 0xD0]);
    }

    fn take_calls(&self) -> Vec<Call> {
        std::mem::take(&mut self.disk.lock().calls)
    }
}

#[test]
fn ovmfs_probe_finds_writable_flash_and_leaves_the_file_alone() {
    let driver = Driver::new(false);
    let steps: [(&[u8], u8); 4] = [
        (&[0x50], OLD),
        (&[0x70], 0),
        (&[0x10, OLD, 0x70], 0x80),
        (&[0xFF], OLD),
    ];
    for (commands, answer) in steps {
        driver.send(16, commands);
        assert_eq!(driver.read(16..17), [answer]);
    }
    driver.flash.quiesce();
    assert_eq!(driver.take_calls(), []);
}

#[test]
fn a_run_is_one_write_and_a_lone_byte_is_synced_on_both_sides() {
    let driver = Driver::new(false);
    driver.program(100, b"header");
    assert_eq!(driver.take_calls(), [Call::Write(100..106)]);
    driver.program(102, &[0x3F]);
    let calls = [Call::Sync, Call::Write(102..103), Call::Sync];
    assert_eq!(driver.take_calls(), calls);
    assert_eq!(driver.read(100..106), b"he\x3Fder");
    assert_eq!(driver.disk.lock().bytes[100..106], *b"he\x3Fder");
}

#[test]
fn the_file_never_shows_the_first_block_erased() {
    let driver = Driver::new(false);
    driver.erase(0);
    driver.erase(1);
    assert_eq!(driver.read(8191..8193), [0xFF, OLD]);
    assert_eq!(driver.take_calls(), []);
    driver.program(0, b"header");
    assert_eq!(driver.take_calls(), [Call::Write(0..8192)]);
}

#[test]
fn each_boot_begins_with_mended_variables_and_the_mark_is_stored_last() {
    let mend: Mend = |variables| {
        variables[..4].copy_from_slice(b"good");
        variables[9000] = 0;
        Some([0..4, 9000..9001])
    };
    let driver = Driver::mended_by(mend, false);
    let check = || {
        let calls = [
            Call::Write(0..4),
            Call::Sync,
            Call::Write(9000..9001),
            Call::Sync,
        ];
        assert!(driver.take_calls().ends_with(&calls));
        assert_eq!(driver.read(0..4), b"good");
        assert_eq!(driver.read(0..VARIABLES), driver.disk.lock().bytes);
    };
    check();
    driver.erase(0);
    driver.flash.reset();
    check();
}

#[test]
fn secure_flash_takes_commands_only_from_smm() {
    let mut driver = Driver::new(true);
    driver.program(0, b"no");
    driver.erase(0);
    driver.send(0, &[0x70]);
    assert_eq!(driver.read(0..2), [OLD; 2]);

    // Nor can the data of a command come from outside.
    for (smm, byte) in [(true, 0x10), (false, b'n'), (true, b'y')] {
        driver.smm = smm;
        driver.send(0, &[byte]);
    }
    assert_eq!(driver.read(0..1), b"y");
}

#[test]
fn what_a_full_disk_refused_is_saved_later() {
    let driver = Driver::new(false);
    driver.disk.lock().full = true;
    driver.program(5000, b"kept");
    driver.disk.lock().full = false;
    let disk = driver.disk.clone();
    drop(driver);
    assert_eq!(disk.lock().bytes[5000..5004], *b"kept");
    assert_eq!(disk.lock().calls.last(), Some(&Call::Sync));
}

proptest! {
    #![proptest_config(stent_testkit::seeded(64))]

    #[test]
    fn any_writes_leave_the_code_whole_and_the_file_like_the_flash(
        writes in prop::collection::vec((
            prop_oneof![0..4 * BLOCK_SIZE, VARIABLES - 8..VARIABLES + 8],
            1..=8usize,
            prop::sample::select(vec![0x10, 0x20, 0x50, 0x70, 0xD0, 0xFF, 0x98u8]),
        ), 0..200),
    ) {
        let driver = Driver::new(false);
        for (offset, width, byte) in writes {
            let address = BASE + offset as u64;
            driver.rig.write_mmio(address, width, u64::from_le_bytes([byte; 8]));
            driver.rig.read_mmio(address, width);
        }
        driver.flash.reset();
        prop_assert!(driver.read(0..VARIABLES) == driver.disk.lock().bytes);
        prop_assert!(driver.read(VARIABLES..VARIABLES + BLOCK_SIZE) == [CODE; BLOCK_SIZE]);
        driver.program(7, b"works");
        prop_assert_eq!(driver.read(7..12), b"works");
    }
}

#[test]
fn each_boot_of_a_bios_gets_a_fresh_shadow_of_the_rom_that_the_guest_has() {
    const SIZE: usize = 256 << 10;
    let (rig, shadow) = (Rig::new(), 0xC_0000);
    let bios = Bios::new(&rig.platform, &[OLD; SIZE]).unwrap();
    // A guest that arrives fills RAM and the ROM itself.
    assert_eq!(rig.read_ram(shadow, SIZE), [0; SIZE]);
    bios.memories()[0].memory.bytes().copy_from(&[CODE; SIZE]);
    for _ in 0..2 {
        rig.write_mmio(END - 16, 1, 0);
        rig.write_ram(0xF_0000, b"used");
        bios.shadow().unwrap();
        assert!(rig.read_ram(shadow, SIZE) == [CODE; SIZE]);
        assert_eq!(rig.read_mmio(END - 16, 1), u64::from(CODE));
    }
}
