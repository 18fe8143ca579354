//! The rules of SPC-4's section 5.13, between three initiators.

use proptest::collection::vec;
use proptest::prelude::*;
use stent_scsi::{
    Action, Cdb, DiskShape, Initiator, LogicalUnit, Refusal, Reservations, Sense, Work,
};
use stent_testkit::seeded;

use crate::{SHAPE, TEST_UNIT_READY};

const REGISTER: u8 = 0;
const RESERVE: u8 = 1;
const RELEASE: u8 = 2;
const CLEAR: u8 = 3;
const PREEMPT: u8 = 4;
const PREEMPT_AND_ABORT: u8 = 5;
const REGISTER_AND_IGNORE: u8 = 6;
const TYPES: [u8; 6] = [1, 3, 5, 6, 7, 8];

const READ: &[u8] = &[0x28];
const WRITE: &[u8] = &[0x2a];
const RESERVE_6: &[u8] = &[0x16];
const RELEASE_10: &[u8] = &[0x57];

type Answer = Result<Vec<u8>, Refusal>;
const GOOD: Answer = Ok(Vec::new());
const CONFLICT: Answer = Err(Refusal::Conflict);

/// Node N is initiator N, and goes by the key N + 1.
struct Cluster {
    reservations: Reservations,
    units: [LogicalUnit; 3],
    aborted: Vec<Initiator>,
}

impl Cluster {
    fn new() -> Self {
        let shape = DiskShape {
            is_shared: true,
            ..SHAPE
        };
        Self {
            reservations: Reservations::default(),
            units: [(); 3].map(|()| LogicalUnit::disk("a", shape)),
            aborted: Vec::new(),
        }
    }

    /// Nodes 0 and 1 are registered, and node 0 has made the reservation.
    fn reserved(kind: u8) -> Self {
        let mut this = Self::new();
        assert_eq!(this.out(0, REGISTER, 0, 0, 1), GOOD);
        assert_eq!(this.out(1, REGISTER, 0, 0, 2), GOOD);
        assert_eq!(this.out(0, RESERVE, kind, 1, 0), GOOD);
        this
    }

    fn send(&mut self, node: usize, cdb: &[u8], mut data: &[u8]) -> Answer {
        let (unit, cdb, initiator) = (&mut self.units[node], Cdb::new(cdb), Initiator(node as u64));
        if !unit.admits(&cdb, initiator, &self.reservations) {
            return CONFLICT;
        }
        match unit.execute(&cdb, &mut data)? {
            Action::Work(Work::Query(query)) => return Ok(self.reservations.answer(query)),
            Action::Work(Work::Change(change)) => {
                (self.reservations, self.aborted) = self.reservations.changed(initiator, change)?;
            }
            _ => {}
        }
        GOOD
    }

    fn run(&mut self, node: usize, cdb: &[u8]) -> Answer {
        self.send(node, cdb, &[])
    }

    fn out(&mut self, node: usize, action: u8, kind: u8, key: u8, other_key: u8) -> Answer {
        let mut list = [0; 24];
        (list[7], list[15]) = (key, other_key);
        self.send(node, &[0x5f, action, kind, 0, 0, 0, 0, 0, 24], &list)
    }

    fn attention(&mut self, node: usize) -> Option<Sense> {
        match self.run(node, TEST_UNIT_READY) {
            Err(Refusal::Check(sense)) => Some(sense),
            _ => None,
        }
    }

    fn attentions(&mut self) -> [Option<Sense>; 3] {
        [0, 1, 2].map(|node| self.attention(node))
    }

    fn ask(&mut self, action: u8) -> Vec<u8> {
        self.run(2, &[0x5e, action, 0, 0, 0, 0, 0, 1, 0]).unwrap()
    }

    fn keys(&mut self) -> Vec<u8> {
        self.ask(0)[8..].chunks(8).map(|key| key[7]).collect()
    }

    /// The holder's key, and the type.
    fn reservation(&mut self) -> Option<(u8, u8)> {
        let reply = self.ask(1);
        (reply.len() > 8).then(|| (reply[15], reply[21]))
    }
}

