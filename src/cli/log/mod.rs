//! Our own messages: one line each, on standard error.
//!
//! A command writes them itself. While a VM runs, its threads only add them to a [`Queue`], so that
//! a reader who has stopped holds up no vCPU.

mod queue;

use std::fmt::{self, Write};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{io, thread};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use stent_host::text::{printable, shorten};
use stent_sandbox::{Policy, Role};
use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Metadata, Subscriber, span};

use queue::Queue;

/// In characters.
const LONGEST_MESSAGE: usize = 4000;
/// How long the last messages wait for a reader that takes nothing.
const LINGER: Duration = Duration::from_secs(5);
const ERASE_LINE: &str = "\r\x1b[2K";

static QUEUE: OnceLock<&Queue> = OnceLock::new();
static BAR_IS_SHOWN: AtomicBool = AtomicBool::new(false);

pub fn to_standard_error() {
    let level = std::env::var("STENT_LOG").ok();
    let level = level.and_then(|name| name.parse().ok());
    _ = tracing::subscriber::set_global_default(Log(level.unwrap_or(Level::INFO)));
}

/// From now on, no thread waits for standard error but one of the log's own.
pub fn start_writer(policy: Policy) -> io::Result<()> {
    let queue = &*Box::leak(Box::default());
    let writer = thread::Builder::new().name("log".into());
    writer.spawn(move || {
        // If this fails, so does the VM's start, and the log must be there to say why.
        let _confinement = policy.confine(Role::Stream);
        Queue::serve(queue, write);
    })?;
    _ = QUEUE.set(queue);
    Ok(())
}

/// Waits for the messages so far to be written.
pub fn flush() {
    if let Some(queue) = QUEUE.get() {
        queue.flush(LINGER);
    }
}

/// While a progress bar has the terminal's last line, a message replaces it, and the bar is next
/// drawn below that.
pub fn set_bar_shown(shown: bool) {
    flush();
    BAR_IS_SHOWN.store(shown, Ordering::Relaxed);
}

fn line(level: Level, message: &str) -> String {
    let kind = match level {
        Level::ERROR => "error: ",
        Level::WARN => "warning: ",
        _ => "",
    };
    let message = shorten(&printable(message), LONGEST_MESSAGE);
    format!("stent: {kind}{message}\n")
}

/// It bypasses `io::stderr`, whose lock a blocked write would keep from a thread that panics.
fn write(line: &str) {
    let erase = BAR_IS_SHOWN.load(Ordering::Relaxed).then_some(ERASE_LINE);
    let text = [erase.unwrap_or_default(), line].concat();
    let (output, mut rest) = (rustix::stdio::stderr(), text.as_bytes());
    while !rest.is_empty() {
        match rustix::io::write(output, rest) {
            Ok(count @ 1..) => rest = &rest[count..],
            Err(Errno::INTR) => {}
            Err(Errno::AGAIN) => _ = poll(&mut [PollFd::new(&output, PollFlags::OUT)], None),
            _ => return,
        }
    }
}

/// It shows messages of this level and above, and keeps no spans.
struct Log(Level);

impl Subscriber for Log {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && *metadata.level() <= self.0
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(self.0.into())
    }

    fn event(&self, event: &Event<'_>) {
        let mut message = String::new();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            _ = match field.name() {
                "message" => write!(message, "{value:?}"),
                name => write!(message, " {name}={value:?}"),
            }
        });
        let level = *event.metadata().level();
        match QUEUE.get() {
            // Who settles a migration relies on this line, even if the process is killed next.
            Some(queue) if event.metadata().target() == stent_vmm::ARRIVAL_TARGET => {
                queue.flush(LINGER);
                write(&line(level, &message));
            }
            Some(queue) => queue.add(level, &message, Instant::now()),
            None => write(&line(level, &message)),
        }
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}

    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}

    fn enter(&self, _: &span::Id) {}

    fn exit(&self, _: &span::Id) {}
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_is_one_line_of_bounded_length() {
        let forged = line(Level::WARN, "a\nstent: error: b\x1b[2J");
        assert_eq!(forged, "stent: warning: a\\nstent: error: b\\u{1b}[2J\n");
        let longest = "é".repeat(LONGEST_MESSAGE);
        assert_eq!(line(Level::INFO, &longest), format!("stent: {longest}\n"));
        let cut = format!("stent: {}…\n", &longest["é".len()..]);
        assert_eq!(line(Level::INFO, &(longest + "x")), cut);
    }
}
