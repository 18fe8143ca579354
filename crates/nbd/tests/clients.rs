//! The server before libnbd's and QEMU's clients, and before one that breaks the rules.

use std::io::{self, Read, Write};
use std::ops::ControlFlow;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::process::Command;
use std::{fs, thread};

use serde_json::{Value, json};
use stent_nbd::{Export, MAX_CLIENTS, Run, converse, serve};
use stent_testkit::{assert_has, output, require_program};

const MIB: u64 = 1 << 20;

/// Its second, third and sixth MiB hold data, and its third and fourth have changed.
struct Sample {
    name: &'static str,
    size: u64,
}

const DISK: Sample = Sample {
    name: "disk",
    size: 7 * MIB,
};
const VAST: Sample = Sample {
    name: "vast",
    size: 5 << 30,
};
const ODD: Sample = Sample {
    name: "odd",
    size: MIB + 77,
};
const FAILING: Sample = Sample {
    name: "failing",
    size: 7 * MIB,
};

fn run_at(offset: u64, set: &[u64]) -> Run {
    Run {
        length: MIB - offset % MIB,
        is_set: set.contains(&(offset / MIB)),
    }
}

impl Export for Sample {
    fn name(&self) -> &str {
        self.name
    }

    fn description(&self) -> &str {
        "a sample"
    }

    fn size(&self) -> u64 {
        self.size
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        if self.name == "failing" && offset + buffer.len() as u64 > 2 * MIB {
            return Err(io::Error::other("the instant is lost"));
        }
        for (at, byte) in (offset..).zip(buffer) {
            *byte = u8::from(matches!(at / MIB, 1 | 2 | 5)) * (at % 251) as u8;
        }
        Ok(())
    }

    fn allocation_at(&self, offset: u64) -> io::Result<Run> {
        Ok(run_at(offset, &[1, 2, 5]))
    }

    fn bitmap(&self) -> Option<&str> {
        (self.name != "odd").then_some("night")
    }

    fn changes_at(&self, offset: u64) -> Run {
        run_at(offset, &[2, 3])
    }
}

fn contents(export: &Sample) -> Vec<u8> {
    let mut bytes = vec![0; export.size as usize];
    export.read_at(0, &mut bytes).unwrap();
    bytes
}

fn serving(clients: impl FnOnce(&Path) + Send) {
    let directory = tempfile::tempdir().unwrap();
    let socket = directory.path().join("nbd.sock");
    let listener = UnixListener::bind(&socket).unwrap();
    thread::scope(|scope| {
        let clients = scope.spawn(|| clients(&socket));
        let tick = || match clients.is_finished() {
            true => ControlFlow::Break(()),
            false => ControlFlow::Continue(()),
        };
        serve(&listener, &[&DISK, &VAST, &ODD, &FAILING], tick).unwrap();
    });
}

fn uri(socket: &Path, name: &str) -> String {
    format!("nbd+unix:///{name}?socket={}", socket.display())
}

fn json_of(command: &mut Command) -> Vec<Value> {
    serde_json::from_str(&output(command)).unwrap()
}

#[test]
fn libnbd_lists_maps_and_copies_the_exports() {
    let Some(nbdinfo) = require_program("nbdinfo", "libnbd-bin") else {
        return;
    };
    serving(|socket| {
        let info = |arguments: &[&str], name| {
            let mut command = Command::new(&nbdinfo);
            command.args(arguments).arg("--json").arg(uri(socket, name));
            command
        };
        let list: Value = serde_json::from_str(&output(&mut info(&["--list"], ""))).unwrap();
        let [disk, _, odd, _] = &list["exports"].as_array().unwrap()[..] else {
            panic!("{list}");
        };
        assert_eq!(
            disk["contexts"],
            json!(["base:allocation", "qemu:dirty-bitmap:night"])
        );
        assert_eq!(odd["contexts"], json!(["base:allocation"]));
        assert_eq!(
            (&disk["is_read_only"], &disk["can_multi_conn"]),
            (&json!(true), &json!(true))
        );

        let map = |context| {
            let runs = json_of(&mut info(&[context], "vast"));
            let run = |it: &Value| {
                (
                    it["length"].as_u64().unwrap() / MIB,
                    it["type"].as_u64().unwrap(),
                )
            };
            Vec::from_iter(runs.iter().map(run))
        };
        assert_eq!(map("--map"), [(1, 3), (2, 0), (2, 3), (1, 0), (5114, 3)]);
        assert_eq!(
            map("--map=qemu:dirty-bitmap:night"),
            [(2, 0), (2, 1), (5116, 0)]
        );

        let copy = socket.with_file_name("copy");
        let nbdcopy = |name| {
            let mut command = Command::new("nbdcopy");
            command
                .args(["--request-size=4194304", &uri(socket, name)])
                .arg(&copy);
            command.output().unwrap()
        };
        for (name, export) in [("", &DISK), ("odd", &ODD)] {
            assert!(nbdcopy(name).status.success());
            assert!(fs::read(&copy).unwrap() == contents(export));
        }
        assert_has(nbdcopy("failing").stderr, &["Input/output error"]);
        assert!(!nbdcopy("missing").status.success());
    });
}

