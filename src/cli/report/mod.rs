//! `stent report`. Each member is made on purpose and no directory is walked, so that no disk, key
//! or answer file can slip in.

mod host;

use std::io;
use std::path::PathBuf;

use flate2::Compression;
use flate2::write::GzEncoder;
use stent::control::{Client, ClientError, api};
use stent_control::record::{self, CRASH_SCREEN, LAST_SCREEN, Record};
use stent_host::text::printable;

use crate::control::Target;
use crate::failure::{Failure, failure};
use crate::output::{self, Output};
use crate::status;

/// Bundle what a bug report needs, while the VM runs or after it has ended
///
/// The archive has the settings, facts about the host, the stop code, the screen, and what the guest
/// looked for in vain. It has no passwords, keys, answer files or disks.
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    target: Target,
    /// The archive, or - for standard output [default: NAME-report-TIME.tar.gz]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Add pictures of the screen, which may show patient data
    #[arg(long)]
    screenshots: bool,
    /// Leave them out, as is the default
    #[arg(long, overrides_with = "screenshots")]
    no_screenshots: bool,
}

pub fn run(arguments: Arguments) -> Result<(), Failure> {
    let client = arguments.target.client()?;
    let output = Output::choose(&output::REPORT, arguments.output, &client)?;
    let mut report = Bundle::default();
    let status = report.add_run(&client, arguments.screenshots)?;
    if let Some(settings) = report.or_note(stent_vmm::shareable_settings(client.settings())) {
        let about = "the settings, without comments or the kernel's command line";
        report.add("vm.toml", about, settings);
    }
    let firmware = status.and_then(|status| status.firmware);
    let about = "the versions of stent, the kernel, the firmware and the helpers; the CPU and KVM";
    report.add("host.txt", about, host::facts(firmware.as_deref()));

    let contents = report.contents();
    let has_pictures = report.members.iter().any(|it| it.name.ends_with(".png"));
    report.add("contents.txt", "", contents.clone());
    let archive = report
        .pack()
        .map_err(|error| failure!(Host, "cannot pack the report: {error}"))?;
    output.write(&archive)?;
    contents.lines().for_each(|line| tracing::info!("{line}"));
    if has_pictures {
        tracing::warn!("a screenshot may show patient data; look before you share this");
    }
    Ok(())
}

#[derive(Default)]
struct Bundle {
    members: Vec<Member>,
    /// Why something is not in it. A report is wanted most when things are broken.
    gaps: Vec<String>,
}

struct Member {
    name: &'static str,
    about: &'static str,
    bytes: Vec<u8>,
}

impl Bundle {
    fn add(&mut self, name: &'static str, about: &'static str, bytes: impl Into<Vec<u8>>) {
        let bytes = bytes.into();
        self.members.push(Member { name, about, bytes });
    }

    fn or_note<T>(&mut self, result: Result<T, impl ToString>) -> Option<T> {
        result
            .map_err(|gap| self.gaps.push(printable(&gap.to_string())))
            .ok()
    }

    /// From the VM if it answers, and otherwise from its record.
    fn add_run(&mut self, client: &Client, pictures: bool) -> Result<Option<api::Status>, Failure> {
        let directory = client.directory();
        let asked = client.status();
        let (live, record) = match asked.and_then(|status| Ok((status, client.unclaimed()?))) {
            Err(ClientError::NotRunning(_)) => (None, Record::of_stopped(directory)),
            Err(error @ ClientError::NoPermission(_)) => return Err(error.into()),
            answer => (self.or_note(answer), Record::load(directory)),
        };
        if pictures {
            let screen = live.as_ref().map(|_| client.screenshot());
            if let Some(screen) = screen.and_then(|screen| self.or_note(screen)) {
                self.add("screen.png", "the screen now", screen);
            }
            for (name, about) in [
                (CRASH_SCREEN, "the screen shortly after the crash"),
                (LAST_SCREEN, "the screen when the VM ended"),
            ] {
                if let Some(Some(picture)) = self.or_note(record::read(directory, name)) {
                    self.add(name, about, picture);
                }
            }
        }
        let record = self.or_note(record).flatten();
        if let Some(record) = &record {
            let about = "the flags that the VM ran with";
            let command = format!("stent {}\n", printable(&record.arguments.join(" ")));
            self.add("command.txt", about, command);
        }
        let Some((status, unclaimed)) = live.or(record.map(|it| (it.status, it.unclaimed))) else {
            let gap = "there is no record of a run; if `stent run` fails, send its message too";
            self.gaps.push(gap.into());
            return Ok(None);
        };
        let status = status.without_secrets();
        let about = "the VM's state, enlightenments and stop code";
        self.add("status.txt", about, status::describe(&status));
        self.add("status.json", "the same, as JSON", output::json(&status));
        let about = "the ports, memory and MSRs that the guest used and the machine lacks";
        self.add("unclaimed.json", about, output::json(unclaimed));
        Ok(Some(status))
    }

    fn contents(&self) -> String {
        let members = self.members.iter();
        let members = members.map(|it| format!("  {:<17} {}\n", it.name, it.about));
        let gaps = self.gaps.iter().map(|gap| format!("left out: {gap}\n"));
        let list: String = members.chain(gaps).collect();
        format!("the report holds no passwords, keys, answer files or disks, only:\n{list}")
    }

    fn pack(&self) -> io::Result<Vec<u8>> {
        let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::default()));
        let now = jiff::Timestamp::now().as_second().unsigned_abs();
        for member in &self.members {
            let mut header = tar::Header::new_ustar();
            header.set_size(member.bytes.len() as u64);
            header.set_mode(0o600);
            header.set_uid(0);
            header.set_gid(0);
            header.set_mtime(now);
            let path = format!("stent-report/{}", member.name);
            archive.append_data(&mut header, path, &member.bytes[..])?;
        }
        archive.into_inner()?.finish()
    }
}
