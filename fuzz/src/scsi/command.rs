//! SCSI commands with their data, for every transport.

use stent_scsi::Initiator;

use crate::Input;

pub const INITIATORS: [&str; 3] = ["first", "second", "third"];
const TRANSFERS: &[u8] =
    b"\x28\x2A\x28\x2A\x88\x8A\xA8\xAA\x08\x0A\x2E\x8E\xAE\x2F\x8F\xAF\x34\x90\x35\x91\x41\x93";
const FOR_DISKS: &[u8] = b"\x00\x03\x12\x12\x1A\x5A\x1B\x1E\x25\x37\xB7\x9E\x9E\xA0\xA3\xA3";
const FOR_DRIVES: &[u8] = b"\x00\x03\x12\x1A\x5A\x1B\x1B\x1E\x25\x28\x28\xA8\x2B\x35\x43\x43\x46\
    \x46\x4A\x4A\x51\x52\xA0\xAC\xAD\xBB\xBD\xBE";

pub struct Command {
    pub cdb: [u8; 16],
    /// What goes to the device.
    pub data: Vec<u8>,
}

fn put(field: &mut [u8], value: u64) {
    field.copy_from_slice(&value.to_be_bytes()[8 - field.len()..]);
}

impl Command {
    pub fn new(start: &[u8]) -> Self {
        let (mut cdb, data) = ([0; 16], Vec::new());
        cdb[..start.len()].copy_from_slice(start);
        Self { cdb, data }
    }

    pub fn for_disk(input: &mut Input<'_>, blocks: u64, block_size: usize) -> Self {
        let command = match input.below(16) {
            ..8 => Self::transfer(input, blocks, block_size),
            8 => Self::unmap(input, blocks),
            9 => Self::mode_select(input),
            10 => Self::reservation(input),
            _ => Self::query(input, FOR_DISKS),
        };
        command.damaged(input)
    }

    pub fn for_drive(input: &mut Input<'_>) -> Self {
        Self::query(input, FOR_DRIVES).damaged(input)
    }

    pub fn damaged(mut self, input: &mut Input<'_>) -> Self {
        input.damage(8, &mut self.cdb);
        let length = self.data.len();
        input.damage(8, &mut self.data[..length.min(64)]);
        if input.one_in(32) {
            self.data.resize(input.index(length + 2), 0);
        }
        self
    }

    /// Puts a block and a length where the opcode's group has them.
    fn place(&mut self, block: u64, length: u64) {
        let (block_field, length_field) = match self.cdb[0] >> 5 {
            0 => (2..4, 4..5),
            4 => (2..10, 10..14),
            5 => (2..6, 6..10),
            _ => (2..6, 7..9),
        };
        put(&mut self.cdb[block_field], block);
        put(&mut self.cdb[length_field], length);
    }

    fn transfer(input: &mut Input<'_>, blocks: u64, block_size: usize) -> Self {
        let opcode = input.pick(TRANSFERS);
        let flags = if opcode < 0x20 {
            0
        } else {
            input.pick(&[0, 0, 8, 2, 6, 1])
        };
        let mut this = Self::new(&[opcode, flags]);
        let (block, count) = (
            input.pick(&[0, blocks - 16]) + input.below(16),
            1 + input.below(16),
        );
        this.place(input.usually(block), input.usually(count));
        let sent = match (opcode & 0x1F, flags) {
            (0x0A | 0x0E, _) | (0x0F, 2) => count as usize,
            (0x01 | 0x13, _) | (0x0F, 6) => 1,
            _ => 0,
        };
        this.data = vec![input.pick(&[0, 1]); sent * block_size];
        this
    }

    fn unmap(input: &mut Input<'_>, blocks: u64) -> Self {
        let (mut this, count) = (Self::new(&[0x42]), input.pick(&[1, 2, 0, 255, 256]));
        let mut descriptor = [0; 16];
        put(&mut descriptor[..8], input.pick(&[0, 7, blocks - 1]));
        let length = input.pick(&[1, 128, 0, blocks]);
        put(&mut descriptor[8..12], input.usually(length));
        this.data = [vec![0; 8], descriptor.repeat(count)].concat();
        put(&mut this.data[2..4], 16 * count as u64);
        this.place(0, this.data.len() as u64);
        this
    }

