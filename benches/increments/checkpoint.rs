//! How long a guest that keeps writing stands still for a checkpoint, by the size of its disk.

use std::convert::Infallible;
use std::fs;
use std::process::Command;
use std::thread;
use std::time::Instant;

use stent_bench::Verdict;
use stent_guests::Console;
use stent_testkit::{Process, output, wait_until};
use tempfile::TempDir;

use crate::scene::{Bench, DISK, Disk, GRANULE, KERNEL, TIB};

/// Each disk's name, size and granules of data.
const DISKS: [(&str, u64, u64); 2] = [
    ("1 GiB, with 16 MiB of data", 1 << 30, 256),
    ("2 TiB, with 1 GiB of data", 2 * TIB, 16384),
];
const MOST_RATIO: f64 = 1.5;

struct Guest {
    _process: Process,
    console: Console,
    directory: TempDir,
}

/// The guest's longest stalls, in milliseconds.
struct Stalls {
    create: f64,
    delete: f64,
    /// In as long a time with nothing to do.
    floor: f64,
}

pub fn measure(bench: &Bench) -> bool {
    let (boots, turns) = if bench.is_quick { (1, 3) } else { (9, 7) };
    let start = || Ok::<_, Infallible>(DISKS.map(|it| Guest::start(it.1, it.2)).into());
    let Ok(results) = stent_bench::interleave(boots, turns, start, |it| Ok(it.take_turn()));

    println!("\nThe guest's longest stall for a checkpoint, in ms:");
    println!("{:<30}  create  delete  neither", "");
    for ((name, ..), turns) in DISKS.iter().zip(&results) {
        println!(
            "  {name:<28}{:>8.1}{:>8.1}{:>9.1}",
            turns.median(|it| it.create),
            turns.median(|it| it.delete),
            turns.median(|it| it.floor)
        );
    }
    let ratio = results[1].ratio_to(&results[0], |it| it.create);
    let verdict = ratio.at_most(MOST_RATIO);
    println!("  To create, large / small: {ratio}. At most {MOST_RATIO}: {verdict}");
    verdict != Verdict::Missed
}

fn stent(directory: &TempDir, words: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_stent"));
    command.args(words.split(' ')).current_dir(directory);
    (command.env("STENT_LOG", "warn")).env("STENT_RUNTIME_DIR", directory.path().join("run"));
    command
}

impl Guest {
    fn start(size: u64, places: u64) -> Self {
        let directory = TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let (path, filled, direct) = (directory.path(), GRANULE, true);
        let disk = Disk {
            size,
            places,
            filled,
            direct,
        };
        disk.create(&path.join(DISK));
        fs::write(path.join(KERNEL), stent_guests::BENCH_GUEST).unwrap();
        let settings = format!("kernel = '{KERNEL}'\nmemory = '64M'\n[[disk]]\npath = '{DISK}'\n");
        fs::write(path.join("vm.toml"), settings).unwrap();
        let (child, mut console) = Console::spawn(&mut stent(&directory, "run .")).unwrap();
        let _process = Process(child);
        console.until("ready");
        console.send("dirty 1 1 16");
        console.until("working");
        wait_until(|| path.join("control.sock").exists());
        // So that the disk is tracked, as it is on a host with nightly backups.
        output(&mut stent(&directory, "backup . full --format=qcow2"));
        output(&mut stent(&directory, "pause ."));
        Self {
            _process,
            console,
            directory,
        }
    }

    fn take_turn(&mut self) -> Stalls {
        let run = |words| move |directory: &TempDir| _ = output(&mut stent(directory, words));
        run("resume .")(&self.directory);
        let start = Instant::now();
        let create = self.stall_during(run("checkpoint create . point"));
        let time = start.elapsed();
        let delete = self.stall_during(run("checkpoint delete . point"));
        let floor = self.stall_during(|_| thread::sleep(time));
        run("pause .")(&self.directory);
        Stalls {
            create,
            delete,
            floor,
        }
    }

    fn stall_during(&mut self, work: impl FnOnce(&TempDir)) -> f64 {
        self.longest_stall();
        work(&self.directory);
        self.longest_stall()
    }

    /// Since it was last asked. The guest checks its disk too.
    fn longest_stall(&mut self) -> f64 {
        self.console.send("check");
        let answer = self.console.line();
        let micros: f64 = answer.split(' ').nth(1).unwrap().parse().unwrap();
        micros / 1000.0
    }
}
