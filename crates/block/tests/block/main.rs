//! Images and the engine on real files and loop devices, with other people's tools as judges.

#![expect(unsafe_code, reason = "submitting memory to an engine is unsafe")]

mod devices;
mod direct;
mod discs;
mod engine;
mod formats;
mod instant;
mod locks;
mod mirror;
mod model;
mod opening;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use stent_block::{
    Backend, Direct, Engine, Event, Image, IoError, OpenOptions, Operation, Segment,
};
use stent_testkit::skip;
use tempfile::TempDir;

const WRITABLE: OpenOptions = OpenOptions {
    read_only: false,
    direct: Direct::Off,
    format: None,
    backing: false,
    shared: false,
    dormant: false,
    fencing: stent_block::Fencing::External,
};
const READ_ONLY: OpenOptions = OpenOptions {
    read_only: true,
    ..WRITABLE
};
const DIRECT: OpenOptions = OpenOptions {
    direct: Direct::On,
    ..WRITABLE
};

/// A directory on the build's file system: `/tmp` may be one without direct I/O.
struct Scratch(TempDir);

impl Scratch {
    fn new() -> Self {
        Self(TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn file(&self, name: &str, contents: &[u8]) -> PathBuf {
        fs::write(self.path(name), contents).unwrap();
        self.path(name)
    }
}

/// Bytes that differ from sector to sector.
fn pattern(length: usize, seed: u8) -> Vec<u8> {
    let period: Vec<u8> = (0..=250).map(|byte| byte ^ seed).collect();
    let mut bytes = period.repeat(length.div_ceil(period.len()));
    bytes.truncate(length);
    bytes
}

/// One engine of each kind.
fn engines() -> Vec<Engine> {
    let ring = Engine::with_backend("test", Backend::IoUring)
        .inspect_err(|error| skip(&format!("io_uring is unavailable: {error}")));
    let threads = Engine::with_backend("test", Backend::Threads).unwrap();
    ring.into_iter().chain([threads]).collect()
}

/// Waits for every request in flight, and returns the results in the order of their tokens.
fn drain(engine: &mut Engine) -> Vec<Result<(), IoError>> {
    let mut events = Vec::new();
    while engine.in_flight() > 0 {
        engine.turn(true, &mut events).unwrap();
    }
    let mut results: Vec<_> = events
        .into_iter()
        .map(|event| match event {
            Event::Done { token, result } => (token, result),
            Event::Doorbell { .. } => panic!("nobody rang"),
        })
        .collect();
    results.sort_by_key(|entry| entry.0);
    results.into_iter().map(|entry| entry.1).collect()
}

fn run<'a>(
    engine: &mut Engine,
    image: &Image,
    operation: Operation,
    buffers: impl IntoIterator<Item = &'a mut [u8]>,
) -> Result<(), IoError> {
    // SAFETY: the buffers stay borrowed until the request is over.
    unsafe { engine.submit(image, operation, buffers.into_iter().map(Segment::from), 0) };
    drain(engine).pop().unwrap()
}

fn write(offset: u64) -> Operation {
    Operation::Write { offset, fua: false }
}

#[track_caller]
fn succeed(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// Checks that the open fails, naming the path and saying all of `words`, and changes nothing.
#[track_caller]
fn assert_refused(path: &Path, options: &OpenOptions, words: &[&str]) {
    let snapshot = || {
        let metadata = fs::metadata(path).ok().filter(fs::Metadata::is_file)?;
        Some((metadata.modified().unwrap(), fs::read(path).unwrap()))
    };
    let before = snapshot();
    let message = Image::open(path, options).unwrap_err().to_string();
    for word in words.iter().chain([&path.to_str().unwrap()]) {
        assert!(message.contains(word), "no {word:?} in {message:?}");
    }
    assert!(snapshot() == before, "the file changed");
}
