//! `vm.toml` and flags' values, and the other small inputs. Settings are only parsed: no VM starts.

pub(crate) mod kernel;
mod messages;
pub(crate) mod text;
mod variables;

use std::fmt::{Display, Write};
use std::fs;
use std::path::Path;
use std::str::FromStr;
use std::sync::LazyLock;

use stent_cpu::{Dump, HostFacts, Plan, Wishes};
use stent_vmm::{
    Cdrom, Config, Disk, HaltPoll, HugePages, IdList, IoPoll, IoThreads, MigrationAddress, Net,
    PmuEvents, Serial, Size, Timeout, VhostUserScsi, Vnc,
};

use crate::{Input, scratch};
use text::edited;

const CPUS: &str = "4|sockets=2,cores=3,threads=2";
const CPU: &str = "host|host,-avx2,+x2apic|x86-64-v2|x86-64-v3,+aes";
const HYPERV: &str = "auto|minimal|off|auto,-apicv|relaxed,vpindex,time,synic,stimer";
const SIZE: &str = "4G|4 GiB|4096mb|1.5T";
const TIME: &str = "50us|90s|15min|off|auto";
const LIST: &str = "2-5,8|0";
const VNC: &str = "none|vnc.sock|127.0.0.1:5900|[::1]:1|:1";
const EVENTS: &str = "cycles,instructions|r003c|0x3c";
const SWITCH: &str = "true|off";

/// Each key with values that it takes.
type Keys = &'static [(&'static str, &'static str)];

const KEYS: Keys = &[
    ("version|machine", "1"),
    (
        "kernel|initrd|cmdline|firmware|uefi-vars|system_serial",
        "auto|é/../a b",
    ),
    ("cpus", CPUS),
    ("cpu", CPU),
    ("hyperv", HYPERV),
    ("memory", SIZE),
    (
        "tpm|agent|nested|compat|secure-boot|dedicated-cores",
        SWITCH,
    ),
    ("halt-poll|io-poll|stop-timeout", TIME),
    ("pin-vcpus|pin-io|numa-nodes|io-threads", LIST),
    ("hugepages", "transparent|2M|1G"),
    ("pmu", "off|emulated"),
    ("pmu-events", EVENTS),
    ("uuid|generation-id", "6f1d2c3b-4a59-4687-9a0b-1c2d3e4f5061"),
    ("display", "none|1280x800"),
    ("vnc", VNC),
    ("serial", "stdio|none|log"),
    (
        "rtc|xsave|unknown-msrs|on-reboot",
        "local|match|ignore|stop",
    ),
];
const DISK: Keys = &[
    ("serial|reservations", "a1"),
    ("bus", "scsi|sata"),
    ("readonly|direct|backing|shared", SWITCH),
    ("format", "raw|qcow2"),
    ("target|iops", "7"),
    ("bandwidth|discard-granularity", "64K"),
    ("sector-size", "512e|4Kn"),
    ("on-error", "pause"),
];
const NET: Keys = &[
    ("tap|bridge", "tap0"),
    ("mac", "52:54:00:12:34:56|52-54-00-12-34-56"),
    ("queues", "4"),
    ("forward", "3389|13389:3389|0.0.0.0:1:2|[::1]:5353:53/udp"),
];
const ADAPTER: Keys = &[("queues|queue-size", "16")];
const TABLES: [(&str, Keys); 4] = [
    ("[[disk]]\npath = 'a.img'", DISK),
    ("[[cdrom]]\npath = 'a.iso'", DISK.split_at(2).0),
    ("[[net]]", NET),
    ("[[vhost-user-scsi]]\npath = 'a.sock'", ADAPTER),
];

static HOST: LazyLock<HostFacts> = LazyLock::new(|| {
    let dump = include_str!("../../../crates/cpu/tests/plan/dump-v1.json");
    Dump::from_json(dump).unwrap().facts
});

pub fn run(input: &mut Input<'_>) {
    match input.below(16) {
        ..5 => settings_file(input, scratch::directory().path()),
        5..9 => flag(input),
        9 | 10 => processor(input),
        11 | 12 => kernel::load(input, scratch::directory().path()),
        13 => variables::read(input, scratch::directory().path()),
        14 => messages::read_request(input),
        _ => messages::read_answer(input),
    }
}

fn one_of(input: &mut Input<'_>, choices: &'static str) -> &'static str {
    input.pick(&Vec::from_iter(choices.split('|')))
}

fn value(input: &mut Input<'_>, choices: &'static str) -> String {
    let choice = one_of(input, choices);
    edited(input, choice)
}

