use proptest::collection::vec;
use proptest::prelude::*;
use stent_testkit::seeded;

use super::*;
use crate::storage::{Sectors, Sense};

fn cdb_16(opcode: u8, flags: u8, block: u64, count: u32) -> Vec<u8> {
    [
        &[opcode, flags][..],
        &block.to_be_bytes(),
        &count.to_be_bytes(),
    ]
    .concat()
}

#[test]
fn verify_names_the_first_byte_that_differs() {
    let site = Site::new();
    let unit = site.disk(DiskOptions::default());
    let mut data = Vec::from_iter((0..300 << 10).map(|at: u32| (at % 251) as u8));
    unit.image().unwrap().write_at(1024, &data).unwrap();
    let verify = cdb_16(0x8f, 0x02, 2, 600);
    assert_eq!(send(&unit, &verify, &data), GOOD);
    data[200_000] ^= 1;
    data[200_001] ^= 1;
    let miscompare = Sense::miscompare_at(200_000);
    assert_eq!(send(&unit, &verify, &data), Err(miscompare.into()));

    // Against one block, which here is zeros.
    assert_eq!(send(&unit, &cdb_16(0x8f, 0x06, 602, 999), &[0; 512]), GOOD);
    let answer = send(&unit, &cdb_16(0x8f, 0x06, 0, 3), &[0; 512]);
    assert_eq!(answer, Err(Sense::miscompare_at(1).into()));
}

proptest! {
    #![proptest_config(seeded(20))]

    #[test]
    fn lba_status_tells_the_written_blocks_from_the_holes(
        written in vec(0..64u64, 0..12),
        sectors in prop_oneof![Just(Sectors::EMULATED_512), Just(Sectors::NATIVE_4K)],
        first in 0..1024u64,
        room in 1..5u32,
    ) {
        const GRAIN: u64 = SIZE / 64;
        let site = Site::new();
        let unit = site.disk(DiskOptions { sectors: Some(sectors), ..DiskOptions::default() });
        for grain in &written {
            unit.image().unwrap().write_at(grain * GRAIN, &[1; GRAIN as usize]).unwrap();
        }
        let (sector, mut next) = (u64::from(sectors.logical), first);
        while next < SIZE / sector {
            let reply = run(&unit, &cdb_16(0x9e, 0x12, next, 8 + 16 * room)).unwrap();
            prop_assert_eq!(usize::from(reply[3]), reply.len() - 4);
            for descriptor in reply[8..].chunks(16) {
                prop_assert_eq!(&descriptor[..8], next.to_be_bytes());
                let count = u32::from_be_bytes(descriptor[8..12].try_into().unwrap());
                for block in next..next + u64::from(count) {
                    let is_written = written.contains(&(block * sector / GRAIN));
                    prop_assert_eq!(descriptor[12] == 0, is_written);
                }
                next += u64::from(count);
            }
        }
        let beyond = run(&unit, &cdb_16(0x9e, 0x12, next, 24));
        prop_assert_eq!((next * sector, beyond), (SIZE, Err(Sense::LBA_OUT_OF_RANGE.into())));
    }
}
