//! `stent metrics`.

use std::io;
use std::net::{SocketAddr, TcpListener};

use stent_control::metrics;

use crate::failure::{Failure, failure};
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
        return output::print(&metrics::gather());
    };
    let explain = |error: io::Error| {
        let problem = format!("cannot serve on {address}: {error}");
        match error.kind() {
            io::ErrorKind::AddrInUse => failure!(Busy, "{problem}; choose another port"),
            _ => failure!(
                Usage,
                "{problem}; give one of this host's addresses, and a port above 1023"
            ),
        }
    };
    let listener = TcpListener::bind(address).map_err(explain)?;
    let bound = listener.local_addr().map_err(explain)?;
    tracing::info!("serving http://{bound}/metrics");
    systemd::ready();
    metrics::serve(&listener)
}
