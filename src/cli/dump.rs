//! `stent dump`.

use std::path::{self, PathBuf};

use indicatif::HumanBytes;
use stent::control::api::Dump;

use crate::control::Question;
use crate::failure::{Failure, failure};
use crate::{jobs, output, progress};

/// Write a guest's memory and registers to a file, for a debugger
///
/// The file is an ELF core, which gdb reads and QEMU's `elf2dmp` turns into a dump for WinDbg. It
/// holds all that the guest had in memory, so only the VM's user can read it. The guest is paused
/// meanwhile, and then goes on as it was. Ctrl-C calls it off.
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    question: Question,
    /// The file to make, which must not exist
    #[arg(value_parser = output::destination())]
    file: PathBuf,
    /// Print the job's id and return at once. `stent jobs` follows or cancels it
    #[arg(long)]
    detach: bool,
}

pub fn run(arguments: Arguments) -> Result<(), Failure> {
    let (question, file) = (arguments.question, arguments.file);
    let client = question.target.client()?;
    let path = path::absolute(&file)
        .map_err(|error| failure!(Usage, "cannot dump to {file:?}: {error}; check the path"))?;
    if arguments.detach {
        return jobs::print_id(&client.start_dump(&Dump::to(path))?, question.json);
    }
    let dumped = client.dump(&Dump::to(path), progress::show())?;
    let (size, file) = (HumanBytes(dumped.written_bytes), file.display());
    let text = format!("Dumped {size} of memory to {file}.\n");
    question.answer(dumped, &text)
}
