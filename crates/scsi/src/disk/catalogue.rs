//! REPORT SUPPORTED OPERATION CODES and TASK MANAGEMENT FUNCTIONS (SPC-4, 6.35 and 6.36).

use super::Disk;
use crate::cdb::opcode::*;
use crate::cdb::{put, put_length, service};
use crate::{Action, Cdb, Outcome, Sense};

const WITH_TIMEOUTS: u8 = 0x80;
const REPORTING_OPTIONS: u8 = 0x07;
const ALL_COMMANDS: u8 = 0;
const BY_OPCODE: u8 = 1;
const BY_SERVICE_ACTION: u8 = 2;
const BY_EITHER: u8 = 3;

const HAS_SERVICE_ACTION: u8 = 0x01;
const LISTED_WITH_TIMEOUTS: u8 = 0x02;
const UNSUPPORTED: u8 = 1;
const SUPPORTED: u8 = 3;
/// A length, and no timeouts to recommend.
const TIMEOUTS: [u8; 12] = [0, 10, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];

/// ABORT TASK, ABORT TASK SET, CLEAR TASK SET, LOGICAL UNIT RESET and QUERY TASK; then QUERY TASK
/// SET and I_T NEXUS RESET.
const TASK_FUNCTIONS: [u8; 4] = [0xdc, 0x03, 0, 0];

/// A field that counts in full.
const X: u8 = 0xff;

/// Commands that share a layout, and the bits that count in the bytes after the opcode, up to the
/// control byte.
const PLAIN: &[(&[u8], &[u8])] = &[
    (&[TEST_UNIT_READY], &[0, 0, 0, 0]),
    (&[REQUEST_SENSE], &[0, 0, 0, X]),
    (&[READ_6, WRITE_6], &[0x1f, X, X, X]),
    (&[INQUIRY], &[0x01, X, X, X]),
    (&[MODE_SELECT_6], &[0x10, 0, 0, X]),
    (&[MODE_SENSE_6], &[0x08, X, X, X]),
    (&[START_STOP_UNIT], &[0x01, 0, 0, 0xf5]),
    (&[PREVENT_ALLOW_MEDIUM_REMOVAL], &[0, 0, 0, 0x03]),
    (&[READ_CAPACITY_10], &[0; 8]),
    (&[READ_10, WRITE_10], &[0x18, X, X, X, X, 0, X, X]),
    (&[WRITE_AND_VERIFY_10], &[0x12, X, X, X, X, 0, X, X]),
    (&[VERIFY_10], &[0x16, X, X, X, X, 0, X, X]),
    (
        &[PRE_FETCH_10, SYNCHRONIZE_CACHE_10],
        &[0x02, X, X, X, X, 0, X, X],
    ),
    (&[READ_DEFECT_DATA_10], &[0, 0x1f, 0, 0, 0, 0, X, X]),
    (&[WRITE_SAME_10], &[0x08, X, X, X, X, 0, X, X]),
    (&[UNMAP], &[0, 0, 0, 0, 0, 0, X, X]),
    (&[MODE_SELECT_10], &[0x10, 0, 0, 0, 0, 0, X, X]),
    (&[MODE_SENSE_10], &[0x18, X, X, 0, 0, 0, X, X]),
    (&[READ_16, WRITE_16], &long(0x18)),
    (&[WRITE_AND_VERIFY_16], &long(0x12)),
    (&[VERIFY_16], &long(0x16)),
    (&[PRE_FETCH_16, SYNCHRONIZE_CACHE_16], &long(0x02)),
    (&[WRITE_SAME_16], &long(0x09)),
    (&[REPORT_LUNS], &[0, X, 0, 0, 0, X, X, X, X, 0]),
    (&[READ_12, WRITE_12], &[0x18, X, X, X, X, X, X, X, X, 0]),
    (&[WRITE_AND_VERIFY_12], &[0x12, X, X, X, X, X, X, X, X, 0]),
    (&[VERIFY_12], &[0x16, X, X, X, X, X, X, X, X, 0]),
    (&[READ_DEFECT_DATA_12], &[0x1f, 0, 0, 0, 0, X, X, X, X, 0]),
    (&[RESERVE_6, RELEASE_6], &[0; 4]),
    (&[RESERVE_10, RELEASE_10], &[0; 8]),
];