#[test]
fn each_type_admits_whom_the_standard_says() {
    // What the holder, a registrant and a stranger may do.
    let rights = [
        "rw r r", "rw - -", "rw rw r", "rw rw -", "rw rw r", "rw rw -",
    ];
    for (kind, expected) in TYPES.into_iter().zip(rights) {
        let mut cluster = Cluster::reserved(kind);
        let found =
            [0, 1, 2].map(
                |node| match [READ, WRITE].map(|it| cluster.run(node, it) == GOOD) {
                    [true, true] => "rw",
                    [true, false] => "r",
                    [false, true] => "w",
                    [false, false] => "-",
                },
            );
        assert_eq!(found.join(" "), expected, "type {kind}");
        for changing in [0x0a, 0x2e, 0x35, 0x41, 0x42, 0x8a, 0x93, 0x15] {
            assert_eq!(cluster.run(2, &[changing]), CONFLICT);
        }
        for harmless in [
            &[0x00][..],
            &[0x12],
            &[0x25],
            &[0x9e, 0x10],
            &[0xa0],
            &[0x03],
        ] {
            assert_eq!(cluster.run(2, harmless), GOOD);
        }
    }
}

#[test]
fn only_the_right_key_registers_and_reserves() {
    let mut cluster = Cluster::reserved(1);
    assert_eq!(cluster.out(0, REGISTER, 0, 9, 7), CONFLICT);
    assert_eq!(cluster.out(2, REGISTER, 0, 9, 7), CONFLICT);
    assert_eq!(cluster.out(2, RESERVE, 1, 0, 0), CONFLICT);
    assert_eq!(cluster.out(1, RESERVE, 1, 2, 0), CONFLICT);
    assert_eq!(cluster.out(0, RESERVE, 3, 1, 0), CONFLICT);
    assert_eq!(cluster.out(0, RESERVE, 1, 1, 0), GOOD);
    assert_eq!(
        cluster.out(0, RELEASE, 3, 1, 0),
        Err(Sense::INVALID_RELEASE.into())
    );
    assert_eq!(cluster.out(1, RELEASE, 1, 2, 0), GOOD);
    assert_eq!(cluster.out(0, REGISTER_AND_IGNORE, 0, 9, 7), GOOD);
    assert_eq!(
        (cluster.keys(), cluster.reservation()),
        (vec![7, 2], Some((7, 1)))
    );
    assert_eq!(cluster.ask(0)[..4], [0, 0, 0, 3]);
}

#[test]
fn a_reservation_ends_with_its_last_holder_and_those_it_admitted_are_told() {
    for kind in TYPES {
        let released = (kind >= 5).then_some(Sense::RESERVATIONS_RELEASED);
        let mut cluster = Cluster::reserved(kind);
        assert_eq!(cluster.out(0, RELEASE, kind, 1, 0), GOOD);
        assert_eq!(
            (cluster.attentions(), cluster.reservation()),
            ([None, released, None], None)
        );

        let mut cluster = Cluster::reserved(kind);
        assert_eq!(cluster.out(0, REGISTER, 0, 1, 0), GOOD);
        assert_eq!(cluster.attention(1), released.filter(|_| kind < 7));
        assert_eq!(cluster.reservation(), (kind >= 7).then_some((0, kind)));
        assert_eq!(cluster.out(1, REGISTER, 0, 2, 0), GOOD);
        assert_eq!(cluster.reservation(), None);

        let mut cluster = Cluster::reserved(kind);
        assert_eq!(cluster.out(1, CLEAR, 0, 2, 0), GOOD);
        assert_eq!(
            cluster.attentions(),
            [Some(Sense::RESERVATIONS_PREEMPTED), None, None]
        );
        assert_eq!((cluster.keys(), cluster.reservation()), (vec![], None));
    }
}

