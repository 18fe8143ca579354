//! The entropy device (Virtio 1.2, section 5.4).
//!
//! The driver offers empty buffers on its one queue, and the device puts random bytes in them. It may
//! put in fewer than there is room for.

use std::io;

use rustix::io::retry_on_intr;
use rustix::rand::{GetRandomFlags, getrandom};
use virtio_bindings::virtio_ids::VIRTIO_ID_RNG;

use super::sleeper::Sleeper;
use super::{
    Chain, Description, QueueError, QueueServer, Session, UNCLASSIFIED, VirtioDevice, Workers,
};

const QUEUE_SIZE: u16 = 8;
const MOST_PER_REQUEST: usize = 4096;

pub struct Rng;

impl VirtioDevice for Rng {
    fn describe(&self) -> Description {
        Description {
            name: "virtio-rng",
            id: VIRTIO_ID_RNG,
            class: UNCLASSIFIED,
            features: 0,
            queue_sizes: vec![QUEUE_SIZE],
            msix_vectors: 2,
        }
    }

    fn start(&mut self, workers: &mut Workers) -> io::Result<()> {
        workers.spawn("rng", vec![0], |doorbells| {
            Sleeper::new(&doorbells, None).map(RngServer)
        })
    }
}

struct RngServer(Sleeper);

impl QueueServer for RngServer {
    fn serve(&mut self, session: Session<'_>) -> Result<(), QueueError> {
        let (mut chain, mut bytes) = (Chain::default(), [0; MOST_PER_REQUEST]);
        while !session.should_stop() {
            if let Some(queue) = &mut session.queues[0] {
                if queue.pop(&mut chain)? {
                    let bytes = &mut bytes[..chain.writable.len().min(MOST_PER_REQUEST)];
                    let count = retry_on_intr(|| getrandom(&mut *bytes, GetRandomFlags::empty()))
                        .map_err(io::Error::from)?;
                    let written = chain.writable.write(session.memory, 0, &bytes[..count]);
                    queue.complete(chain.head, written as u32)?;
                    queue.publish()?;
                    continue;
                }
                if queue.expect_kick()? {
                    continue;
                }
            }
            self.0.sleep()?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::pci::Address;
    use crate::testing::{Buffer, Rig, VirtioDriver};
    use crate::virtio::VirtioPci;

    const ADDRESS: Address = Address::new(2, 0);

    #[test]
    fn requests_get_fresh_bytes_up_to_a_bound() {
        let rig = Rig::new();
        VirtioPci::new(&rig.platform, ADDRESS, Rng).unwrap();
        let mut driver = VirtioDriver::start(&rig, ADDRESS, 0, 8);
        let mut seen = HashSet::from([vec![0; 16]]);
        for _ in 0..20 {
            let pieces = [Buffer::room(&rig, 16), Buffer::room(&rig, 16)];
            let head = driver.submit(0, &pieces);
            assert_eq!(driver.wait(0), (head, 32));
            assert!(pieces.iter().all(|piece| seen.insert(piece.contents(&rig))));
        }
        let huge = Buffer::room(&rig, 1 << 20);
        let head = driver.submit(0, &[huge]);
        assert_eq!(driver.wait(0), (head, MOST_PER_REQUEST as u32));
        assert!(
            huge.contents(&rig)[MOST_PER_REQUEST..]
                .iter()
                .all(|&byte| byte == 0)
        );
    }

    #[test]
    fn a_request_without_room_gets_nothing_and_a_bad_one_needs_a_reset() {
        let rig = Rig::new();
        VirtioPci::new(&rig.platform, ADDRESS, Rng).unwrap();
        let mut driver = VirtioDriver::start(&rig, ADDRESS, 0, 8);
        let head = driver.submit(0, &[Buffer::with(&rig, &[1])]);
        assert_eq!(driver.wait(0), (head, 0));
        let room = Buffer::room(&rig, 8);
        driver.submit(
            0,
            &[Buffer {
                address: u64::MAX,
                ..room
            }],
        );
        crate::testing::wait_until(|| driver.needs_reset());
        driver.restart(0, 8);
        let head = driver.submit(0, &[room]);
        assert_eq!(driver.wait(0), (head, 8));
    }
}
