//! Traffic between the host and a guest, on a card of any model and through a migration.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use stent_testkit::ip;

use crate::support::{Debian, Run, on_host};

const SIZE: usize = 1 << 20;
const PATIENCE: Duration = Duration::from_secs(400);
const USE_LEASE: &str = "[ $1 != bound ] || { ip address add $ip/$mask dev $interface && \
    echo leased $ip/$mask via ${router:-none}; [ -z $router ] || ip route add default via $router; }";

/// `br0`, where the host is 192.0.2.1.
pub fn make_bridge() {
    ip("link add br0 type bridge");
    ip("address add 192.0.2.1/24 dev br0");
    // Or the bridge would take the address of whichever tap it has.
    ip("link set br0 address 02:00:00:00:00:01 up");
}

fn write_script(guest: &mut Debian, path: &str, line: &str) {
    guest.run(&format!(
        "printf '#!/bin/sh\\n%s\\n' '{line}' >{path} && chmod +x {path}"
    ));
}

pub fn lease(guest: &mut Debian, interface: &str) -> String {
    write_script(guest, "/tmp/lease", USE_LEASE);
    guest.run(&format!(
        "ip link set {interface} up && \
         udhcpc -f -q -n -t 100 -i {interface} -s /tmp/lease"
    ))
}

/// Starts a server on a vCPU. It takes [`SIZE`] bytes, and sends their checksum and then them.
pub fn serve(guest: &mut Debian, port: u16, cpu: u16) {
    let take = format!("dd bs=64k count={} iflag=fullblock status=none", SIZE >> 16);
    let echo = format!("{take} of=/tmp/data && md5sum </tmp/data && cat /tmp/data");
    write_script(guest, "/tmp/echo", &echo);
    guest.run(&format!(
        "taskset -c {cpu} nc -ll -p {port} -e /tmp/echo >/dev/null 2>&1 & \
         until grep -qi ':{port:04x} ' /proc/net/tcp*; do sleep 0.2; done"
    ));
}

/// Sends random bytes to [`serve`], and checks both what it got and what comes back.
pub fn exchange(guest: &Debian, address: &str) {
    let mut data = vec![0; SIZE];
    let mut random = File::open("/dev/urandom").unwrap();
    random.read_exact(&mut data).unwrap();
    let path = guest.directory.path().join("sent");
    fs::write(&path, &data).unwrap();
    let checksum = on_host(Command::new("md5sum").stdin(File::open(path).unwrap())) + "\n";

    let mut stream = TcpStream::connect(address).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream.set_write_timeout(Some(PATIENCE)).unwrap();
    stream.write_all(&data).unwrap();
    let mut answer = vec![0; checksum.len() + SIZE];
    stream.read_exact(&mut answer).unwrap();
    let (theirs, echo) = answer.split_at(checksum.len());
    assert_eq!(String::from_utf8_lossy(theirs), checksum);
    assert!(echo == data, "the bytes came back changed");
}

/// Moves the guest to what `start` runs in the directory `to`, with one more option.
pub fn migrate(guest: &mut Debian, to: &Path, start: impl FnOnce(&str) -> Run) -> Run {
    let address = format!("unix:{}", to.join("in.sock").display());
    let destination = start(&format!("--incoming {address}"));
    wait_until("the destination", || {
        destination.messages().contains("waiting for the guest")
    });
    let mut command = Command::new(env!("CARGO_BIN_EXE_stent"));
    // An emulated host copies too slowly for the usual limit.
    command.args(["migrate", ".", &address, "--downtime", "5000", "--json"]);
    println!("{}", on_host(command.current_dir(&guest.directory)));
    guest.stent.expect_clean_exit();
    destination
}

pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "waited in vain for {what}");
        thread::sleep(Duration::from_millis(200));
    }
}

/// One TCP connection that stays busy.
pub struct Echo {
    echoed: Arc<AtomicU64>,
    is_over: Arc<AtomicBool>,
    thread: JoinHandle<()>,
}

impl Echo {
    pub fn start(guest: &mut Debian, address: &str) -> Self {
        guest.run(
            "nc -l -p 7000 -e cat >/dev/null 2>&1 & \
             until grep -qi ':1b58 ' /proc/net/tcp*; do sleep 0.2; done",
        );
        let stream = TcpStream::connect((address, 7000)).unwrap();
        let (echoed, is_over) = (Arc::<AtomicU64>::default(), Arc::<AtomicBool>::default());
        let shared = (echoed.clone(), is_over.clone());
        let thread = thread::spawn(move || echo(stream, &shared.0, &shared.1));
        Self {
            echoed,
            is_over,
            thread,
        }
    }

    /// How many have come back.
    pub fn blocks(&self) -> u64 {
        assert!(!self.thread.is_finished(), "the TCP stream has broken");
        self.echoed.load(SeqCst)
    }

    pub fn finish(self) {
        self.is_over.store(true, SeqCst);
        self.thread.join().expect("the TCP stream is intact");
    }
}

/// Sends numbered blocks down one connection, and checks each one's echo.
fn echo(mut stream: TcpStream, echoed: &AtomicU64, is_over: &AtomicBool) {
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream.set_nodelay(true).unwrap();
    while !is_over.load(SeqCst) {
        let block = echoed.load(SeqCst).to_le_bytes().repeat(1024);
        let mut back = vec![0; block.len()];
        stream.write_all(&block).unwrap();
        stream.read_exact(&mut back).unwrap();
        assert!(back == block, "a block came back changed");
        echoed.fetch_add(1, SeqCst);
        thread::sleep(Duration::from_millis(50));
    }
}