#[test]
fn preempting_takes_the_key_and_from_a_holder_the_reservation() {
    let preempted = Some(Sense::REGISTRATIONS_PREEMPTED);
    let mut cluster = Cluster::reserved(5);
    assert_eq!(cluster.out(2, REGISTER, 0, 0, 3), GOOD);
    assert_eq!(cluster.out(1, PREEMPT, 5, 2, 9), CONFLICT);
    let zero = cluster.out(1, PREEMPT, 5, 2, 0);
    assert_eq!(zero, Err(Sense::INVALID_FIELD_IN_PARAMETERS.into()));
    assert_eq!(cluster.out(1, PREEMPT_AND_ABORT, 6, 2, 1), GOOD);
    assert_eq!(cluster.aborted, [Initiator(0)]);
    assert_eq!(
        cluster.attentions(),
        [preempted, None, Some(Sense::RESERVATIONS_RELEASED)]
    );
    assert_eq!(cluster.out(1, PREEMPT, 1, 2, 3), GOOD);
    assert_eq!(
        (cluster.attention(2), &cluster.aborted[..]),
        (preempted, &[][..])
    );
    assert_eq!(
        (cluster.keys(), cluster.reservation()),
        (vec![2], Some((2, 6)))
    );

    // Where all registrants hold the disk, the key 0 stands for the others.
    let mut cluster = Cluster::reserved(7);
    assert_eq!(cluster.out(1, PREEMPT, 3, 2, 0), GOOD);
    assert_eq!(
        (cluster.keys(), cluster.reservation()),
        (vec![2], Some((2, 3)))
    );
}

#[test]
fn a_holder_can_move_its_reservation_to_the_address_that_another_reports() {
    let mut cluster = Cluster::reserved(3);
    let heir = cluster.ask(3)[8 + 48 + 24..].to_vec();
    let mut list = [&[0; 24], &heir[..]].concat();
    (list[7], list[15], list[17], list[19], list[23]) = (1, 2, 0x02, 1, 24);
    assert_eq!(
        cluster.send(0, &[0x5f, 7, 0, 0, 0, 0, 0, 0, 48], &list),
        GOOD
    );
    assert_eq!(
        (cluster.keys(), cluster.reservation()),
        (vec![2], Some((2, 3)))
    );
    assert_eq!(
        [0, 1].map(|node| cluster.run(node, WRITE)),
        [CONFLICT, GOOD]
    );
}

#[test]
fn scsi_2_reservations_exclude_others_and_do_not_mix_with_persistent_ones() {
    let mut cluster = Cluster::new();
    assert_eq!(cluster.run(0, RESERVE_6), GOOD);
    assert_eq!(cluster.run(1, RELEASE_10), GOOD);
    for cdb in [READ, WRITE, RESERVE_6, TEST_UNIT_READY] {
        assert_eq!([0, 1].map(|node| cluster.run(node, cdb)), [GOOD, CONFLICT]);
    }
    assert_eq!(cluster.out(0, REGISTER, 0, 0, 1), CONFLICT);
    assert_eq!(
        [cluster.run(0, RELEASE_10), cluster.run(1, WRITE)],
        [GOOD; 2]
    );

    let mut cluster = Cluster::reserved(5);
    assert_eq!(
        [0, 1, 2].map(|node| cluster.run(node, RESERVE_6)),
        [GOOD, GOOD, CONFLICT]
    );
    assert_eq!(cluster.run(0, WRITE), GOOD);
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn a_reservation_always_has_a_registered_holder_and_shuts_out_strangers(
        steps in vec((0..3usize, 0..7u8, 0..6usize, 0..4u8), 1..40),
    ) {
        let mut cluster = Cluster::new();
        for (node, action, kind, other_key) in steps {
            let (before, key) = (cluster.reservations.clone(), node as u8 + 1);
            let is_registering = matches!(action, REGISTER | REGISTER_AND_IGNORE);
            let other_key = if is_registering && other_key != 0 { key } else { other_key };
            if cluster.out(node, action, TYPES[kind], key, other_key).is_err() {
                prop_assert_eq!(&cluster.reservations, &before);
            }
            while cluster.attentions() != [None; 3] {}
            let (keys, reservation) = (cluster.keys(), cluster.reservation());
            if let Some((holder, kind)) = reservation {
                prop_assert!(keys.contains(&holder) || kind >= 7 && !keys.is_empty());
            }
            for key in 1..=3 {
                let is_admitted = |(holder, kind)| holder == key || kind >= 5 && keys.contains(&key);
                let may_write = cluster.run(usize::from(key) - 1, WRITE) == GOOD;
                prop_assert_eq!(may_write, reservation.is_none_or(is_admitted));
            }
        }
    }
}
