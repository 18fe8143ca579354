use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;

use proptest::collection::vec;
use proptest::prelude::*;
use stent_host::Swtpm;
use tempfile::TempDir;

use super::{BASE, Backend, Tpm};
use crate::Device;
use crate::testing::{Rig, wait_until};

const CANCEL: u64 = BASE + 0x48;
const START: u64 = BASE + 0x4C;
const BUFFER: u64 = BASE + 0x80;

const STARTUP: &str = "8001 00000144 0000";
const READ_PCR_16: &str = "8001 0000017e 00000001 000b 03 000001";
/// A session with an empty password.
const PASSWORD: &str = "00000009 40000009 0000 00 0000";
const INITIALIZE: u32 = 0x100;
const FAILURE: u32 = 0x101;

/// The bytes of a command or a response, from hexadecimal that leaves out the size.
fn framed(text: &str) -> Vec<u8> {
    let text = text.replace(' ', "");
    let byte = |at| u8::from_str_radix(&text[at..at + 2], 16).unwrap();
    let bytes: Vec<_> = (0..text.len()).step_by(2).map(byte).collect();
    let size = bytes.len() as u32 + 4;
    [&bytes[..2], &size.to_be_bytes(), &bytes[2..]].concat()
}

struct Machine {
    rig: Rig,
    tpm: Arc<Tpm>,
}

impl Machine {
    fn new(control: UnixStream, data: UnixStream) -> Self {
        let rig = Rig::new();
        let tpm = Tpm::new(&rig.platform, Backend::new(control, data)).unwrap();
        Self { rig, tpm }
    }

    fn on_swtpm(state: &Path) -> Option<(Swtpm, Self)> {
        stent_testkit::require_program("swtpm", "swtpm")?;
        let (swtpm, sockets) = Swtpm::start(state).unwrap();
        Some((swtpm, Self::new(sockets.control, sockets.data)))
    }

    fn on_puppet() -> (Puppet, Self) {
        let (control, our_control) = UnixStream::pair().unwrap();
        let (data, our_data) = UnixStream::pair().unwrap();
        (Puppet { control, data }, Self::new(our_control, our_data))
    }

    /// Goes a byte at a time, as Windows does.
    fn write(&self, address: u64, bytes: &[u8]) {
        for (address, &byte) in (address..).zip(bytes) {
            self.rig.write_mmio(address, 1, byte.into());
        }
    }

    fn read(&self, address: u64, length: usize) -> Vec<u8> {
        let byte = |address| self.rig.read_mmio(address, 1) as u8;
        (address..).take(length).map(byte).collect()
    }

    fn start(&self, command: &[u8]) {
        self.write(BUFFER, command);
        self.write(START, &[1, 0, 0, 0]);
    }

    /// The response's parameters, or its code.
    fn response(&self) -> Result<Vec<u8>, u32> {
        wait_until(|| self.read(START, 4) == [0; 4]);
        let word = |offset| (self.rig.read_mmio(BUFFER + offset, 4) as u32).swap_bytes();
        match word(6) {
            0 => Ok(self.read(BUFFER + 10, word(2) as usize - 10)),
            code => Err(code),
        }
    }

    fn run(&self, command: &str) -> Result<Vec<u8>, u32> {
        self.start(&framed(command));
        self.response()
    }
}

/// The far ends of the sockets, for a test that plays a slow or a broken swtpm.
struct Puppet {
    control: UnixStream,
    data: UnixStream,
}

impl Puppet {
    fn power_cycle(&mut self) {
        for (request, answer) in [(4, 4), (8, 16), (8, 4)] {
            self.control.read_exact(&mut vec![0; request]).unwrap();
            self.control.write_all(&vec![0; answer]).unwrap();
        }
    }

    fn expect(&mut self, command: &str) {
        let mut received = framed(command);
        self.data.read_exact(&mut received).unwrap();
        assert_eq!(received, framed(command));
    }
}

