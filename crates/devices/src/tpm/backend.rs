//! The two sockets of swtpm. One carries TPM commands as they are; the other, swtpm_ioctls(3).

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rustix::net::{RecvFlags, recv};
use serde::{Deserialize, Serialize};

use super::crb::BUFFER_SIZE;
use super::frame::{self, HEADER_SIZE};

const INIT: u32 = 0x02;
const GET_STATE_BLOB: u32 = 0x0C;
const SET_STATE_BLOB: u32 = 0x0D;
const STOP: u32 = 0x0E;
const SET_BUFFER_SIZE: u32 = 0x11;
const NO_FLAGS: u32 = 0;

/// For `INIT`: the volatile state serves this start alone.
const DELETE_VOLATILE: u32 = 1;
const PERMANENT_BLOB: u32 = 1;
const VOLATILE_BLOB: u32 = 2;
/// Far above the 128 KiB or so that libtpms keeps.
const BLOB_LIMIT: usize = 4 << 20;

/// All that the TPM holds, its secrets included, in swtpm's own format.
#[derive(Serialize, Deserialize)]
pub(super) struct Blobs {
    #[serde(with = "serde_bytes")]
    permanent: Vec<u8>,
    #[serde(with = "serde_bytes")]
    volatile: Vec<u8>,
}

/// A connection to a running swtpm.
#[derive(Debug)]
pub struct Backend {
    control: UnixStream,
    data: UnixStream,
    /// The rest of an answer may be on the control socket.
    is_out_of_step: AtomicBool,
}

impl Backend {
    /// Takes blocking sockets.
    pub fn new(control: UnixStream, data: UnixStream) -> Self {
        Self {
            control,
            data,
            is_out_of_step: AtomicBool::new(false),
        }
    }

    /// Clears all that is volatile. The TPM then waits for the firmware's `TPM2_Startup`.
    pub(super) fn power_cycle(&self) -> io::Result<()> {
        // The size changes only while the TPM is stopped.
        self.request(&[STOP])?;
        self.request(&[SET_BUFFER_SIZE, BUFFER_SIZE as u32])?;
        let [size, _least, _most] = [self.read_word()?, self.read_word()?, self.read_word()?];
        if size as usize > BUFFER_SIZE {
            return Err(io::Error::other(format!(
                "it needs a buffer of {size} bytes"
            )));
        }
        self.request(&[INIT, NO_FLAGS])
    }

    pub(super) fn execute(&self, command: &[u8]) -> io::Result<Vec<u8>> {
        // In one piece, as swtpm reads only once.
        (&self.data).write_all(command)?;
        let mut response = vec![0; HEADER_SIZE];
        (&self.data).read_exact(&mut response)?;
        let size = frame::size(&response);
        if !(HEADER_SIZE..=BUFFER_SIZE).contains(&size) {
            return Err(io::Error::other(format!(
                "it sent a response of {size} bytes"
            )));
        }
        response.resize(size, 0);
        (&self.data).read_exact(&mut response[HEADER_SIZE..])?;
        Ok(response)
    }

    pub(super) fn blobs(&self) -> io::Result<Blobs> {
        Ok(Blobs {
            permanent: self.blob(PERMANENT_BLOB)?,
            volatile: self.blob(VOLATILE_BLOB)?,
        })
    }

    fn blob(&self, kind: u32) -> io::Result<Vec<u8>> {
        const FROM_THE_START: u32 = 0;
        self.request(&[GET_STATE_BLOB, NO_FLAGS, kind, FROM_THE_START])?;
        let [_flags, total, length] = [self.read_word()?, self.read_word()?, self.read_word()?];
        if length != total || length as usize > BLOB_LIMIT {
            let cause = format!("it sent {length} of {total} bytes of its state");
            return Err(io::Error::other(cause));
        }
        let mut blob = vec![0; length as usize];
        (&self.control).read_exact(&mut blob)?;
        Ok(blob)
    }

    /// swtpm checks each blob as it comes, and changes its files only once it has both.
    pub(super) fn set_blobs(&self, blobs: &Blobs) -> io::Result<()> {
        self.request(&[STOP])?;
        for (kind, blob) in [
            (PERMANENT_BLOB, &blobs.permanent),
            (VOLATILE_BLOB, &blobs.volatile),
        ] {
            // To swtpm, an empty blob asks for a new TPM.
            if !(1..=BLOB_LIMIT).contains(&blob.len()) {
                return Err(io::Error::other(format!(
                    "it takes no state of {} bytes",
                    blob.len()
                )));
            }
            self.request_with(&[SET_STATE_BLOB, NO_FLAGS, kind, blob.len() as u32], blob)?;
        }
        self.request(&[INIT, DELETE_VOLATILE])
    }

    /// Limits each wait on the control socket.
    pub(super) fn set_patience(&self, patience: Option<Duration>) -> io::Result<()> {
        self.control.set_read_timeout(patience)?;
        self.control.set_write_timeout(patience)
    }

    /// After a failed request. Commands have their own socket, so the guest keeps its TPM.
    pub(super) fn abandon_answer(&self) {
        self.is_out_of_step.store(true, Ordering::Relaxed);
    }

    /// Fails every call from now on, even one that is blocked.
    pub(super) fn disconnect(&self) {
        for socket in [&self.control, &self.data] {
            _ = socket.shutdown(Shutdown::Both);
        }
    }

    fn request(&self, words: &[u32]) -> io::Result<()> {
        self.request_with(words, &[])
    }

    fn request_with(&self, words: &[u32], data: &[u8]) -> io::Result<()> {
        if self.is_out_of_step.swap(false, Ordering::Relaxed) {
            while let Ok((1.., _)) = recv(&self.control, &mut [0; 4096], RecvFlags::DONTWAIT) {}
        }
        let mut message: Vec<u8> = words.iter().flat_map(|word| word.to_be_bytes()).collect();
        message.extend(data);
        (&self.control).write_all(&message)?;
        match self.read_word()? {
            0 => Ok(()),
            code => Err(io::Error::other(format!(
                "it refused request {:#x} with code {code:#x}",
                words[0]
            ))),
        }
    }

    fn read_word(&self) -> io::Result<u32> {
        let mut word = [0; 4];
        (&self.control).read_exact(&mut word)?;
        Ok(u32::from_be_bytes(word))
    }
}