#[test]
fn qemu_reads_the_disk_and_its_bitmap_but_cannot_write() {
    let Some(qemu_img) = require_program("qemu-img", "qemu-utils") else {
        return;
    };
    serving(|socket| {
        let twin = socket.with_file_name("twin");
        fs::write(&twin, contents(&DISK)).unwrap();
        let compare = ["compare", "-f", "raw", "-F", "raw", &uri(socket, "disk")];
        output(Command::new(&qemu_img).args(compare).arg(twin));

        // QEMU shows what is dirty as if it were not data.
        let options = format!(
            "driver=nbd,server.type=unix,server.path={},x-dirty-bitmap=qemu:dirty-bitmap:night",
            socket.display()
        );
        let map = ["map", "--output=json", "--image-opts", &options];
        let mut dirty = json_of(Command::new(&qemu_img).args(map));
        dirty.retain(|run| run["data"] == false);
        let dirty = Vec::from_iter(dirty.iter().map(|it| json!([it["start"], it["length"]])));
        assert_eq!(dirty, [json!([2 * MIB, 2 * MIB])]);

        let write = ["-f", "raw", "-c", "write 0 512", &uri(socket, "disk")];
        let refusal = Command::new("qemu-io").args(write).output().unwrap();
        assert_has(refusal.stderr, &["ermission denied"]);
    });
}

/// What an old client, which knows only simple replies, gets for its requests.
fn simple_replies(export: &Sample, requests: &[(u16, u64, u32, &[u8])]) -> Vec<u8> {
    let mut sent = b"\0\0\0\x03IHAVEOPT\0\0\0\x01\0\0\0\0".to_vec();
    for (command, offset, length, payload) in requests {
        sent.extend(b"\x25\x60\x95\x13\0\0");
        sent.extend(
            [
                &command.to_be_bytes()[..],
                b"a cookie",
                &offset.to_be_bytes(),
            ]
            .concat(),
        );
        sent.extend([&length.to_be_bytes(), *payload].concat());
    }
    let mut received = Vec::new();
    converse(&sent[..], &mut received, &[export], || {}).unwrap_err();
    received.split_off(18 + 10)
}

fn simple_reply(error: u8) -> Vec<u8> {
    [&b"\x67\x44\x66\x98\0\0\0"[..], &[error], b"a cookie"].concat()
}

#[test]
fn what_is_refused_leaves_the_connection_in_step() {
    let requests: [(_, _, _, &[u8]); _] = [
        (1, 0, 4, b"data"),
        (4, 0, 512, b""),
        (0, u64::MAX, 2, b""),
        (0, 0, 33 << 20, b""),
        (7, 0, 512, b""),
        (99, 0, 0, b""),
        (0, MIB + 1, 2 << 20, b""),
    ];
    let mut expected = [1, 1, 22, 22, 22, 22, 0].map(simple_reply).concat();
    expected.extend(&contents(&DISK)[MIB as usize + 1..][..2 << 20]);
    assert!(simple_replies(&VAST, &requests) == expected);
}

#[test]
fn a_read_that_fails_midway_is_never_padded_out() {
    let replies = simple_replies(
        &FAILING,
        &[(0, 2 * MIB, 1, b""), (0, MIB, 2 << 20, b""), (0, 0, 1, b"")],
    );
    assert_eq!(replies[..32], [5, 0].map(simple_reply).concat());
    assert_eq!(replies.len() as u64, 32 + MIB);
}

#[test]
fn clients_are_bounded_and_those_that_idle_do_not_keep_the_server() {
    let mut idle = Vec::new();
    serving(|socket| {
        let greeted = || {
            let mut client = UnixStream::connect(socket).unwrap();
            client.read_exact(&mut [0; 18]).map(|()| client)
        };
        idle.extend((0..MAX_CLIENTS).map(|_| greeted().unwrap()));
        assert!(greeted().is_err());
        idle.pop().unwrap().write_all(b"junk").unwrap();
        stent_testkit::wait_until(|| greeted().is_ok());
    });
    assert!(idle.iter_mut().all(|it| it.read(&mut [0]).unwrap() == 0));
}
