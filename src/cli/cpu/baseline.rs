//! `stent cpu baseline`.

use std::path::PathBuf;

use serde_json::json;
use stent::Cpu;
use stent::cpu::{self, Host};
use stent_host::text::{printable, shorten};

use super::{hex, table};
use crate::failure::{Failure, failure};
use crate::output;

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

pub(super) fn run(arguments: Arguments, as_json: bool) -> Result<(), Failure> {
    let dumps = arguments.dumps.iter().map(Host::load);
    let dumps = dumps.collect::<Result<Vec<_>, _>>()?;
    let cpu = arguments.cpu.map_or_else(|| cpu::baseline(&dumps), Ok)?;

    let mut rows = vec![["HOST", "XCR0", "BOOT OPTIONS"].map(String::from)];
    let mut hosts = Vec::new();
    for (path, dump) in arguments.dumps.iter().zip(&dumps) {
        let name = shorten(dump.name(), 64);
        let host = printable(&format!("{name} ({})", path.display()));
        let fit = (dump.fit(&cpu)).map_err(|error| failure!(Usage, "{host}: {error}"))?;
        let (host_xcr0, guest_xcr0) = (hex(fit.host_xcr0), hex(fit.guest_xcr0));
        hosts.push(json!({
            "host": dump.name(),
            "file": path.to_string_lossy(),
            "xcr0": host_xcr0,
            "guest_xcr0": guest_xcr0,
            "boot_options": fit.boot_options,
        }));
        let advice = match fit.boot_options {
            Some(options) => printable(&options),
            None if fit.is_mismatched => "none would help".into(),
            None => "none needed".into(),
        };
        rows.push([host, format!("{host_xcr0}, guests {guest_xcr0}"), advice]);
    }
    let text = format!("cpu = \"{cpu}\"\n\n{}", table(&rows));
    let json = json!({ "cpu": cpu.to_string(), "hosts": hosts });
    output::answer(as_json, json, &text)
}