/// An opcode, some of its service actions, and the bits that count after those.
const WITH_SERVICE_ACTIONS: &[(u8, &[u8], &[u8])] = {
    use service::*;
    &[
        (
            SERVICE_ACTION_IN_16,
            &[READ_CAPACITY_16],
            &[0, 0, 0, 0, 0, 0, 0, 0, X, X, X, X, 0],
        ),
        (
            SERVICE_ACTION_IN_16,
            &[GET_LBA_STATUS],
            &[X, X, X, X, X, X, X, X, X, X, X, X, 0],
        ),
        (
            MAINTENANCE_IN,
            &[REPORT_OPCODES],
            &[0x87, X, X, X, X, X, X, X, 0],
        ),
        (
            MAINTENANCE_IN,
            &[REPORT_TASK_FUNCTIONS],
            &[0, 0, 0, 0, X, X, X, X, 0],
        ),
        (
            PERSISTENT_RESERVE_IN,
            &[
                READ_KEYS,
                READ_RESERVATION,
                REPORT_CAPABILITIES,
                READ_FULL_STATUS,
            ],
            &[0, 0, 0, 0, 0, X, X],
        ),
        (
            PERSISTENT_RESERVE_OUT,
            &[REGISTER, CLEAR, REGISTER_AND_IGNORE, REGISTER_AND_MOVE],
            &[0, 0, 0, X, X, X, X],
        ),
        (
            PERSISTENT_RESERVE_OUT,
            &[RESERVE, RELEASE, PREEMPT, PREEMPT_AND_ABORT],
            &[X, 0, 0, X, X, X, X],
        ),
    ]
};

/// Flags, a first block and a count, as a command of 16 bytes has them.
const fn long(flags: u8) -> [u8; 14] {
    [flags, X, X, X, X, X, X, X, X, X, X, X, X, 0]
}

struct Command {
    service_action: Option<u8>,
    /// The opcode, any service action, and every bit that counts.
    usage: Vec<u8>,
}

impl Disk {
    fn commands(&self) -> Vec<Command> {
        let plain = PLAIN.iter().flat_map(|&(opcodes, bits)| {
            opcodes.iter().map(move |&opcode| Command {
                service_action: None,
                usage: [&[opcode], bits, &[0]].concat(),
            })
        });
        let others = WITH_SERVICE_ACTIONS
            .iter()
            .flat_map(|&(opcode, actions, bits)| {
                actions.iter().map(move |&action| Command {
                    service_action: Some(action),
                    usage: [&[opcode, action], bits, &[0]].concat(),
                })
            });
        let mut commands: Vec<_> = plain.chain(others).collect();
        commands.retain(|command| self.is_shared || !is_for_sharing(command.usage[0]));
        commands.sort_by_key(|command| (command.usage[0], command.service_action));
        commands
    }

    pub(super) fn maintenance_in(&self, cdb: &Cdb) -> Outcome {
        let data = match (cdb.service_action(), cdb.byte(2) & REPORTING_OPTIONS) {
            (service::REPORT_OPCODES, ALL_COMMANDS) => self.list_commands(cdb),
            (service::REPORT_OPCODES, option) => self.describe_command(cdb, option)?,
            (service::REPORT_TASK_FUNCTIONS, _) => TASK_FUNCTIONS.into(),
            _ => return Err(Sense::invalid_field_at(1)),
        };
        Ok(Action::reply(data, cdb.length(6, 4)))
    }

    fn list_commands(&self, cdb: &Cdb) -> Vec<u8> {
        let mut data = vec![0; 4];
        for command in self.commands() {
            let mut entry = vec![
                command.usage[0],
                0,
                0,
                0,
                0,
                0,
                0,
                command.usage.len() as u8,
            ];
            if let Some(action) = command.service_action {
                (entry[3], entry[5]) = (action, HAS_SERVICE_ACTION);
            }
            if cdb.has(2, WITH_TIMEOUTS) {
                entry[5] |= LISTED_WITH_TIMEOUTS;
                entry.extend(TIMEOUTS);
            }
            data.extend(entry);
        }
        put_length(&mut data, 4);
        data
    }

    fn describe_command(&self, cdb: &Cdb, option: u8) -> Result<Vec<u8>, Sense> {
        let mut commands = self.commands();
        commands.retain(|command| command.usage[0] == cdb.byte(3));
        let has_actions = commands.first().map(|it| it.service_action.is_some());
        let action = match (option, has_actions) {
            (BY_OPCODE, Some(false) | None) => 0,
            (BY_SERVICE_ACTION, Some(true) | None) | (BY_EITHER, _) => cdb.number(4, 2),
            _ => return Err(Sense::invalid_field_at(2)),
        };
        let is_meant = |it: &&Command| u64::from(it.service_action.unwrap_or(0)) == action;
        let Some(Command { usage, .. }) = commands.iter().find(is_meant) else {
            return Ok(vec![0, UNSUPPORTED, 0, 0]);
        };
        let mut data = vec![0, SUPPORTED, 0, 0];
        put(&mut data[2..], usage.len() as u64);
        data.extend(usage);
        if cdb.has(2, WITH_TIMEOUTS) {
            data[1] |= WITH_TIMEOUTS;
            data.extend(TIMEOUTS);
        }
        Ok(data)
    }
}

/// Only a shared disk has these commands.
pub(super) fn is_for_sharing(opcode: u8) -> bool {
    matches!(
        opcode,
        PERSISTENT_RESERVE_IN
            | PERSISTENT_RESERVE_OUT
            | RESERVE_6
            | RESERVE_10
            | RELEASE_6
            | RELEASE_10
    )
}
