//! `stent top`.

mod rates;
mod screen;
mod tables;

use std::io::{self, Write};
use std::thread;
use std::time::Duration;

use stent_host::text::printable_lines;
use stent_registry::Survey;

use crate::failure::Failure;
use crate::running::{self, PATIENCE};
use rates::Frame;
use screen::FullScreen;
use tables::Order;

/// Show every VM's exits by cause, halt polling, run-queue delay and disk load
///
/// Root sees every user's VMs. On a terminal it fills the screen until you press q. Anywhere else
/// it prints one report after another.
#[derive(clap::Args)]
pub struct Arguments {
    /// Print each report as one line of JSON
    #[arg(long)]
    json: bool,
    /// Print one report, over one interval, and exit
    #[arg(long)]
    once: bool,
    /// The time between reports
    #[arg(long, value_name = "SECONDS", default_value = "1", value_parser = running::seconds)]
    interval: Duration,
    /// What puts a VM at the top
    #[arg(long, value_enum, default_value_t)]
    sort: Order,
}

pub fn run(arguments: Arguments) -> Result<(), Failure> {
    let outcome = match !arguments.json && !arguments.once && FullScreen::is_possible() {
        true => {
            FullScreen::open().and_then(|screen| screen.show(arguments.interval, arguments.sort))
        }
        false => print(&arguments),
    };
    crate::output::check_printed(outcome)
}

fn print(arguments: &Arguments) -> io::Result<()> {
    let mut earlier = Survey::of_host(PATIENCE);
    loop {
        thread::sleep(arguments.interval);
        let later = Survey::of_host(PATIENCE);
        let mut frame = Frame::between(&earlier, &later);
        arguments.sort.apply(&mut frame);
        let text = match arguments.json {
            true => serde_json::to_string(&frame)?,
            false => tables::report(&frame).join("\n"),
        };
        let gap = if arguments.json || arguments.once {
            ""
        } else {
            "\n"
        };
        writeln!(io::stdout(), "{}{gap}", printable_lines(&text))?;
        if arguments.once {
            return Ok(());
        }
        earlier = later;
    }
}
