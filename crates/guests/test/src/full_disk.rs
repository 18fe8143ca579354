//! Writes to a disk whose host may have no room for them.

use alloc::vec::Vec;

use runtime::ahci::{self, Command, Hba};
use runtime::memory::Buffer;
use runtime::virtio::scsi::{BLOCK, Controller, Options, Request};
use runtime::{boot, println, time};

const PIECES: u32 = 16;
const WRITE_QUEUED: u8 = 0x61;
const FLUSH_CACHE_EXT: u8 = 0xea;

/// Copies the initrd to the first disk on `bus=`, in pieces that are all in flight at once, then
/// flushes. It prints how the last write to fail did so, if any.
pub fn copy_initrd() {
    let initrd = boot::initrd().expect("an initrd");
    let chunks = initrd.chunks(initrd.len() / PIECES as usize);
    let pieces: Vec<_> = chunks.map(Buffer::holding).collect();
    match boot::command_line().contains("bus=sata") {
        true => through_sata(&pieces),
        false => through_scsi(&pieces),
    }
}

fn through_scsi(pieces: &[Buffer]) {
    let mut controller = Controller::start(Options::default());
    let write = |(index, &piece): (u32, &Buffer)| {
        let request = Request::write(0, index * piece.length / BLOCK, &[piece]);
        controller.submit(0, index as u16, &request);
        request
    };
    let requests: Vec<_> = (0..).zip(pieces).map(write).collect();
    let answered = (0..PIECES).fold(0, |heads, _| heads | 1 << controller.complete(0).head);
    assert_eq!(answered, (1u32 << PIECES) - 1, "one answer for each");
    if let Some(failed) = requests.iter().rfind(|request| !request.succeeded()) {
        println!("sense key {}", failed.sense_key());
    }
    controller.run(0, &Request::flush(0));
}

fn through_sata(pieces: &[Buffer]) {
    let hba = Hba::find();
    hba.reset();
    let port = hba.port(0);
    port.receive();
    port.start();
    for (slot, piece) in (0..).zip(pieces) {
        let sectors = piece.length / BLOCK;
        let command = Command {
            features: sectors as u16,
            lba: (slot * sectors).into(),
            count: (slot << 3) as u16,
            writes: true,
            ..Command::new(WRITE_QUEUED, core::slice::from_ref(piece))
        };
        port.write(ahci::ACTIVE_TAGS, 1 << slot);
        port.issue(slot, &command);
    }
    let has_failed = || port.read(ahci::INTERRUPT_STATUS) & ahci::TASK_FILE_ERROR != 0;
    time::wait_until("the writes", || has_failed() || port.is_idle());
    if has_failed() {
        return println!("error register {}", port.read(ahci::TASK_FILE) >> 8);
    }
    assert_eq!(port.run(&Command::new(FLUSH_CACHE_EXT, &[])), Ok(0));
}