#[test]
fn the_registers_read_alike_at_every_width() {
    let (_puppet, machine) = Machine::on_puppet();
    let read = |offset, width| machine.rig.read_mmio(BASE + offset, width);
    assert_eq!(read(0x30, 8), 0x1014_0002_5811);
    assert_eq!(
        [0x58, 0x5C, 0x60, 0x64].map(|at| read(at, 4)),
        [0xF80, BUFFER, 0, 0xF80]
    );
    assert_eq!(read(0x68, 8), BUFFER);
    let state = || [0x00, 0x0C, 0x40, 0x44].map(|at| read(at, 4));
    assert_eq!(state(), [0x81, 0, 0, 2]);
    for (request, expected) in [(1, [0x83, 1, 0, 0]), (2, [0x81, 0, 0, 2])] {
        machine.write(BASE + 0x08, &[request, 0, 0, 0]);
        machine.write(BASE + 0x40, &[request, 0, 0, 0]);
        assert_eq!(state(), expected);
    }
    machine.rig.write_mmio(BUFFER - 2, 8, u64::MAX);
    assert_eq!(read(0x7E, 8), u64::MAX << 16);
    for offset in 0..0x90 {
        assert_eq!(
            machine.read(BASE + offset, 8),
            read(offset, 8).to_le_bytes()
        );
    }
}

#[test]
fn a_reset_clears_the_pcrs_and_asks_for_another_startup() {
    let state = TempDir::new().unwrap();
    let Some((_swtpm, machine)) = Machine::on_swtpm(state.path()) else {
        return;
    };
    for _ in 0..2 {
        assert_eq!(machine.run(READ_PCR_16), Err(INITIALIZE));
        machine.run(STARTUP).unwrap();
        assert!(machine.run(READ_PCR_16).unwrap().ends_with(&[0; 32]));
        let extend = format!("8002 00000182 00000010 {PASSWORD} 00000001 000b {:064}", 0);
        machine.run(&extend).unwrap();
        // The SHA-256 of 64 zeros ends so.
        assert!(
            machine
                .run(READ_PCR_16)
                .unwrap()
                .ends_with(&[0x27, 0x59, 0xfb, 0x4b])
        );
        machine.tpm.reset();
    }
}

#[test]
fn an_nv_value_and_the_endorsement_key_survive_a_restart() {
    let state = TempDir::new().unwrap();
    let (owner, index) = ("40000001", "01500000");
    let boot = || {
        let (swtpm, machine) = Machine::on_swtpm(state.path())?;
        machine.run(STARTUP).unwrap();
        let template = "001a 0001 000b 00030072 0000 0006 0080 0043 0010 0800 00000000 0000";
        let create =
            format!("8002 00000131 4000000b {PASSWORD} 0004 00000000 {template} 0000 00000000");
        let public_key = machine.run(&create).unwrap()[8..292].to_vec();
        Some((swtpm, machine, public_key))
    };
    let Some((swtpm, machine, key)) = boot() else {
        return;
    };
    let define =
        format!("8002 0000012a {owner} {PASSWORD} 0000 000e {index} 000b 00020002 0000 0004");
    machine.run(&define).unwrap();
    let write = format!("8002 00000137 {owner} {index} {PASSWORD} 0004 c0ffee42 0000");
    machine.run(&write).unwrap();
    drop((machine, swtpm));

    let (_swtpm, machine, same_key) = boot().unwrap();
    assert_eq!(key, same_key);
    let read = format!("8002 0000014e {owner} {index} {PASSWORD} 0004 0000");
    assert_eq!(machine.run(&read).unwrap()[6..10], [0xc0, 0xff, 0xee, 0x42]);
}

#[test]
fn a_new_tpm_fits_the_buffer_and_has_a_pcs_settings() {
    let state = TempDir::new().unwrap();
    let Some((_swtpm, machine)) = Machine::on_swtpm(state.path()) else {
        return;
    };
    machine.run(STARTUP).unwrap();
    let property = |tag: u32| {
        let answer = machine.run(&format!("8001 0000017a 00000006 {tag:08x} 00000001"));
        u32::from_be_bytes(*answer.unwrap().last_chunk().unwrap())
    };
    let [command_size, response_size, failures, tries] = [0x11E, 0x11F, 0x20E, 0x20F].map(property);
    assert_eq!(
        [command_size, response_size, failures, tries],
        [0xF80, 0xF80, 0, 32]
    );
    let banks = machine
        .run("8001 0000017a 00000005 00000000 00000001")
        .unwrap();
    let active: Vec<_> = banks[9..]
        .chunks(6)
        .filter(|bank| bank[3..] != [0; 3])
        .collect();
    assert_eq!(active, [[0, 0x0b, 3, 0xff, 0xff, 0xff]]);
}

