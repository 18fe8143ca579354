use std::time::{Duration, Instant};

use proptest::prelude::*;

use super::channel::MAX_LINE;
use super::server::{DEVICE_ADD, DEVICE_READY, NAME, PORT_OPEN, PORT_READY, message};
use super::*;
use crate::Device;
use crate::pci::Address;
use crate::testing::{Buffer, Rig, VirtioDriver, wait_until};
use crate::virtio::VirtioPci;

const ADDRESS: Address = Address::new(5, 0);

struct Guest<'a> {
    rig: &'a Rig,
    driver: VirtioDriver<'a>,
    device: Arc<VirtioPci>,
    channel: Arc<Channel>,
}

impl<'a> Guest<'a> {
    fn new(rig: &'a Rig) -> Self {
        let channel = Channel::new().unwrap();
        Self {
            device: VirtioPci::new(&rig.platform, ADDRESS, Serial(channel.clone())).unwrap(),
            driver: VirtioDriver::start(rig, ADDRESS, MULTIPORT, QUEUE_SIZE),
            rig,
            channel,
        }
    }

    fn write(&mut self, queue: u16, bytes: &[u8]) {
        self.driver.submit(queue, &[Buffer::with(self.rig, bytes)]);
        self.driver.wait(queue);
    }

    fn read(&mut self, queue: u16, room: usize) -> Vec<u8> {
        let buffer = Buffer::room(self.rig, room);
        self.driver.submit(queue, &[buffer]);
        let (_, length) = self.driver.wait(queue);
        buffer.contents(self.rig)[..length as usize].into()
    }

    fn open_port(&mut self) {
        self.write(3, &message(DEVICE_READY, 1));
        assert_eq!(self.read(2, 64), message(DEVICE_ADD, 1));
        self.write(3, &message(PORT_READY, 1));
        assert_eq!(self.read(2, 64), [&message(NAME, 1), PORT_NAME].concat());
        assert_eq!(self.read(2, 64), message(PORT_OPEN, 1));
        self.write(3, &message(PORT_OPEN, 1));
        wait_until(|| self.channel.is_open());
    }
}

fn soon() -> Instant {
    Instant::now() + Duration::from_secs(60)
}

#[test]
fn lines_pass_in_any_pieces_and_only_to_the_program_that_they_were_for() {
    let rig = Rig::new();
    let mut guest = Guest::new(&rig);
    let channel = guest.channel.clone();
    assert_eq!(rig.read_mmio(guest.driver.device_config() + 4, 4), 2);
    assert_eq!(channel.connect().err(), Some(ChannelError::Closed));
    guest.open_port();
    guest.write(5, b"unheard\n");

    let connection = channel.connect().unwrap();
    connection.send(b"hello").unwrap();
    assert_eq!([guest.read(4, 3), guest.read(4, 9)], [&b"hel"[..], b"lo"]);
    guest.write(5, b"one\ntw");
    guest.write(5, b"o\n");
    assert_eq!(connection.read_line(soon()).unwrap(), b"one\n");
    assert_eq!(connection.read_line(soon()).unwrap(), b"two\n");

    connection.send(b"stale").unwrap();
    guest.write(3, &message(PORT_OPEN, 0));
    guest.write(3, &message(PORT_OPEN, 1));
    assert_eq!(connection.read_line(soon()), Err(ChannelError::Closed));
    drop(connection);
    channel.connect().unwrap().send(b"fresh").unwrap();
    assert_eq!(guest.read(4, 64), b"fresh");
}

#[test]
fn neither_direction_grows_without_bound() {
    let rig = Rig::new();
    let mut guest = Guest::new(&rig);
    guest.open_port();
    let channel = guest.channel.clone();
    let connection = channel.connect().unwrap();
    let longest = [vec![b'x'; MAX_LINE - 1], vec![b'\n']].concat();
    guest.write(5, &longest);
    assert!(connection.read_line(soon()) == Ok(longest));
    guest.write(5, &[vec![b'x'; MAX_LINE], vec![b'\n']].concat());
    assert_eq!(connection.read_line(soon()), Err(ChannelError::TooLong));
    let refusal = (0..100).find_map(|_| connection.send(&[0; 1024]).err());
    assert_eq!(refusal, Some(ChannelError::Full));
}

#[test]
fn what_the_guest_has_yet_to_read_is_saved() {
    let rig = Rig::new();
    let mut guest = Guest::new(&rig);
    guest.open_port();
    guest.channel.connect().unwrap().send(b"thaw").unwrap();
    guest.device.quiesce();
    let saved = guest.device.save().unwrap();
    guest.channel.reset();
    guest.device.restore(&saved).unwrap();
    guest.device.resume();
    assert!(guest.channel.is_open());
    assert_eq!(guest.read(4, 64), b"thaw");
}

#[test]
fn version_1_of_its_state_restores() {
    // CBOR: a map of five, in which 0xF4 is false and 0xF5 true.
    let bytes = b"\xA5\x69owes_port\xF4\x69owes_name\xF4\x6Cowes_opening\xF5\x67is_open\xF5\x66unread\x82\x01\x02";
    let rig = Rig::new();
    let mut guest = Guest::new(&rig);
    guest.channel.restore(&Saved(bytes.into())).unwrap();
    assert!(guest.channel.is_open());
    assert_eq!(guest.read(2, 64), message(PORT_OPEN, 1));
    assert_eq!(guest.read(4, 64), [1, 2]);
}

proptest! {
    #![proptest_config(stent_testkit::seeded(16))]

    #[test]
    fn any_control_messages_leave_a_device_that_a_reset_mends(
        messages in prop::collection::vec(prop::collection::vec(0..8u8, 1..12), 0..24),
    ) {
        let rig = Rig::new();
        let mut guest = Guest::new(&rig);
        messages.iter().for_each(|bytes| guest.write(3, bytes));
        guest.driver.restart(MULTIPORT, QUEUE_SIZE);
        prop_assert!(!guest.channel.is_open());
        guest.open_port();
    }
}
