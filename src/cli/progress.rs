//! Showing long work on standard error: a bar on a terminal, and otherwise a line now and then.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use stent::control::api::Progress;

use crate::log;

const LINE_INTERVAL: Duration = Duration::from_secs(10);
const BYTES: &str = "{msg} {wide_bar} {bytes}/{total_bytes}, {bytes_per_sec}, {eta} left";
const ITEMS: &str = "{msg} {wide_bar} {pos}/{len}";

/// Dropping it clears the bar.
pub struct Bar {
    bar: ProgressBar,
    spell: fn(u64) -> String,
    last_line: Instant,
}

impl Bar {
    pub fn of_bytes() -> Self {
        Self::new(BYTES, |bytes| HumanBytes(bytes).to_string())
    }

    pub fn of_items() -> Self {
        Self::new(ITEMS, |count| count.to_string())
    }

    fn new(template: &str, spell: fn(u64) -> String) -> Self {
        let style = ProgressStyle::with_template(template).expect("the template is valid");
        let bar = ProgressBar::no_length().with_style(style);
        if !bar.is_hidden() {
            log::set_bar_shown(true);
        }
        Self {
            bar,
            spell,
            last_line: Instant::now(),
        }
    }

    pub fn show(&mut self, step: &str, done: u64, total: u64) {
        if !self.bar.is_hidden() {
            self.bar.set_length(total);
            self.bar.set_position(done);
            self.bar.set_message(step.to_owned());
        } else if self.last_line.elapsed() >= LINE_INTERVAL {
            self.last_line = Instant::now();
            let (done, total) = ((self.spell)(done), (self.spell)(total));
            tracing::info!("{step}: {done} of {total}");
        }
    }
}

/// The callback for work that only ending the command calls off. The bar lasts as long as it does.
pub fn show<P: Into<Progress>>() -> impl FnMut(P) -> ControlFlow<()> {
    let mut bar = Bar::of_bytes();
    move |now| {
        let now = now.into();
        bar.show(&now.step, now.done, now.total);
        ControlFlow::Continue(())
    }
}

impl Drop for Bar {
    fn drop(&mut self) {
        if !self.bar.is_hidden() {
            self.bar.finish_and_clear();
            log::set_bar_shown(false);
        }
    }
}
