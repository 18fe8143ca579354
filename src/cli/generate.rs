//! `stent generate`.

use std::path::{Path, PathBuf};
use std::{fs, io};

use clap::{Command, CommandFactory, ValueHint};
use clap_complete::Shell;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, bold, roman};

use crate::Cli;
use crate::failure::{Failure, failure};
use crate::output;

/// Make shell completions and man pages for this stent
#[derive(clap::Args)]
pub struct Arguments {
    #[command(subcommand)]
    product: Product,
}

#[derive(clap::Subcommand)]
enum Product {
    /// Print a shell's completion script
    Completions {
        /// The shell that will read it
        shell: Shell,
    },
    /// Write a man page for each command
    Man {
        /// Where they go, such as ~/.local/share/man/man1
        #[arg(value_name = "DIR", value_hint = ValueHint::DirPath, value_parser = crate::output::destination())]
        directory: PathBuf,
    },
}

pub fn run(arguments: Arguments) -> Result<(), Failure> {
    match arguments.product {
        Product::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "stent", &mut script);
            output::print(&String::from_utf8_lossy(&script))
        }
        Product::Man { directory } => {
            let mut command = Cli::command().disable_help_subcommand(true);
            command.build();
            let written = fs::create_dir_all(&directory);
            let written = written.and_then(|()| write_pages(&command, &directory));
            written.map_err(|error| {
                let directory = directory.display();
                failure!(Usage, "cannot write to {directory}: {error}; name another")
            })
        }
    }
}

fn write_pages(command: &Command, directory: &Path) -> io::Result<()> {
    let man = Man::new(command.clone());
    let title = man.get_filename().trim_end_matches(".1").to_uppercase();
    // An empty date must still be an argument of `.TH`.
    let man = man.title(title).date("\"\"").manual("stent manual");
    let man = man.source(concat!("stent ", env!("CARGO_PKG_VERSION")));

    let mut page = Vec::new();
    man.render(&mut page)?;
    let mut end = Roff::new();
    end.control("SH", ["SEE ALSO"]).text([
        bold("stent"),
        roman("(1), "),
        bold("vm.toml"),
        roman("(5), and the manual that starts at /usr/share/doc/stent/README.md"),
    ]);
    // Flags and paths must not be hyphenated or stretched.
    let page = String::from_utf8_lossy(&page).replacen(".SH ", ".ad l\n.nh\n.SH ", 1);
    let page = page + &end.to_roff();
    fs::write(directory.join(man.get_filename()), page)?;

    let mut shown = command.get_subcommands().filter(|it| !it.is_hide_set());
    shown.try_for_each(|subcommand| write_pages(subcommand, directory))
}
