//! The messages that wait for standard error, bounded in number and in rate.

use std::collections::VecDeque;
use std::mem;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};
use tracing::Level;

use super::line;

/// How many messages are taken in a period, and how many may wait.
const LIMIT: usize = 200;
const PERIOD: Duration = Duration::from_secs(60);
/// Warnings may go this far past both, and errors twice as far, so that a flood of lesser messages
/// doesn't hide a crash or why a VM ended.
const RESERVE: usize = 20;

#[derive(Default)]
pub struct Queue {
    state: Mutex<State>,
    added: Condvar,
    written: Condvar,
}

#[derive(Default)]
struct State {
    lines: VecDeque<String>,
    is_writing: bool,
    period_ends: Option<Instant>,
    taken: usize,
    /// Since the last line.
    dropped: u64,
}

impl Queue {
    /// It never waits for the writer.
    pub fn add(&self, level: Level, message: &str, now: Instant) {
        let line = line(level, message);
        let limit = match level {
            Level::ERROR => LIMIT + 2 * RESERVE,
            Level::WARN => LIMIT + RESERVE,
            _ => LIMIT,
        };
        let mut state = self.state.lock();
        if state.period_ends.is_none_or(|end| now >= end) {
            (state.period_ends, state.taken) = (Some(now + PERIOD), 0);
        }
        if state.taken < limit && state.lines.len() < limit {
            state.own_up();
            state.lines.push_back(line);
            state.taken += 1;
            if state.taken == LIMIT {
                state.warn(&format!(
                    "that makes {LIMIT} messages in a minute, so more of them may be dropped"
                ));
            }
        } else {
            state.dropped += 1;
            if state.dropped > 1 {
                return;
            }
        }
        self.added.notify_one();
    }

    /// The writer's life. It has a timeout only while it has a loss to tell of.
    pub fn serve(&self, mut write: impl FnMut(&str)) {
        let mut state = self.state.lock();
        loop {
            if let Some(line) = state.lines.pop_front() {
                state.is_writing = true;
                MutexGuard::unlocked(&mut state, || write(&line));
                state.is_writing = false;
                self.written.notify_all();
            } else if state.dropped == 0 {
                self.added.wait(&mut state);
            } else {
                match state.period_ends {
                    Some(end) if state.taken >= LIMIT && Instant::now() < end => {
                        self.added.wait_until(&mut state, end);
                    }
                    _ => state.own_up(),
                }
            }
        }
    }

    /// Gives up once the writer has spent `patience` on one line.
    pub fn flush(&self, patience: Duration) {
        let mut state = self.state.lock();
        if state.dropped != 0 {
            state.own_up();
            self.added.notify_one();
        }
        while (state.is_writing || !state.lines.is_empty())
            && !self.written.wait_for(&mut state, patience).timed_out()
        {}
    }
}

impl State {
    fn own_up(&mut self) {
        if let dropped @ 1.. = mem::take(&mut self.dropped) {
            self.warn(&format!(
                "messages dropped, as they came too fast or standard error was not read: {dropped}"
            ));
        }
    }

    fn warn(&mut self, message: &str) {
        self.lines.push_back(line(Level::WARN, message));
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, mpsc};
    use std::thread;

    use super::*;

    /// The writer blocks until the test takes its line.
    fn serve(queue: &Arc<Queue>) -> mpsc::Receiver<String> {
        let (queue, (output, lines)) = (queue.clone(), mpsc::sync_channel(0));
        thread::spawn(move || queue.serve(|line| _ = output.send(line.into())));
        lines
    }

    #[test]
    fn past_the_rate_messages_are_counted_and_graver_ones_still_pass() {
        let (queue, now) = (Arc::<Queue>::default(), Instant::now());
        (0..LIMIT + 7).for_each(|number| queue.add(Level::INFO, &number.to_string(), now));
        let lines = serve(&queue);
        for number in 0..LIMIT {
            assert_eq!(lines.recv().unwrap(), format!("stent: {number}\n"));
        }
        let expect = |end: &str| assert!(lines.recv().unwrap().ends_with(&format!("{end}\n")));
        expect("may be dropped");
        (0..RESERVE + 2).for_each(|_| queue.add(Level::WARN, "beware", now));
        queue.add(Level::ERROR, "the end", now);
        expect("not read: 7");
        (0..RESERVE).for_each(|_| expect("warning: beware"));
        expect("not read: 2");
        expect("error: the end");

        queue.add(Level::INFO, "too early", now);
        queue.add(Level::INFO, "a new minute", now + PERIOD);
        expect("not read: 1");
        expect("a new minute");
    }

    #[test]
    fn a_loss_is_told_when_its_minute_ends_though_no_message_follows() {
        let queue = Arc::<Queue>::default();
        let earlier = Instant::now() - PERIOD + Duration::from_millis(50);
        (0..LIMIT + 3).for_each(|_| queue.add(Level::INFO, "flood", earlier));
        let last = serve(&queue).iter().nth(LIMIT + 1).unwrap();
        assert!(last.ends_with("not read: 3\n"), "{last}");
    }

    #[test]
    fn a_reader_that_has_stopped_holds_up_nobody_and_learns_what_it_missed() {
        let (queue, start) = (Arc::<Queue>::default(), Instant::now());
        let lines = serve(&queue);
        queue.add(Level::INFO, "first", start);
        stent_testkit::wait_until(|| queue.state.lock().is_writing);
        for minute in 1..=LIMIT as u32 + 5 {
            queue.add(Level::INFO, "more", start + PERIOD * minute);
        }
        assert_eq!(queue.state.lock().lines.len(), LIMIT);
        queue.flush(Duration::from_millis(10));
        let last = lines.iter().nth(1 + LIMIT).unwrap();
        assert!(last.ends_with("not read: 5\n"), "{last}");
    }
}
