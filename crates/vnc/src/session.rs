//! One authenticated viewer: its messages, and when to look at the screen for it.

use std::io::{self, ErrorKind};
use std::time::{Duration, Instant};

use crate::connection::Connection;
use crate::input::{Keys, Pointer};
use crate::message::Message;
use crate::update::{PixelFormat, Updater};
use crate::{Input, Screen, handshake};

/// How long one message may take, in either direction.
const MESSAGE_TIME: Duration = Duration::from_secs(120);
/// The pause between looks at a screen that changes, and at one that has long been still.
const SHORTEST_PAUSE: Duration = Duration::from_millis(if cfg!(fuzzing) { 0 } else { 30 });
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

/// Serves the viewer until the connection fails or ends.
pub fn run(
    connection: &mut Connection,
    name: &str,
    screen: &dyn Screen,
    input: &dyn Input,
) -> io::Result<()> {
    let mut updater = Updater::new(screen);
    let (width, height) = updater.size();
    let server_init = [
        &width.to_be_bytes()[..],
        &height.to_be_bytes(),
        &PixelFormat::NATIVE,
        &handshake::string(name),
    ];
    connection.send(&server_init.concat())?;

    let (mut keys, mut pointer) = (Keys::new(input), Pointer::new(input));
    let mut pace = Pace::new();
    loop {
        if updater.is_requested() && Instant::now() >= pace.next_look() {
            connection.set_deadline(Some(Instant::now() + MESSAGE_TIME));
            pace.looked(updater.update(connection)?);
        }
        connection.set_deadline(updater.is_requested().then(|| pace.next_look()));
        let kind = match connection.receive() {
            Ok([kind]) => kind,
            Err(error) if error.kind() == ErrorKind::TimedOut => continue,
            Err(error) => return Err(error),
        };
        connection.set_deadline(Some(Instant::now() + MESSAGE_TIME));
        match Message::receive(kind, connection)? {
            Message::UpdateRequest { incremental, area } => {
                updater.request(area, incremental);
                if incremental {
                    continue;
                }
            }
            Message::SetPixelFormat(format) => updater.set_format(format),
            Message::SetEncodings(encodings) => updater.set_encodings(encodings),
            Message::SetDesktopSize => updater.refuse_resize(),
            Message::Key {
                down,
                keysym,
                key_number,
            } => keys.event(keysym, key_number, down),
            Message::Pointer { mask, x, y } => pointer.event((x, y), screen.size(), mask),
            Message::CutText => continue,
        }
        pace.hurry();
    }
}

/// Slows down while nothing changes.
struct Pace {
    last_look: Instant,
    pause: Duration,
}

impl Pace {
    fn new() -> Self {
        Self {
            last_look: Instant::now(),
            pause: SHORTEST_PAUSE,
        }
    }

    fn next_look(&self) -> Instant {
        self.last_look + self.pause
    }

    fn looked(&mut self, found_change: bool) {
        self.last_look = Instant::now();
        self.pause = match found_change {
            true => SHORTEST_PAUSE,
            false => LONGEST_PAUSE.min(self.pause + self.pause / 4),
        };
    }

    /// The viewer did something that is likely to need an answer.
    fn hurry(&mut self) {
        self.pause = SHORTEST_PAUSE;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_still_screen_is_looked_at_seldom_until_something_happens() {
        for wake in [Pace::hurry, |pace: &mut Pace| pace.looked(true)] {
            let mut pace = Pace::new();
            (0..20).for_each(|_| pace.looked(false));
            assert_eq!(pace.pause, LONGEST_PAUSE);
            wake(&mut pace);
            assert_eq!(pace.pause, SHORTEST_PAUSE);
        }
    }
}
