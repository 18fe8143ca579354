//! Runs a VM inside this process: shows its console and its events, then shuts it down.
//!
//!     cargo run --example embed -- KERNEL CMDLINE [INITRD [DISK]]

use std::error::Error;
use std::io::{self, BufRead, BufReader};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};
use std::{env, thread};

use stent::{Config, Disk, Event, Serial, Vm};

const LIFETIME: Duration = Duration::from_secs(60);
const GRACE: Duration = Duration::from_secs(30);

fn main() -> Result<(), Box<dyn Error>> {
    let mut arguments = env::args().skip(1);
    let (Some(kernel), Some(cmdline)) = (arguments.next(), arguments.next()) else {
        return Err("usage: embed KERNEL CMDLINE [INITRD [DISK]]".into());
    };
    let (console, serial) = UnixStream::pair()?;
    let mut builder = Config::builder()
        .kernel(kernel)
        .cmdline(cmdline)
        .cpus("2".parse()?)
        .memory("512M".parse()?)
        .serial(Serial::stream(serial));
    if let Some(initrd) = arguments.next() {
        builder = builder.initrd(initrd);
    }
    if let Some(disk) = arguments.next() {
        builder = builder.disk(Disk::new(disk));
    }

    let vm = Vm::start(builder.build())?;
    for note in vm.notes() {
        println!("note: {note}");
    }
    // The VM closes its end of the socket when it ends.
    let printer = thread::spawn(|| print_lines(console));

    let deadline = Instant::now() + LIFETIME;
    let mut events = vm.events();
    while let Some(notice) = events.next_timeout(deadline.saturating_duration_since(Instant::now()))
    {
        match notice.event {
            Event::Ended(_) => break,
            other => println!("event: {other:?}"),
        }
    }
    let exit = vm.shutdown(GRACE)?;
    printer.join().expect("printing does not panic")?;
    println!(
        "ended: {exit:?}, after {} port exits",
        vm.stats().port_exits
    );
    Ok(())
}

fn print_lines(console: UnixStream) -> io::Result<()> {
    for line in BufReader::new(console).split(b'\n') {
        println!("guest: {}", String::from_utf8_lossy(&line?).trim_end());
    }
    Ok(())
}
