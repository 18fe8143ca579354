//! An NBD client that sends anything, to an export that checks what it is asked for.

use std::collections::BTreeSet;
use std::io;

use parking_lot::Mutex;
use stent_nbd::{Export, PIECE, Run, converse};

use crate::Input;

const QUERIES: [&str; 5] = [
    "base:allocation",
    "qemu:dirty-bitmap:b",
    "qemu:",
    "base:",
    "",
];

struct Striped {
    size: u64,
    stripe: u64,
    /// Reads fail from here on.
    sound: u64,
    reached: Mutex<BTreeSet<&'static str>>,
}

impl Striped {
    fn run_at(&self, offset: u64, goal: &'static str) -> Run {
        assert!(offset < self.size);
        self.reached.lock().insert(goal);
        Run {
            length: self.stripe - offset % self.stripe,
            is_set: (offset / self.stripe).is_multiple_of(3),
        }
    }
}

impl Export for Striped {
    fn name(&self) -> &str {
        "disk"
    }

    fn description(&self) -> &str {
        ""
    }

    fn size(&self) -> u64 {
        self.size
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        assert!(buffer.len() <= PIECE && buffer.len() as u64 <= self.size - offset);
        self.reached.lock().insert("a read");
        (offset < self.sound)
            .then_some(())
            .ok_or(io::ErrorKind::Other.into())
    }

    fn allocation_at(&self, offset: u64) -> io::Result<Run> {
        Ok(self.run_at(offset, "a map of holes"))
    }

    fn bitmap(&self) -> Option<&str> {
        Some("b")
    }

    fn changes_at(&self, offset: u64) -> Run {
        self.run_at(offset, "a map of changes")
    }
}

pub fn run(input: &mut Input<'_>) {
    let export = Striped {
        size: input.usually(2 << 40),
        stripe: input.usually(64 << 10).max(1),
        sound: input.usually(u64::MAX),
        reached: Mutex::default(),
    };
    let mut sent = (input.usually(3) as u32).to_be_bytes().to_vec();
    // Structured replies, a listing of contexts, a choice of them, and the choice of an export.
    for usual in [8, 9, 10, 7] {
        while input.one_in(8) {
            let any = input.below(12) as u32;
            sent.extend(option(input, any));
        }
        if !input.one_in(8) {
            sent.extend(option(input, usual));
        }
    }
    while input.has_more() {
        sent.extend(request(input));
    }
    let outcome = converse(&sent[..], io::sink(), &[&export], || {});
    let is_violation = outcome.is_err_and(|it| it.kind() == io::ErrorKind::InvalidData);
    input.reach_if(is_violation, "a hang-up");
    input.reached.append(&mut export.reached.lock());
}

fn option(input: &mut Input<'_>, option: u32) -> Vec<u8> {
    let string = |text: &str| [&(text.len() as u32).to_be_bytes(), text.as_bytes()].concat();
    let name = input.pick(&["disk", "", "disk", "", "other"]);
    let mut data = match option {
        1 => name.into(),
        6 | 7 => [string(name), vec![0, 1, 0, 3]].concat(),
        9 | 10 => {
            let count = input.below(4) as u32;
            let queries = (0..count).flat_map(|_| string(input.pick(&QUERIES)));
            [string(name), count.to_be_bytes().into(), queries.collect()].concat()
        }
        _ => Vec::new(),
    };
    input.damage(16, &mut data);
    let header = [option, input.usually(data.len() as u64) as u32].map(u32::to_be_bytes);
    [b"IHAVEOPT", header.as_flattened(), &data].concat()
}

fn request(input: &mut Input<'_>) -> Vec<u8> {
    let words = [input.pick(&[0u16, 8]), input.pick(&[0, 7, 7, 3, 4, 5, 6])];
    let mut request = [
        &0x2560_9513u32.to_be_bytes(),
        words.map(u16::to_be_bytes).as_flattened(),
        &input.number().to_be_bytes(),
        &input.number().to_be_bytes(),
        &(input.number() as u32).to_be_bytes(),
    ]
    .concat();
    input.damage(16, &mut request);
    request
}
