//! `stent cpu`.

mod baseline;
mod list;
mod show;

use std::fmt::Display;

use stent::cpu::Host;

use crate::failure::Failure;
use crate::output;

/// List CPU models, find one that hosts share, and explain a VM's processor
#[derive(clap::Args)]
pub struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Command {
    /// List the CPU models, and which of them this host can run
    List,
    /// Print this host's facts as JSON, for `stent cpu baseline`
    Dump,
    Baseline(Box<baseline::Arguments>),
    Show(Box<show::Arguments>),
}

pub fn run(arguments: Arguments) -> Result<(), Failure> {
    match arguments.command {
        Command::List => list::run(arguments.json),
        Command::Dump => output::print(&(Host::this()?.dump() + "\n")),
        Command::Baseline(baseline) => baseline::run(*baseline, arguments.json),
        Command::Show(show) => show::run(*show, arguments.json),
    }
}

fn hex(bits: u64) -> String {
    format!("{bits:#x}")
}

/// Lines up the first two columns.
fn table(rows: &[[String; 3]]) -> String {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let [first, second] = [0, 1].map(|column| width(column).unwrap_or(0));
    let line = |[a, b, c]: &[String; 3]| format!("{a:first$}  {b:second$}  {c}\n");
    rows.iter().map(line).collect()
}

/// A label, and its text wrapped beside it.
fn field(label: &str, text: impl Display) -> String {
    const INDENT: usize = 14;
    const WIDTH: usize = 100;
    let (mut lines, mut line) = (String::new(), format!("{label:INDENT$}"));
    for word in text.to_string().split_whitespace() {
        if line.len() > INDENT && line.len() + word.len() >= WIDTH {
            lines += &(line + "\n");
            line = " ".repeat(INDENT);
        }
        line += &format!(" {word}");
    }
    lines + &line + "\n"
}
