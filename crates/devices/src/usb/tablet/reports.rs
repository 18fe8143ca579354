//! The input that the guest has yet to read.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

const MAX_COORDINATE: u16 = 0x7FFF;
const BUTTONS: u8 = 0b111;
/// Only a guest that has stopped reading gets this far behind.
const QUEUE_LIMIT: usize = 1024;

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Report {
    buttons: u8,
    x: u16,
    y: u16,
    wheel: i8,
}

impl Report {
    pub fn new(x: u16, y: u16, buttons: u8, wheel: i8) -> Self {
        Self {
            buttons: buttons & BUTTONS,
            x: x.min(MAX_COORDINATE),
            y: y.min(MAX_COORDINATE),
            wheel: wheel.max(-i8::MAX),
        }
    }

    pub fn bytes(self) -> Vec<u8> {
        let (x, y) = (self.x.to_le_bytes(), self.y.to_le_bytes());
        [&[self.buttons][..], &x, &y, &self.wheel.to_le_bytes()].concat()
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct Reports {
    queue: VecDeque<Report>,
    /// The newest report that has left the queue.
    last_taken: Report,
    /// The newest in the queue only moves the pointer. A click or a scroll must keep its place.
    ends_in_a_move: bool,
}

impl Reports {
    pub fn push(&mut self, report: Report) {
        let newest = self.queue.back().unwrap_or(&self.last_taken);
        let is_move = report.buttons == newest.buttons && report.wheel == 0;
        if is_move && self.ends_in_a_move {
            self.queue.pop_back();
        } else if self.queue.len() >= QUEUE_LIMIT {
            self.take();
        }
        self.queue.push_back(report);
        self.ends_in_a_move = is_move;
    }

    pub fn take(&mut self) -> Option<Report> {
        self.last_taken = self.queue.pop_front()?;
        Some(self.last_taken)
    }

    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    /// Forgets the clicks, but not where the pointer is.
    pub fn skip_all(&mut self) {
        while self.take().is_some() {}
    }

    /// The last report again, without its turn of the wheel.
    pub fn repeat(&self) -> Report {
        Report {
            wheel: 0,
            ..self.last_taken
        }
    }
}
