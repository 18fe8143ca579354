//! Two hosts, `a` and `b`, that each reach one disk by a device or a mount of their own, and a
//! guest that keeps a ledger on it.

use std::cell::Cell;
use std::fs;
use std::ops::Deref;
use std::path::Path;

use crate::harness::{Process, Site};
use crate::proxy::{Message, Proxy};

pub struct Hosts {
    site: Site,
    /// The latest write that any of the guests has called flushed.
    flushed: Cell<u64>,
}

impl Deref for Hosts {
    type Target = Site;

    fn deref(&self) -> &Site {
        &self.site
    }
}

/// A migration that waits for one message.
pub struct Held {
    pub destination: Process,
    pub command: Process,
    pub proxy: Proxy,
}

impl Held {
    /// Cuts the source off, and leaves the message on its way.
    #[track_caller]
    pub fn strand_the_source(&mut self) {
        self.proxy.cut_off_the_source();
        self.command.expect(7, &[]);
    }
}

impl Hosts {
    pub fn new() -> Option<Self> {
        let (site, flushed) = (Site::new("")?, Cell::new(0));
        Some(Self { site, flushed })
    }

    /// Writes a directory's settings. `keys` are the disk's other lines.
    pub fn give(&self, host: &str, disk: impl AsRef<Path>, keys: &str) {
        let (kernel, disk) = (self.path("guest.elf"), disk.as_ref());
        let settings = format!(
            "kernel = {kernel:?}\nmemory = \"16M\"\n[[disk]]\npath = {disk:?}\nserial = \"ledger\"\n{keys}"
        );
        fs::create_dir_all(self.path(host)).unwrap();
        fs::write(self.path(host).join("vm.toml"), settings).unwrap();
    }

    /// `arguments` follow `stent run`, and start with the directory.
    #[track_caller]
    pub fn boot(&self, arguments: &str) -> Process {
        self.greet(self.spawn(&format!("run {arguments}")), arguments)
    }

    /// Checks that a guest which is booting finds every flushed write.
    #[track_caller]
    pub fn greet(&self, mut vm: Process, arguments: &str) -> Process {
        vm.console.until("ready");
        vm.console.send("ledger");
        let found: u64 = vm.console.until("working")[0].parse().unwrap();
        assert!(found >= self.flushed.get(), "it found only {found} writes");
        self.status_of(&vm, arguments.split(' ').next().unwrap());
        self.audit(&mut vm);
        vm
    }

    /// Checks that the guest runs in `vm`, and that the disk has its writes and no other's.
    #[track_caller]
    pub fn audit(&self, vm: &mut Process) {
        vm.console.send("check");
        let flushed = vm.console.line().parse().unwrap();
        assert!(flushed > self.flushed.replace(flushed));
    }

    #[track_caller]
    pub fn stop(&self, host: &str, mut vm: Process) {
        self.audit(&mut vm);
        self.expect(&format!("stop {host} --force"), 0, &[]);
        vm.expect(1, &[]);
    }

    #[track_caller]
    pub fn migrate(&self, mut source: Process, from: &str, to: &str) -> Process {
        let mut destination = self.await_guest(&format!("{to} --incoming in.sock"));
        self.expect(
            &format!("migrate {from} in.sock --timeout 60 --downtime 5000"),
            0,
            &[],
        );
        source.expect(0, &[]);
        self.status_of(&destination, to);
        self.audit(&mut destination);
        destination
    }

    /// Starts a migration from `a` to `b`.
    #[track_caller]
    pub fn hold(&self, message: Message) -> Held {
        let destination = self.await_guest("b --incoming in.sock");
        let proxy = Proxy::holding(self, message);
        let command = self.spawn("migrate a proxy.sock --timeout 60 --downtime 5000");
        proxy.wait_for_the_message();
        Held {
            destination,
            command,
            proxy,
        }
    }

    /// Leads a migration past which each side takes the other for one of the first release, whose
    /// offer has no disks.
    pub fn as_the_first_release(&self) {
        Proxy::start(self, |kind, body| {
            if kind == Message::Offer as u32 {
                let mut offer: serde_json::Value = serde_json::from_slice(body).unwrap();
                offer.as_object_mut().unwrap().remove("disks").unwrap();
                *body = offer.to_string().into();
            } else if kind == Message::Accept as u32 {
                assert!(body.is_empty(), "the first release takes no terms");
            }
        });
    }
}