#[test]
fn a_malformed_header_never_reaches_the_backend() {
    let (_puppet, machine) = Machine::on_puppet();
    for (header, code) in [
        ([0, 0, 0, 8, 4, 0], 0x1E),
        ([0x80, 1, 0, 0, 0, 9], 0x142),
        ([0x80, 1, 0, 0, 0x0F, 0x81], 0x142),
    ] {
        machine.start(&header);
        assert_eq!(machine.response(), Err(code));
    }
}

#[test]
fn cancel_ends_only_a_command_that_has_not_begun() {
    let (mut puppet, machine) = Machine::on_puppet();
    machine.start(&framed(READ_PCR_16));
    machine.write(CANCEL, &[1, 0, 0, 0]);
    assert_eq!(machine.response(), Err(0x909));
    machine.write(CANCEL, &[0; 4]);

    puppet.power_cycle();
    machine.start(&framed(STARTUP));
    puppet.expect(STARTUP);
    machine.write(CANCEL, &[1, 0, 0, 0]);
    puppet.data.write_all(&framed("8001 00000000")).unwrap();
    assert_eq!(machine.response(), Ok(vec![]));
}

#[test]
fn a_hung_tpm_holds_up_no_reset_or_drop_and_its_late_answer_is_lost() {
    let (mut puppet, machine) = Machine::on_puppet();
    puppet.power_cycle();
    machine.start(&framed(READ_PCR_16));
    puppet.expect(READ_PCR_16);
    machine.tpm.quiesce();
    machine.tpm.reset();
    machine.start(&framed(STARTUP));
    puppet.data.write_all(&framed("8001 00000000")).unwrap();
    puppet.power_cycle();
    puppet.expect(STARTUP);
    assert_eq!(machine.read(START, 1), [1]);
    drop(machine);
    assert_eq!(puppet.data.read(&mut [0]).unwrap(), 0);
}

#[test]
fn a_dead_or_garbled_tpm_fails_every_command() {
    for last_words in [&[][..], &[0xFF; 10]] {
        let (mut puppet, machine) = Machine::on_puppet();
        puppet.power_cycle();
        machine.start(&framed(STARTUP));
        puppet.expect(STARTUP);
        puppet.data.write_all(last_words).unwrap();
        drop(puppet);
        assert_eq!(machine.response(), Err(FAILURE));
        machine.tpm.reset();
        assert_eq!(machine.run(STARTUP), Err(FAILURE));
    }
}

proptest! {
    #![proptest_config(stent_testkit::seeded(12))]

    #[test]
    fn a_reset_mends_whatever_a_guest_did(
        steps in vec((0..0xA0u64, 1..=8usize, any::<u64>(), 0x11F..0x198u32, vec(any::<u8>(), 0..40)), 1..100),
    ) {
        let state = TempDir::new().unwrap();
        let Some((_swtpm, machine)) = Machine::on_swtpm(state.path()) else {
            return Ok(());
        };
        machine.run(STARTUP).unwrap();
        for (offset, width, value, code, body) in steps {
            let body: String = body.iter().map(|byte| format!("{byte:02x}")).collect();
            machine.start(&framed(&format!("8001 {code:08x} {body}")));
            machine.rig.read_mmio(BASE + offset, width);
            machine.rig.write_mmio(BASE + offset, width, value);
        }
        machine.tpm.reset();
        prop_assert_eq!(machine.run(STARTUP), Ok(vec![]));
    }
}

#[test]
fn the_guest_keeps_its_tpm_after_a_failed_save() {
    let (mut puppet, machine) = Machine::on_puppet();
    puppet.power_cycle();
    // A refusal comes with the rest of its header.
    puppet.control.write_all(&[9; 16]).unwrap();
    assert!(machine.tpm.save().is_err());
    puppet.control.read_exact(&mut [0; 16]).unwrap();

    machine.tpm.reset();
    puppet.power_cycle();
    machine.start(&framed(STARTUP));
    puppet.expect(STARTUP);
    puppet.data.write_all(&framed("8001 00000000")).unwrap();
    assert_eq!(machine.response(), Ok(Vec::new()));
}
