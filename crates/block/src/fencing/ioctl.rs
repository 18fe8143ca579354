//! Persistent reservations, as Linux offers them (`Documentation/block/pr.rst`).

#![expect(unsafe_code, reason = "rustix has no reservation ioctls")]

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use stent_sandbox::launch;

use super::FencingError;

const REGISTER: u8 = 200;
const RESERVE: u8 = 201;
const RELEASE: u8 = 202;
const PREEMPT_AND_ABORT: u8 = 204;
const CLEAR: u8 = 205;
const IGNORE_KEY: u64 = 1;

/// Linux 6.1 passes on the device's own status, and later ones give SCSI's for NVMe too.
const SCSI_CONFLICT: i32 = 0x18;
const NVME_CONFLICT: i32 = 0x83;
/// A unit attention, which Linux 6.1 doesn't retry, looks like any other failure.
const ATTEMPTS: u32 = 4;
const CHECK_CONDITION: i32 = 2;

/// Who may write to a reserved LUN. Anyone may read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Holder = 1,
    /// For a host with several paths, each of which SCSI takes for a host.
    Registrants = 3,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Command {
    /// Changes this host's key if it is `old`. Zero stands for none.
    Register {
        old: u64,
        new: u64,
    },
    /// Gives this host the key, whichever it had.
    Reregister {
        key: u64,
    },
    Reserve {
        key: u64,
        kind: Kind,
    },
    Release {
        key: u64,
        kind: Kind,
    },
    /// Unregisters the hosts whose key is `victim`, and takes the reservation if one has it.
    Preempt {
        key: u64,
        victim: u64,
        kind: Kind,
    },
    /// Removes the reservation and every registration.
    Clear {
        key: u64,
    },
}

/// A LUN, as one host reaches it.
pub(super) trait Target {
    /// Gives false for a reservation conflict.
    fn send(&self, command: Command) -> Result<bool, FencingError>;

    /// The key of the reservation's holder, if this process may ask.
    fn holder(&self) -> Option<u64>;
}

impl Target for File {
    fn send(&self, command: Command) -> Result<bool, FencingError> {
        match command {
            Command::Register { old, new } => call(self, REGISTER, [old, new, 0]),
            // NVMe adds a key if there is no old one, and otherwise replaces one.
            Command::Reregister { key } => Ok(call(self, REGISTER, [0, key, IGNORE_KEY])?
                || call(self, REGISTER, [key, key, IGNORE_KEY])?),
            Command::Reserve { key, kind } => call(self, RESERVE, [key, kind as u64]),
            Command::Release { key, kind } => call(self, RELEASE, [key, kind as u64]),
            Command::Preempt { key, victim, kind } => {
                call(self, PREEMPT_AND_ABORT, [key, victim, kind as u64])
            }
            // Only a start that takes over needs this, so no role may do it.
            Command::Clear { key } => launch(|| call(self, CLEAR, [key, 0])),
        }
    }

    /// It takes SCSI and `CAP_SYS_RAWIO`. No role may send a SCSI command of its own.
    fn holder(&self) -> Option<u64> {
        const SG_IO: libc::Ioctl = 0x2285;
        const FROM_DEVICE: i32 = -3;
        const LENGTH: u8 = 24;
        const READ_RESERVATION: [u8; 10] = [0x5e, 1, 0, 0, 0, 0, 0, 0, LENGTH, 0];
        (0..ATTEMPTS).find_map(|_| {
            let (command, mut data) = (READ_RESERVATION, [0u8; LENGTH as usize]);
            let mut request = ScsiRequest {
                interface: b'S'.into(),
                direction: FROM_DEVICE,
                command_length: command.len() as u8,
                data_length: LENGTH.into(),
                data: data.as_mut_ptr().expose_provenance(),
                command: command.as_ptr().expose_provenance(),
                timeout_ms: 30_000,
                ..ScsiRequest::default()
            };
            // SAFETY: the request has the kernel's layout, and its buffers have the stated lengths.
            let send = || unsafe { libc::ioctl(self.as_raw_fd(), SG_IO, &raw mut request) };
            let result = launch(send);
            let key = u64::from_be_bytes(*data[8..].first_chunk()?);
            (result == 0 && key != 0).then_some(key)
        })
    }
}

/// `struct sg_io_hdr`, from `scsi/sg.h`.
#[derive(Default)]
#[repr(C)]
struct ScsiRequest {
    interface: i32,
    direction: i32,
    command_length: u8,
    sense_length: u8,
    segments: u16,
    data_length: u32,
    data: usize,
    command: usize,
    sense: usize,
    timeout_ms: u32,
    flags_and_results: [u32; 11],
}

const _: () = assert!(size_of::<ScsiRequest>() == 88);

/// Each request's structure is one or two keys, and then a word that starts with its type or flags.
fn call<const N: usize>(file: &File, number: u8, words: [u64; N]) -> Result<bool, FencingError> {
    let request = rustix::ioctl::opcode::write::<[u64; N]>(b'p', number);
    let mut status = CHECK_CONDITION;
    for _ in 0..ATTEMPTS {
        if status & 0xff == CHECK_CONDITION {
            // SAFETY: the kernel only reads as many bytes as the request's number says.
            status = unsafe { libc::ioctl(file.as_raw_fd(), request.into(), words.as_ptr()) };
        }
    }
    match status {
        0 => Ok(true),
        ..0 => Err(match io::Error::last_os_error() {
            error if error.raw_os_error() == Some(libc::EPERM) => FencingError::NotPermitted,
            error => FencingError::Failed(error.to_string()),
        }),
        _ if matches!(status & 0xff, SCSI_CONFLICT | NVME_CONFLICT) => Ok(false),
        _ => Err(FencingError::Failed(format!("status {status:#x}"))),
    }
}
