//! QEMU as a judge of our devices, through its qtest protocol.

use std::cell::RefCell;
use std::io::{BufRead, BufReader, Write};
use std::process::{ChildStdout, Command, Stdio};

use stent_testkit::Process;

pub struct Qemu(RefCell<(Process, BufReader<ChildStdout>)>);

impl Qemu {
    /// A q35 with no devices but those in `arguments`. Nothing, if the test must be skipped.
    pub fn start(arguments: &[&str]) -> Option<Self> {
        let program = stent_testkit::require_program("qemu-system-x86_64", "qemu-system-x86")?;
        let base = "-M q35 -accel tcg -nodefaults -display none -qtest stdio -qtest-log /dev/null";
        let mut child = Command::new(program)
            .args(base.split(' '))
            .args(arguments)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let replies = BufReader::new(child.stdout.take().unwrap());
        Some(Self(RefCell::new((Process(child), replies))))
    }

    /// Returns the hexadecimal digits of the answer.
    pub fn ask(&self, request: &str) -> String {
        let (Process(child), replies) = &mut *self.0.borrow_mut();
        writeln!(child.stdin.as_mut().unwrap(), "{request}").unwrap();
        let reply = replies.lines().next().unwrap().unwrap();
        let answer = reply.strip_prefix("OK").expect(&reply);
        answer.trim_start_matches(" 0x").into()
    }

    pub fn load(&self, address: u64, size: usize) -> Vec<u8> {
        let digits = self.ask(&format!("read {address} {size}"));
        let byte = |index: usize| u8::from_str_radix(&digits[2 * index..][..2], 16).unwrap();
        (0..size).map(byte).collect()
    }

    pub fn store(&self, address: u64, data: &[u8]) {
        let digits: String = data.iter().map(|byte| format!("{byte:02x}")).collect();
        self.ask(&format!("write {address} {} 0x{digits}", data.len()));
    }
}
