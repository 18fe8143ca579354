//! Whether lvmlockd has activated a volume on this host alone.
//!
//! Nothing in the kernel shows a lock's mode, and LVM opens its daemon's socket and its directory
//! only to root. Others can tell only by the volume's type.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use super::FencingError;
use super::topology::Volume;

pub(super) const SOCKET: &str = "/run/lvm/lvmlockd.socket";
const PATIENCE: Duration = Duration::from_secs(10);
const LONGEST_REPLY: u64 = 4096;
/// The line that ends a message.
const END: &str = "##";

/// `what` says what the volume is on.
pub(super) fn check_exclusive(
    socket: &Path,
    volume: &Volume,
    what: &str,
) -> Result<(), FencingError> {
    if volume.has_lockspace && volume.is_never_shared {
        return Ok(());
    }
    match ask_mode(socket, volume) {
        Ok(Some(mode)) if mode == "ex" => Ok(()),
        Ok(Some(_)) => Err(FencingError::NotExclusive),
        Ok(None) if volume.has_lockspace => Err(FencingError::NotExclusive),
        Err(error) if volume.has_lockspace => Err(FencingError::LockDaemon(error)),
        Ok(None) | Err(_) => Err(FencingError::Unfenced(what.into())),
    }
}

/// Gives none if the daemon has no lock on the volume.
fn ask_mode(socket: &Path, volume: &Volume) -> io::Result<Option<String>> {
    let mut stream = UnixStream::connect(socket)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.set_write_timeout(Some(PATIENCE))?;
    let fields = [
        ("request", "query_lock_lv"),
        ("cmd", "stent"),
        ("opts", "none"),
        ("vg_name", &volume.group),
        ("vg_lock_type", "none"),
        ("lv_name", &volume.name),
        ("lv_uuid", &hyphenated(&volume.uuid)),
    ];
    let lines = fields.map(|(key, value)| format!("{key} = {value:?}\n"));
    stream.write_all(format!("{}\n{END}\n", lines.concat()).as_bytes())?;

    let (mut has_lock, mut mode) = (false, None);
    for line in BufReader::new(stream.take(LONGEST_REPLY)).lines() {
        let line = line?;
        if line == END {
            return Ok(mode.filter(|_| has_lock));
        }
        match line
            .split_once('=')
            .map(|(key, value)| (key.trim(), value.trim()))
        {
            Some(("op_result", result)) => has_lock = result == "0",
            Some(("mode", value)) => mode = Some(value.trim_matches('"').to_owned()),
            _ => {}
        }
    }
    Err(io::ErrorKind::UnexpectedEof.into())
}

/// As LVM prints it: six characters, five groups of four, and six.
fn hyphenated(uuid: &str) -> String {
    let mut text = String::new();
    for (index, character) in uuid.chars().enumerate() {
        text.extend(((6..=26).contains(&index) && index % 4 == 2).then_some('-'));
        text.push(character);
    }
    text
}