    fn mode_select(input: &mut Input<'_>) -> Self {
        let (opcode, header_length) = input.pick(&[(0x15, 4), (0x55, 8)]);
        let mut this = Self::new(&[opcode, 0x10]);
        this.data = vec![0; header_length];
        if input.one_in(4) {
            this.data[header_length - 1] = 8;
            this.data.extend([0, 0, 0, 0, 0, 0, 2, 0]);
        }
        let (page, length) = input.pick(&[(8, 0x12), (8, 0x12), (0x0A, 0x0A), (1, 0x0A)]);
        this.data.extend([page, length, input.pick(&[0, 4])]);
        this.data.extend(vec![0; usize::from(length) - 1]);
        this.place(0, this.data.len() as u64);
        this
    }

    /// With few keys, so that they often match.
    pub fn reservation(input: &mut Input<'_>) -> Self {
        match input.byte() {
            ..208 => {}
            208..244 => {
                return Self::new(&[0x5E, input.byte() % 5, 0, 0, 0, 0, 0, input.byte(), 8]);
            }
            244.. => return Self::new(&[input.pick(&[0x17, 0x57, 0x17, 0x16, 0x56])]),
        }
        let action = input.pick(&[6, 6, 1, 1, 1, 0, 2, 3, 4, 5, 7]);
        let mut this = Self::new(&[0x5F, action, input.pick(&[1, 3, 5, 6, 7, 8, 0])]);
        this.data = vec![0; 24];
        this.data[7] = input.pick(&[1, 1, 1, 2, 0]);
        this.data[15] = input.pick(&[1, 1, 1, 2, 0]);
        this.data[20] = input.byte() % 2;
        if action == 7 {
            this.data[17..].copy_from_slice(&[input.byte() % 4, 0, 1, 0, 0, 0, 24]);
            this.data.extend([6, 0, 0, 0]);
            let heir = Initiator::named(input.pick(&INITIATORS)).0;
            this.data.extend(input.usually(heir).to_be_bytes());
            this.data.resize(48, 0);
        }
        this.cdb[8] = this.data.len() as u8;
        this
    }

    fn query(input: &mut Input<'_>, opcodes: &[u8]) -> Self {
        let opcode = input.pick(opcodes);
        let mut this = Self::new(&[opcode]);
        let is_read = matches!(opcode, 0x28 | 0xA8);
        let length = input.pick(if is_read {
            &[1, 4]
        } else {
            &[255, 255, 4096, 0, 5, 12]
        });
        this.place(0, length);
        let mut fields = |fields: &[(usize, &[u8])]| {
            for &(at, choices) in fields {
                this.cdb[at] = input.pick(choices);
            }
        };
        match opcode {
            0x12 => fields(&[(1, &[1, 1, 0]), (2, b"\0\0\x80\x83\xB0\xB1\xB2")]),
            0x1A | 0x5A => fields(&[
                (1, &[0, 8, 16]),
                (2, b"\x3F\x7F\xBF\xFF\x01\x08\x0A\x2A"),
                (3, &[0, 0, 0xFF]),
            ]),
            0x1B | 0x1E => fields(&[(4, &[3, 3, 0, 1, 2, 0x10])]),
            0x9E => fields(&[(1, &[0x10, 0x12]), (9, &[0, 9])]),
            0xA3 => fields(&[
                (1, &[0x0C, 0x0C, 0x0D]),
                (2, &[0, 1, 2, 3, 0x80, 0x81]),
                (3, b"\x28\x9E\x5F\xFF"),
                (5, &[0, 0x10]),
            ]),
            0x43 => fields(&[
                (1, &[0, 2]),
                (2, &[0, 1, 2]),
                (6, &[0, 1, 0xAA]),
                (9, &[0, 0x40, 0x80]),
            ]),
            0x46 => fields(&[(1, &[0, 1, 2]), (3, &[0, 1, 0x1E])]),
            0x4A => fields(&[(1, &[1]), (4, &[0x10, 0, 0xFF])]),
            0x52 => fields(&[(1, &[0, 1, 2]), (5, &[1, 0])]),
            0xAC => fields(&[(10, &[0, 3])]),
            0xAD => fields(&[(6, &[0]), (7, &[0, 1, 0xFF])]),
            0xBE => fields(&[(8, &[1]), (9, &[0x10, 0])]),
            _ => {}
        }
        this
    }
}
