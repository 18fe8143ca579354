//! What it takes to make 320 linked clones of a VM like Windows', durably, beside `qemu-img create`
//! in a loop and beside writing as many bytes to one file.
//!
//!     cargo bench --bench clone
//!
//! The run fails if stent takes ten seconds.

#[path = "support/arguments.rs"]
#[expect(dead_code, reason = "this benchmark has no parts")]
mod arguments;

use std::convert::Infallible;
use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::process::{Command, ExitCode};
use std::time::Instant;

use stent_bench::{Estimate, Verdict, interleave};
use stent_testkit::{names_in, output, ovmf};

use arguments::Arguments;

const STENT: &str = env!("CARGO_BIN_EXE_stent");
const COUNT: usize = 320;
const ROUNDS: usize = 7;
const TARGET_SECONDS: f64 = 10.0;

/// It fills `new`, beside the VM in `golden`.
type Contestant = fn(&Path);

const CONTESTANTS: [(&str, Contestant); 3] = [
    ("stent clone", ours),
    ("qemu-img create, cp", qemu_img),
    ("one write + fsync", floor),
];

fn stent(directory: &Path, words: &str) {
    output(
        Command::new(STENT)
            .args(words.split(' '))
            .current_dir(directory),
    );
}

fn ours(directory: &Path) {
    stent(
        directory,
        &format!("clone golden new/desk --linked --sysprepped --count {COUNT}"),
    );
    assert_eq!(names_in(&directory.join("new")).len(), COUNT);
}

/// These have no identities and no answer files, and are flushed once.
fn qemu_img(directory: &Path) {
    let script = format!(
        "for n in $(seq {COUNT}); do
            mkdir new/$n
            qemu-img create -q -f qcow2 -F raw -b $PWD/golden/system.raw new/$n/system.qcow2
            cp golden/uefi-vars.fd golden/vm.toml new/$n
        done
        sync -f new"
    );
    output(
        Command::new("sh")
            .args(["-ec", &script])
            .current_dir(directory),
    );
}

/// The variable stores are nearly all of a clone's bytes.
fn floor(directory: &Path) {
    let store = fs::read(directory.join("golden/uefi-vars.fd")).unwrap();
    let mut file = File::create(directory.join("new/floor")).unwrap();
    (0..COUNT).for_each(|_| file.write_all(&store).unwrap());
    file.sync_all().unwrap();
}

fn seconds(directory: &Path, contestant: Contestant) -> f64 {
    for leftover in ["new", "golden/system.raw.clones"] {
        _ = fs::remove_dir_all(directory.join(leftover));
    }
    fs::create_dir(directory.join("new")).unwrap();
    rustix::fs::syncfs(File::open(directory).unwrap()).unwrap();
    let start = Instant::now();
    contestant(directory);
    start.elapsed().as_secs_f64()
}

fn main() -> ExitCode {
    if let Err(status) = Arguments::read(&[]) {
        return status;
    }
    let directory = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let directory = directory.path();
    fs::create_dir(directory.join("golden")).unwrap();
    fs::copy(ovmf::ENROLLED, directory.join("golden/uefi-vars.fd")).unwrap();
    stent(directory, "disk create golden/system.raw 80G");
    let settings = "cpus = 2\nmemory = '4G'\nsecure-boot = true\ntpm = true\nserial = 'serial.log'\n\
                    [[disk]]\npath = 'system.raw'\nserial = 'SYSTEM'\n[[net]]\nforward = ['13389:3389']\n";
    fs::write(directory.join("golden/vm.toml"), settings).unwrap();

    let start = || Ok::<_, Infallible>(CONTESTANTS.to_vec());
    let Ok(all) = interleave(ROUNDS, 1, start, |it| Ok(seconds(directory, it.1)));
    println!("Making {COUNT} linked clones, over {ROUNDS} rounds:\n");
    for ((name, _), turns) in CONTESTANTS.iter().zip(&all) {
        let (time, ratio) = (turns.median(|it| *it), all[0].ratio_to(turns, |it| *it));
        println!("{name:<20} {time:>6.2} s   stent takes {ratio} times that");
    }
    let verdict = Estimate::of(&all[0].per_boot(|it| *it)).at_most(TARGET_SECONDS);
    println!("\nUnder {TARGET_SECONDS} s: {verdict}");
    ExitCode::from(u8::from(verdict == Verdict::Missed))
}
