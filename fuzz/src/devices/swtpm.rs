//! Stands in for swtpm: it agrees to every request, and answers a command with itself.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::thread;

use stent_devices::tpm::Backend;

const INIT: u32 = 0x02;
const GET_STATE_BLOB: u32 = 0x0C;
const SET_STATE_BLOB: u32 = 0x0D;
const SET_BUFFER_SIZE: u32 = 0x11;

/// The threads end with the backend.
pub fn start() -> Backend {
    let [(control, its_control), (data, its_data)] = [(); 2].map(|()| UnixStream::pair().unwrap());
    thread::spawn(move || obey(&its_control));
    thread::spawn(move || io::copy(&mut &its_data, &mut &its_data));
    Backend::new(control, data)
}

fn obey(mut socket: &UnixStream) -> io::Result<()> {
    let word = move || {
        let (mut socket, mut word) = (socket, [0; 4]);
        (socket.read_exact(&mut word)).map(|()| u32::from_be_bytes(word))
    };
    loop {
        let answer: &[u32] = match word()? {
            INIT => word().map(|_| &[0])?,
            SET_BUFFER_SIZE => word().map(|_| &[0; 4])?,
            GET_STATE_BLOB => word().and(word()).and(word()).map(|_| &[0, 0, 4, 4, 1])?,
            SET_STATE_BLOB => {
                let length = word().and(word()).and(word())?;
                io::copy(&mut socket.take(length.into()), &mut io::sink()).map(|_| &[0])?
            }
            _ => &[0],
        };
        let bytes = answer.iter().flat_map(|word| word.to_be_bytes());
        socket.write_all(&Vec::from_iter(bytes))?;
    }
}
