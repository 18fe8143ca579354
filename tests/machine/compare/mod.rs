//! Compares what a guest sees under stent and under QEMU's q35, on which Windows is known to boot.
//!
//! That takes in PCI, virtio, CPUID, about 4,800 MSRs, ACPI, SMBIOS and the devices' registers, at
//! power-on and after a reset. The guest boots without UEFI, so flash, fw_cfg and SMM are not compared.
//! The list of differences holds for QEMU 7.2 on AMD, and an Intel host may add CPUID and MSR lines.
//! An e1000e has a survey of its own.

mod acpi;
mod differences;
mod e1000e;
mod pattern;
mod smbios;
mod time;
pub mod twins;

use std::collections::{BTreeMap, BTreeSet};
use std::thread;

use stent_guests::Console;
use stent_testkit::require_program;

use differences::{DIFFERENCES, Difference};
use twins::{Extra, Twins, with_twins};

/// What the guest's `survey` found, by name.
type Facts = BTreeMap<String, String>;

/// Each must be among the facts of both machines, so that a blind survey can't pass.
const LANDMARKS: [&str; 12] = [
    "acpi MSFT0101 *",
    "acpi PNP0A08 _CRS *",
    "acpi route apic 31 3",
    "ahci reset dvd *",
    "ata disk word 255",
    "cpuid 0x80000001.0 edx bit 29",
    "msr 0xc0000080",
    "pci 1f.2 0x24",
    "smbios System Information UUID",
    "table FACP 112",
    "usb report 0",
    "xhci reset *",
];

#[test]
fn a_guest_sees_what_it_would_under_qemu_but_for_the_listed_differences() {
    with_twins(|twins| {
        let has = |program, package| require_program(program, package).is_some();
        if !has("acpiexec", "acpica-tools") || !has("dmidecode", "dmidecode") {
            return;
        }
        let surveys = [Extra::Screen, Extra::Tpm].map(|extra| survey(twins, extra));
        let [ours, theirs] = thread::scope(|scope| {
            let spawn = |facts| scope.spawn(|| decode(facts));
            let [screen, tpm] = surveys.map(|pair| pair.map(spawn));
            let [screen, tpm] = [screen, tpm].map(|pair| pair.map(|thread| thread.join().unwrap()));
            [0, 1].map(|side| {
                let is_about_tpm = |key: &str| {
                    ["tpm", "TPM2", "MSFT0101"]
                        .iter()
                        .any(|word| key.contains(word))
                };
                let mut facts = tpm[side].clone();
                facts.retain(|key, _| is_about_tpm(key));
                facts.extend(screen[side].clone());
                facts
            })
        });
        for (facts, landmark) in [&ours, &theirs]
            .iter()
            .flat_map(|facts| LANDMARKS.map(|mark| (facts, mark)))
        {
            let is_there = facts.keys().any(|key| pattern::matches(landmark, key));
            assert!(is_there, "a survey lacks `{landmark}`");
        }
        let complaints = judge(&differing(&ours, &theirs), DIFFERENCES);
        assert!(complaints.is_empty(), "\n{}\n", complaints.join("\n"));
    });
}

#[test]
fn an_e1000e_answers_as_qemus_does_but_for_the_listed_differences() {
    with_twins(|twins| {
        let [ours, theirs] = survey(twins, Extra::IntelCard);
        for landmark in ["e1000e nvm 63", "e1000e split frame", "e1000e msix pending"] {
            assert!(ours.contains_key(landmark), "a survey lacks `{landmark}`");
        }
        let complaints = judge(&differing(&ours, &theirs), e1000e::DIFFERENCES);
        assert!(complaints.is_empty(), "\n{}\n", complaints.join("\n"));
    });
}