fn pairs(input: &mut Input<'_>, keys: Keys) -> Vec<(&'static str, String)> {
    let count = input.below(4);
    let pair = |_| {
        let (names, values) = input.pick(keys);
        (one_of(input, names), value(input, values))
    };
    (0..count).map(pair).collect()
}

fn settings_file(input: &mut Input<'_>, directory: &Path) {
    let (mut text, mut section) = (String::new(), ("# A VM", KEYS));
    loop {
        _ = writeln!(text, "{}", section.0);
        for (key, value) in pairs(input, section.1) {
            _ = match input.below(8) {
                ..5 => writeln!(text, "{key} = '{value}'"),
                5 => writeln!(text, "{key} = {value}"),
                6 => writeln!(text, "{key} = [\"{value}\", 1]"),
                _ => writeln!(text, "{key} = {{ {value} }}"),
            };
        }
        if !input.one_in(2) {
            break;
        }
        section = input.pick(&TABLES);
    }
    let (text, path) = (edited(input, &text), directory.join("vm.toml"));
    let load = |bytes: &[u8]| {
        fs::write(&path, bytes).unwrap();
        let config = Config::load(&path).ok()?;
        let disks = Vec::from_iter(config.disks().iter().map(Disk::to_string));
        Some(format!("{config:?} {:?} {disks:?}", config.files()))
    };
    let plain = load(text.as_bytes());
    input.reach_if(plain.is_some(), "settings");
    _ = stent_vmm::shareable_settings(&path);

    // As PowerShell would save it.
    let windows = format!("\u{FEFF}{}", text.replace('\n', "\r\n"));
    let mut bytes = Vec::from_iter(windows.encode_utf16().flat_map(u16::to_le_bytes));
    if input.one_in(2) && !text.contains(['\r', '\0']) {
        assert_eq!(load(&bytes), plain);
    } else if input.one_in(4) {
        input.damage(2, &mut bytes);
        load(&bytes[..bytes.len() - input.index(2)]);
    }
}

fn parse<T: FromStr<Err: Display>>(text: &str) -> Option<T> {
    text.parse().map_err(|error: T::Err| error.to_string()).ok()
}

/// What a value prints as must parse, as snapshots and `vm.toml` keep that.
fn parse_twice<T: FromStr<Err: Display> + Display>(text: &str) -> Option<T> {
    let shown = parse::<T>(text)?.to_string();
    let again = parse::<T>(&shown);
    assert_eq!(again.as_ref().map(T::to_string), Some(shown), "{text:?}");
    again
}

fn flag(input: &mut Input<'_>) {
    let mut options = |first: &str, keys| {
        let pairs = pairs(input, keys).into_iter();
        let text = pairs.fold(first.to_owned(), |text, (key, value)| {
            format!("{text},{key}={value}")
        });
        edited(input, &text)
    };
    let disk = options("a.img", DISK);
    _ = (
        parse::<Disk>(&disk).map(|it| it.to_string()),
        parse::<Cdrom>(&disk),
    );
    _ = (
        parse::<Net>(&options("user", NET)),
        parse::<Net>(&options("tap=tap0", NET)),
    );
    parse::<VhostUserScsi>(&options("a.sock", ADAPTER));

    let choices = input.pick(&[SIZE, TIME, LIST, VNC, EVENTS, "1280x800"]);
    let text = &value(input, choices);
    _ = (
        parse_twice::<Size>(text),
        parse::<HugePages>(text),
        parse::<IdList>(text),
    );
    _ = (
        parse::<Timeout>(text),
        parse::<HaltPoll>(text),
        parse::<IoPoll>(text),
    );
    _ = (
        parse::<IoThreads>(text),
        parse::<PmuEvents>(text),
        parse::<Serial>(text),
    );
    _ = (
        parse::<Vnc>(text),
        parse::<MigrationAddress>(text),
        parse::<stent_vmm::Display>(text),
    );
}

fn processor(input: &mut Input<'_>) {
    let wishes = Wishes {
        topology: parse_twice(&value(input, CPUS)).unwrap_or_default(),
        cpu: parse_twice(&value(input, CPU)).unwrap_or_default(),
        hyperv: parse_twice(&value(input, HYPERV)).unwrap_or_default(),
        nested: input.one_in(4),
        ..Wishes::default()
    };
    if let Ok(plan) = Plan::new(&HOST, &wishes) {
        plan.cpuid(wishes.topology.apic_ids().last().unwrap());
        input.reach_if(true, "a plan");
    }
}
