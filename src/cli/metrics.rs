//! `stent metrics`.

use std::io;
use std::net::{SocketAddr, TcpListener};

use stent_control::metrics;

use crate::failure::{Failure, Status};
use crate::{output, systemd};

/// Print or serve Prometheus metrics for all of your VMs, or as root everyone's
#[derive(clap::Args)]
pub struct Arguments {
    /// Serve /metrics here, such as 127.0.0.1:9785. Anyone who can connect can read it
    #[arg(long, value_name = "ADDRESS:PORT")]
    listen: Option<SocketAddr>,
}

pub fn run(arguments: Arguments) -> Result<(), Failure> {
    let Some(address) = arguments.listen else {
        return output::print(metrics::gather().as_bytes());
    };
    let explain = |error: io::Error| {
        let (status, remedy) = match error.kind() {
            io::ErrorKind::AddrInUse => (Status::Busy, "choose another port"),
            _ => (
                Status::Usage,
                "give one of this host's addresses, and a port above 1023",
            ),
        };
        Failure::new(
            status,
            format_args!("cannot serve on {address}: {error}; {remedy}"),
        )
    };
    let listener = TcpListener::bind(address).map_err(explain)?;
    tracing::info!(
        "serving http://{}/metrics",
        listener.local_addr().map_err(explain)?
    );
    systemd::ready();
    metrics::serve(&listener)
}