/// stent's facts, then QEMU's.
fn survey(twins: &Twins, extra: Extra) -> [Facts; 2] {
    let (tpm, card) = (extra == Extra::Tpm, extra == Extra::IntelCard);
    let cmdline = format!("survey tpm={tpm} e1000e={card}");
    let mut guest = twins.stent(&cmdline, extra).start();
    let enlightenments = guest.vm.enlightenments().to_vec();
    let ours = survey_two_boots(twins, &mut guest.console);
    drop(guest);
    let theirs = twins.qemu(&cmdline, extra, &enlightenments, |qemu| {
        survey_two_boots(twins, &mut qemu.console)
    });
    [ours, theirs]
}

/// What the first boot finds, and whatever the second finds otherwise.
fn survey_two_boots(twins: &Twins, console: &mut Console) -> Facts {
    let [(mut first, first_lines), (second, second_lines)] = ["yes", "no"].map(|answer| {
        // These hold what firmware has chosen, so they are compared only with the same VMM's.
        let lines = console.until("reset?");
        let disk = twins.disk(0);
        console.send(answer);
        let text = str::from_utf8(disk.split(|&byte| byte == 0).next().unwrap()).unwrap();
        let facts = text.lines().map(|line| line.split_once(" = ").unwrap());
        let facts = facts.map(|(key, value)| (key.into(), value.into()));
        (Facts::from_iter(facts), lines)
    });
    console.until("PASS");
    let new_lines = second_lines.iter().filter(|it| !first_lines.contains(it));
    let changes = (differing(&first, &second).into_iter()).chain(new_lines.cloned());
    first.extend(changes.map(|change| (format!("a reset leaves {change}"), "yes".into())));
    first
}

/// Replaces the firmware's tables with what they say.
fn decode(mut facts: Facts) -> Facts {
    acpi::decode(&mut facts);
    smbios::decode(&mut facts);
    facts
}

/// A line of `KEY: STENT'S, QEMU'S` for each fact that differs.
fn differing(ours: &Facts, theirs: &Facts) -> Vec<String> {
    let keys: BTreeSet<_> = ours.keys().chain(theirs.keys()).collect();
    let line = |key: &String| {
        let [ours, theirs] =
            [ours, theirs].map(|facts| facts.get(key).map_or("none", String::as_str));
        (ours != theirs).then(|| format!("{key}: {ours}, {theirs}"))
    };
    keys.into_iter().filter_map(line).collect()
}

/// Names the lines that are not listed, and the listed ones that are gone.
fn judge(lines: &[String], differences: &[Difference]) -> Vec<String> {
    let mut complaints = Vec::new();
    let mut unlisted: BTreeSet<_> = lines.iter().collect();
    for difference in differences {
        for (patterns, is_required) in [(difference.always, true), (difference.sometimes, false)] {
            for pattern in patterns.iter().flat_map(|pattern| pattern::expand(pattern)) {
                if is_required && !lines.iter().any(|line| pattern::matches(&pattern, line)) {
                    complaints.push(format!("gone: {pattern} ({})", difference.reason));
                }
                unlisted.retain(|line| !pattern::matches(&pattern, line));
            }
        }
    }
    complaints.extend(unlisted.into_iter().map(|line| format!("new: {line}")));
    complaints
}

#[test]
fn a_new_difference_fails_and_so_does_one_that_has_gone() {
    let listed = "virtio-scsi queue 2: 512, 256";
    let mentions = |lines: &[&str], text: &str| {
        let lines: Vec<_> = lines.iter().map(|&line| line.into()).collect();
        judge(&lines, DIFFERENCES)
            .iter()
            .any(|complaint| complaint.contains(text))
    };
    assert!(!mentions(&[listed], listed));
    assert!(mentions(&[], &format!("gone: {listed}")));
    let changed = "virtio-scsi queue 2: 128, 256";
    assert!(mentions(&[changed], &format!("new: {changed}")));
}

pub fn from_hex(digits: &str) -> Vec<u8> {
    let byte = |at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap();
    (0..digits.len()).step_by(2).map(byte).collect()
}
