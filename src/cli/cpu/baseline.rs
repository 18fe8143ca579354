//! `stent cpu baseline`.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use serde_json::json;
use stent::Cpu;
use stent_cpu::{Dump, Plan, Wishes};
use stent_host::text::{printable, shorten};

use super::{Report, hex, table};
use crate::failure::{Failure, Status};

/// Many times the size of a dump, even in UTF-16.
const SIZE_LIMIT: u64 = 1 << 20;

/// Find the richest CPU that some hosts share, and the boot options that make it fast on each
#[derive(clap::Args)]
pub struct Arguments {
    /// What `stent cpu dump` printed on each host
    #[arg(value_name = "DUMP", required = true)]
    dumps: Vec<PathBuf>,
    /// Check this CPU against the hosts, instead of finding one
    #[arg(long, value_name = "MODEL[,+F,-F]")]
    cpu: Option<Cpu>,
}

pub(super) fn report(arguments: Arguments) -> Result<Report, Failure> {
    let dumps = arguments.dumps.iter().map(|path| read(path));
    let dumps = dumps.collect::<Result<Vec<_>, _>>()?;
    let cpu = match arguments.cpu {
        Some(cpu) => cpu,
        None => stent_cpu::baseline(&dumps).map_err(|error| Failure::new(Status::Usage, error))?,
    };
    let wishes = Wishes {
        cpu,
        ..Wishes::default()
    };

    let mut rows = vec![["HOST", "XCR0", "BOOT OPTIONS"].map(String::from)];
    let mut hosts = Vec::new();
    for (path, dump) in arguments.dumps.iter().zip(&dumps) {
        let name = shorten(&dump.host, 64);
        let host = printable(&format!("{name} ({})", path.display()));
        let plan = Plan::new(&dump.facts, &wishes)
            .map_err(|error| Failure::new(Status::Usage, format_args!("{host}: {error}")))?;
        let options = plan.mismatch().map(|mismatch| &mismatch.boot_options);
        let (host_xcr0, guest_xcr0) = (hex(dump.facts.xcr0), hex(plan.xcr0()));
        hosts.push(json!({
            "host": dump.host,
            "file": path.to_string_lossy(),
            "xcr0": host_xcr0,
            "guest_xcr0": guest_xcr0,
            "boot_options": options,
        }));
        let advice = match options {
            None => "none needed".into(),
            Some(None) => "none would help".into(),
            Some(Some(options)) => printable(options),
        };
        rows.push([host, format!("{host_xcr0}, guests {guest_xcr0}"), advice]);
    }
    Ok(Report {
        text: format!("cpu = \"{}\"\n\n{}", wishes.cpu, table(&rows)),
        json: json!({ "cpu": wishes.cpu.to_string(), "hosts": hosts }),
    })
}

/// The file may be a pipe, as in `<(ssh host stent cpu dump)`.
fn read(path: &Path) -> Result<Dump, Failure> {
    let refuse = |why: &str| Failure::new(Status::Usage, format_args!("{} {why}", path.display()));
    let remedy = "name a file that `stent cpu dump` wrote";
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(SIZE_LIMIT + 1).read_to_end(&mut bytes))
        .map_err(|error| refuse(&format!("can't be read: {}; {remedy}", error.kind())))?;
    if bytes.len() as u64 > SIZE_LIMIT {
        return Err(refuse(&format!("is too large for a CPU dump; {remedy}")));
    }
    let text = stent_vmm::decode_text(bytes)
        .ok_or_else(|| refuse(&format!("is not UTF-8 or UTF-16 text; {remedy}")))?;
    Dump::from_json(text.trim_start_matches('\u{FEFF}')).map_err(|error| refuse(&error.to_string()))
}
